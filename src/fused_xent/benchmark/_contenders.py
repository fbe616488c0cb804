"""Ours, the peers and a copy. Each takes a workload and a device, and returns a Step."""

import functools
import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

import numpy as np

import fused_xent
from fused_xent import _backends
from fused_xent._backends.protocol import Array
from fused_xent._inputs.tensors import Data, to_library_of, view_of_torch
from fused_xent.benchmark._timing import Call, cuda_peak, no_wait, resident_peak
from fused_xent.benchmark._workload import IGNORED, Workload

OURS: Final = "fused-xent"
COPY: Final = "copy"


class UnsupportedError(Exception):
    """The contender cannot do this workload."""


class Step(NamedTuple):
    """`read` turns the result of `call` into the mean loss and its gradient, on the host."""

    call: Callable[[], Any]
    read: Callable[[Any], tuple[Any, Any]] | None = tuple  # None for a copy
    wait: Call = no_wait
    peak_bytes: Callable[[Call], int] = resident_peak


def _textbook(
    xp: Any, nn: Any, row_losses: Callable[..., Data], x: Data, y: Data, **options: Any
) -> Data:
    """The mean loss as a peer's users write it around the peer's own, with the classes last."""
    weight, has_labels = options.get("weight"), y.ndim < x.ndim
    if cap := options.get("softcap"):
        x = cap * xp.tanh(x / cap)
    if temperature := options.get("temperature"):
        x = x / temperature
    counted = y != IGNORED if has_labels else xp.ones_like(y[..., 0]) > 0
    y = xp.where(counted, y, 0) if has_labels else y if weight is None else y * weight
    losses, shares = row_losses(x, y), weight[y] if has_labels and weight is not None else 1
    if gamma := options.get("focal_gamma"):
        losses = losses * xp.clip(-xp.expm1(-losses), 1e-30) ** gamma
    losses = shares * losses
    if smoothing := options.get("label_smoothing"):
        log_p = nn.log_softmax(x, -1)
        uniform = -(log_p if weight is None else log_p * weight).mean(-1)
        losses = losses + smoothing * (uniform - losses)
    if z_loss := options.get("z_loss"):
        losses = losses + z_loss * nn.logsumexp(x, -1) ** 2
    return (counted * losses).sum() / (counted * shares).sum()


def array_step(work: Workload, device: str = "cpu", **keywords: Any) -> Step:
    call = functools.partial(fused_xent.fused_softmax_xent, axis=work.axis, **keywords)
    if device == "cpu":
        return Step(functools.partial(call, *work.arrays(), **work.options()))
    x, y, options = _tensors(work, device)
    # Asked for by name, the kernels raise if they fail their first-use check.
    return _on_torch(functools.partial(call, x, y, backend="triton", **options), device)


def _tensors(work: Workload, device: str) -> tuple[Data, Data, dict[str, Any]]:
    import torch

    def moved(x: Any) -> Any:
        return to_library_of(torch.empty(0), x).to(device) if isinstance(x, np.ndarray) else x

    torch.set_num_threads(fused_xent.get_num_threads())
    x, y = map(moved, work.arrays())
    return x, y, {name: moved(value) for name, value in work.options().items()}


def _on_torch(call: Callable[[], Any], device: str) -> Step:
    import torch

    def read(result: Any) -> tuple[float, Array]:
        return result[0].item(), view_of_torch(result[1].cpu())

    return (
        Step(call, read) if device == "cpu" else Step(call, read, torch.cuda.synchronize, cuda_peak)
    )


def autograd_step(work: Workload, device: str, loss_function: Callable[..., Data]) -> Step:
    import torch

    x, y, options = _tensors(work, device)
    x.requires_grad_()

    def call() -> tuple[Data, Data]:
        loss = loss_function(x, y, **options)
        return loss, torch.autograd.grad(loss, x)[0]

    return _on_torch(call, device)


def _torch_adapter(work: Workload, device: str) -> Step:
    from fused_xent.torch import cross_entropy

    return autograd_step(work, device, cross_entropy)


def _torch(work: Workload, device: str, is_compiled: bool = False) -> Step:
    import torch

    own = torch.nn.functional.cross_entropy

    def loss(x: Data, y: Data, weight: Data = None, **options: float) -> Data:
        if options.keys() <= {"label_smoothing"}:
            return own(x, y, None if weight is None else weight.to(x.dtype), **options)  # type: ignore[arg-type]
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        row_losses = functools.partial(own, reduction="none")
        return _textbook(torch, torch, row_losses, wide, y, weight=weight, **options)

    if is_compiled:
        torch.compiler.reset()
    return autograd_step(work, device, torch.compile(loss, dynamic=False) if is_compiled else loss)


def _liger(work: Workload, device: str) -> Step:
    import torch
    from liger_kernel.transformers import LigerCrossEntropyLoss

    _require_only(work, "weight", "label_smoothing", "softcap", "z_loss", "ignored", "half types")
    options = work.options()
    if work.has_weight:
        options["weight"] = torch.as_tensor(options["weight"], device=device)
    loss = LigerCrossEntropyLoss(lse_square_scale=options.pop("z_loss", 0.0), **options)
    return autograd_step(work, device, lambda x, y, **_: loss(x, y))


def _jax(work: Workload, device: str, is_ours: bool = False) -> Step:
    import jax

    losses = importlib.import_module("fused_xent.jax" if is_ours else "optax")
    suffix = "" if work.has_probabilities else "_with_integer_labels"
    row_losses, xp = getattr(losses, f"softmax_cross_entropy{suffix}"), jax.numpy

    def mean(x: Data, y: Data) -> Data:
        options = {name: xp.asarray(v) if np.ndim(v) else v for name, v in work.options().items()}
        if not options and not work.ignored:
            return row_losses(x, y).mean()
        if not is_ours:
            wide = x.astype(xp.promote_types(x.dtype, "float32"))
            return _textbook(xp, jax.nn, row_losses, wide, y, **options)
        if work.has_probabilities or not (work.ignored or work.has_weight):
            return row_losses(x, y, **options).mean()
        shares = options["weight"][xp.maximum(y, 0)] if work.has_weight else 1
        return row_losses(x, y, **options).sum() / (shares * (y != IGNORED)).sum()

    with jax.enable_x64(work.type.itemsize == 8), jax.default_device(jax.devices(device)[0]):
        operands = tuple(map(xp.array, work.arrays()))
        program = jax.jit(jax.value_and_grad(mean)).lower(*operands).compile()
    step = Step(lambda: jax.block_until_ready(program(*operands)))
    if device == "cpu":
        return step
    sizes: Any = program.memory_analysis()
    return step._replace(peak_bytes=lambda _: sizes.temp_size_in_bytes + sizes.output_size_in_bytes)


def _jax_copy(work: Workload, device: str) -> Step:
    import jax

    with jax.enable_x64():
        x = jax.device_put(work.arrays()[0], jax.devices(device)[0])
        copy = jax.jit(jax.numpy.copy).lower(x).compile()
    return Step(lambda: copy(x).block_until_ready(), None, peak_bytes=lambda _: work.nbytes)


def _require_only(work: Workload, *supported: str) -> None:
    others = {
        "probabilities": work.has_probabilities,
        "ignored": work.ignored,
        "half types": work.type.itemsize == 2,
        "images": len(work.shape) > 2,
    }
    needed = [*work.options(), *(name for name, is_needed in others.items() if is_needed)]
    if lacking := [name for name in needed if name not in supported]:
        raise UnsupportedError(f"takes no {lacking[0]}")


def _sklearn(work: Workload, device: str) -> Step:
    from sklearn._loss import HalfMultinomialLoss

    _require_only(work)
    (x, y), loss = work.arrays(), HalfMultinomialLoss(n_classes=work.classes)
    threads = fused_xent.get_num_threads()
    call = functools.partial(loss.loss_gradient, y.astype(x.dtype), x, n_threads=threads)
    # It has no mean, so it is timed without one.
    return Step(call, lambda result: (result[0].mean(), np.divide(result[1], len(x), result[1])))


def _scipy(work: Workload, device: str) -> Step:
    from scipy.special import log_softmax

    _require_only(work)
    (x, y), rows = work.arrays(), np.arange(work.rows)

    def call() -> tuple[float, Array]:
        values = log_softmax(x, axis=1)
        loss = -values[rows, y].mean()
        np.exp(values, out=values)
        values[rows, y] -= 1
        values /= len(rows)
        return loss, values

    return Step(call)


def copy_step(work: Workload, device: str = "cpu", out: Array | None = None) -> Step:
    """A copy on all threads, into `out` or into new memory."""
    if device != "cpu":
        return _on_torch(_tensors(work, device)[0].clone, device)._replace(read=None)
    # Unsigned integers are copied at full speed, and bfloat16 is not.
    source, threads = work.arrays()[0].view(f"u{work.type.itemsize}"), fused_xent.get_num_threads()
    copiers = ThreadPoolExecutor(threads)

    def call() -> Array:
        target = np.empty_like(source) if out is None else out.view(source.dtype)
        if source.nbytes < 1 << 22:  # This is too little to repay a thread.
            np.copyto(target, source)
            return target
        parts = (np.array_split(a.reshape(-1), threads) for a in (target, source))
        first, *others = zip(*parts, strict=True)
        waiting = [copiers.submit(np.copyto, *pair) for pair in others]
        np.copyto(*first)
        for copy in waiting:
            copy.result()
        return target

    return Step(call, None)


class Contender(NamedTuple):
    name: str
    make: Callable[[Workload, str], Step]
    packages: tuple[str, ...] = ()
    copies: float = 6  # about the most memory that it needs, in float32 copies of the logits

    def missing_package(self) -> str | None:
        """A mere folder of that name has no origin, and is no package."""
        found = {name: importlib.util.find_spec(name) for name in self.packages}
        return next((name for name, spec in found.items() if not spec or not spec.origin), None)


def contenders(under: str | None = None, device: str = "cpu") -> list[Contender]:
    """The first is the one that a user of ours would get. The slowest to start come last."""
    copy = Contender(COPY, _jax_copy if under == "jax" and device != "cpu" else copy_step, (), 0)
    torch = Contender("torch", _torch, ("torch",))
    compiled = Contender("torch.compile", functools.partial(_torch, is_compiled=True), ("torch",))
    optax = Contender("optax", _jax, ("jax", "optax"))
    if under == "jax":
        return [Contender(OURS, functools.partial(_jax, is_ours=True), ("jax",), 0), copy, optax]
    if under == "torch":
        arrays = Contender(f"{OURS} array call", array_step, ("torch",), 0)
        on_gpu = [] if device == "cpu" else [arrays, Contender("Liger", _liger, ("liger_kernel",))]
        return [Contender(OURS, _torch_adapter, ("torch",), 0), copy, torch, *on_gpu, compiled]
    ours = [
        Contender(
            f"{OURS} {name}" if i else OURS,
            functools.partial(array_step, backend=name),
            copies=30 if name == "numpy" else 0,
        )
        for i, name in enumerate(_backends.present())
    ]
    peers = [
        Contender("scikit-learn", _sklearn, ("sklearn",)),
        Contender("SciPy", _scipy, ("scipy",)),
    ]
    return [*ours, copy, *peers, optax, torch, compiled]
