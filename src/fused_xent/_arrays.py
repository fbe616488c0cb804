"""Turns what callers hold into arrays that a backend can read or write."""

import numbers
import sys
from typing import Any, Final, cast

import numpy as np

from fused_xent._problem import BFLOAT16, FLOAT64, LOSS_TYPES, Array
from fused_xent._tensors import is_jax, is_torch, to_numpy

# From this size on, outputs start on a cache line: stores are faster, and JAX needs no copy.
_ALIGN_FROM: Final = 1 << 20


def as_real_array(name: str, value: Any) -> Array:
    """An aligned array of real numbers in native byte order, copied only if need be."""
    if type(value) is not np.ndarray:
        value = _to_array(name, value)
    dtype = value.dtype
    if dtype.kind not in "fiub" and dtype.newbyteorder("=") != BFLOAT16:
        return _from_other_type(name, value)
    if not (dtype.isnative and value.flags.aligned):
        value = value.astype(dtype.newbyteorder("="))
    return value  # type: ignore[no-any-return]


def _is_masked(value: Any) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def _to_array(name: str, value: Any) -> Array:
    if _is_masked(value) or (type(value) in (list, tuple) and any(map(_is_masked, value))):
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


def as_logits(name: str, value: Any) -> Array:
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


def empty_like(logits: Array) -> Array:
    """An array of the logits' shape, type and memory order."""
    if logits.nbytes < _ALIGN_FROM and logits.flags.c_contiguous:
        return np.empty(logits.shape, logits.dtype)
    order = list(range(logits.ndim))
    steps = zip(logits.shape, logits.strides, strict=True)
    if all(stride or length == 1 for length, stride in steps):  # a broadcast has no memory order
        order.sort(key=lambda axis: -abs(logits.strides[axis]))
    strides, step = [0] * logits.ndim, logits.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * logits.shape[axis]
    memory = np.empty(logits.nbytes + 63, np.uint8)
    return np.ndarray(logits.shape, logits.dtype, memory, -memory.ctypes.data % 64, strides)


def check_out(out: Any, logits: Array, inputs: dict[str, Any]) -> Array:
    """`inputs` are the caller's own arguments: a converted copy would hide an overlap."""
    if not (isinstance(out, np.ndarray) or is_torch(out)) or _is_masked(out):
        raise TypeError(f"out must be a writable array, got {type(out).__name__}")
    if is_torch(out) and cast(Any, out).is_neg():
        raise ValueError("out must be plain memory, got a tensor with the negative bit set")
    array = to_numpy("out", out)
    if array.shape != logits.shape:
        raise ValueError(f"out must have the logits' shape {logits.shape}, got {array.shape}")
    if array.dtype.newbyteorder("=") != logits.dtype:
        raise TypeError(f"out must have the gradient's type {logits.dtype}, got {array.dtype}")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(f"out must not overlap itself, got strides {array.strides}")
    if not array.flags.writeable:
        raise ValueError("out must be writable, got a read-only array")
    for name, given in inputs.items():
        if given is None or isinstance(given, list | tuple):
            continue
        other = to_numpy(name, given)
        if np.shares_memory(array, other) and not (name == "logits" and _same_view(array, other)):
            raise ValueError(
                f"out overlaps {name}: it must be the logits, or apart from all inputs"
            )
    return array


def _overlaps_itself(array: Array) -> bool:
    # Two elements that meet can be shifted until one is at 0 on the first axis where they differ.
    parts = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(part[:1], part[1:]) for part in parts)


def _same_view(a: Array, b: Array) -> bool:
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return a is b or (
        (a.ctypes.data, a.shape, a.dtype) == (b.ctypes.data, b.shape, b.dtype)
        and all(length == 1 or left == right for length, left, right in steps)
    )
