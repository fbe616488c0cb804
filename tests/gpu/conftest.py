"""Runs the Triton kernels on a GPU if there is one, and else in Triton's interpreter."""

import contextlib
import itertools
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import fused_xent
from fused_xent._inputs.tensors import to_library_of, view_of_torch
from support import BFLOAT16

HAS_GPU = os.environ.get("TRITON_INTERPRET") != "1"
_TORCHS_OWN_WARNINGS = [
    "`torch.jit.script_method` is deprecated",
    "Synchronization debug mode is a prototype",
    "TensorFloat32 tensor cores for float32 matrix multiplication available",
    "The CUDA Graph is empty",
]


def pytest_collection_modifyitems(config, items):
    """These are not skips, which `--no-skips` would take for a missing package."""

    def is_left_out(item):
        if HAS_GPU or not item.path.is_relative_to(Path(__file__).parent):
            return False
        is_slow = _is_slow_to_interpret(item) and not config.getoption("--interpret-all")
        return is_slow or item.get_closest_marker("hardware")

    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            for message in _TORCHS_OWN_WARNINGS:
                item.add_marker(pytest.mark.filterwarnings(f"ignore:{message}"))
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = itertools.filterfalse(is_left_out, items)


def _is_slow_to_interpret(item):
    """Each tile takes tens of milliseconds, so the long rows' edges are tried in one type."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if item.cls is None:
        return "halves" in item.name
    return given["width"] == 17 or (
        given["width"] > 1000 and given.get("dtype") not in (None, BFLOAT16)
    )


@pytest.fixture
def device(monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    if HAS_GPU:
        yield "cuda"
        return
    from triton.language import standard
    from triton.runtime import interpreter

    # The interpreter patches the language again for each inner function, which doubles its time.
    standard_library = interpreter._patch_lang(standard.zeros.fn)
    inner = interpreter.InterpretedFunction
    monkeypatch.setattr(inner, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        yield "cpu"
    standard_library.restore()


@pytest.fixture(params=["triton", "operations"])
def accelerator(request, device, monkeypatch):
    """A device for the torch adapter, with Triton or without. CPU tensors can pass for its own."""
    import torch._dynamo  # It notes the attributes of tensors, and must see the real ones.

    from fused_xent.torch._kernels.self_check import CROSS_ENTROPY, DIVERGENCE

    if request.param == "operations" or not HAS_GPU:
        for check in CROSS_ENTROPY, DIVERGENCE:
            monkeypatch.setattr(check, "passes", lambda _: request.param == "triton")
    if not HAS_GPU:
        # The numbers that a compiled call packs are on the CPU on any device.
        is_number = property(lambda t: t.ndim == 0 and t.dtype == torch.float64)
        monkeypatch.setattr(torch.Tensor, "is_cpu", is_number, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
        monkeypatch.setattr(torch.cuda, "device_of", lambda _: contextlib.nullcontext())
    return device


@pytest.fixture(params=range(5))
def share(request):
    """A slice of the seeds. On a GPU most random problems compile, so workers must share them."""
    return slice(request.param, None, 5)


@pytest.fixture
def xent(device):
    return by_way_of(device, fused_xent.fused_softmax_xent)


@pytest.fixture
def diverge(device):
    call = by_way_of(device, fused_xent.fused_softmax_divergence)
    return lambda logits, teacher_logits, **options: call(logits, teacher_logits, **options)


def by_way_of(device, function):
    """The function for NumPy arrays, by way of device tensors with the same strides."""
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
        found = function(
            x, send(targets), out=x if out is logits else send(out), **options, backend="triton"
        )
        if out is not None:
            out[...] = fetch(found.grad)
        result = fused_xent.Result((fetch(found.loss), fetch(found.grad) if out is None else out))
        vars(result).update({name: fetch(value) for name, value in vars(found).items()})
        return result

    return call
