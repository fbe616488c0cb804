"""Launches a kernel whose other arguments are known with little more than the driver's call."""

from collections.abc import Callable
from typing import Any, Final

import triton

from fused_xent._backends.triton.geometry import Arguments, RowOffsets

IS_INTERPRETED: Final[bool] = triton.knobs.runtime.interpret


def _compiler_options(threads: int) -> dict[str, object]:
    if IS_INTERPRETED:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    # Without contraction, the measure and write stages get the same bits for a capped logit.
    options = {"num_warps": threads // target.warp_size, "enable_fp_fusion": False}
    if threads == 512 and target.backend == "cuda":
        # Two programs then fit a multiprocessor, and each fills the other's waits.
        options["maxnreg"] = 64
    return options


class Launch:
    """Each call gives the same further arguments, with the same signatures. The rest are None.

    Triton's own launch would look at every argument again, to find the compiled kernel.
    """

    def __init__(
        self, kernel: triton.KernelInterface, programs: int, threads: int, fixed: Arguments
    ) -> None:
        self._kernel, self._grid, self._threads = kernel, (programs, 1, 1), threads
        self._values: list[Any] = list(map(fixed.get, kernel.arg_names))
        self._places = {name: place for place, name in enumerate(kernel.arg_names)}
        self._tables = [i for i, value in enumerate(self._values) if isinstance(value, RowOffsets)]
        self._run: Callable[..., None] = self._compile_and_run if programs else lambda *_: None

    def __call__(self, **given: object) -> None:
        values = self._values.copy()
        for name, value in given.items():
            values[self._places[name]] = value
        for place in self._tables:
            values[place] = values[place].table(values[0].device)
        self._run(*values)

    def _compile_and_run(self, *values: object) -> None:
        compiled = self._kernel[self._grid](*values, **_compiler_options(self._threads))
        if compiled is not None:  # The interpreter compiles nothing.
            self._run = compiled[self._grid]
