"""Any library's arrays as tensors on one device, and results in that library."""

import sys

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fused_xent._backends.protocol import Array
from fused_xent._inputs.arrays import as_logits, as_real_array
from fused_xent._inputs.tensors import (
    Data,
    is_jax,
    numpy_type,
    on_gpu,
    refuse_autograd,
    to_library_of,
    view_of_torch,
)
from fused_xent.torch._arguments import read_reals


def is_reversed(value: Data) -> bool:
    """Torch has no negative strides."""
    return min(getattr(value, "strides", None) or (0,)) < 0


def as_tensor(name: str, value: Data, device: torch.device | None = None) -> Tensor:
    """Host data is copied to the `device`. Without one, these are the logits."""
    refuse_autograd(name, value)
    if isinstance(value, Tensor):
        tensor = value.detach().resolve_neg()
    elif on_gpu(value):
        tensor = from_dlpack(value.copy() if is_reversed(value) else value)
    else:
        host = (as_logits if device is None else as_real_array)(name, value)
        is_shared = host.flags.writeable and not is_reversed(host)
        tensor = to_library_of(torch.empty(0), host if is_shared else host.copy("K"))
    tensor = read_reals(name, tensor)
    if device is None:
        return tensor if tensor.is_floating_point() else tensor.double()
    if on_gpu(value) and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, as the logits are, got {tensor.device}")
    return tensor.to(device)


def in_library_of(model: Data, tensor: Tensor) -> Data:
    if isinstance(model, Tensor):
        return tensor
    if not on_gpu(model):
        return to_library_of(model, view_of_torch(tensor)[()])
    if is_jax(model):
        return sys.modules["jax"].numpy.from_dlpack(tensor)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(tensor)
    return sys.modules[type(model).__module__.partition(".")[0]].from_dlpack(tensor)


class _DeviceMemory(np.ndarray):
    """Device memory as an array, for its address, shape, strides and type. Never read it."""

    def __repr__(self) -> str:
        return f"<device array {self.shape} of {self.dtype}>"

    __str__ = __repr__


def memory_of(tensor: Tensor) -> Array:
    """What the checks of `out` look at."""
    if not tensor.numel():
        return np.empty(tensor.shape, numpy_type(tensor.dtype))
    return view_of_torch(tensor).view(_DeviceMemory)
