"""Turns what callers hold into arrays that a backend can read."""

import numbers
import sys

import numpy as np

from fused_xent._backends.protocol import BFLOAT16, FLOAT64, LOSS_TYPES, Array
from fused_xent._inputs.tensors import Data, is_jax, is_torch, to_numpy


def as_real_array(name: str, value: Data) -> Array:
    """An aligned array of real numbers in native byte order, copied only if need be."""
    if type(value) is not np.ndarray:
        value = _to_array(name, value)
    dtype = value.dtype
    if dtype.kind not in "fiub" and dtype.newbyteorder("=") != BFLOAT16:
        return _from_other_type(name, value)
    if not (dtype.isnative and value.flags.aligned):
        value = value.astype(dtype.newbyteorder("="))
    return value  # type: ignore[no-any-return]


def is_masked(value: Data) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def _to_array(name: str, value: Data) -> Array:
    if is_masked(value) or (type(value) in (list, tuple) and any(map(is_masked, value))):
        raise TypeError(
            f"{name} must be a plain array, got a masked array: fill the masked entries, "
            "logits with -inf and labels with ignore_index"
        )
    return to_numpy(name, value)


def _from_other_type(name: str, array: Array) -> Array:
    if array.dtype.type.__module__ == "ml_dtypes" and np.can_cast(array.dtype, np.float32):
        return array.astype(np.int32 if "int" in array.dtype.name else np.float32)
    # Data frames with mixed or nullable columns arrive as arrays of Python numbers.
    if array.dtype.kind != "O":
        kind = "text" if array.dtype.kind in "UST" else "values"
        raise TypeError(f"{name} must hold real numbers, got {kind} of type {array.dtype}")
    for item in array.flat:
        if not isinstance(item, numbers.Real | np.bool_) or (
            isinstance(item, int) and abs(item) > sys.float_info.max
        ):
            raise TypeError(f"{name} must hold real numbers that fit float64, got {item!r:.80}")
    whole = all(
        isinstance(item, numbers.Integral) and abs(int(item)) < 2**63 for item in array.flat
    )
    return array.astype(np.int64 if whole else np.float64)


def as_logits(name: str, value: Data) -> Array:
    if type(value) is np.ndarray and value.dtype in LOSS_TYPES and value.flags.aligned:
        return value
    array = as_real_array(name, value)
    if array.dtype in LOSS_TYPES and (
        isinstance(value, np.ndarray) or is_torch(value) or is_jax(value)
    ):
        return array
    if array.dtype.kind == "f" and array.dtype not in LOSS_TYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype}")
    return array.astype(FLOAT64, copy=False)
