"""Random calls over options, types, strides and non-finite values, each held to the reference.

For a long run on every backend and instruction set: python tests/random_problems.py 100000
"""

import contextlib
import functools
import sys

import numpy as np

import fused_xent
from support import (
    ENGINES,
    EXTRAS,
    FLOAT_TYPES,
    assert_linear_matches_reference,
    check,
    use_engine,
)

LABEL_TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def scatter(rng, array):
    """The same values with a random axis order, gaps and directions."""
    if array.ndim == 0 or rng.random() < 0.4:
        return array.copy()
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, 2, -1], array.ndim)
    memory = np.zeros(
        [array.shape[i] * abs(steps[i]) + rng.integers(2) for i in order], array.dtype
    )
    view = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view = view[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def random_options(rng, batch_shape, classes):
    choices = {
        "weight": lambda: rng.choice([0, 0.5, 1, 3, rng.choice([-1.5, 2])], classes),
        "sample_weight": lambda: scatter(
            rng, np.array(rng.choice([0, 0.25, 1, 2], batch_shape), rng.choice(["f4", "f8"]))
        ),
        "label_smoothing": lambda: rng.choice([1e-6, 0.1, 1]),
        "temperature": lambda: rng.choice([0.05, 0.7, 9]),
        "softcap": lambda: rng.choice([1, 30]),
        "z_loss": lambda: rng.choice([1e-4, 0.1]),
        "grad_scale": lambda: rng.choice([-2, 0.3, 0]),
        "reduction": lambda: str(rng.choice(["sum", "none", "none"])),
        "extras": lambda: tuple(name for name in EXTRAS if rng.random() < 0.6),
    }
    options = {name: choose() for name, choose in choices.items() if rng.random() < 0.35}
    if "reduction" not in options and rng.random() < 0.2:
        options["normalizer"] = rng.choice([0, 0.5, 100])
    if "softcap" in options:
        options["extras"] = tuple(name for name in options.get("extras", ()) if name != "hessian")
    return options


def random_logits(rng, batch_shape, classes):
    """Returns the logits in float64, the type to store them in, and the class axis."""
    axis = int(rng.integers(len(batch_shape) + 1))
    dtype = FLOAT_TYPES[rng.integers(4)]
    shape = (*batch_shape[:axis], classes, *batch_shape[axis:])
    logits = rng.normal(rng.choice([0, -80]), rng.choice([0.1, 3, 30]), shape)
    if rng.random() < 0.2:
        logits = logits.round()
    for value in -np.inf, np.inf, np.nan:
        if rng.random() < 0.1:
            logits[rng.random(shape) < rng.choice([0.3 / classes, 0.5])] = value
    return logits, dtype, axis


def random_targets(rng, logits, options, focal=True):
    """Probabilities, or labels, for which `options` gets an `ignore_index` and perhaps a gamma."""
    axis = options.get("axis", -1)
    shape, classes, top = logits.shape, logits.shape[axis], logits.argmax(axis)
    if rng.random() < 0.3:
        targets = rng.random(shape) * (rng.random(shape) < rng.choice([0.2, 1])) / classes
        return targets.astype(FLOAT_TYPES[rng.integers(4)])
    options["ignore_index"] = int(rng.choice([-100, 0]))
    if focal and not options.get("label_smoothing") and rng.random() < 0.3:
        options["focal_gamma"] = rng.choice([0.25, 1, 2, 5, 12])
        if "extras" in options:
            options["extras"] = tuple(name for name in options["extras"] if name != "hessian")
    labels = np.where(rng.random(top.shape) < 0.5, top, rng.integers(classes, size=top.shape))
    labels = np.where(rng.random(top.shape) < rng.choice([0, 0.3]), options["ignore_index"], labels)
    return labels.astype(rng.choice(["i2", "i4", "i8", "f4", "f8"]))


def harden(rng, batch_shape, dtype, targets, options):
    """Returns labels in any type that holds them, and gives `options` awkward weights.

    The weights stay dyadic, so that their total is exact even where it cancels.
    """
    has_labels = targets.shape == batch_shape
    if has_labels:
        if rng.random() < 0.5:
            targets = np.where(targets == -100, 100, targets)
            options["ignore_index"] = abs(options["ignore_index"])
        whole = targets.astype(np.int64)
        types = [kind for kind in LABEL_TYPES if (whole.astype(kind) == whole).all()]
        targets = whole.astype(rng.choice(types))
    if rng.random() < 0.3:
        options["sample_weight"] = np.array(rng.choice([-2, -1, -1, 0, 0.25], batch_shape))

    # Below float64, a result stays in range only where the weights' size cancels.
    mean = options.get("reduction", "mean") == "mean"
    cancels = {"sample_weight": mean, "weight": mean and has_labels and "z_loss" not in options}
    for name in cancels:
        if name in options and (cancels[name] or dtype == np.float64) and rng.random() < 0.4:
            size = 2.0 ** rng.choice([-170, 170])
            options[name] = np.array(options[name].astype(np.float64) * size)
            if "normalizer" in options:
                options["normalizer"] *= size
    return targets


def check_random_problem(xent, rng, batch_shape, classes, focal=True, **fixed):
    logits, dtype, axis = random_logits(rng, batch_shape, classes)
    options = random_options(rng, batch_shape, classes) | {"axis": axis} | fixed
    targets = random_targets(rng, logits, options, focal)
    logits = scatter(rng, logits.astype(dtype))
    if rng.random() < 0.4:
        options["out"] = logits if rng.random() < 0.5 else scatter(rng, np.ones_like(logits))
    check(xent, logits, scatter(rng, targets), **options)


def hard_problem(rng):
    """Small logits, targets and options, with any label type and awkward weights."""
    batch_shape = tuple(rng.choice([0, 1, 2, 3, 3, 4, 4, 5], rng.choice([0, 1, 1, 2])).tolist())
    classes = int(rng.integers(1, rng.choice([5, 20])))
    logits, dtype, axis = random_logits(rng, batch_shape, classes)
    options = random_options(rng, batch_shape, classes) | {"axis": axis}
    targets = harden(rng, batch_shape, dtype, random_targets(rng, logits, options), options)
    return scatter(rng, logits.astype(dtype)), scatter(rng, targets), options


def check_linear_problem(linear_xent, rng, **fixed):
    """Checks a call like `fused_linear_xent` on a layer whose logits are exact in every type."""
    batch_shape = [(), (rng.integers(5),), (rng.integers(5, 40),), rng.integers(1, 6, 2)]
    batch_shape = tuple(map(int, batch_shape[rng.choice(4, p=[0.05, 0.25, 0.4, 0.3])]))
    features, classes = int(rng.integers(1, 16)), int(rng.integers(1, rng.choice([6, 70])))
    dtype, unit = FLOAT_TYPES[rng.integers(4)], rng.choice([1 / 32, 1 / 4, 1])
    x = rng.integers(-2, 3, (*batch_shape, features)) / 2
    w = rng.integers(-4, 5, (classes, features)) * 2 * unit
    bias = rng.integers(-8, 9, classes) * unit if rng.random() < 0.6 else None
    if rng.random() < 0.15:
        x[rng.random(batch_shape) < 0.1] = np.nan
    if bias is not None and rng.random() < 0.15:
        bias[rng.random(classes) < 0.2] = -np.inf

    options = random_options(rng, batch_shape, classes) | fixed
    options.pop("extras", None)
    if rng.random() < 0.7:
        options["chunk_size"] = int(rng.integers(1, rng.choice([4, 50])))
    targets = random_targets(rng, x @ w.T + (0 if bias is None else bias), options)
    targets = scatter(rng, harden(rng, batch_shape, dtype, targets, options))
    x, w, bias = (a if a is None else scatter(rng, a.astype(dtype)) for a in (x, w, bias))
    result = linear_xent(x, w, targets, linear_bias=bias, **options)
    assert_linear_matches_reference(result, x, w, bias, targets, **options)


@contextlib.contextmanager
def seeded(seed):
    """Gives a generator, and names its seed in any failure."""
    try:
        yield np.random.default_rng(seed)
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


def check_seed(xent, seed):
    with seeded(seed) as rng:
        classes = int(rng.integers(1, rng.choice([6, 40, 300, 9000], p=[0.3, 0.4, 0.27, 0.03])))
        shape = (
            rng.integers(8, size=rng.integers(4))
            if classes > 40 or seed % 7
            else rng.integers(600, size=1)
        )
        check_random_problem(xent, rng, tuple(shape[: 1 if classes > 300 else 3]), classes)


if __name__ == "__main__":
    engines = [engine for engine in ENGINES if engine != "numpy"]
    for seed in range(int(sys.argv[1])):
        with use_engine(engines[seed % len(engines)]) as backend:
            check_seed(functools.partial(fused_xent.fused_softmax_xent, backend=backend), seed)
    print(f"{sys.argv[1]} problems agree with the reference, spread over {', '.join(engines)}")
