"""The launches of a cross-entropy. They follow from outlines alone, so calls can share them."""

import dataclasses
import functools
import math
from typing import Final, NamedTuple

import torch
import triton.language as tl

from fused_xent._backends.protocol import Shard
from fused_xent._backends.triton import finish, stages
from fused_xent._backends.triton.geometry import (
    KNOBS,
    MATRICES,
    NO_MATRICES,
    THREADS,
    Arguments,
    Outline,
    Tiling,
    describe,
    power_of_2,
)
from fused_xent._backends.triton.launch import HIGH_BITS, Launch, unit_arguments
from fused_xent._spec.cross_entropy import CrossEntropy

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

    dtype: tl.dtype
    mass_type: tl.dtype
    is_quick: bool
    has_labels: bool
    has_softcap: bool
    has_mass: bool  # from probabilities or smoothing
    has_even_mass: bool  # the same on every class
    has_entropy: bool
    is_reduced: bool
    form: str

    @property
    def fields(self) -> int:
        """How many of the statistics are in use."""
        return 8 if self.has_mass else 5 if self.has_entropy else 4


class Settings(NamedTuple):
    """What a call asks for, beside its tensors."""

    loss: CrossEntropy
    per_row: bool
    own_denominator: bool = False
    keeps: bool = False  # whether to return what a later write stage needs
    ignore_index: int | None = None
    shard: Shard | None = None
    form: str = "loss"  # or "softmax", "log_softmax" or "logsumexp"
    extras: tuple[str, ...] = ()


class Step(NamedTuple):
    launch: Launch
    parts: int  # that it leaves of each row, or 0 if it finishes the rows
    programs: int
    add_up: Launch | None


def _option_arguments(loss: CrossEntropy, all_classes: int) -> Arguments:
    mantissa, exponent = math.frexp(loss.focal_gamma)
    gamma_high = math.ldexp(math.floor(mantissa * 2**HIGH_BITS), exponent - HIGH_BITS)
    return {
        **unit_arguments(loss.temperature),
        **unit_arguments((loss.softcap or 1) / 2, "cap_"),
        "inverse_temperature": 1 / loss.temperature,
        "cap": loss.softcap or 1.0,
        "keep": 1 - loss.label_smoothing,
        "share": loss.label_smoothing / all_classes,
        "z_loss": loss.z_loss,
        "gamma_high": gamma_high,
        "gamma_low": loss.focal_gamma - gamma_high,
    }


class Plan:
    def __init__(self, settings: Settings, outlines: dict[str, Outline]) -> None:
        self._settings, loss, logits = settings, settings.loss, outlines["logits"]
        self._matrices = {name: outlines[name] for name in MATRICES if name in outlines}
        self.rows, weight = math.prod(logits.shape[:-1]), outlines.get("weight")
        has_mass = "other" in outlines or loss.label_smoothing != 0
        # Weights cannot be looked at, so those in float64 are taken to need it.
        types = [t.dtype for t in (logits, weight if has_mass else None) if t is not None]
        is_narrow = loss.suits_float32() and torch.float64 not in types
        # A class weight can have any size, so with one the masses are float64.
        self.mass_type = torch.float32 if is_narrow and weight is None else torch.float64
        self.work = Work(
            dtype=tl.float32 if is_narrow else tl.float64,
            mass_type=tl.float32 if self.mass_type == torch.float32 else tl.float64,
            is_quick=is_narrow and logits.dtype.itemsize == 2,
            has_labels="labels" in outlines,
            has_softcap=loss.softcap is not None,
            has_mass=has_mass,
            has_even_mass=has_mass and weight is None and "other" not in outlines,
            has_entropy="entropy" in settings.extras,
            is_reduced=not settings.per_row,
            form=settings.form,
        )
        # A thread's loads are all in flight at once. More than this would not fit its registers.
        is_heavy = has_mass and not self.work.has_even_mass
        self._per_thread = 32 // (2 if is_heavy else 1) // (1 if is_narrow else 2)
        self.merge = functools.cache(self._merge)
        first_class, all_classes = settings.shard or Shard(0, logits.shape[-1])
        self._known: Arguments = {
            **NO_MATRICES,
            **_option_arguments(loss, all_classes),
            **dict.fromkeys(["classes", "pieces", "parts", "span"], 1),
            **dict.fromkeys(["divisor", "gradient_scale"], 1.0),
            "rows": self.rows,
            "first_class": first_class,
            "all_classes": all_classes,
            "ignore_index": settings.ignore_index,
            "WORK": self.work,
        }

    def _step(
        self,
        source: str,
        tiling: Tiling,
        parts: int,
        arguments: Arguments,
        own_denominator: bool = False,
    ) -> Step:
        """`parts` is 0 for a step that finishes the rows."""
        programs = math.ceil(self.rows / tiling.rows) * parts or int(not parts) * max(
            1, math.ceil(self.rows / tiling.rows)
        )
        arguments = (
            self._known | arguments | {"parts": parts or 1, "TILING": tiling, "SOURCE": source}
        )
        arguments |= {"OWN_DENOMINATOR": own_denominator, "count": programs}
        threads = min(1024, max(THREADS, tiling.rows * tiling.lanes))
        launch = Launch(stages.cross_entropy, programs, threads, arguments)
        adds_up = not parts and programs > 1 and self.work.is_reduced
        return Step(
            launch, parts, programs, Launch(finish.add_up, 1, 512, arguments) if adds_up else None
        )

    @functools.cached_property
    def scan(self) -> Step:
        """Finds the mean's denominator."""
        return self._step("labels", Tiling(1, 8192, 1), 0, {})

    def _from_logits(self, matrices: dict[str, Outline], may_finish: bool) -> Step:
        tiling, groups, pieces, arguments = describe(
            matrices, self._per_thread, "out" not in matrices
        )
        span = min(max(groups * pieces // _ENOUGH_PROGRAMS, _SHORTEST_SPAN), _LONGEST_SPAN)
        parts = math.ceil(pieces / span)
        arguments |= {"pieces": pieces, "span": math.ceil(pieces / parts)}
        tiling = dataclasses.replace(tiling, loops=pieces > 1)
        finishes = may_finish and parts == 1
        own = finishes and self._settings.own_denominator and "out" not in matrices
        return self._step("logits", tiling, 0 if finishes else parts, arguments, own)

    @functools.cached_property
    def fused(self) -> Step | None:
        """Takes rows through all stages, unless they are too few and long for that."""
        step = self._from_logits(self._matrices, self._settings.shard is None)
        return None if step.parts else step

    @functools.cached_property
    def measure(self) -> Step:
        inputs = {k: m for k, m in self._matrices.items() if k in ("logits", "other")}
        return self._from_logits(inputs, self._settings.shard is None)

    def _merge(self, parts: int, may_finish: bool) -> Step:
        lanes = min(power_of_2(parts), _MERGED)
        finishes = may_finish and parts <= lanes
        tiling, left = Tiling(1, max(1, THREADS // lanes), lanes), math.ceil(parts / lanes)
        own = finishes and self._settings.own_denominator
        return self._step("statistics", tiling, 0 if finishes else left, {"classes": parts}, own)

    @functools.cached_property
    def write(self) -> Step:
        tiling, _, pieces, arguments = describe(self._matrices, self._per_thread, True)
        span = KNOBS["once_span"]
        tiling = dataclasses.replace(tiling, loops=span > 1)
        return self._step(
            "coefficients",
            tiling,
            math.ceil(pieces / span),
            arguments | {"pieces": pieces, "span": span},
        )


@functools.lru_cache(maxsize=256)
def find_plan(
    device: torch.device, settings: Settings, names: tuple[str, ...], *outlines: Outline | None
) -> Plan:
    """A kernel is loaded for one device, so each has its own plans."""
    return Plan(settings, {k: v for k, v in zip(names, outlines, strict=True) if v is not None})
