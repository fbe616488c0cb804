"""Finds the array calls that run on a GPU. Torch is imported at the first of them."""

import importlib.util
from types import ModuleType

from fused_xent._backends import has_triton
from fused_xent._inputs.tensors import Data, on_gpu


def is_needed(array: Data, backend: str | None) -> bool:
    return backend == "triton" or on_gpu(array)


def calls(backend: str | None) -> ModuleType:
    """The module that has those calls."""
    if backend not in (None, "triton"):
        raise ValueError(f"backend must be None or 'triton' for arrays on a GPU, got {backend!r}")
    if importlib.util.find_spec("torch") is None:
        raise ValueError("arrays on a GPU and backend='triton' need torch, which is not installed")
    if backend == "triton" and not has_triton():
        raise ValueError("backend='triton' needs Triton, which is not installed")
    from fused_xent._gpu import arrays

    return arrays
