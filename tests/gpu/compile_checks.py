"""Compiles the kernels for a GPU that need not be there. Usage: compile_checks.py TARGET"""

import re
import sys
from pathlib import Path

import torch

import fused_xent
from fused_xent.torch._arguments import read_call
from fused_xent.torch._call import Targets
from fused_xent.torch._kernels import triton

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from machine_code import compiling_for, disassemble, loops

target = sys.argv[1]


def compile_call(logits, targets=None, function=fused_xent.fused_softmax_xent, **options):
    if targets is None:
        targets = torch.zeros(logits.select(options.get("axis", -1), 0).shape, dtype=torch.int64)
    with compiling_for(target) as kernels:
        function(logits, targets, **options, backend="triton")
    assert all(kernel.asm["hsaco" if "gfx" in target else "cubin"] for kernel in kernels)
    return kernels


def check_rows_and_numbers_do_not_compile_anew():
    found = set()
    for rows, number in (1, 0.25), (16, 1.0), (17, 0.5), (300, 1e-3):
        names = "label_smoothing", "temperature", "z_loss", "normalizer", "grad_scale"
        labels = torch.zeros(rows + 1, dtype=torch.int64)[rows % 2 :][:rows]
        logits = torch.zeros(rows, 5001, dtype=torch.bfloat16)
        found |= set(compile_call(logits, labels, **dict.fromkeys(names, number)))
    assert sorted(kernel.name for kernel in found) == ["add_up", "softmax_loss"]


def check_wide_rows_move_in_vectors_and_use_the_budgeted_instructions():
    (kernel,) = compile_call(torch.empty(128, 50257, dtype=torch.bfloat16), reduction="none")
    if "gfx" in target:
        return
    code, text = disassemble(kernel), kernel.asm["ptx"]
    assert code.spilled_bytes == 0
    # Each thread takes four vectors at a time, reads them twice, and reduces them on its own.
    for access, count in ("LDG", 8), ("STG", 4):
        assert len(re.findall(rf"{access}\S*\.128", " ".join(code.instructions))) == count
    assert not any(line.startswith(("SHFL", "BAR")) for loop in loops(code) for line in loop)
    assert set(re.findall(r"(\w+)\.approx", text)) <= {"ex2", "rcp"}
    assert target == "sm_75" or "cvt.rn.bf16" in text


def check_every_branch_of_the_kernels():
    """Between them, these calls take both sides of each test that is made at compile time."""
    ones, extras = torch.ones, ("logsumexp", "entropy", "prediction", "hessian")
    compile_call(ones(3, 130).half(), ones(3, 130).bfloat16(), weight=ones(130), extras=extras)
    images = ones(2, 3, 4, 5, 6).double()[:, :, :3, :4]
    options = {"sample_weight": ones(2, 3, 4, 6), "softcap": 3.0, "reduction": "none"}
    compile_call(images, ones(2, 3, 4, 6), axis=1, ignore_index=None, **options)
    compile_call(ones(2, 3, 256)[:, :2], softcap=3.0, weight=ones(256), label_smoothing=0.1)
    diverge, x = fused_xent.fused_softmax_divergence, ones(2, 50257).bfloat16()
    compile_call(x, x.float(), diverge, beta=0.5, softcap=3.0, teacher_softcap=2.0)
    compile_call(ones(2, 3).double(), ones(2, 3), diverge, beta=1)
    compile_call(x, x, fused_xent.divergence)
    for function in fused_xent.softmax, fused_xent.log_softmax, fused_xent.logsumexp:
        compile_call(ones(2, 3), -1, function)
    assert len(compile_call(x, label_smoothing=0.1)) == 3  # Few long rows take the stages apart.
    with compiling_for(target):
        for reduction, form in ("mean", "cross_entropy"), ("none", "divergence"):
            given = ones(2, 3), Targets(ones(2, 3)), read_call(form, {"reduction": reduction})
            (loss,), kept = triton.evaluate(*given, keeps=True)
            triton.write(*given, kept, ones(2, 3), torch.ones_like(loss))


check_rows_and_numbers_do_not_compile_anew()
check_wide_rows_move_in_vectors_and_use_the_budgeted_instructions()
check_every_branch_of_the_kernels()
