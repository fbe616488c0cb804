"""Log-probabilities of one or several tokens a row, with the entropy and the prediction.

With several, the cross-entropy takes a row's likeliest token. The others lie below it, so nothing
cancels.
"""

from typing import Final

import torch
from torch import Tensor

from fused_xent._formulas.cross_entropy import softcap_slope
from fused_xent._inputs.axes import Axes
from fused_xent._spec.divergence import Divergence
from fused_xent.torch import _formulas, _kernels, _labels, _private
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets, Upstreams
from fused_xent.torch._losses.protocol import Loss
from fused_xent.torch._reduction import RowScales
from fused_xent.torch._tensors import loss_type, rearrange, row_blocks

# The parts of a gradient are summed in blocks of this many logits, and more on a device.
_BLOCK: Final = 1 << 21


def _token_axes(index: Tensor, classes: int) -> Axes:
    """A scan takes each token for a row."""
    return Axes("index", (*index.shape, classes), -1)


class _Tokens:
    """Several tokens of each row."""

    def __init__(self, logits: Tensor, index: Tensor, call: Call, checks: bool = True) -> None:
        scan = _labels.checked_scan if checks else _labels.scan
        tokens = scan(_token_axes(index, logits.shape[-1]), Targets(index), call)
        assert tokens.labels is not None
        self._labels, self._is_ignored = tokens.labels, tokens.row_weight == 0
        self._options = call.options()
        self._logits = logits.gather(-1, self._labels).masked_fill(self._is_ignored, 0)
        self._logits = self._logits.to(loss_type(logits))
        ranks = self._logits.detach().nan_to_num().masked_fill(self._is_ignored, -torch.inf)
        self._best = best = ranks.argmax(-1, keepdim=True)
        self._is_best = self._labels == self._labels.gather(-1, best)
        self._nan_if_bad = tokens.label_weight.to(self._logits.dtype)
        self.likeliest = rearrange(index, lambda ids: ids.gather(-1, best).squeeze(-1))

    def log_probs(self, likeliest_loss: Tensor) -> Tensor:
        z = _formulas.capped(self._logits, self._options.get("softcap"))
        gaps = (z - z.gather(-1, self._best)).masked_fill(self._is_best, 0)
        gaps = gaps.masked_fill(z.isneginf() & gaps.isnan(), 0) / self._options.get(
            "temperature", 1
        )
        log_p: Tensor = gaps * self._nan_if_bad - likeliest_loss.unsqueeze(-1)
        return log_p.masked_fill(self._is_ignored, 0).contiguous()

    def row_upstream(self, upstream: Tensor) -> Tensor:
        return upstream.masked_fill(self._is_ignored, 0).sum(-1)

    def add_gradient_of_gaps(self, grad: Tensor, upstream: Tensor) -> None:
        moved = upstream.masked_fill(self._is_ignored | self._is_best, 0) * self._nan_if_bad
        moved.scatter_(-1, self._best, -moved.sum(-1, keepdim=True))
        if (cap := self._options.get("softcap")) is not None:
            moved = moved.where(moved == 0, moved * softcap_slope(torch, self._logits, cap))
        grad.scatter_add_(-1, self._labels, moved / self._options.get("temperature", 1))


def _write_entropy(
    logits: Tensor, counted: Tensor, call: Call, grad: Tensor, upstream: Tensor
) -> None:
    """The entropy is a constant minus KL(p || uniform), and so has that divergence's gradient."""
    call = call.read_loss()
    loss = Divergence(1.0, call.loss.temperature, call.loss.softcap)
    uniform = logits.new_zeros(logits.shape[-1]).expand(logits.shape)
    divergence = call._replace(form="divergence", loss=loss)
    _kernels.write(logits, Targets(uniform, None, counted), divergence, (), grad, -upstream)


class LogProbs(Loss):
    def check_shapes(self, logits: Tensor, targets: Targets, call: Call) -> None:
        """The index was checked when it was read."""

    def new_outputs(self, like: Tensor, axes: Axes, target: Tensor, call: Call) -> Outputs:
        outputs = [like.new_zeros(target.shape, dtype=loss_type(like))]
        if "entropy" in call.extras:
            outputs.append(outputs[0].new_zeros(axes.batch_shape))
        if "prediction" in call.extras:
            outputs.append(like.new_full(axes.batch_shape, -1, dtype=torch.int64))
        return tuple(outputs)

    def row_scales(self, axes: Axes, targets: Targets, call: Call) -> RowScales:
        index = targets.target
        tokens = super().row_scales(_token_axes(index, axes.classes), Targets(index), call)
        has_several = index.ndim == len(axes.shape)
        return tokens._replace(scales=tokens.scales.amax(-1)) if has_several else tokens

    def evaluate(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        grad: Tensor | None = None,
        scale: Number = 1.0,
        keeps: bool = False,
    ) -> tuple[Outputs, Kept]:
        assert grad is None, "only a reduced loss has an early gradient"
        if targets.target.ndim < logits.ndim:
            (loss, *extras), kept = _kernels.evaluate(
                logits, Targets(targets.target), call, keeps=keeps
            )
            return (0 - loss, *extras), kept
        tokens = _Tokens(logits, targets.target, call)
        (loss, *extras), _ = _kernels.evaluate(logits, Targets(tokens.likeliest), call)
        return (tokens.log_probs(loss), *extras), ()

    def write(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        kept: Kept,
        grad: Tensor,
        upstreams: Upstreams,
    ) -> None:
        index, of_log_p = targets.target, upstreams[0]
        of_entropy = upstreams[1] if "entropy" in call.extras else None
        call, has_several = call._replace(extras=()), index.ndim == logits.ndim
        if of_log_p is not None and of_entropy is None and not has_several:
            _kernels.write(logits, Targets(index), call, kept, grad, -of_log_p)
            return
        if of_entropy is not None:
            counted = self.row_scales(call.axes(logits), targets, call).scales
        if of_log_p is None:
            assert of_entropy is not None
            _write_entropy(logits, counted, call, grad, of_entropy)
            return
        of_log_p = _private.with_memory(of_log_p)
        for block in row_blocks(logits.shape, _BLOCK * (1 if logits.is_cpu else 16)):
            # The parts cancel near a teacher, so they are summed before a half type rounds them.
            x = logits[block].to(loss_type(logits))
            total = grad[block] if grad.dtype == x.dtype else x
            labels, upstream, entropy_part = index[block], of_log_p[block], None
            if of_entropy is not None:
                entropy_part = torch.empty_like(x)
                _write_entropy(x, counted[block], call, entropy_part, of_entropy[block])
            if has_several:
                tokens = _Tokens(x, labels, call, checks=False)
                labels, upstream = tokens.likeliest, tokens.row_upstream(upstream)
            _kernels.write(x, Targets(labels), call, (), total, -upstream)
            if has_several:
                tokens.add_gradient_of_gaps(total, of_log_p[block])
            if entropy_part is not None:
                total += entropy_part
            if total is x:
                grad[block] = total

    def formula(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        logits = logits.to(loss_type(logits))  # The gradient's parts are summed before rounding.
        if targets.target.ndim < logits.ndim:
            loss, *extras = _formulas.cross_entropy(logits, targets, call)
            return 0 - loss, *extras
        tokens = _Tokens(logits, targets.target, call)
        loss, *extras = _formulas.cross_entropy(logits, Targets(tokens.likeliest), call)
        return tokens.log_probs(loss), *extras
