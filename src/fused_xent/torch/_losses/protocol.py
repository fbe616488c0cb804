"""What a loss offers, and its defaults for one that a kernel computes whole."""

import abc
from typing import Final

from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _kernels, _reduction
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets, Upstreams
from fused_xent.torch._tensors import loss_type

# Up to this size, a second call of the kernel would make us slower than torch.
_SMALL_BYTES: Final = 1 << 16


class Loss(abc.ABC):
    # Whether a subclass of Tensor is better served by `evaluate` than by `formula`.
    takes_subclasses = False

    def check_shapes(self, logits: Tensor, targets: Targets, call: Call) -> None:
        axes = call.axes(logits)
        targets.check_shapes(axes, axes.classes)

    def new_outputs(self, like: Tensor, axes: Axes, target: Tensor, call: Call) -> Outputs:
        """The outputs if no row counts."""
        shape = axes.batch_shape if call.reduction.per_row else ()
        return (like.new_zeros(shape, dtype=loss_type(like)),)

    def row_scales(self, axes: Axes, targets: Targets, call: Call) -> _reduction.RowScales:
        return _reduction.row_scales(axes, targets, call)

    def prefers_early_gradient(self, logits: Tensor, call: Call) -> bool:
        """Whether a forward pass should write the gradient, for the backward pass to scale."""
        is_small = logits.nbytes <= _SMALL_BYTES and logits.is_cpu and call.group is None
        return is_small and not call.reduction.per_row

    def evaluate(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        grad: Tensor | None = None,
        scale: Number = 1.0,
        keeps: bool = False,
    ) -> tuple[Outputs, Kept]:
        """Fill `grad` times `scale`, or if it `keeps`, return what helps a later `write`."""
        return _kernels.evaluate(logits, targets, call, grad, scale, keeps)

    def write(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        kept: Kept,
        grad: Tensor,
        upstreams: Upstreams,
    ) -> None:
        """Fill `grad`, which may be the logits. At least one output has an upstream gradient."""
        assert upstreams[0] is not None
        _kernels.write(logits, targets, call, kept, grad, upstreams[0])

    def write_target(
        self, logits: Tensor, targets: Targets, call: Call, grad: Tensor, upstream: Tensor
    ) -> None:
        """Fill the gradient of a target that has the logits' shape."""
        raise NotImplementedError

    @abc.abstractmethod
    def formula(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        """The outputs, in operations that any transform can differentiate any number of times."""

    def formula_for_curvature(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        """As `formula`, where only the second and higher derivatives are used."""
        return self.formula(logits, targets, call)
