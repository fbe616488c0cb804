"""Our own call under other outputs, options, layouts and sizes."""

import functools

import numpy as np
import pytest
import scipy.special
import scipy.stats

import fused_xent
from common import checker, label
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.benchmark._contenders import Step, array_step, copy_step
from fused_xent.benchmark._workload import Workload

WIDE = [(2048, 32000), (1024, 50257), (512, 128256)]
OPTIONS = {
    "plain": {},
    "label_smoothing": {"loss": CrossEntropy(label_smoothing=0.1)},
    "weight": {"has_weight": True},
    "z_loss": {"loss": CrossEntropy(z_loss=1e-4)},
    "focal_gamma": {"loss": CrossEntropy(focal_gamma=2.0)},
    "temperature": {"loss": CrossEntropy(temperature=0.7)},
    "softcap": {"loss": CrossEntropy(softcap=30.0)},
    "half of the rows ignored": {"ignored": 0.5},
}
IN_CACHE = {name: OPTIONS[name] for name in ("plain", "weight", "label_smoothing", "z_loss")} | {
    "a tenth ignored": {"ignored": 0.1},
    "axis 1": {"axis": 1},
    # Most labels then lie too far below the maximum to serve as the reference.
    "deviation 30": {"deviation": 30},
}


def step_on(*arrays, **keywords):
    return Step(functools.partial(fused_xent.fused_softmax_xent, *arrays, **keywords))


@pytest.mark.parametrize("name", ["copy", "out=", "loss alone"])
@pytest.mark.parametrize("deviation", [3, 30])
@pytest.mark.parametrize("shape", WIDE, ids=str)
def test_against_a_copy(measure_step, shape, deviation, name):
    work, out = Workload(shape, deviation=deviation), np.empty(shape, np.float32)
    if name == "loss alone":
        call = functools.partial(fused_xent.cross_entropy, *work.arrays())
        step = Step(call, lambda loss: (loss, None))
    else:
        step = (copy_step if name == "copy" else array_step)(work, out=out)
    measure_step("copy", f"{label(shape)}, deviation {deviation}", name, step, work)


@pytest.mark.parametrize("name", ["plain", "out=", "focal_gamma"])
@pytest.mark.parametrize("shape", [(32, 10), (256, 1000)], ids=str)
def test_small(measure_step, shape, name):
    work = Workload(shape, **OPTIONS.get(name, {}))
    step = array_step(work, out=np.empty(shape, np.float32) if name == "out=" else None)
    measure_step("small", label(shape), name, step, work)


@pytest.mark.parametrize("name", OPTIONS)
def test_option(measure_step, name):
    work = Workload((1024, 50257), **OPTIONS[name])
    measure_step("options", label(work.shape), name, array_step(work), work)


@pytest.mark.parametrize("name", IN_CACHE)
@pytest.mark.parametrize("classes", [4, 19, 150, 847])
def test_option_in_cache(measure_step, classes, name):
    pixels = 500_000 // classes
    work = Workload(
        (2, classes, pixels) if name == "axis 1" else (2, pixels, classes), **IN_CACHE[name]
    )
    measure_step("cached", f"{classes} classes", name, array_step(work), work)


@pytest.mark.parametrize("name", ["row-major", "as given"])
@pytest.mark.parametrize(
    ("title", "shape", "axis"),
    [
        ("Fortran order", (1048576, 7), -1),
        ("images", (8, 21, 256, 256), 1),
        ("x[:, :-1]", (8, 128, 50257), -1),
        ("Fortran order", (1024, 50257), -1),
        ("classes before a pair", (512, 50257, 2), 1),
    ],
)
def test_layout(measure_step, title, shape, axis, name):
    work = Workload(shape, axis=axis, order="F" if "Fortran" in title else "C")
    if name == "row-major":
        work = Workload((work.rows, work.classes))
    logits, labels = work.arrays()
    if (title, name) == ("x[:, :-1]", "as given"):
        logits = np.concatenate([logits, logits[:, :1]], 1)[:, :-1]
    step = step_on(logits, labels, axis=work.axis)
    measure_step("layouts", f"{title}, {label(shape)}", name, step, work)


@pytest.mark.parametrize("name", ["row-major", "as given"])
@pytest.mark.parametrize("operand", ["targets", "out"])
@pytest.mark.parametrize("shape", [(8192, 1000), (1024, 50257)], ids=str)
def test_one_operand_in_fortran_order(measure_step, shape, operand, name):
    work = Workload(shape, has_probabilities=operand == "targets")
    (logits, targets), order = work.arrays(), "C" if name == "row-major" else "F"
    out = np.empty_like(logits, order=order) if operand == "out" else None
    step = step_on(logits, np.asarray(targets, order=order), out=out)
    measure_step("layouts", f"Fortran {operand} alone, {label(shape)}", name, step, work)


@pytest.mark.parametrize("name", ["clean", "corner"])
@pytest.mark.parametrize("shape", [(1048576, 4), (512, 50257)], ids=str)
@pytest.mark.parametrize(
    "case", ["logsumexp with a row of -inf", "entropy beside softmax", "Numba with a softcap"]
)
def test_corner(measure, case, shape, name):
    is_corner = name == "corner"
    if case.startswith("Numba"):
        work = Workload(shape, **OPTIONS["softcap" if is_corner else "plain"])
        call, check = array_step(work, backend="numba").call, checker(work)
    else:
        x, function, peer = Workload(shape).arrays()[0], fused_xent.softmax, scipy.special.softmax
        if case.startswith("logsumexp"):
            x[5] = -np.inf if is_corner else 0
            function = fused_xent.logsumexp
            peer = scipy.special.logsumexp
        elif is_corner:
            x, function, peer = function(x), fused_xent.entropy, scipy.stats.entropy
        call, want = functools.partial(function, x), peer(x[:8].astype(float), axis=1)

        def check(got):
            np.testing.assert_allclose(got[:8], want, 1e-4)

    measure("corners", f"{case}, {label(shape)}", name, call, check, large=True)


@pytest.mark.parametrize("shape", [(1024, 32000), (10240, 32000), (1024, 320000)], ids=str)
def test_growth(measure_step, shape):
    work = Workload(shape)
    measure_step("growth", "ten times the size", label(shape), array_step(work), work)
