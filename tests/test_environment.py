"""Backends, instruction sets, the floating-point mode and memory."""

import contextlib
import ctypes
import platform
import sys

import numpy as np
import pytest

import fused_xent
from support import ENGINES, assert_same_bits, batch, run_python

CALL = "fused_xent.fused_softmax_xent([[0.0, 0.0]], [0])"


def test_show_config(capsys):
    fused_xent.show_config()
    shown = capsys.readouterr().out
    for part in fused_xent.__version__, "cpp, numba, numpy", "default backend: cpp", "threads":
        assert part in shown


def test_a_call_imports_neither_numba_nor_a_framework():
    done = run_python(f"""
        import sys, fused_xent
        {CALL}
        assert not {{"numba", "torch", "jax", "sklearn", "scipy"}} & set(sys.modules)
    """)
    assert done.returncode == 0, done.stderr


def test_without_the_extension_numba_runs_and_warns_once():
    done = run_python(f"""
        import sys, warnings
        sys.modules["fused_xent._xent_core"] = None
        import fused_xent
        warnings.simplefilter("always")
        print({CALL}.loss, {CALL}.loss)
        fused_xent.show_config()
        fused_xent.softmax([0.0], backend="cpp")
    """)
    assert done.stdout.count("0.693147") == 2
    assert "default backend: numba" in done.stdout
    assert done.stderr.count("runs on Numba, which is slower, because the C++ extension") == 1
    assert "ValueError: backend must be None or one of ['numba', 'numpy']" in done.stderr


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon", "portable", "sse9"])
def test_choosing_an_instruction_set(name):
    done = run_python("import fused_xent; fused_xent.show_config()", FUSED_XENT_ISA=name)
    if name in ENGINES:
        assert f"instruction set: {name}" in done.stdout
    else:
        assert f"FUSED_XENT_ISA: instruction set '{name}' is not one" in done.stderr


@contextlib.contextmanager
def flushing_and_rounding_down_on_windows():
    control, bits, mask = ctypes.CDLL("ucrtbase")._controlfp, 0x1000100, 0x3000300
    saved = control(0, 0)
    control(bits, mask)
    try:
        yield lambda: control(0, 0) & mask == bits
    finally:
        control(saved, mask)


@contextlib.contextmanager
def flushing_and_rounding_down_on_linux():
    """Sets the bits in glibc's fenv_t, and yields a check that they are still set."""
    word, bits = {"x86_64": (7, 0xA040), "aarch64": (0, 0x1800000)}[platform.machine()]
    libc = ctypes.CDLL(None)

    def current():
        state = (ctypes.c_uint32 * 16)()
        libc.fegetenv(state)
        return state

    saved, changed = current(), current()
    changed[word] |= bits
    libc.fesetenv(changed)
    try:
        yield lambda: current()[word] & bits == bits
    finally:
        libc.fesetenv(saved)


ODD_MODES = {
    "linux": flushing_and_rounding_down_on_linux,
    "win32": flushing_and_rounding_down_on_windows,
}


@pytest.mark.skipif(sys.platform not in ODD_MODES, reason="cannot set the mode here")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(50, 7), (300, 3000)])
def test_the_callers_float_mode_is_ignored_and_kept(xent, dtype, shape):
    logits, labels = batch(*shape, dtype, spread=30)
    options = {
        "label_smoothing": 0.1,
        "temperature": 0.7,
        "sample_weight": np.linspace(1, 2, shape[0]),
    }
    want = xent(logits, labels, **options)
    with ODD_MODES[sys.platform]() as still_set:
        got = xent(logits, labels, **options)
        assert still_set()
    assert_same_bits(got.loss, want.loss)
    assert_same_bits(got.grad, want.grad)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["cpp", "numba"])
def test_nothing_of_the_logits_size_is_allocated_beside_the_gradient(name):
    done = run_python(f"""
        import numpy as np, fused_xent
        fused_xent.set_num_threads(2)
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        fused_xent.cross_entropy([[0.0]], [0], backend={name!r})
        x = np.ones((8, 257, 30000), "float16")
        sliced, labels = x[:, :-1], np.zeros((8, 256), int)
        before = peak()
        fused_xent.cross_entropy(sliced, labels, backend={name!r}, softcap=3.0)
        fused_xent.cross_entropy(x.T, np.zeros((30000, 8), int), axis=1, backend={name!r})
        fused_xent.cross_entropy(x, x, backend={name!r})
        fused_xent.fused_softmax_xent(sliced, labels, out=sliced, backend={name!r})
        assert peak() - before < 0.1 * x.nbytes
        fused_xent.fused_softmax_xent(sliced, labels, backend={name!r})
        assert peak() - before < 1.1 * x.nbytes
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_the_short_way_for_dense_arrays_gives_the_same_bits(axis, reduction, soft):
    logits, rng = batch(20, 7)[0].reshape(4, 5, 7), np.random.default_rng(0)
    rows, classes = np.delete(logits.shape, axis), logits.shape[axis]
    targets = rng.random(logits.shape) if soft else rng.integers(classes, size=rows)
    options = {"axis": axis, "reduction": reduction, "sample_weight": rng.random(rows)}
    weight = rng.random(classes, np.float32)
    dense, converted = (
        fused_xent.fused_softmax_xent(logits, targets, weight=given, **options)
        for given in (weight, weight.tolist())
    )
    assert_same_bits(dense.loss, converted.loss)
    assert_same_bits(dense.grad, converted.grad)
