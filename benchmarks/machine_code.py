"""Compiles the Triton kernels without a GPU, and counts what an H100 would execute."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fused_xent
from fused_xent.torch import _kernels

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CASES = {
    "plain": (fused_xent.fused_softmax_xent, {}),
    "smoothing": (fused_xent.fused_softmax_xent, {"label_smoothing": 0.1}),
    "softcap": (fused_xent.fused_softmax_xent, {"softcap": 30.0}),
    "KL": (fused_xent.fused_softmax_divergence, {"beta": 0}),
    "Jensen-Shannon": (fused_xent.fused_softmax_divergence, {"beta": 0.5}),
}


@contextlib.contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Launches only compile, as they would on that GPU. Yields the list of their kernels."""
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: target,
        get_current_stream=lambda _: 0,
    )

    def compile_only(*arguments: Any, **options: Any) -> None:
        kernels.append(run(*arguments, **options | {"warmup": True}))

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(_kernels.triton, "is_interpreted", return_value=True),
        mock.patch.object(_kernels.self_check.CROSS_ENTROPY, "failure", return_value=None),
        mock.patch.object(_kernels.self_check.DIVERGENCE, "failure", return_value=None),
    ):
        yield kernels


class Code(NamedTuple):
    instructions: list[str]
    registers: int
    spilled_bytes: int


def disassemble(kernel: Any) -> Code:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name
        usage = subprocess.check_output(command, text=True)
        command = triton.knobs.nvidia.nvdisasm.path, cubin.name
        text = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    lines = re.findall(r"(?m)^\.L\w+:|(?<=\*/) +[@A-Z].*;", text)
    return Code([line.strip() for line in lines], registers, stack)


def loops(code: Code) -> list[list[str]]:
    """The instructions of each loop, from a label to a branch back to it."""
    lines, found = code.instructions, []
    for end, line in enumerate(lines):
        label = re.search(r"BRA.* `\((\S+)\)", line)
        if label and (start := lines.index(f"{label[1]}:")) < end - 1:
            found.append(lines[start + 1 : end + 1])
    return found


def main() -> None:
    """Instructions are counted for each logit, over all branches of a sweep."""
    print("| | instructions in each sweep | registers | spilled bytes |")
    print("| --- | --: | --: | --: |")
    for classes in 128256, 50257:
        logits = torch.empty(128, classes, dtype=torch.bfloat16)
        for name, (function, options) in CASES.items():
            targets = logits if "beta" in options else torch.zeros(128).long()
            with compiling_for("sm_90") as kernels:
                function(logits, targets, **options, reduction="none", backend="triton")
            code = disassemble(kernels[0])
            tiling = next(v for v in kernels[0].src.constants.values() if hasattr(v, "lanes"))
            counts = (f"{len(loop) / tiling.steps / tiling.vector:.0f}" for loop in loops(code))
            cells = f"{classes} classes, {name}", ", ".join(counts), *map(str, code[1:])
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
