"""The little that the CUDA backend needs of torch and CuPy."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from fused_xent._backends.protocol import Array, DType
from fused_xent._inputs.arrays import as_real_array
from fused_xent._inputs.tensors import Data, is_torch, numpy_type, on_gpu, refuse_autograd


class Outline(np.ndarray[Any, Any]):
    """Device memory as an array, for its address, shape, strides and type. Never read it."""

    def __repr__(self) -> str:
        return f"<device array {self.shape} of {self.dtype}>"

    __str__ = __repr__


class Library:
    """Makes arrays beside the logits, on their device and the current stream."""

    def __init__(self, logits: Data) -> None:
        self._logits, self._is_torch = logits, is_torch(logits)
        self._module = sys.modules["torch" if self._is_torch else "cupy"]

    def place(self) -> tuple[int, int]:
        """The device's number, and its current stream."""
        device = self._logits.device
        if self._is_torch:
            return device.index, self._module.cuda.current_stream(device).cuda_stream
        return device.id, self._module.cuda.get_current_stream(device.id).ptr

    def outline(self, array: Data) -> Array:
        """It keeps `array` alive."""
        dtype = numpy_type(array.dtype)
        address = array.data_ptr() if self._is_torch else array.data.ptr
        steps = (
            tuple(s * dtype.itemsize for s in array.stride()) if self._is_torch else array.strides
        )
        interface = {"version": 3, "data": (address or 16, False), "typestr": f"V{dtype.itemsize}"}
        interface |= {"shape": tuple(array.shape), "strides": steps}
        raw = SimpleNamespace(__array_interface__=interface, owner=array)
        return np.asarray(raw).view(dtype).view(Outline)

    def holds(self, value: Data) -> bool:
        return (
            on_gpu(value)
            and is_torch(value) == self._is_torch
            and value.device == self._logits.device
        )

    def adopt(self, name: str, value: Data) -> Data:
        """`value` on the logits' device. Host data is copied there."""
        refuse_autograd(name, value)
        if not on_gpu(value):
            host = as_real_array(name, value)
            host = host.astype(
                np.float32 if host.dtype.name == "bfloat16" else host.dtype, order="C"
            )
            if self._is_torch:
                return self._module.as_tensor(host, device=self._logits.device)
            with self._logits.device:
                return self._module.asarray(host)
        if not self.holds(value):
            raise ValueError(
                f"{name} must be of the logits' library and on {self._logits.device}, "
                f"got a {type(value).__name__} on {value.device}"
            )
        if numpy_type(value.dtype).kind == "c":
            raise TypeError(f"{name} must hold real numbers, got values of type {value.dtype}")
        return value.resolve_neg() if self._is_torch else value

    def dense(self, array: Data, dtype: DType) -> Data:
        if self._is_torch:
            return array.to(getattr(self._module, dtype.name)).contiguous()
        with self._logits.device:
            return array.astype(dtype, order="C", copy=False)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Data:
        if self._is_torch:
            return self._logits.new_empty(shape, dtype=getattr(self._module, dtype.name))
        with self._logits.device:
            return self._module.empty(shape, dtype)

    def empty_like(self, array: Data) -> Data:
        if self._is_torch:
            return self._module.empty_like(array)
        with self._logits.device:
            return self._module.empty_like(array)
