"""Hands array calls on a GPU to the torch adapter, which owns memory, streams and Triton there."""

import importlib
import importlib.util
from types import ModuleType

from fused_xent._inputs.tensors import Data, on_gpu


def serves(array: Data, backend: str | None) -> bool:
    return backend == "triton" or on_gpu(array)


def calls(backend: str | None) -> ModuleType:
    """The module that has those calls."""
    if backend not in (None, "triton"):
        raise ValueError(f"backend must be None or 'triton' for arrays on a GPU, got {backend!r}")
    if importlib.util.find_spec("torch") is None:
        raise ValueError("arrays on a GPU and backend='triton' need torch, which is not installed")
    return importlib.import_module("fused_xent.torch._arrays")
