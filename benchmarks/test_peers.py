"""Loss plus a fresh gradient, beside the peers and a copy."""

import numpy as np
import pytest

from contenders import CONTENDERS, copy_step
from workloads import checker, label, workload

SHAPES = [
    (32, 10),
    (1048576, 3),
    (262144, 10),
    (32768, 32),
    (16384, 100),
    (4096, 256),
    (256, 1000),
    (8192, 1000),
    (2048, 32000),
    (1024, 50257),
    (512, 128256),
]
KINDS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float64": {"dtype": "float64"},
    "probability targets": {"soft": True},
}


def run(measure, table, row, name, logits, targets):
    if name == "copy":
        return measure(
            table,
            row,
            name,
            copy_step(logits),
            lambda copy: np.testing.assert_array_equal(copy[::97], logits[::97]),
            large=logits.nbytes > 2**25,
        )
    check = check_mean = checker(logits, targets)
    if name == "scikit-learn":

        def check(result):
            check_mean((result[0].mean(), result[1] / len(logits)))

    return measure(
        table,
        row,
        name,
        CONTENDERS[name](logits, targets),
        check,
        large=logits.nbytes > 2**25,
        classes=logits.shape[1],
        mib=logits.nbytes / 2**20,
    )


@pytest.mark.parametrize("name", [*CONTENDERS, "copy"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(measure, shape, name):
    run(measure, "shapes", label(shape), name, *workload(shape))


@pytest.mark.parametrize("name", [name for name in CONTENDERS if name not in ("numba", "numpy")])
@pytest.mark.parametrize("kind", KINDS)
def test_kind(measure, kind, name):
    run(measure, "kinds", kind, name, *workload((1024, 50257), **KINDS[kind]))
