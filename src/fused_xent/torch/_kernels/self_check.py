"""Before a GPU routine is trusted, it solves a small problem with a known answer on that device."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Final

import numpy as np
import torch
from torch import Tensor

from fused_xent._backends.protocol import Array
from fused_xent._host.batch import Batch
from fused_xent._host.pair import Pair
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import Reduction
from fused_xent.torch import _private
from fused_xent.torch._call import Call, Form, Targets
from fused_xent.torch._kernels import triton

# Torch calls AMD's devices by this name too.
_GPU: Final = "cuda"


class Check:
    """`solve` raises if the routine is absent, fails to compile, or gives a wrong result."""

    def __init__(self, subject: str, solve: Callable[[torch.device], None]) -> None:
        self._subject, self._solve = subject, solve
        self.failure, self.passes = functools.cache(self._run), functools.cache(self._run_and_warn)

    def _run(self, device: torch.device) -> str | None:
        try:
            with _apart_from_the_caller(device):
                self._solve(device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            version = getattr(sys.modules.get("triton"), "__version__", "absent")
            versions = f"{name}, torch {torch.__version__}, Triton {version}"
            return (
                f"{self._subject} fails on {device} ({versions}): {type(error).__name__}: {error}"
            )
        return None

    def _run_and_warn(self, device: torch.device) -> bool:
        """If it fails, the caller uses plain torch operations."""
        if device.type != _GPU:
            return False
        if reason := self.failure(device):
            message = f"fused-xent computes with torch operations, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return reason is None


@contextlib.contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """A check reads its results on the host, which a tracer or a CUDA graph must not notice."""
    with contextlib.ExitStack() as stack:
        for context in _private.without_transforms, _private.without_autocast, torch.no_grad:
            stack.enter_context(context())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if mode := torch.cuda.get_sync_debug_mode():
                torch.cuda.set_sync_debug_mode(0)
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
            if torch.cuda.is_current_stream_capturing():
                stack.enter_context(_private.outside_graph_capture())
        yield


def compare(name: str, got: Tensor, want: Array) -> None:
    """Each row must be within the accuracy table, and a row of zeros exact."""
    bound = 1e-5 if got.itemsize > 2 else 2.0**-8
    errors = (got.cpu().double().numpy() - want).reshape(len(want), -1)
    sizes = np.linalg.norm(want.reshape(len(want), -1), axis=1)
    if not (np.linalg.norm(errors, axis=1) <= bound * sizes).all():
        raise ArithmeticError(f"the {name} of a known problem is wrong")


def _known_rows(classes: int) -> Array:
    """Rows with a masked class: one that will not count, a confident one, and ordinary ones."""
    rows = np.random.default_rng(0).integers(-64, 64, (4, classes)) / 8  # Any type holds these.
    rows[:, 1], rows[0], rows[1, -1] = -np.inf, np.nan, 40
    return rows


def _solve_mean(
    logits: Tensor, targets: Targets, form: Form, reference: Batch | Pair, is_fused: bool
) -> None:
    """Either in one go, as an array call does, or as a forward and a backward pass."""
    call = Call(form, reference.loss, Reduction("mean"), -1, {})
    grad, want = torch.full_like(logits, torch.nan), np.empty(logits.shape)
    fused = grad if is_fused else None
    (loss,), kept = triton.evaluate(logits, targets, call, fused, keeps=not is_fused)
    if not is_fused:
        triton.write(logits, targets, call, kept, grad, torch.ones_like(loss))
    compare("loss", loss.reshape(1), np.ravel(reference.evaluate(call.reduction, want)))
    compare("gradient", grad, want)


def _solve_cross_entropy(device: torch.device) -> None:
    # Every row of the first is confident, or its loss would not show in the mean. Each row of the
    # second is shared among several programs.
    confident, labels = _known_rows(5003), np.array([-100, 5002, 0, 4097])
    confident[[2, 3], labels[2:]] = 40
    for rows, dtype in (confident, torch.float32), (_known_rows(16411), torch.bfloat16):
        labels[1] = rows.shape[1] - 1
        logits = torch.from_numpy(rows).to(device, dtype)
        reference = Batch(rows, labels, None, None, CrossEntropy(-100), backend="numpy")
        targets = Targets(torch.tensor(labels, device=device))
        _solve_mean(logits, targets, "cross_entropy", reference, rows is confident)


def _solve_divergence(device: torch.device) -> None:
    rows, weights = _known_rows(5003), np.array([0, 1, 2, 3.0])
    for is_fused, distance in (True, 2**-10), (False, 4):
        moved = rows + np.arange(5003) % 3 * distance
        logits, teacher, scale = (
            torch.from_numpy(a).to(device, torch.float32) for a in (moved, rows, weights)
        )
        reference = Pair(moved, rows, weights, Divergence(), backend="numpy")
        _solve_mean(logits, Targets(teacher, None, scale), "divergence", reference, is_fused)


CROSS_ENTROPY: Final = Check("Triton's cross-entropy", _solve_cross_entropy)
DIVERGENCE: Final = Check("Triton's divergence", _solve_divergence)


def of_triton(call: Call) -> Check:
    return DIVERGENCE if call.form == "divergence" else CROSS_ENTROPY
