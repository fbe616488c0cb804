"""Drop-in losses for JAX, with optax's signatures."""

from fused_xent.jax._losses import (
    linear_softmax_cross_entropy_with_integer_labels,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)

__all__ = [
    "linear_softmax_cross_entropy_with_integer_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
]
