"""Random calls over options, types, strides and non-finite values, each held to the reference.

For a long run on every backend and instruction set: python tests/random_problems.py 100000
"""

import functools
import sys

import numpy as np

import fused_xent
from support import ENGINES, EXTRAS, FLOAT_TYPES, check, use_engine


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


def check_random_problem(xent, rng, batch_shape, classes, **fixed):
    axis = int(rng.integers(len(batch_shape) + 1))
    dtype = FLOAT_TYPES[rng.integers(4)]
    shape = (*batch_shape[:axis], classes, *batch_shape[axis:])
    logits = rng.normal(rng.choice([0, -80]), rng.choice([0.1, 3, 30]), shape)
    if rng.random() < 0.2:
        logits = logits.round()
    for value in -np.inf, np.inf, np.nan:
        if rng.random() < 0.1:
            logits[rng.random(shape) < rng.choice([0.3 / classes, 0.5])] = value
    options = random_options(rng, batch_shape, classes) | {"axis": axis} | fixed

    if rng.random() < 0.3:
        targets = rng.random(shape) * (rng.random(shape) < rng.choice([0.2, 1])) / classes
        targets = targets.astype(FLOAT_TYPES[rng.integers(4)])
    else:
        options["ignore_index"] = int(rng.choice([-100, 0]))
        labels = np.where(
            rng.random(batch_shape) < 0.5,
            logits.argmax(axis),
            rng.integers(classes, size=batch_shape),
        )
        labels = np.where(
            rng.random(batch_shape) < rng.choice([0, 0.3]), options["ignore_index"], labels
        )
        targets = labels.astype(rng.choice(["i2", "i4", "i8", "f4", "f8"]))

    logits = scatter(rng, logits.astype(dtype))
    if rng.random() < 0.4:
        options["out"] = logits if rng.random() < 0.5 else scatter(rng, np.ones_like(logits))
    check(xent, logits, scatter(rng, targets), **options)


def check_seed(xent, seed):
    rng = np.random.default_rng(seed)
    classes = int(rng.integers(1, rng.choice([6, 40, 300, 9000], p=[0.3, 0.4, 0.27, 0.03])))
    shape = (
        rng.integers(8, size=rng.integers(4))
        if classes > 40 or seed % 7
        else rng.integers(600, size=1)
    )
    try:
        check_random_problem(xent, rng, tuple(shape[: 1 if classes > 300 else 3]), classes)
    except AssertionError as error:
        error.add_note(f"seed {seed}")
        raise


if __name__ == "__main__":
    engines = [engine for engine in ENGINES if engine != "numpy"]
    for seed in range(int(sys.argv[1])):
        with use_engine(engines[seed % len(engines)]) as backend:
            check_seed(functools.partial(fused_xent.fused_softmax_xent, backend=backend), seed)
    print(f"{sys.argv[1]} problems agree with the reference, spread over {', '.join(engines)}")
