"""Tensors of torch and JAX as NumPy arrays and back, without copies or importing either."""

import functools
import sys
from types import SimpleNamespace
from typing import Any, Final, TypeAlias

import numpy as np

from fused_xent._backends.protocol import BFLOAT16, Array, DType

# An array, a tensor, a data frame or nested lists, as a caller holds it or gets it back.
Data: TypeAlias = Any

# DLPack's device types for the CPU, and for its memory when CUDA or ROCm has pinned it.
_HOST_MEMORY: Final = (1, 3, 11)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def on_gpu(value: Data) -> bool:
    """Whether this is an array of any library that is not in the host's memory."""
    if isinstance(value, np.ndarray):
        return False
    if is_torch(value):
        return not value.is_cpu
    if is_jax(value):  # One that is spread over several devices has no DLPack device.
        is_data = not isinstance(value, sys.modules["jax"].core.Tracer)
        return is_data and any(device.platform != "cpu" for device in value.devices())
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_MEMORY


def refuse_autograd(name: str, value: Data) -> None:
    if is_torch(value) and value.requires_grad:
        raise ValueError(
            f"{name} requires grad, and this call is not recorded by autograd: pass "
            f"{name}.detach(), or differentiate with fused_xent.torch.cross_entropy"
        )


@functools.cache
def numpy_type(dtype: object) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def view_of_torch(tensor: Data) -> Array:
    """A tensor's memory as an array, which keeps the tensor alive.

    `Tensor.numpy` would leave its storage unresizable. NumPy's DLPack has no bfloat16, and in
    version 2.0 no writing.
    """
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    dtype, address = numpy_type(tensor.dtype), tensor.data_ptr()
    if address == tensor.storage_offset() * dtype.itemsize:
        if tensor.numel():
            raise RuntimeError("the tensor has no memory of its own, or its storage was freed")
        return np.empty(tensor.shape, dtype)
    size = dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"V{size}",
        "shape": tensor.shape,
        "strides": None if tensor.is_contiguous() else tuple(s * size for s in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def to_numpy(name: str, value: Data) -> Array:
    if on_gpu(value):
        raise TypeError(f"{name} must be on the CPU here, got an array on {value.device}")
    refuse_autograd(name, value)
    if is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} must be data, got a JAX tracer: use fused_xent.jax")
    try:
        return view_of_torch(value) if is_torch(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a dense array of real numbers: {error}") from None


def to_library_of(model: Data, result: Data) -> Data:
    """A NumPy result as an array of the library that `model` belongs to."""
    if type(model) is np.ndarray or not isinstance(result, np.ndarray | np.generic):
        return result
    if is_torch(model):
        torch, array = sys.modules["torch"], np.asarray(result)
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return sys.modules["jax"].device_put(result) if is_jax(model) else result


def mark_written(out: Data) -> None:
    if is_torch(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
