"""What a call returns, and where its gradient goes: a new array, or the caller's `out`."""

from typing import Final

import numpy as np

from fused_xent._backends.protocol import Array
from fused_xent._inputs.arrays import is_masked
from fused_xent._inputs.tensors import Data, is_torch, to_numpy

# From this size on, outputs start on a cache line: stores are faster, and JAX needs no copy.
_ALIGN_FROM: Final = 1 << 20


class Result(tuple[Data, Data]):
    """Unpacks to `(loss, grad)`. Each requested extra is an attribute."""

    logsumexp: Data
    entropy: Data
    prediction: Data
    hessian: Data

    @property
    def loss(self) -> Data:
        return self[0]

    @property
    def grad(self) -> Data:
        return self[1]


def empty_like(logits: Array) -> Array:
    """An array of the logits' shape, type and memory order."""
    if (logits.nbytes < _ALIGN_FROM and logits.flags.c_contiguous) or logits.dtype.hasobject:
        return np.empty(logits.shape, logits.dtype)
    order = list(range(logits.ndim))
    steps = zip(logits.shape, logits.strides, strict=True)
    if all(stride or length == 1 for length, stride in steps):  # A broadcast has no memory order.
        order.sort(key=lambda axis: -abs(logits.strides[axis]))
    strides, step = [0] * logits.ndim, logits.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * logits.shape[axis]
    memory = np.empty(logits.nbytes + 63, np.uint8)
    return np.ndarray(logits.shape, logits.dtype, memory, -memory.ctypes.data % 64, strides)


def check_out(out: Data, x: Array, inputs: dict[str, Data]) -> Array:
    """`inputs` are the caller's own arguments: a converted copy would hide an overlap."""
    if not (isinstance(out, np.ndarray) or is_torch(out)) or is_masked(out):
        raise TypeError(f"out must be a writable array, got {type(out).__name__}")
    if not isinstance(out, np.ndarray) and out.is_neg():
        raise ValueError("out must be plain memory, got a tensor with the negative bit set")
    array = to_numpy("out", out)
    if array.shape != x.shape:
        raise ValueError(f"out must have the logits' shape {x.shape}, got {array.shape}")
    if array.dtype.newbyteorder("=") != x.dtype:
        raise TypeError(f"out must have the gradient's type {x.dtype}, got {array.dtype}")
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
