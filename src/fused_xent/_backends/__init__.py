"""Finds and loads the backends."""

import ctypes
import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Final, cast

import numpy as np

from fused_xent._backends.protocol import Array, Backend
from fused_xent._runtime import threads

_MODULES: Final = {
    "cpp": "fused_xent._xent_core",
    "numba": "fused_xent._backends.numba",
    "numpy": "fused_xent._backends.reference",
}

_loaded: dict[str | None, Backend] = {}
_why_no_cpp = ""

try:
    _core = importlib.import_module(_MODULES["cpp"])
except ModuleNotFoundError:
    _why_no_cpp = (
        "the C++ extension was not built. Install Python's headers and "
        f"{'clang++ 11' if os.name == 'nt' else 'GCC 9, Clang 11'} or later, then repeat the pip "
        "command with --force-reinstall --no-deps --no-cache-dir"
    )
except ImportError as error:
    _why_no_cpp = f"the C++ extension does not load: {error}"
else:
    if _requested := os.environ.get("FUSED_XENT_ISA"):
        try:
            _core.use_instruction_set(_requested)
        except ValueError as error:
            raise ValueError(f"FUSED_XENT_ISA: {error}") from None


# The numbers of the core's `Type`. An adapter adds the dtypes of its own framework.
CORE_TYPES: Final[dict[object, int]] = {
    np.dtype(name): number
    for number, name in enumerate(["float16", "bfloat16", "float32", "float64", "int32", "int64"])
}
# See dense_call.h. It takes the logits, targets, weight and sample_weight; the loss, axis and
# reduction; and out, grad_scale and threads. None means that the call needs a Batch.
evaluate_dense: Final[Callable[..., Array | None]] = (
    (lambda *_: None) if _why_no_cpp else functools.partial(_core.evaluate_dense, CORE_TYPES)
)


def xla_handler(minor_version: int) -> object:
    """The capsule of xla_call.h. There must be a core."""
    return _core.xla_handler(ctypes.addressof(threads.native_count), minor_version)


def present() -> list[str]:
    """The backends for the CPU, fastest first."""
    absent = {"cpp": bool(_why_no_cpp), "numba": importlib.util.find_spec("numba") is None}
    return [name for name in _MODULES if not absent.get(name)]


def has_triton() -> bool:
    """Whether it is installed. Importing it takes time, so that waits for a GPU tensor."""
    return all(importlib.util.find_spec(name) for name in ("torch", "triton"))


def instruction_set() -> str:
    return f"none ({_why_no_cpp})" if _why_no_cpp else str(_core.instruction_set())


def get_backend(name: str | None) -> Backend:
    try:
        return _loaded[name]
    except (KeyError, TypeError):
        pass
    _loaded[name] = backend = _load(name)
    return backend


def _load(name: str | None) -> Backend:
    if name is None:
        name = "numba" if _why_no_cpp else "cpp"
        if _why_no_cpp:
            message = f"fused-xent runs on Numba, which is slower, because {_why_no_cpp}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
    if not isinstance(name, str) or name not in present():
        reason = f" ({_why_no_cpp})" if name == "cpp" else ""
        raise ValueError(
            f"backend must be None or one of {present()} on the CPU, got {name!r}{reason}"
        )
    return cast(Backend, importlib.import_module(_MODULES[name]))
