"""What becomes of a whole program that holds the loss: sharded, cached, exported and stored."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import run_python

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

import jax.numpy as jnp
from jax import export

import fused_xent
import fused_xent.jax as ours
from fused_xent.jax import _custom_call

ROOT = Path(__file__).parents[3]
NAMES = ["softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels"]
STEP = """
import jax, jax.numpy as jnp
from fused_xent.jax import softmax_cross_entropy_with_integer_labels as loss
step = jax.jit(jax.value_and_grad(lambda x, y: loss(x, y).sum()))
x, y = jnp.zeros((2, 4096)), jnp.arange(2)
"""


def run(code, **environment):
    done = run_python(code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def step(module, name):
    return jax.jit(jax.value_and_grad(lambda x, y: getattr(module, name)(x, y).mean()))


def test_our_structs_are_those_of_jaxlib():
    folders = [f"-I{folder}" for folder in (ROOT / "cpp", jax.ffi.include_dir())]
    source = ROOT / "tests/cpp/xla_abi_check.cpp"
    subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", *folders, source], check=True
    )


def test_the_cpu_runs_the_core_and_no_python():
    text = step(ours, NAMES[1]).lower(jnp.zeros((2, 4096)), jnp.arange(2)).as_text()
    assert _custom_call._TARGET in text
    assert "callback" not in text


def test_the_core_takes_every_option_and_one_upstream_gradient_for_a_mean():
    def mean(x, weight):
        options = {"weight": weight, "temperature": 0.5, "softcap": 9, "focal_gamma": 2}
        return getattr(ours, NAMES[1])(x, jnp.arange(2), **options).mean()

    text = jax.jit(jax.grad(mean)).lower(jnp.zeros((2, 4096)), jnp.ones(4096)).as_text()
    assert "stablehlo.exponential" not in text
    assert "tensor<2xi1>, tensor<f32>) -> tensor<2x4096xf32>" in text


def test_another_ffi_version_gets_the_formulas(tmp_path):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 3\n")
    found = run(
        f"import jax; jax.ffi.include_dir = lambda: {str(tmp_path)!r}{STEP}"
        "print('custom_call' in step.lower(x, y).as_text(), step(x, y)[1][0, 1] * 4096)\n"
        "import fused_xent; fused_xent.show_config()"
    )
    assert found.startswith("False 1.0\n")
    assert "JAX on the CPU: slower JAX operations (jaxlib's FFI version is 1.3, and" in found


def test_show_config_says_whether_jax_gets_the_core(capsys, monkeypatch, tmp_path):
    fused_xent.show_config()
    assert "JAX on the CPU: cpp\n" in capsys.readouterr().out
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    fused_xent.show_config()
    assert "FFI version is unknown" in capsys.readouterr().out
    monkeypatch.delattr(jax.ffi, "include_dir")
    fused_xent.show_config()
    assert "JAX on the CPU: unusable (" in capsys.readouterr().out


def test_a_compiled_program_follows_set_num_threads():
    found = run(f"""{STEP}
import os, fused_xent
x, y = jnp.zeros((512, 4096)), jnp.arange(512)
for threads in 1, 1, 1, 4:
    fused_xent.set_num_threads(threads)
    before = set(os.listdir("/proc/self/task"))
    jax.block_until_ready(step(x, y))
    print(len(set(os.listdir("/proc/self/task")) - before))
""")
    assert found.split()[-2:] == ["0", "3"]


def test_on_four_devices():
    script = Path(__file__).with_name("jax_device_checks.py")
    subprocess.run([sys.executable, script], check=True)


def test_the_persistent_cache_and_stored_executables(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "STORED": str(tmp_path / "stored"),
    }
    imports = "import os, pickle, jax\nfrom jax.experimental import serialize_executable as se\n"
    store = (
        "pickle.dump(se.serialize(step.lower(x, y).compile()), open(os.environ['STORED'], 'wb'))"
    )
    load = """
stored = se.deserialize_and_load(*pickle.load(open(os.environ["STORED"], "rb")))
print(stored(jax.numpy.zeros((2, 4096)), jax.numpy.arange(2))[1][0, 1] * 4096)
"""
    run(imports + STEP + store, **cache)
    hit = """
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(step(x, y)[1][0, 1] * 4096, sum(event.endswith("cache_hits") for event in events))
"""
    assert run(imports + STEP + hit + load, **cache).split() == ["1.0", "1", "1.0"]
    assert "import_fused_xent.jax" in run_python(imports + load, **cache).stderr


@pytest.mark.parametrize("name", NAMES)
def test_an_export_needs_nothing_of_ours(name):
    x = jnp.cos(jnp.arange(15.0)).reshape(3, 5)
    y = jax.nn.softmax(-x) if name == NAMES[0] else jnp.arange(3)
    shapes = export.symbolic_args_specs((x, y), ("rows, _", "rows, ..."))
    exported = export.export(step(ours, name), platforms=["cpu", "cuda", "tpu"])(*shapes)
    assert "custom_call @fused" not in exported.mlir_module()
    for got, want in zip(exported.call(x, y), step(optax, name)(x, y), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_formulas_for_labels_move_no_more_bytes_than_optax(monkeypatch, dtype):
    monkeypatch.setattr(_custom_call, "_handler", None)
    x, y = jax.ShapeDtypeStruct((512, 50257), dtype), jax.ShapeDtypeStruct((512,), "int32")
    lowered = [step(module, NAMES[1]).lower(x, y) for module in (ours, optax)]
    assert _custom_call._TARGET not in lowered[0].as_text()
    own, peer = (program.compile().cost_analysis()["bytes accessed"] for program in lowered)
    assert own <= peer
