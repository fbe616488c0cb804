"""The launches of a loss. They follow from signatures alone, so calls can share them."""

import dataclasses
import functools
import math
from typing import Final, NamedTuple

import torch
import triton.language as tl

from fused_xent._backends.protocol import Shard
from fused_xent._backends.range_reduction import split_period
from fused_xent._backends.triton import finish, stages
from fused_xent._backends.triton.geometry import (
    MATRICES,
    MOST_THREADS,
    NO_MATRICES,
    THREADS,
    Arguments,
    Limits,
    Signature,
    Stage,
    Tiling,
    describe,
    power_of_2,
)
from fused_xent._backends.triton.launch import Launch
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence

# Times an exponent, a number of this many bits is exact in float32.
_HIGH_BITS: Final = 16
# One program merges up to this many parts of a row.
_MERGED: Final = 256
# A thread adds up at most this many pieces, which bounds its rounding errors.
_LONGEST_SPAN: Final = 32
# So few pieces take less time than a launch, and so many programs fill a device.
_SHORTEST_SPAN: Final = 4
_ENOUGH_PROGRAMS: Final = 128


@dataclasses.dataclass(frozen=True)
class Work:
    """What a kernel is compiled for, beside its tiles."""

    form: str  # as in Settings, or for a divergence "forward", "reverse" or "mixed"
    dtype: tl.dtype
    mass_type: tl.dtype
    is_divergence: bool
    is_quick: bool
    is_reduced: bool
    has_labels: bool
    has_softcap: bool
    has_teacher_softcap: bool
    has_mass: bool  # from probabilities or smoothing
    has_even_mass: bool  # the same on every class
    has_entropy: bool
    writes: bool

    @property
    def fields(self) -> int:
        """How many of the statistics are in use."""
        return 8 if self.has_mass else 5 if self.has_entropy else 4

    @property
    def coefficients(self) -> int:
        """How many numbers the write stage needs of each row."""
        return 9 if self.is_divergence else 4


class Settings(NamedTuple):
    """What a call asks for, beside its tensors."""

    loss: CrossEntropy | Divergence
    per_row: bool
    own_denominator: bool = False
    keeps: bool = False  # whether to return what a later write stage needs
    ignore_index: int | None = None
    shard: Shard | None = None
    form: str = "loss"  # or "softmax", "log_softmax" or "logsumexp"
    extras: tuple[str, ...] = ()


class Step(NamedTuple):
    launch: Launch
    programs: int
    parts: int | None  # whose statistics it leaves of each row, or None if it finishes the rows
    add_up: Launch | None


def _unit(unit: float, prefix: str = "") -> Arguments:
    """The fields of arithmetic.Unit."""
    high, low = split_period(unit, _HIGH_BITS)
    return {f"{prefix}rate": 1 / (high + low), f"{prefix}high": high, f"{prefix}low": low}


def _softcap(cap: float | None, name: str) -> Arguments:
    return {name: cap or 1.0, **_unit((cap or 1) / 2, f"{name}_")}


def _options(loss: CrossEntropy | Divergence, all_classes: int) -> Arguments:
    """The numbers of operands.Options. Those of the other loss have their defaults."""
    xent = loss if isinstance(loss, CrossEntropy) else CrossEntropy()
    divergence = loss if isinstance(loss, Divergence) else Divergence()
    mantissa, exponent = math.frexp(xent.focal_gamma)
    gamma_high = math.ldexp(math.floor(mantissa * 2**_HIGH_BITS), exponent - _HIGH_BITS)
    return {
        **_unit(loss.temperature),
        **_softcap(loss.softcap, "cap"),
        **_softcap(divergence.teacher_softcap, "teacher_cap"),
        **dict(zip(["teacher_share", "student_share"], divergence.shares, strict=True)),
        "inverse_temperature": 1 / loss.temperature,
        "keep": 1 - xent.label_smoothing,
        "share": xent.label_smoothing / all_classes,
        "z_loss": xent.z_loss,
        "gamma_high": gamma_high,
        "gamma_low": xent.focal_gamma - gamma_high,
    }


def _find_work(settings: Settings, signatures: dict[str, Signature]) -> Work:
    loss, form, has_weight = settings.loss, settings.form, "weight" in signatures
    if isinstance(loss, Divergence):
        teacher_share, student_share = loss.shares
        form = "forward" if not teacher_share else "reverse" if not student_share else "mixed"
        has_mass, wide_if_float64 = False, ["logits", "other"]
    else:
        has_mass = "other" in signatures or loss.label_smoothing != 0
        # Weights cannot be looked at, so those in float64 are taken to need it.
        wide_if_float64 = ["logits", "weight"] if has_mass and has_weight else ["logits"]
    sizes = {name: signatures[name].dtype.itemsize for name in wide_if_float64}
    is_narrow = loss.suits_float32() and 8 not in sizes.values()
    return Work(
        form=form,
        dtype=tl.float32 if is_narrow else tl.float64,
        # A class weight can have any size, so with one the masses are float64.
        mass_type=tl.float32 if is_narrow and not has_weight else tl.float64,
        is_divergence=isinstance(loss, Divergence),
        is_quick=is_narrow and sizes["logits"] == sizes.get("other", 2) == 2,
        is_reduced=not settings.per_row,
        has_labels="labels" in signatures,
        has_softcap=loss.softcap is not None,
        has_teacher_softcap=isinstance(loss, Divergence) and loss.teacher_softcap is not None,
        has_mass=has_mass,
        has_even_mass=has_mass and not has_weight and "other" not in signatures,
        has_entropy="entropy" in settings.extras,
        writes="out" in signatures,
    )


def _find_limits(work: Work) -> Limits:
    """A thread's loads are all in flight at once, and a second matrix needs as many registers."""
    narrowness = 8 // work.dtype.itemsize
    if work.is_divergence:
        is_light = work.form != "mixed" and not (work.has_softcap or work.has_teacher_softcap)
        return Limits(16 if work.is_quick and is_light else 4 * narrowness, MOST_THREADS // 2)
    return Limits(
        (8 if work.has_mass and not work.has_even_mass else 16) * narrowness, MOST_THREADS
    )


class Plan:
    def __init__(self, settings: Settings, signatures: dict[str, Signature]) -> None:
        self._settings, self.work = settings, _find_work(settings, signatures)
        self._matrices = {name: signatures[name] for name in MATRICES if name in signatures}
        work, (*batch_shape, classes) = self.work, signatures["logits"].shape
        self.rows = math.prod(batch_shape)
        self.mass_type = torch.float32 if work.mass_type == tl.float32 else torch.float64
        self._limits = _find_limits(work)
        first_class, all_classes = settings.shard or Shard(0, classes)
        self._fixed: Arguments = {
            **NO_MATRICES,
            **_options(settings.loss, all_classes),
            **dict.fromkeys(["classes", "pieces", "span"], 1),
            **dict.fromkeys(["divisor", "gradient_scale"], 1.0),
            "rows": self.rows,
            "first_class": first_class,
            "all_classes": all_classes,
            "ignore_index": settings.ignore_index,
            "WORK": work,
        }
        self.merge = functools.cache(self._merge)

    def _step(self, source: str, tiling: Tiling, parts: int | None, arguments: Arguments) -> Step:
        groups = math.ceil(self.rows / tiling.rows)
        programs = max(groups, 1) if parts is None else groups * parts  # No rows have a mean too.
        # A step that writes needs the denominator beforehand, and the scan is what finds it.
        adds_shares = source == "statistics" or (source == "logits" and not self.work.writes)
        arguments = self._fixed | arguments
        arguments |= {
            "parts": None if parts == 1 else parts,
            "count": programs,
            "TILING": dataclasses.replace(tiling, loops=arguments["span"] != 1),
            "SOURCE": source,
            "OWN_DENOMINATOR": adds_shares and self._settings.own_denominator,
        }
        threads = min(MOST_THREADS, max(THREADS, tiling.rows * tiling.lanes))
        launch, add_up = Launch(stages.softmax_loss, programs, threads, arguments), None
        if parts is None and programs > 1 and self.work.is_reduced:
            add_up = Launch(finish.add_up, 1, MOST_THREADS, arguments)
        return Step(launch, programs, parts, add_up)

    def _from_logits(self, matrices: dict[str, Signature]) -> Step:
        writes = "out" in matrices
        stage: Stage = "fused" if writes or self.work.is_divergence else "measure"
        tiling, pieces, arguments = describe(matrices, stage, self._limits)
        span = math.ceil(self.rows / tiling.rows) * pieces // _ENOUGH_PROGRAMS
        parts = math.ceil(pieces / min(max(span, _SHORTEST_SPAN), _LONGEST_SPAN))
        parts = 1 if self.work.is_divergence else parts
        finishes = parts == 1 and self._settings.shard is None and writes == self.work.writes
        arguments["span"] = math.ceil(pieces / parts)
        return self._step("logits", tiling, None if finishes else parts, arguments)

    @functools.cached_property
    def scan(self) -> Step:
        """Finds the mean's denominator."""
        return self._step("labels", Tiling(1, 8 * MOST_THREADS, 1), None, {})

    @functools.cached_property
    def fused(self) -> Step | None:
        """Takes rows through all stages, unless they are too few and long for that."""
        step = self._from_logits(self._matrices)
        return step if step.parts is None else None

    @functools.cached_property
    def measure(self) -> Step:
        return self._from_logits({k: m for k, m in self._matrices.items() if k in MATRICES[:2]})

    def _merge(self, parts: int, may_finish: bool) -> Step:
        lanes = min(power_of_2(parts), _MERGED)
        left = None if may_finish and parts <= lanes else math.ceil(parts / lanes)
        tiling = Tiling(1, max(1, THREADS // lanes), lanes)
        return self._step("statistics", tiling, left, {"classes": parts})

    @functools.cached_property
    def write(self) -> Step:
        tiling, pieces, arguments = describe(self._matrices, "write", self._limits)
        # Where arithmetic bounds it, a program spreads its start over several pieces.
        work = self.work
        span = 4 if work.is_quick and (work.is_divergence or work.has_softcap) else 1
        arguments["span"] = min(span, pieces)
        return self._step("coefficients", tiling, math.ceil(pieces / span), arguments)


@functools.lru_cache(maxsize=256)
def find_plan(
    device: torch.device, settings: Settings, names: tuple[str, ...], *signatures: Signature | None
) -> Plan:
    """A kernel is loaded for one device, so each has its own plans."""
    return Plan(settings, {k: v for k, v in zip(names, signatures, strict=True) if v is not None})
