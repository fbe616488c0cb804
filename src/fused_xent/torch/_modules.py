"""The losses as modules. Their state dicts are those of torch's own."""

import dataclasses
import math
from typing import Any, Final

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.torch._call import Number
from fused_xent.torch._functional import cross_entropy, linear_cross_entropy

_LOSS_FIELDS: Final = tuple(field.name for field in dataclasses.fields(CrossEntropy))


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `fused_xent.torch.cross_entropy`.

        loss = -sum(weight * target * log_softmax(input)), where a label is 1 at its class

    >>> import torch
    >>> from fused_xent.torch import CrossEntropyLoss
    >>> CrossEntropyLoss()(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
    tensor(2.0612e-09)
    """

    focal_gamma: Number = 0.0  # Pickles of version 0.1 lack this attribute.

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        normalizer: Number | None = None,
        axis: int | None = None,
        temperature: Number = 1.0,
        softcap: Number | None = None,
        z_loss: Number = 0.0,
        focal_gamma: Number = 0.0,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.normalizer, self.axis, self.process_group = normalizer, axis, process_group
        self.temperature, self.softcap = temperature, softcap
        self.z_loss, self.focal_gamma = z_loss, focal_gamma

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Number | None = None,
    ) -> Tensor:
        return cross_entropy(
            input, target, axis=self.axis, **_keywords(self, sample_weight, normalizer)
        )


class LinearCrossEntropyLoss(torch.nn.Module):
    """`torch.nn.LinearCrossEntropyLoss` on `fused_xent.torch.linear_cross_entropy`.

        loss = cross_entropy(self.linear(input), target, axis=-1, ...)

    >>> import torch
    >>> from fused_xent.torch import LinearCrossEntropyLoss
    >>> loss = LinearCrossEntropyLoss(8, 1000)(torch.zeros(2, 8), torch.tensor([7, 8]))
    >>> print(f"{loss:.4f}")
    6.9078
    """

    focal_gamma: Number = 0.0  # Pickles of version 0.1 lack this attribute.

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: "torch.nn.LinearCrossEntropyOptions | None" = None,
        normalizer: Number | None = None,
        temperature: Number = 1.0,
        softcap: Number | None = None,
        z_loss: Number = 0.0,
        focal_gamma: Number = 0.0,
        chunk_size: int | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing = label_smoothing
        self.normalizer, self.chunk_size, self.process_group = normalizer, chunk_size, process_group
        self.temperature, self.softcap = temperature, softcap
        self.z_loss, self.focal_gamma = z_loss, focal_gamma

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Number | None = None,
    ) -> Tensor:
        shape = self.num_classes, *self.out_features
        weight, bias = self.linear.weight, self.linear.bias
        return linear_cross_entropy(
            input,
            weight.unflatten(0, shape),
            target,
            linear_bias=None if bias is None else bias.unflatten(0, shape),
            options=self.options,
            chunk_size=self.chunk_size,
            **_keywords(self, sample_weight, normalizer),
        )


def _keywords(
    module: torch.nn.Module, sample_weight: Tensor | None, normalizer: Number | None
) -> dict[str, Any]:
    names = *_LOSS_FIELDS, "weight", "reduction", "process_group"
    keywords = {name: getattr(module, name) for name in names}
    keywords["sample_weight"] = sample_weight
    keywords["normalizer"] = module.normalizer if normalizer is None else normalizer
    return keywords
