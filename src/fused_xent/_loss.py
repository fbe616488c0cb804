"""The loss, with and without its gradient."""

from collections.abc import Iterable
from typing import Any

from fused_xent._options import Reduction, check_extras, check_options
from fused_xent._problem import Result
from fused_xent._solve import solve


def fused_softmax_xent(
    logits: Any,
    targets: Any,
    *,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    grad_scale: float = 1.0,
    extras: Iterable[str] = (),
    out: Any = None,
    backend: str | None = None,
) -> Result:
    """Return the cross-entropy of softmax(logits) and its gradient with respect to the logits.

    Args:
        logits: Scores, with the classes along `axis`. -inf masks a class.
        targets: A label for each row, or probabilities of the logits' shape.
        weight: A weight for each class.
        sample_weight: A weight for each row. A row of weight 0 is not counted.
        ignore_index: Rows with this label are not counted. None turns it off.
        label_smoothing: The share of the target that is spread evenly over the classes.
        reduction: "mean", "sum", or "none" for each row's loss and the gradient of their sum.
        normalizer: Replaces the mean's denominator.
        axis: The class axis. Every other axis is a batch axis.
        temperature: Divides the logits, after the softcap.
        softcap: Replaces each logit x with softcap * tanh(x / softcap).
        z_loss: Adds z_loss * logsumexp**2 to each row's loss.
        grad_scale: Multiplies the gradient alone, before it is rounded.
        extras: Any of "logsumexp", "entropy", "prediction" and "hessian".
        out: Where the gradient goes. `out=logits` works in place.
        backend: "cpp", "numba", "numpy" or "cuda". None takes the fastest present.
    """
    options = check_options(
        ignore_index,
        label_smoothing,
        reduction,
        normalizer,
        temperature,
        softcap,
        z_loss,
        grad_scale,
    )
    names = () if type(extras) is tuple and not extras else check_extras(extras, options)
    return solve(logits, targets, weight, sample_weight, axis, options, True, names, out, backend)


def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Any:
    """Return the loss of `fused_softmax_xent` alone. Allocates nothing of the logits' size."""
    options = check_options(
        ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    )
    return solve(logits, targets, weight, sample_weight, axis, options, False, (), None, backend)[0]
