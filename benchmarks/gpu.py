"""Times the Triton backend beside a copy, torch, torch.compile and Liger. Prints Markdown tables.

Usage: gpu.py [TABLE ...], of loss, divergence and linear.
"""

import contextlib
import functools
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, bfloat16, float32

import fused_xent
from common import checker, label, named
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.benchmark._contenders import UnsupportedError
from fused_xent.benchmark._timing import Call, cuda_peak, time_call
from fused_xent.benchmark._workload import Workload
from fused_xent.torch import divergence, linear_cross_entropy

LOSSES = [
    *(Workload((8192, classes), "bfloat16") for classes in (32000, 50257, 128256)),
    Workload((4096, 262144), "bfloat16"),
    Workload((8192, 128256), "bfloat16", CrossEntropy(label_smoothing=0.1)),
    Workload((4096, 262144), "bfloat16", CrossEntropy(softcap=30.0)),
    *map(Workload, [(8192, 50257), (8192, 128256), (64, 2097152), (262144, 1000)]),
    *map(Workload, [(2097152, 100), (16777216, 10), (256, 1000), (256, 10)]),
    *(Workload(shape, axis=1) for shape in [(32, 21, 512, 512), (16, 150, 256, 256)]),
]
DIVERGENCES = [
    (bfloat16, (4096, 128256), 0.0),
    (bfloat16, (4096, 128256), 1.0),
    (bfloat16, (4096, 128256), 0.5),
    (float32, (4096, 50257), 0.0),
    (float32, (65536, 1000), 0.0),
    (float32, (256, 1000), 0.0),
]
LINEAR_FORMS = [(8192, 4096, 128256), (16384, 2048, 151936), (16384, 768, 50257)]


def milliseconds(step: Call) -> float:
    step()
    return 1000 * statistics.median(time_call(step, 0.1, torch.cuda.synchronize))


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def print_head(*names: str) -> None:
    print()
    print_row("", *names)
    print_row("---", *["--:"] * len(names))


def title(dtype: object, shape: tuple[int, ...], *options: str) -> str:
    name = str(dtype).removeprefix("torch.")
    return ", ".join([label(shape), name, *options])


def assert_near(got: Tensor, want: Tensor, slack: float = 1) -> None:
    tolerance = slack * (1e-5 if got.dtype == float32 else 4e-3)
    assert (got.double() - want).norm() < tolerance * want.norm()


def gradient_step(loss: Callable[..., Tensor], x: Tensor, other: Tensor) -> Callable[[], Tensor]:
    leaf = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(loss(leaf, other), leaf)[0]


def time_losses() -> None:
    field = [c for c in named("torch", "cuda").values() if not c.missing_package()]
    print_head(*(contender.name for contender in field))
    for work in LOSSES:
        cells: list[object] = []
        for contender in field:
            try:
                step = contender.make(work, "cuda")
            except UnsupportedError:
                cells.append("")
                continue
            if step.read:
                checker(work, step.read, contender.name, slack=5)(step.call())
            cells.append(milliseconds(step.call))
        print_row(title(work.dtype, work.shape, *work.options()), *cells)


def plain_divergence(x: Tensor, teacher: Tensor, beta: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, float32)
    log_p, log_t = x.log_softmax(-1, dtype=dtype), teacher.log_softmax(-1, dtype=dtype)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return kl(log_t, log_p) if beta else kl(log_p, log_t)
    log_m = (beta * log_t.exp() + (1 - beta) * log_p.exp()).log()
    return beta * kl(log_m, log_t) + (1 - beta) * kl(log_m, log_p)


def time_divergence(x: Tensor, teacher: Tensor, beta: float) -> list[float]:
    """The times of a copy, of our two calls, and of the formula eager and compiled."""
    functions = fused_xent.fused_softmax_divergence, divergence, plain_divergence
    array_call, adapter, formula = (functools.partial(f, beta=beta) for f in functions)
    last, out = slice(-max(1, len(x) // 128), None), torch.full_like(x, torch.nan)
    exact = gradient_step(formula, x[last].double(), teacher[last].double())()
    exact *= len(exact) / len(x)
    assert_near(array_call(x, teacher, out=out).grad[last], exact)
    times = [
        milliseconds(lambda: out.copy_(x)),
        milliseconds(lambda: array_call(x, teacher, out=out)),
    ]
    torch.compiler.reset()
    for loss in adapter, formula, torch.compile(formula, dynamic=False):
        step = gradient_step(loss, x, teacher)
        assert_near(step()[last], exact, 1 if loss is adapter else 50)
        times.append(milliseconds(step))
    return times


def time_divergences() -> None:
    print_head("copy", "array call", "torch adapter", "torch", "torch.compile")
    for dtype, shape, beta in DIVERGENCES:
        teacher = 3 * torch.randn(shape, device="cuda")
        x, teacher = (teacher + torch.randn_like(teacher)).to(dtype), teacher.to(dtype)
        times = time_divergence(x, teacher, beta)
        print_row(title(dtype, shape, f"beta {beta:g}"), *times)


def plain_linear_loss(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy((x @ w.T).float(), y)


def time_linear_form(tokens: int, hidden: int, classes: int) -> None:
    x = torch.randn(tokens, hidden, device="cuda").bfloat16().requires_grad_()
    w = (0.02 * torch.randn(classes, hidden, device="cuda")).bfloat16().requires_grad_()
    y = torch.randint(classes, (tokens,), device="cuda")

    @torch.no_grad()
    def products() -> object:
        logits = x @ w.T
        return logits @ w, logits.T @ x

    torch.compiler.reset()
    losses = [
        linear_cross_entropy,
        plain_linear_loss,
        torch.compile(plain_linear_loss, dynamic=False),
    ]
    with contextlib.suppress(ImportError):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        losses.append(liger_fused_linear_cross_entropy)
    cells, wanted = [], torch.autograd.grad(plain_linear_loss(x, w, y), (x, w))
    for loss in losses:

        def step(loss: Callable[..., Tensor] = loss) -> tuple[Tensor, ...]:
            return torch.autograd.grad(loss(x, w, y), (x, w))

        for got, want in zip(step(), wanted, strict=True):
            assert_near(got, want.double(), 5)  # Both sides have rounded products.
        cells.append(f"{milliseconds(step):.3g} ({cuda_peak(step) / 2**20:.0f} MiB)")
    print_row(title(bfloat16, (tokens, hidden, classes)), milliseconds(products), *cells)


def time_linear_forms() -> None:
    print_head("three products", "fused-xent", "torch", "torch.compile", "Liger")
    for sizes in LINEAR_FORMS:
        time_linear_form(*sizes)


TABLES = {"loss": time_losses, "divergence": time_divergences, "linear": time_linear_forms}

if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
