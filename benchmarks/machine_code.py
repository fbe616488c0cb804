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
from fused_xent.torch import _triton

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CASES = {
    "plain": {},
    "smoothing and z-loss": {"label_smoothing": 0.1, "z_loss": 1e-4},
    "softcap": {"softcap": 30.0},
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
        mock.patch.object(_triton, "why_unavailable", return_value=None),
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


def path_lengths(lines: list[str], at: int = 0) -> set[int]:
    """How many instructions each way through the branches takes. There are no loops."""
    count = 0
    for number, line in enumerate(lines[at:], at + 1):
        count += not line.endswith(":")
        if line.startswith("EXIT"):
            return {count}
        if label := re.search(r"BRA.* `\((\S+)\)", line):
            onward = path_lengths(lines, lines.index(f"{label[1]}:"))
            onward |= path_lengths(lines, number) if line.startswith("@") else set()
            return {count + length for length in onward}
    raise ValueError("the code has no end")


def main() -> None:
    """Instructions are counted for each logit, of which a thread has 32."""
    print("| | kernel | instructions | at a row's ends | registers | spills | 16-byte accesses |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for classes in 128256, 50257:
        logits, labels = torch.zeros(8, classes, dtype=torch.bfloat16), torch.zeros(8).long()
        for name, options in CASES.items():
            with compiling_for("sm_90") as kernels:
                fused_xent.fused_softmax_xent(logits, labels, **options, backend="triton")
            for kernel in kernels[0], kernels[-1]:
                instructions, registers, spills = disassemble(kernel)
                lengths = path_lengths(instructions)
                wide = sum(bool(re.search(r"(LD|ST)G\S*\.128", line)) for line in instructions)
                print(
                    f"| {classes} classes, {name} | {kernel.name} | {min(lengths) / 32:.1f} "
                    f"| {max(lengths) / 32:.1f} "
                    f"| {registers} | {spills} | {wide} |"
                )


if __name__ == "__main__":
    main()
