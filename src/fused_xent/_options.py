"""Checks of the scalar options."""

import functools
import numbers
import sys
from collections.abc import Iterable
from typing import Any, Final, Literal, TypeAlias

from fused_xent._problem import MEAN, NONE, SUM, Options
from fused_xent._tensors import on_gpu

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_REDUCTIONS: Final = {"mean": MEAN, "sum": SUM, "none": NONE}
_EXTRAS: Final = ("logsumexp", "entropy", "prediction", "hessian")
_LARGEST: Final = sys.float_info.max
# Beyond these, the kernels' reciprocals and multiples of a scale leave float64.
_SCALE: Final = (1e-300, 1e300, "finite and > 0 (from 1e-300 to 1e300)")
_RANGES: Final = {
    "label_smoothing": (0.0, 1.0, "from 0 to 1"),
    "normalizer": (0.0, _LARGEST, "finite and >= 0"),
    "temperature": _SCALE,
    "softcap": _SCALE,
    "z_loss": (0.0, _LARGEST, "finite and >= 0"),
    "grad_scale": (-_LARGEST, _LARGEST, "finite"),
    "base": (sys.float_info.min, _LARGEST, "finite and > 0"),
}


def _scalar(name: str, value: Any) -> Any:
    """NumPy scalars, and arrays or tensors without axes, as Python numbers."""
    if type(value) in (int, float):  # torch.compile can ask nothing else of a symbolic number
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a constant, got a tensor that requires grad")
    return value.item() if getattr(value, "ndim", None) == 0 else value


def check_number(name: str, value: Any) -> float:
    number = _scalar(name, value)
    if not isinstance(number, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    lowest, highest, wording = _RANGES[name]
    real: Any = number
    if not lowest <= real <= highest:
        raise ValueError(f"{name} must be {wording}, got {number!r:.40}")
    return float(number)


def check_scale(name: str, value: Any) -> Any:
    """A number on a GPU stays there unread, since reading it would stall the device."""
    if type(value) not in (int, float) and on_gpu(value) and value.ndim == 0:
        return value
    return check_number(name, value)


def check_integer(name: str, value: Any) -> int:
    number = _scalar(name, value)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return number


def check_options(*given: Any) -> Options:
    """Takes the arguments of `check_options_anew`. Training repeats them, so results are kept."""
    try:
        return _check_plain_options(*given)
    except TypeError:
        pass
    return check_options_anew(*given)


@functools.lru_cache(typed=True)
def _check_plain_options(*given: Any) -> Options:
    if not all(value is None or type(value) in (int, float, str) for value in given):
        raise TypeError  # a tensor hashes by identity, and its value can change
    return check_options_anew(*given)


def check_options_anew(
    ignore_index: Any,
    label_smoothing: Any,
    reduction: Any,
    normalizer: Any,
    temperature: Any,
    softcap: Any,
    z_loss: Any,
    grad_scale: Any = 1.0,
) -> Options:
    if ignore_index is not None:
        ignore_index = _scalar("ignore_index", ignore_index)
        if isinstance(ignore_index, float) and ignore_index.is_integer():
            ignore_index = int(ignore_index)
        ignore_index = check_integer("ignore_index", ignore_index)
    code = _REDUCTIONS.get(reduction) if isinstance(reduction, str) else None
    if code is None:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if normalizer is not None:
        normalizer = check_scale("normalizer", normalizer)
        if code != MEAN:
            raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    return Options(
        ignore_index,
        code,
        check_number("label_smoothing", label_smoothing),
        normalizer,
        check_number("temperature", temperature),
        None if softcap is None else check_number("softcap", softcap),
        check_number("z_loss", z_loss),
        check_scale("grad_scale", grad_scale),
    )


def check_extras(extras: Any, options: Options) -> tuple[str, ...]:
    if isinstance(extras, str):
        extras = (extras,)
    if not isinstance(extras, Iterable):
        raise TypeError(f"extras must be a sequence of names from {_EXTRAS}, got {extras!r}")
    names = tuple(extras)
    for name in names:
        if name not in _EXTRAS:
            raise ValueError(f"extras must be among {_EXTRAS}, got {name!r}")
    if "hessian" in names and options.softcap is not None:
        raise ValueError(f"extras has 'hessian', so softcap must be None, got {options.softcap}")
    return names
