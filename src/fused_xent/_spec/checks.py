"""Checks of scalar options."""

import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple, TypeVar, cast

T = TypeVar("T")


class Range(NamedTuple):
    lowest: float
    highest: float
    wording: str


FRACTION: Final = Range(0.0, 1.0, "from 0 to 1")
FINITE: Final = Range(-sys.float_info.max, sys.float_info.max, "finite")
NOT_NEGATIVE: Final = Range(0.0, sys.float_info.max, "finite and >= 0")
# Beyond these, the kernels' reciprocals and multiples of a scale leave float64.
SCALE: Final = Range(1e-300, 1e300, "finite and > 0 (from 1e-300 to 1e300)")


def as_scalar(name: str, value: object) -> object:
    """NumPy scalars, and arrays or tensors without axes, as Python numbers."""
    if type(value) in (int, float):  # torch.compile can ask nothing else of a symbolic number.
        return value
    check_constant(name, value)
    is_scalar = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
    return value.item() if is_scalar else value  # type: ignore[attr-defined]


def check_constant(name: str, value: object) -> None:
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a constant, got a tensor that requires grad")


def check_number(name: str, value: object, allowed: Range) -> float:
    number = cast(float, as_scalar(name, value))
    if not isinstance(number, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not allowed.lowest <= number <= allowed.highest:
        raise ValueError(f"{name} must be {allowed.wording}, got {number!r:.40}")
    return float(number)


def check_integer(name: str, value: object) -> int:
    number = as_scalar(name, value)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return number


_PLAIN_TYPES = frozenset({type(None), int, float, str})


def are_plain(values: Iterable[object]) -> bool:
    """Whether a cache can go by them. A tensor hashes by identity, and its value can change."""
    return _PLAIN_TYPES.issuperset(map(type, values))


def cached(make: Callable[..., T]) -> Callable[..., T]:
    """Training repeats its options, and checking them anew costs as much as a small batch."""

    # This is no `lru_cache`, because torch.compile warns about each one that it traces.
    made: dict[tuple[object, ...], T] = {}

    def lookup(*given: object) -> T:
        types = tuple(map(type, given))
        if not _PLAIN_TYPES.issuperset(types):
            return make(*given)
        value = made.get((given, types))
        if value is None:
            if len(made) >= 128:
                made.clear()
            value = made[given, types] = make(*given)
        return value

    return lookup
