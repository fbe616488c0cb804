"""Launches a kernel whose other arguments are known with little more than the driver's call."""

from collections.abc import Callable
from typing import Any, Final

import torch
import triton

from fused_xent._backends.triton.geometry import KNOBS, Arguments, RowOffsets

IS_INTERPRETED: Final[bool] = triton.knobs.runtime.interpret
_WARP: Final = 64 if torch.version.hip else 32


class Launch:
    """Each call gives the same further arguments, with the same outlines. The rest are None.

    Triton's own launch would look at every argument again, to find the compiled kernel.
    """

    def __init__(
        self, kernel: triton.KernelInterface, programs: int, threads: int, known: Arguments
    ) -> None:
        self._kernel, self._grid, self._warps = kernel, (programs, 1, 1), threads // _WARP
        self._more = {"maxnreg": KNOBS["regs"]} if KNOBS.get("regs") else {}
        self._values: list[Any] = list(map(known.get, kernel.arg_names))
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
        # Without contraction, the measure and write stages get the same bits for a capped logit.
        compiled = self._kernel[self._grid](
            *values, num_warps=self._warps, enable_fp_fusion=False, **self._more
        )
        if compiled is not None:  # The interpreter compiles nothing.
            self._run = compiled[self._grid]
