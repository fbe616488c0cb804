"""Loss plus a fresh gradient, beside the peers and a copy."""

import os

import pytest

from common import label, named
from fused_xent.benchmark._workload import Workload

CONTENDERS = named()
if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
    CONTENDERS = {"torch, huge pages": CONTENDERS["torch"]}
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
    "probability targets": {"has_probabilities": True},
}


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(measure_contender, shape, name):
    work = Workload(shape)
    facts = {"classes": work.classes, "mib": work.nbytes / 2**20}
    measure_contender("shapes", label(shape), name, CONTENDERS[name], work, **facts)


@pytest.mark.parametrize(
    "name", [name for name in CONTENDERS if not name.startswith("fused-xent ")]
)
@pytest.mark.parametrize("kind", KINDS)
def test_kind(measure_contender, kind, name):
    measure_contender("kinds", kind, name, CONTENDERS[name], Workload((1024, 50257), **KINDS[kind]))
