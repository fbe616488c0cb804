"""The Triton backend: the four stages on torch tensors, with no value read on the host."""

import math
from typing import Final, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_xent._backends.protocol import Shard, SoftmaxForm
from fused_xent._backends.range_reduction import split_period
from fused_xent._backends.triton import divergence, finish, measure, statistics, write
from fused_xent._backends.triton.geometry import Arguments, describe, power_of_2
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence

IS_INTERPRETED: Final[bool] = triton.knobs.runtime.interpret
# One program merges this many statistics: all the parts of one row, or of several.
_MERGED: Final = 256
# Times an exponent, a number of this many bits is exact in float32.
_HIGH_BITS: Final = 16


class Problem(NamedTuple):
    """As in protocol.py, but of tensors on one device."""

    logits: Tensor
    loss: CrossEntropy
    labels: Tensor | None = None
    ignore_index: int | None = None
    probabilities: Tensor | None = None
    weight: Tensor | None = None
    sample_weight: Tensor | None = None
    shard: Shard | None = None
    form: SoftmaxForm | Literal["logsumexp", "loss"] = "loss"
    extras: tuple[str, ...] = ()


def _unit(unit: float, prefix: str = "") -> Arguments:
    high, low = split_period(unit, _HIGH_BITS)
    return {f"{prefix}rate": 1 / (high + low), f"{prefix}high": high, f"{prefix}low": low}


def _launch(kernel: triton.KernelInterface, programs: int, arguments: Arguments) -> None:
    # Without contraction, the measure and write stages get the same bits for a capped logit.
    kernel[(programs,)](*map(arguments.__getitem__, kernel.arg_names), enable_fp_fusion=False)


class Stages:
    def __init__(self, problem: Problem) -> None:
        self._problem, loss, logits = problem, problem.loss, problem.logits
        self._rows = math.prod(logits.shape[:-1])
        has_mass = problem.probabilities is not None or loss.label_smoothing != 0
        # Weights cannot be looked at, so those in float64 are taken to need it.
        types = [t.dtype for t in (logits, problem.weight if has_mass else None) if t is not None]
        is_narrow = loss.suits_float32() and torch.float64 not in types
        # A class weight can have any size, so with one the per-row numbers are float64.
        self._row_type = torch.float32 if is_narrow and problem.weight is None else torch.float64
        self._fields = 7 if has_mass else 4 if "entropy" in problem.extras else 3
        # A thread's loads are all in flight at once. More than this would not fit its registers.
        is_heavy = problem.probabilities is not None or (has_mass and problem.weight is not None)
        self._per_thread = 32 // (2 if is_heavy else 1) // (1 if is_narrow else 2)
        first_class, all_classes = problem.shard or Shard(0, logits.shape[-1])
        mantissa, exponent = math.frexp(loss.focal_gamma)
        gamma_high = math.ldexp(math.floor(mantissa * 2**_HIGH_BITS), exponent - _HIGH_BITS)
        self._arguments: Arguments = {
            **problem._asdict(),
            **_unit(loss.temperature),
            **_unit((loss.softcap or 1) / 2, "cap_"),
            "rows": self._rows,
            "first_class": first_class,
            "all_classes": all_classes,
            "inverse_temperature": 1 / loss.temperature,
            "cap": loss.softcap or 1.0,
            "keep": 1 - loss.label_smoothing,
            "share": loss.label_smoothing / all_classes,
            "z_loss": loss.z_loss,
            "gamma_high": gamma_high,
            "gamma_low": loss.focal_gamma - gamma_high,
            "T": tl.float32 if is_narrow else tl.float64,
            "QUICK": is_narrow and logits.itemsize == 2,
            "SOFTCAP": loss.softcap is not None,
            "MASS": has_mass,
            "ENTROPY": "entropy" in problem.extras,
            "FIELDS": self._fields,
            "PIVOT_IS_TOP": problem.labels is None,
            "FORM": problem.form,
        }

    def _run(self, kernel: triton.KernelInterface, programs: int, arguments: Arguments) -> None:
        if programs:
            # Triton launches on the current device, in that device's current stream.
            with torch.cuda.device_of(self._problem.logits):
                _launch(kernel, programs, self._arguments | arguments)

    def _statistics(self, parts: object) -> Tensor:
        assert isinstance(parts, int)
        return self._problem.logits.new_empty(self._fields, self._rows, parts, dtype=self._row_type)

    def _row_tiles(self, found: Tensor) -> tuple[int, Arguments]:
        width = min(power_of_2(found.shape[-1]), _MERGED)
        height = _MERGED // width
        tiles = {"statistics": found, "parts": found.shape[-1], "PARTS": width, "ROWS": height}
        return math.ceil(self._rows / height), tiles

    def _coefficients(self, kept: Tensor | None, is_reduced: bool) -> Arguments:
        return {
            "inverse_divisor": kept if is_reduced else None,
            "coefficients": None if kept is None else kept[1:].view(self._row_type),
        }

    def measure(self) -> Tensor:
        """Return the statistics of the rows' pieces, which lie along the last axis."""
        problem = self._problem
        programs, tiles = describe(
            self._per_thread, True, logits=problem.logits, probabilities=problem.probabilities
        )
        found = self._statistics(tiles["pieces"])
        self._run(measure.measure, programs if self._rows else 0, tiles | {"statistics": found})
        return found

    def merge(self, found: Tensor, most_parts: int = 1) -> Tensor:
        while found.shape[-1] > most_parts:
            groups, (programs, tiles) = math.ceil(found.shape[-1] / _MERGED), self._row_tiles(found)
            found = self._statistics(groups)
            arguments = tiles | {"merged": found, "groups": groups}
            self._run(statistics.merge, programs * groups, arguments)
        return found

    def finish(
        self, found: Tensor, per_row: bool, divisor: Tensor | float | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the loss, what `write` needs, and the extras that have a value for each row."""
        logits, extras = self._problem.logits, self._problem.extras
        programs, tiles = self._row_tiles(self.merge(found, _MERGED))
        shape, dtype = logits.shape[:-1], torch.promote_types(logits.dtype, torch.float32)
        loss = logits.new_empty(shape if per_row else (), dtype=dtype)
        kept = logits.new_empty(1 + self._rows * self._row_type.itemsize // 2, dtype=torch.float64)
        columns: dict[str, Tensor] = {
            name: loss.new_empty(shape) for name in ("logsumexp", "entropy") if name in extras
        }
        if "prediction" in extras:
            columns["prediction"] = logits.argmax(-1).contiguous()
        programs = max(programs, 1)
        arguments: Arguments = {
            **dict.fromkeys(["logsumexp", "entropy", "prediction"]),
            **columns,
            **tiles,
            **self._coefficients(kept, not per_row),
            "row_loss": loss if per_row else None,
            "loss": None if per_row else loss,
            "sums": kept.new_empty(programs, 2),
            "count": programs,
            "normalizer": divisor if isinstance(divisor, Tensor) else None,
            "divisor": divisor if isinstance(divisor, float) else 1.0,
            "OWN_DENOMINATOR": divisor is None,
        }
        self._run(finish.finish, programs, arguments)
        if programs > 1 and not per_row:
            self._run(finish.add_up, 1, arguments)
        return loss, kept, columns

    def write(
        self,
        kept: Tensor,
        per_row: bool,
        out: Tensor,
        upstream: Tensor | float = 1.0,
        hessian: Tensor | None = None,
    ) -> None:
        """`upstream` multiplies the gradient. It is a number, or a contiguous one for each row."""
        problem, temperature = self._problem, self._problem.loss.temperature
        programs, tiles = describe(
            self._per_thread,
            False,
            out=out,
            hessian=hessian,
            logits=problem.logits,
            probabilities=problem.probabilities,
        )
        arguments = {
            **tiles,
            **self._coefficients(kept, not per_row),
            "upstream": None,
            "row_upstream": None,
            "gradient_scale": (1.0 if isinstance(upstream, Tensor) else upstream) / temperature,
            "hessian_scale": 1 / temperature / temperature,
        }
        if isinstance(upstream, Tensor):
            arguments["row_upstream" if upstream.ndim else "upstream"] = upstream
        self._run(write.write, programs if self._rows else 0, arguments)


def diverge(
    logits: Tensor,
    teacher: Tensor,
    row_scale: Tensor,
    loss: Divergence,
    out: Tensor | None,
    upstream: Tensor | float,
) -> Tensor:
    """Return each row's loss times its float64 scale, and fill `out` with that sum's gradient."""
    is_narrow = loss.suits_float32() and torch.float64 not in (logits.dtype, teacher.dtype)
    _, tiles = describe(8, True, logits=logits, teacher=teacher, out=out)
    row_loss, (teacher_share, student_share) = torch.empty_like(row_scale), loss.shares
    arguments = {
        **tiles,
        **_unit(loss.temperature),
        **_unit((loss.softcap or 1) / 2, "cap_"),
        **_unit((loss.teacher_softcap or 1) / 2, "teacher_cap_"),
        "row_loss": row_loss,
        "row_scale": row_scale,
        "upstream": upstream if isinstance(upstream, Tensor) else None,
        "rows": row_scale.numel(),
        "cap": loss.softcap or 1.0,
        "teacher_cap": loss.teacher_softcap or 1.0,
        "inverse_temperature": 1 / loss.temperature,
        "gradient_scale": (1.0 if isinstance(upstream, Tensor) else upstream) / loss.temperature,
        "teacher_share": teacher_share,
        "student_share": student_share,
        "T": tl.float32 if is_narrow else tl.float64,
        "SOFTCAP": loss.softcap is not None,
        "TEACHER_SOFTCAP": loss.teacher_softcap is not None,
        "FORM": "forward" if not teacher_share else "reverse" if not student_share else "mixed",
    }
    height = tiles["ROWS"]
    assert isinstance(height, int)
    if row_scale.numel():
        with torch.cuda.device_of(logits):
            _launch(divergence.diverge, math.ceil(row_scale.numel() / height), arguments)
    return row_loss
