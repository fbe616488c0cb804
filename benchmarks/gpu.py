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
from fused_xent.torch import cross_entropy, divergence, linear_cross_entropy

Step = Callable[[], object]

LOSSES = [
    (bfloat16, (8192, 32000), {}),
    (bfloat16, (8192, 50257), {}),
    (bfloat16, (8192, 128256), {}),
    (bfloat16, (4096, 262144), {}),
    (bfloat16, (8192, 128256), {"label_smoothing": 0.1}),
    (bfloat16, (4096, 262144), {"softcap": 30.0}),
    (float32, (8192, 50257), {}),
    (float32, (8192, 128256), {}),
    (float32, (64, 2097152), {}),
    (float32, (262144, 1000), {}),
    (float32, (2097152, 100), {}),
    (float32, (16777216, 10), {}),
    (float32, (32, 21, 512, 512), {}),
    (float32, (16, 150, 256, 256), {}),
    (float32, (256, 1000), {}),
    (float32, (256, 10), {}),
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


def milliseconds(step: Step) -> float:
    """The median of 5 runs of calls in a row. Python's time counts where the device waits on it."""

    def run(calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        step()
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    calls = max(2, int(15 / run(2)))
    return statistics.median(run(calls) for _ in range(5))


def peak_mib(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def print_head(*names: str) -> None:
    print()
    print_row("", *names)
    print_row("---", *["--:"] * len(names))


def title(dtype: torch.dtype, shape: tuple[int, ...], *options: str) -> str:
    name = str(dtype).removeprefix("torch.")
    return ", ".join([" × ".join(map(str, shape)), name, *options])  # noqa: RUF001


def assert_near(got: Tensor, want: Tensor, slack: float = 1) -> None:
    tolerance = slack * (1e-5 if got.dtype == float32 else 4e-3)
    assert (got.double() - want).norm() < tolerance * want.norm()


def gradient_step(loss: Callable[..., Tensor], x: Tensor, other: Tensor) -> Callable[[], Tensor]:
    leaf = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(loss(leaf, other), leaf)[0]


def time_contenders(
    x: Tensor,
    other: Tensor,
    array_call: Callable[..., fused_xent.Result],
    adapter: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    *peers: Callable[..., Tensor],
) -> list[float]:
    """The times of a copy, of our two calls, of the formula eager and compiled, and of `peers`."""
    last, out = slice(-max(1, len(x) // 128), None), torch.full_like(x, torch.nan)
    theirs = other[last].double() if other.is_floating_point() else other[last]
    exact = gradient_step(formula, x[last].double(), theirs)() * len(theirs) / len(x)
    assert_near(array_call(x, other, out=out).grad[last], exact)
    times = [
        milliseconds(lambda: out.copy_(x)),
        milliseconds(lambda: array_call(x, other, out=out)),
    ]
    torch.compiler.reset()
    for loss in adapter, formula, torch.compile(formula, dynamic=False), *peers:
        step = gradient_step(loss, x, other)
        assert_near(step()[last], exact, 1 if loss is adapter else 50)
        times.append(milliseconds(step))
    return times


def plain_loss(x: Tensor, y: Tensor, softcap: float | None = None, **options: float) -> Tensor:
    if softcap is not None:
        x = softcap * torch.tanh(x.to(torch.promote_types(x.dtype, float32)) / softcap)
    return F.cross_entropy(x, y, **options)


def time_losses() -> None:
    print_head("copy", "array call", "torch adapter", "torch", "torch.compile", "Liger")
    for dtype, shape, options in LOSSES:
        x = (3 * torch.randn(shape, device="cuda")).to(dtype)
        y = torch.randint(shape[1], shape[:1] + shape[2:], device="cuda")
        losses = [functools.partial(loss, **options) for loss in (cross_entropy, plain_loss)]
        with contextlib.suppress(ImportError):
            from liger_kernel.transformers import LigerCrossEntropyLoss

            if x.ndim == 2 and shape[1] >= 1000:
                losses.append(LigerCrossEntropyLoss(**options))
        array_call = functools.partial(fused_xent.fused_softmax_xent, axis=1, **options)
        print_row(title(dtype, shape, *options), *time_contenders(x, y, array_call, *losses))


def plain_divergence(x: Tensor, teacher: Tensor, beta: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, float32)
    log_p, log_t = x.log_softmax(-1, dtype=dtype), teacher.log_softmax(-1, dtype=dtype)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return kl(log_t, log_p) if beta else kl(log_p, log_t)
    log_m = (beta * log_t.exp() + (1 - beta) * log_p.exp()).log()
    return beta * kl(log_m, log_t) + (1 - beta) * kl(log_m, log_p)


def time_divergences() -> None:
    print_head("copy", "array call", "torch adapter", "torch", "torch.compile")
    for dtype, shape, beta in DIVERGENCES:
        teacher = 3 * torch.randn(shape, device="cuda")
        x, teacher = (teacher + torch.randn_like(teacher)).to(dtype), teacher.to(dtype)
        functions = fused_xent.fused_softmax_divergence, divergence, plain_divergence
        times = time_contenders(x, teacher, *(functools.partial(f, beta=beta) for f in functions))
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
        cells.append(f"{milliseconds(step):.3g} ({peak_mib(step):.0f} MiB)")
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
