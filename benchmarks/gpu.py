"""Times the Triton backend with device events, beside a copy, torch and Liger."""

import contextlib
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

import fused_xent
from fused_xent.torch import cross_entropy, linear_cross_entropy

SHAPES = [
    *(
        (torch.bfloat16, *shape)
        for shape in [(8192, 32000), (8192, 50257), (8192, 128256), (4096, 262144)]
    ),
    *(
        (torch.float32, *shape)
        for shape in [(256, 10), (1048576, 10), (65536, 1000), (8192, 128256)]
    ),
]


def report(name: str, call: Callable[[], object], baseline: float | None = None) -> float:
    """Print the median time of 20 calls and their peak memory, and return the time."""
    for _ in range(3):
        call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    time = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    print(f"  {name:26}{time:9.3f} ms {time / (baseline or time):6.2f}x {peak:8.0f} MiB")
    return time


def assert_near(got: torch.Tensor, want: torch.Tensor) -> None:
    assert (got.double() - want).norm() < (
        1e-5 if got.dtype == torch.float32 else 2e-2
    ) * want.norm()


def time_loss(dtype: torch.dtype, rows: int, classes: int) -> None:
    print(f"{rows} x {classes}, {dtype}")
    x = (3 * torch.randn(rows, classes, device="cuda")).to(dtype)
    y, out = torch.randint(classes, (rows,), device="cuda"), torch.full_like(x, torch.nan)
    exact = x[-64:].double().requires_grad_()
    (F.cross_entropy(exact, y[-64:], reduction="sum") / rows).backward()
    assert exact.grad is not None
    assert_near(fused_xent.fused_softmax_xent(x, y, out=out).grad[-64:], exact.grad)

    copy = report("copy", lambda: out.copy_(x))
    report("loss and gradient", lambda: fused_xent.fused_softmax_xent(x, y, out=out), copy)
    peers = {
        "fused-xent": cross_entropy,
        "torch": F.cross_entropy,
        "torch.compile": torch.compile(F.cross_entropy, dynamic=False),
    }
    with contextlib.suppress(ImportError):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        peers["Liger (overwrites logits)"] = LigerCrossEntropyLoss()
    for name, function in peers.items():
        leaf = x.clone().requires_grad_()
        torch.testing.assert_close(
            torch.autograd.grad(function(leaf, y), leaf)[0][-64:].double(),
            exact.grad,
            rtol=0.2,
            atol=1e-2 / rows,
        )
        time = report(name, lambda f=function, x=leaf: torch.autograd.grad(f(x, y), x), copy)
        if function is cross_entropy:  # It reads twice and writes once, and a copy does each once.
            print(f"  {'':26}{1.5 * copy / time:9.0%} of a copy's bandwidth")


def time_linear(tokens: int = 8192, hidden: int = 4096, classes: int = 128256) -> None:
    print(f"linear, {tokens} x {hidden} x {classes}, bfloat16")
    x = torch.randn(tokens, hidden, device="cuda").bfloat16().requires_grad_()
    w = (0.02 * torch.randn(classes, hidden, device="cuda")).bfloat16().requires_grad_()
    y = torch.randint(classes, (tokens,), device="cuda")

    def fused() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(linear_cross_entropy(x, w, y), (x, w))

    def eager() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(F.cross_entropy((x @ w.T).float(), y), (x, w))

    @torch.no_grad()
    def products() -> object:
        logits = x @ w.T
        return logits @ w, logits.T @ x

    for got, want in zip(fused(), eager(), strict=True):
        assert_near(got, want.double())
    bare = report("three products", products)
    report("fused-xent", fused, bare)
    report("torch", eager, bare)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for shape in SHAPES:
        time_loss(*shape)
    time_linear()
