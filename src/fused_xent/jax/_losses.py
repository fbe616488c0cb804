"""The public functions."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fused_xent._inputs.axes import Axis
from fused_xent._inputs.linear import check_chunk_size
from fused_xent.jax import _axes, _linear
from fused_xent.jax._problem import read_labels, read_loss


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weight: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
) -> Array:
    """Return each row's cross-entropy with the distribution `labels`.

        loss = -sum(weight * labels * log_softmax(logits))

    Classes for which `where` is false are left out, and a row without any has loss 0. The keywords
    are those of `fused_softmax_xent`. They may be traced, and have derivatives.

    >>> import jax.numpy as jnp
    >>> from fused_xent.jax import softmax_cross_entropy
    >>> logits, labels = jnp.array([1.0, 2.0, 3.0]), jnp.array([0.0, 0.5, 0.5])
    >>> print(f"{softmax_cross_entropy(logits, labels):.4f}")
    0.9076
    """
    loss = read_loss(
        weight,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
    )
    operands = jnp.asarray(logits), jnp.asarray(labels), _mask(where)
    return _axes.with_probabilities(*operands, loss, _hashable(axis))  # type: ignore[no-any-return]


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    focal_gamma: ArrayLike = 0.0,
) -> Array:
    """Return each row's cross-entropy with a label.

        loss = -weight[label] * (1 - p[label])**focal_gamma * log(p[label]),  p = softmax(logits)

    The label `ignore_index` gives 0, and any other that is no class gives NaN. The other options
    are those of `softmax_cross_entropy`.

    >>> import jax.numpy as jnp
    >>> from fused_xent.jax import softmax_cross_entropy_with_integer_labels
    >>> logits, labels = jnp.array([[20.0, 0.0], [1.0, 2.0]]), jnp.array([0, -100])
    >>> [f"{x:.3g}" for x in softmax_cross_entropy_with_integer_labels(logits, labels)]
    ['2.06e-09', '0']
    """
    loss = read_loss(
        weight,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        focal_gamma=focal_gamma,
    )
    labels, ignore_index = read_labels(labels, ignore_index)
    operands = jnp.asarray(logits), labels, _mask(where)
    return _axes.with_labels(*operands, loss, _hashable(axis), ignore_index)  # type: ignore[no-any-return]


def linear_softmax_cross_entropy_with_integer_labels(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    weight: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    focal_gamma: ArrayLike = 0.0,
) -> Array:
    """Return each row's cross-entropy of a linear layer, `chunk_size` rows of logits at a time.

        loss = softmax_cross_entropy_with_integer_labels(hidden @ kernel + bias, labels, ...)

    `hidden` is (..., features), and `kernel` is (features, classes), as in Flax.

    >>> import jax.numpy as jnp
    >>> from fused_xent.jax import linear_softmax_cross_entropy_with_integer_labels
    >>> hidden, kernel, labels = jnp.ones((2, 8)), jnp.zeros((8, 1000)), jnp.array([7, 8])
    >>> losses = linear_softmax_cross_entropy_with_integer_labels(hidden, kernel, labels)
    >>> print(f"{losses.mean():.4f}")
    6.9078
    """
    loss = read_loss(
        weight,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        focal_gamma=focal_gamma,
    )
    labels, ignore_index = read_labels(labels, ignore_index)
    layer = jnp.asarray(hidden), jnp.asarray(kernel), None if bias is None else jnp.asarray(bias)
    return _linear.row_losses(*layer, labels, loss, ignore_index, check_chunk_size(chunk_size))  # type: ignore[no-any-return]


def _hashable(axis: Axis) -> Axis:
    return tuple(axis) if isinstance(axis, list) else axis


def _mask(where: ArrayLike | None) -> Array | None:
    return None if where is None else jnp.asarray(where, bool)
