"""Tensors of torch and JAX as NumPy arrays and back, without copies or importing either."""

import ctypes
import mmap
import sys
from typing import Any

import numpy as np

from fused_xent._problem import BFLOAT16, Array


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def on_gpu(value: Any) -> bool:
    """Whether this is a CUDA tensor of torch, or a CuPy array."""
    cupy = sys.modules.get("cupy")
    return (
        value.is_cuda if is_torch(value) else cupy is not None and isinstance(value, cupy.ndarray)
    )


def refuse_autograd(name: str, value: Any) -> None:
    if is_torch(value) and value.requires_grad:
        raise ValueError(
            f"{name} requires grad, and this call is not recorded by autograd: pass "
            f"{name}.detach(), or differentiate with fused_xent.torch.cross_entropy"
        )


def view_of_torch(tensor: Any) -> Any:
    """The memory of a CPU tensor as an array, whether or not it requires grad."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.resolve_neg().view(torch.int16).numpy().view(BFLOAT16)
    # Forcing costs as much again, so it is kept for the cases that need it.
    return tensor.numpy(force=torch.is_grad_enabled() or tensor.is_neg())


def to_numpy(name: str, value: Any) -> Array:
    if not value.is_cpu if is_torch(value) else on_gpu(value):
        raise TypeError(f"{name} must be on the CPU for this call, got an array on {value.device}")
    refuse_autograd(name, value)
    if is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} must be data, got a JAX tracer: use fused_xent.jax")
    try:
        return np.asarray(view_of_torch(value) if is_torch(value) else value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a dense array of real numbers: {error}") from None


def like(model: Any, result: Any) -> Any:
    """A NumPy result in the library of `model`."""
    if type(model) is np.ndarray or not isinstance(result, np.ndarray | np.generic):
        return result
    if is_torch(model):
        torch, array = sys.modules["torch"], np.asarray(result)
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return sys.modules["jax"].device_put(result) if is_jax(model) else result


def mark_written(out: Any) -> None:
    if is_torch(out):
        sys.modules["torch"].autograd.graph.increment_version(out)


def prefer_huge_pages(fresh: Array) -> None:
    """Do for a framework's new dense buffer what NumPy does for its own.

    Faulting in small pages costs several times as much as the kernel.
    """
    if sys.platform == "linux" and fresh.nbytes >= 1 << 22:
        skipped = -fresh.ctypes.data % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.ctypes.data + skipped), fresh.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
