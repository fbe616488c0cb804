"""IEEE arithmetic for Python and Numba code, whatever the calling thread has set."""

import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def _is_default(smallest: float = sys.float_info.min, tiny: float = 2.0**-60) -> bool:
    keeps_subnormals = smallest / 2 * 2 == smallest
    return keeps_subnormals and 1 + tiny == 1 - tiny


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, Any]:
    """The library that has `fesetenv`, and its FE_DFL_ENV."""
    if sys.platform == "win32":
        # The default environment is a constant of fenv.h there, which the library does not export.
        masks = 0x3F00003F if sysconfig.get_platform() == "win-amd64" else 0x3F
        return ctypes.CDLL("ucrtbase"), (ctypes.c_uint32 * 2)(masks, 0)
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)


def default_float_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Round to nearest, keep subnormals and silence NumPy for the length of each call."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with np.errstate(all="ignore"):
            if _is_default():
                return function(*args, **kwargs)
            library, default = _c_library()
            saved = (ctypes.c_uint64 * 16)()
            library.fegetenv(saved)
            library.fesetenv(default)
            try:
                return function(*args, **kwargs)
            finally:
                library.fesetenv(saved)

    return guarded
