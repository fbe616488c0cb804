"""Small inputs whose results were computed in 60-digit arithmetic."""

import json
from pathlib import Path

import numpy as np
import pytest

import fused_xent
from support import assert_rows_close, assert_values_close, bounds

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


def numbers(value, dtype=np.float64):
    return np.array(value, object).astype(np.float64).astype(dtype)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(backend, case):
    logits = numbers(case["logits"], case["dtype"])
    targets = numbers(case["targets"], case["target_dtype"])
    options = case["options"] | {"backend": backend}
    loss, grad = fused_xent.fused_softmax_xent(logits, targets, **options)
    relative, _ = bounds(logits.dtype)
    assert_values_close(loss, numbers(case["loss"]), relative)
    assert_rows_close(grad, numbers(case["grad"]), relative)
    np.testing.assert_array_equal(fused_xent.cross_entropy(logits, targets, **options), loss)
