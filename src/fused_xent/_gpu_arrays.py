"""The little that the CUDA backend needs of torch and CuPy."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from fused_xent._arrays import as_real_array
from fused_xent._problem import Array
from fused_xent._tensors import is_torch, on_gpu, refuse_autograd


class Outline(np.ndarray[Any, Any]):
    """Device memory as an array, for its address, shape, strides and type. Never read it."""

    def __repr__(self) -> str:
        return f"<device array {self.shape} of {self.dtype}>"

    __str__ = __repr__


def _outline(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    interface = {"version": 3, "data": (address or 16, False), "shape": shape, "strides": strides}
    raw = SimpleNamespace(__array_interface__=interface | {"typestr": f"V{dtype.itemsize}"})
    return np.asarray(raw).view(dtype).view(Outline)


class Library:
    """Makes arrays beside the logits, on their device and the current stream."""

    def __init__(self, logits: Any) -> None:
        self._logits, self._is_torch = logits, is_torch(logits)
        self._module = sys.modules["torch" if self._is_torch else "cupy"]

    def place(self) -> tuple[int, int]:
        """The device's number, and its current stream."""
        device = self._logits.device
        if self._is_torch:
            return device.index, self._module.cuda.current_stream(device).cuda_stream
        return device.id, self._module.cuda.get_current_stream(device.id).ptr

    def dtype(self, array: Any) -> np.dtype[Any]:
        return np.dtype(str(array.dtype).removeprefix("torch."))

    def outline(self, array: Any) -> Any:
        if array is None:
            return None
        dtype, shape = self.dtype(array), tuple(array.shape)
        if not self._is_torch:
            return _outline(array.data.ptr, shape, array.strides, dtype)
        return _outline(
            array.data_ptr(), shape, tuple(s * dtype.itemsize for s in array.stride()), dtype
        )

    def holds(self, value: Any) -> bool:
        return (
            on_gpu(value)
            and is_torch(value) == self._is_torch
            and value.device == self._logits.device
        )

    def adopt(self, name: str, value: Any) -> Any:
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
        if self.dtype(value).kind == "c":
            raise TypeError(f"{name} must hold real numbers, got values of type {value.dtype}")
        return value.resolve_neg() if self._is_torch else value

    def dense(self, array: Any, dtype: np.dtype[Any]) -> Any:
        if self._is_torch:
            return array.to(getattr(self._module, dtype.name)).contiguous()
        with self._logits.device:
            return array.astype(dtype, order="C", copy=False)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        if self._is_torch:
            return self._logits.new_empty(shape, dtype=getattr(self._module, dtype.name))
        with self._logits.device:
            return self._module.empty(shape, dtype)

    def empty_like(self, array: Any) -> Any:
        if self._is_torch:
            return self._module.empty_like(array)
        with self._logits.device:
            return self._module.empty_like(array)
