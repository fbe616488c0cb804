"""Runs the CUDA backend on a GPU if there is one, and its kernels on an emulated one always."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fused_xent
from fused_xent import _backends
from fused_xent._inputs.cuda import Library
from fused_xent._inputs.tensors import to_library_of, view_of_torch

HERE = Path(__file__).parent
CPP = HERE.parents[1] / "cpp"


@pytest.fixture(scope="session")
def emulated_module(tmp_path_factory):
    pybind11 = pytest.importorskip("pybind11")
    path = tmp_path_factory.mktemp("cuda") / "_xent_cuda.so"
    folders = (
        HERE / "emulated",
        CPP,
        CPP / "include",
        pybind11.get_include(),
        sysconfig.get_path("include"),
    )
    sources = CPP / "cuda/evaluate.cu", CPP / "bindings/cuda_module.cpp"
    flags = (
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        *(f"-I{f}" for f in folders),
    )
    subprocess.run(
        [os.environ.get("CXX", "g++"), *flags, "-xc++", *sources, "-o", path], check=True
    )
    spec = importlib.util.spec_from_file_location("fused_xent._xent_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=["gpu", "emulated"])
def device(request, monkeypatch):
    """A torch device. Under emulation, CPU tensors pass for CUDA tensors."""
    torch = pytest.importorskip("torch")
    if request.param == "gpu":
        if not (torch.cuda.is_available() and _backends.has_cuda()):
            pytest.skip("needs a GPU and the CUDA backend")
        return "cuda"
    from fused_xent.torch import _route

    monkeypatch.setitem(
        sys.modules, "fused_xent._xent_cuda", request.getfixturevalue("emulated_module")
    )
    monkeypatch.setattr(_backends, "has_cuda", lambda: True)
    monkeypatch.setattr(_route, "_HAS_CUDA", True)
    monkeypatch.setattr(_route, "on_host", lambda tensor: False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(Library, "place", lambda self: (int("old" in request.param), 0))
    return "cpu"


@pytest.fixture
def xent(device):
    """`fused_softmax_xent` for NumPy arrays, by way of device tensors with the same strides."""
    import torch

    def send(array):
        if not isinstance(array, np.ndarray):
            return array
        host = to_library_of(torch.empty(0), array.copy("K"))
        strides = [abs(step) // array.itemsize for step in array.strides]
        if 0 in strides or array.size == 0:
            return host.to(device)
        offset = array.ctypes.data % 16 // array.itemsize
        size = (
            offset + 1 + sum((n - 1) * step for n, step in zip(array.shape, strides, strict=True))
        )
        return (
            host.new_zeros(size, device=device).as_strided(array.shape, strides, offset).copy_(host)
        )

    def fetch(tensor):
        return view_of_torch(tensor.cpu())[()]

    def call(logits, targets, out=None, **options):
        x = send(logits)
        options = {name: send(value) for name, value in options.items()}
        found = fused_xent.fused_softmax_xent(
            x, send(targets), out=x if out is logits else send(out), **options
        )
        if out is not None:
            out[...] = fetch(found.grad)
        result = fused_xent.Result((fetch(found.loss), fetch(found.grad) if out is None else out))
        vars(result).update({name: fetch(value) for name, value in vars(found).items()})
        return result

    return call
