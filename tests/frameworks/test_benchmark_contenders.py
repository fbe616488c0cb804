"""Each contender computes the loss that it is compared on."""

import pytest

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.benchmark._contenders import contenders
from fused_xent.benchmark._workload import Workload

SMOOTHED = CrossEntropy(label_smoothing=0.1, temperature=0.7, softcap=5, z_loss=0.01)
WORKLOADS = [
    Workload((50, 7), "bfloat16"),
    Workload((50, 7), "float64", CrossEntropy(label_smoothing=0.1), has_weight=True, ignored=0.2),
    Workload((50, 7), loss=SMOOTHED, has_weight=True, ignored=0.2),
    Workload((50, 7), loss=SMOOTHED, has_weight=True, has_probabilities=True),
    Workload((50, 7), loss=CrossEntropy(focal_gamma=0.5)),
]


@pytest.mark.parametrize(
    ("under", "name"),
    [("torch", "fused-xent"), ("torch", "torch"), ("jax", "fused-xent"), ("jax", "optax")],
)
def test_contender(under, name):
    (contender,) = (c for c in contenders(under) if c.name == name)
    if package := contender.missing_package():
        pytest.skip(f"needs {package}")
    for work in WORKLOADS:
        step = contender.make(work, "cpu")
        errors = work.errors(*step.read(step.call()))
        if name == "fused-xent":
            assert max(errors) <= work.bound()
        assert max(errors.loss, errors.all_rows) < (2e-2 if work.dtype == "bfloat16" else 1e-5)
