"""Each fast path gives what the general one gives, so only these tests see one fall out of use.

The adapters' own are in frameworks/test_adapter_fast_paths.py.
"""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import fused_xent
from fused_xent._backends import numba
from fused_xent._backends.protocol import Problem
from fused_xent._host.batch import Batch
from fused_xent._spec.cross_entropy import CrossEntropy
from support import FLOAT_TYPES, batch, soft_targets

CALLS = [fused_xent.fused_softmax_xent, fused_xent.cross_entropy]
COMMON_OPTIONS = [
    {},
    {"reduction": "none"},
    {"reduction": "sum"},
    {"normalizer": 3},
    {"ignore_index": 1},
    {"weight": np.arange(5, dtype="float32")},
    {"sample_weight": np.arange(8.0)},
    {"temperature": 2.0, "softcap": 30.0},
]


@pytest.fixture
def batches():
    """Records the calls that dense_call.h did not take."""
    with mock.patch.object(Batch, "evaluate", autospec=True, side_effect=Batch.evaluate) as spy:
        yield spy


@pytest.fixture
def numba_kernels():
    """Records the calls of the fast kernel and of the general one."""
    with (
        mock.patch.object(numba.labelled, "run_rows", wraps=numba.labelled.run_rows) as fast,
        mock.patch.object(numba, "run_rows", wraps=numba.run_rows) as general,
    ):
        yield fast, general


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_dense_arrays_go_straight_to_the_core(batches, call, dtype):
    logits, labels = batch(8, 5, dtype)
    for targets in labels, labels.astype("int32"), soft_targets((8, 5)):
        for options in *COMMON_OPTIONS, {"label_smoothing": 0.1, "z_loss": 1e-4}:
            call(logits, targets, **options)
            assert not batches.called, (targets.dtype, options)
    call(logits.reshape(2, 4, 5), labels.reshape(2, 4))
    call(logits.reshape(2, 5, 4), labels.reshape(2, 4), axis=1)
    fused_xent.fused_softmax_xent(logits, labels, out=logits, grad_scale=2)
    assert not batches.called
    call(logits[::2], labels[::2])
    assert batches.called


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", COMMON_OPTIONS, ids=lambda options: "-".join(options))
def test_numba_takes_labels_through_its_fast_kernel(numba_kernels, call, dtype, options):
    fast, general = numba_kernels
    call(batch(8, 5, dtype)[0], np.arange(8) % 5, **options, backend="numba")
    assert (fast.called, general.called) == (True, False)


def test_numbas_fast_kernel_leaves_out_what_it_does_not_know(numba_kernels):
    @dataclasses.dataclass(frozen=True)
    class NewLoss(CrossEntropy):
        margin: float = 0.0

    @dataclasses.dataclass
    class NewProblem(Problem):
        mask: np.ndarray | None = None

    logits, labels = batch(8, 5)
    fast, general = numba_kernels
    numba.evaluate(NewProblem(logits, NewLoss(margin=0.5), 1, labels=labels))
    numba.evaluate(NewProblem(logits, NewLoss(), 1, labels=labels, mask=np.ones(8)))
    assert (fast.call_count, general.call_count) == (0, 2)
    numba.evaluate(NewProblem(logits, NewLoss(), 1, labels=labels))
    assert (fast.call_count, general.call_count) == (1, 2)
