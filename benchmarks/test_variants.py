"""Our own call under other outputs, options, layouts and sizes."""

import functools

import numpy as np
import pytest
import scipy.special
import scipy.stats

import fused_xent
from contenders import copy_step, ours
from workloads import checker, label, workload

WIDE = [(2048, 32000), (1024, 50257), (512, 128256)]
OPTIONS = {
    "plain": {},
    "label_smoothing": {"label_smoothing": 0.1},
    "weight": {"weight": np.linspace(0.5, 2, 50257)},
    "z_loss": {"z_loss": 1e-4},
    "focal_gamma": {"focal_gamma": 2.0},
    "temperature": {"temperature": 0.7},
    "softcap": {"softcap": 30.0},
    "half of the rows ignored": {},
}


@pytest.mark.parametrize("name", ["copy", "out=", "loss alone"])
@pytest.mark.parametrize("spread", [3, 30])
@pytest.mark.parametrize("shape", WIDE, ids=str)
def test_against_a_copy(measure, shape, spread, name):
    logits, labels = workload(shape, spread=spread)
    out = np.empty_like(logits)
    call = {
        "copy": copy_step(logits, out),
        "out=": ours(logits, labels, out=out),
        "loss alone": lambda: (fused_xent.cross_entropy(logits, labels), None),
    }[name]
    check = (
        checker(logits, labels)
        if name != "copy"
        else lambda copy: np.testing.assert_array_equal(copy, logits)
    )
    measure("copy", f"{label(shape)}, deviation {spread}", name, call, check, large=True)


@pytest.mark.parametrize("name", ["plain", "out=", "focal_gamma"])
@pytest.mark.parametrize("shape", [(32, 10), (256, 1000)], ids=str)
def test_small(measure, shape, name):
    problem, options = workload(shape), OPTIONS.get(name, {})
    call = ours(*problem, **options, out=np.empty_like(problem[0]) if name == "out=" else None)
    measure("small", label(shape), name, call, checker(*problem, **options))


@pytest.mark.parametrize("name", OPTIONS)
def test_option(measure, name):
    logits, labels = workload((1024, 50257))
    if "ignored" in name:
        labels = np.where(np.arange(1024) % 2, -100, labels)
    options = OPTIONS[name]
    measure(
        "options",
        name,
        "time",
        ours(logits, labels, **options),
        checker(logits, labels, **options),
        large=True,
    )


@pytest.mark.parametrize(
    "name", ["plain", "weight", "ignored", "label_smoothing", "z_loss", "axis 1", "deviation 30"]
)
@pytest.mark.parametrize("classes", [4, 19, 150, 847])
def test_option_in_cache(measure, classes, name):
    pixels, axis = 500_000 // classes, 1 if name == "axis 1" else -1
    shape = (2, classes, pixels) if axis == 1 else (2, pixels, classes)
    logits, labels = workload(shape, spread=30 if name == "deviation 30" else 3, axis=axis)
    if name == "ignored":
        labels = np.where(np.arange(pixels) % 10, labels, -100)
    options = (
        {"weight": np.linspace(0.5, 2, classes)} if name == "weight" else OPTIONS.get(name, {})
    )
    call = ours(logits, labels, axis=axis, **options)
    check = checker(logits, labels, axis=axis, **options)
    measure("cached", f"{classes} classes", name, call, check)


@pytest.mark.parametrize("name", ["row-major", "as given"])
@pytest.mark.parametrize(
    ("title", "shape", "axis"),
    [
        ("Fortran order", (1048576, 7), -1),
        ("images", (8, 21, 256, 256), 1),
        ("x[:, :-1]", (8, 129, 50257), -1),
        ("Fortran order", (1024, 50257), -1),
        ("classes before a pair", (512, 50257, 2), 1),
    ],
)
def test_layout(measure, title, shape, axis, name):
    logits, labels = workload(shape, axis=axis, order="F" if "Fortran" in title else "C")
    if title == "x[:, :-1]":
        logits, labels = logits[:, :-1], labels[:, :-1]
    if name == "row-major":
        logits, axis = np.ascontiguousarray(np.moveaxis(logits, axis, -1)), -1
    call, check = ours(logits, labels, axis=axis), checker(logits, labels, axis=axis)
    measure("layouts", f"{title}, {label(shape)}", name, call, check, large=True)


@pytest.mark.parametrize("name", ["row-major", "as given"])
@pytest.mark.parametrize("operand", ["targets", "out"])
@pytest.mark.parametrize("shape", [(8192, 1000), (1024, 50257)], ids=str)
def test_one_operand_in_fortran_order(measure, shape, operand, name):
    logits, targets = workload(shape, soft=operand == "targets")
    order, check = "C" if name == "row-major" else "F", checker(logits, targets)
    out = np.empty_like(logits, order=order) if operand == "out" else None
    call = ours(logits, np.asarray(targets, order=order), out=out)
    measure("layouts", f"Fortran {operand} alone, {label(shape)}", name, call, check, large=True)


@pytest.mark.parametrize("name", ["clean", "corner"])
@pytest.mark.parametrize("shape", [(1048576, 4), (512, 50257)], ids=str)
@pytest.mark.parametrize(
    "case", ["logsumexp with a row of -inf", "entropy beside softmax", "Numba with a softcap"]
)
def test_corner(measure, case, shape, name):
    (logits, labels), is_corner = workload(shape), name == "corner"
    if case.startswith("Numba"):
        options = {"softcap": 30.0 if is_corner else None}
        call = ours(logits, labels, backend="numba", **options)
        check = checker(logits, labels, **options)
    else:
        x, function, peer = logits.copy(), fused_xent.softmax, scipy.special.softmax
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
def test_growth(measure, shape):
    problem = workload(shape)
    measure("growth", label(shape), "time", ours(*problem), checker(*problem), large=True)
