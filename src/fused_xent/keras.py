"""Drop-in losses for Keras 3."""

import functools
from typing import Any, Final, TypeAlias

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.loss import reduce_weighted_values

from fused_xent._inputs.axes import Axes
from fused_xent._spec.cross_entropy import CrossEntropy

__all__ = ["CategoricalCrossentropy", "SparseCategoricalCrossentropy"]

Tensor: TypeAlias = Any
_IGNORED: Final = -100
_BACKEND: Final = keras.backend.backend()
_LABEL_TYPE: Final = "int32" if _BACKEND == "jax" else "int64"
_HAS_ADAPTER: Final = _BACKEND in ("jax", "torch")


def _in_keras_operations(logits: Tensor, targets: Tensor, axis: int, loss: CrossEntropy) -> Tensor:
    """Our options around Keras's own loss, whose accuracy this has."""
    z, has_labels = ops.moveaxis(logits, axis, -1), len(targets.shape) < len(logits.shape)
    if has_labels:
        z = ops.where(ops.expand_dims(targets >= 0, -1), z, 0)
    if loss.softcap is not None:
        z = ops.where(ops.isinf(z), z, loss.softcap * ops.tanh(z / loss.softcap))
    z = z / loss.temperature
    if has_labels:
        losses = ops.sparse_categorical_crossentropy(ops.maximum(targets, 0), z, from_logits=True)
    else:
        losses = ops.categorical_crossentropy(ops.moveaxis(targets, axis, -1), z, from_logits=True)
    if loss.focal_gamma:
        # The floor keeps the derivative finite on a saturated row.
        losses *= ops.maximum(-ops.expm1(-losses), 1e-30) ** loss.focal_gamma
    if loss.label_smoothing:
        uniform = -ops.mean(ops.log_softmax(z), -1)
        losses = (1 - loss.label_smoothing) * losses + loss.label_smoothing * uniform
    if loss.z_loss:
        losses += loss.z_loss * ops.logsumexp(z, -1) ** 2
    if has_labels:
        return ops.where(targets >= 0, losses, ops.where(targets == _IGNORED, 0, float("nan")))
    return losses


class _FusedLoss(keras.losses.Loss):  # type: ignore[misc]
    """What the two losses share. With nothing to add, a call goes on to Keras's own class."""

    def _configure(
        self, from_logits: bool, axis: int, label_smoothing: float, **options: Any
    ) -> None:
        if ops.is_tensor(label_smoothing) and not isinstance(label_smoothing, keras.Variable):
            label_smoothing = float(label_smoothing)
        self._loss = CrossEntropy(label_smoothing=label_smoothing, **options)
        self._options = self._loss.turned_on()
        ours = self._options.keys() & options
        if ours and not from_logits:
            raise ValueError(f"{min(ours)} needs from_logits=True")
        self._axis = axis
        self._is_ours = from_logits and (_HAS_ADAPTER or bool(self._options))

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        if not self._is_ours:
            return super().__call__(y_true, y_pred, sample_weight)
        # Keras converts both to the loss's type, which copies half-typed logits. Only the `call` of
        # a subclass needs that.
        dtype = None if type(self).call.__module__ == __name__ else self.dtype
        losses = self.call(
            *(ops.convert_to_tensor(y, dtype) if dtype else y for y in (y_true, y_pred))
        )
        masks = [mask for mask in map(get_keras_mask, (y_pred, losses)) if mask is not None]
        weighted = functools.partial(
            reduce_weighted_values,
            sample_weight=sample_weight,
            mask=functools.reduce(ops.logical_and, masks) if masks else None,
            dtype=self.dtype,
        )
        if _BACKEND != "torch" and (sample_weight is not None or masks):
            # There Keras lets a row without weight have any label, for which we give NaN.
            # Older versions multiply the weights in place, so they get a copy.
            weights = None if sample_weight is None else ops.multiply(sample_weight, 1)
            has_weight = weighted(ops.ones_like(losses), sample_weight=weights, reduction=None) != 0
            counts = ops.reshape(has_weight, ops.shape(losses)) | ops.isfinite(losses)
            losses = ops.where(counts, losses, 0)
        return weighted(losses, reduction=self.reduction)

    def _as_float(self, x: Tensor) -> Tensor:
        is_kept = _HAS_ADAPTER and keras.backend.is_float_dtype(x.dtype) and self.dtype != "float64"
        return x if is_kept else ops.cast(x, keras.backend.result_type(self.dtype, "float32"))

    def _row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, axis, options = self._as_float(logits), self._axis, self._options
        if not _HAS_ADAPTER or keras.backend.is_keras_tensor(logits):
            losses = _in_keras_operations(logits, targets, axis, self._loss)
        elif _BACKEND == "torch":
            from fused_xent.torch import cross_entropy

            losses = cross_entropy(logits, targets, reduction="none", axis=axis, **options)
        else:
            from fused_xent import jax

            with_labels = jax.softmax_cross_entropy_with_integer_labels
            function = with_labels if targets.ndim < logits.ndim else jax.softmax_cross_entropy
            losses = function(logits, targets, axis, **options)
        return ops.cast(losses, self.dtype)

    def get_config(self) -> dict[str, Any]:
        return dict(super().get_config(), axis=self._axis, **self._options)


def _check_shape(y_true: Tensor, wanted: tuple[int | None, ...]) -> None:
    """A length may be unknown before the call runs."""
    pairs = zip(y_true.shape, wanted, strict=False)
    if len(y_true.shape) != len(wanted) or any(a != b and None not in (a, b) for a, b in pairs):
        raise ValueError(f"y_true must have shape {wanted}, got {tuple(y_true.shape)}")


@keras.saving.register_keras_serializable("fused_xent")
class SparseCategoricalCrossentropy(_FusedLoss, keras.losses.SparseCategoricalCrossentropy):  # type: ignore[misc]
    """Keras's loss for labels. The last four options are those of `fused_softmax_xent`.

        loss = -log_softmax(y_pred)[y_true]

    >>> from fused_xent.keras import SparseCategoricalCrossentropy
    >>> loss = SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    >>> print(f"{loss([0, -1], [[20.0, 0.0], [1.0, 2.0]]):.3g}")
    2.06e-09
    """

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: str | None = "sum_over_batch_size",
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        focal_gamma: float = 0.0,
    ) -> None:
        # Older versions of Keras have no smoothing here, and with logits it is ours.
        smoothing = (
            {} if from_logits or not label_smoothing else {"label_smoothing": label_smoothing}
        )
        super().__init__(
            from_logits, ignore_class, reduction, axis, name=name, dtype=dtype, **smoothing
        )
        self._configure(
            from_logits,
            axis,
            label_smoothing,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
            focal_gamma=focal_gamma,
        )
        self._ignore_class = ignore_class

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if not self._is_ours:
            return super().call(y_true, y_pred)
        y_pred, labels = ops.convert_to_tensor(y_pred), ops.cast(y_true, _LABEL_TYPE)
        axes = Axes("y_pred", tuple(y_pred.shape), self._axis)
        if len(labels.shape) == len(y_pred.shape) and labels.shape[self._axis] == 1:
            labels = ops.squeeze(labels, self._axis)
        _check_shape(labels, axes.batch_shape)
        if self._ignore_class is None:
            return self._row_losses(y_pred, labels)
        counts = ops.not_equal(labels, self._ignore_class)
        losses = self._row_losses(y_pred, ops.where(counts, labels, _IGNORED))
        set_keras_mask(losses, counts)
        return losses


@keras.saving.register_keras_serializable("fused_xent")
class CategoricalCrossentropy(_FusedLoss, keras.losses.CategoricalCrossentropy):  # type: ignore[misc]
    """Keras's loss for probabilities. The last three options are those of `fused_softmax_xent`.

        loss = -sum(y_true * log_softmax(y_pred))

    >>> from fused_xent.keras import CategoricalCrossentropy
    >>> loss = CategoricalCrossentropy(from_logits=True, temperature=2.0)
    >>> print(f"{loss([[0.0, 0.5, 0.5]], [[2.0, 4.0, 6.0]]):.4f}")
    0.9076
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "categorical_crossentropy",
        dtype: Any = None,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype)
        self._configure(
            from_logits,
            axis,
            label_smoothing,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
        )

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if not self._is_ours:
            return super().call(y_true, y_pred)
        y_true, y_pred = map(ops.convert_to_tensor, (y_true, y_pred))
        if len(y_true.shape) > len(y_pred.shape) and y_true.shape[-1] == 1:
            y_true = ops.squeeze(y_true, -1)
        _check_shape(y_true, tuple(y_pred.shape))
        return self._row_losses(y_pred, self._as_float(y_true))
