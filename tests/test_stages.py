"""Shards that are measured apart and merged give the whole rows' results."""

import itertools

import numpy as np
import pytest

from fused_xent import Result
from fused_xent._backends.merge import merge
from fused_xent._backends.protocol import Shard
from fused_xent._host.batch import Batch
from fused_xent._spec.cross_entropy import RANGES, CrossEntropy
from fused_xent._spec.reduction import Reduction
from random_problems import random_logits, random_options, random_targets, seeded
from support import assert_matches_reference, assert_same_bits


def in_shards(logits, targets, edges, backends, options):
    loss = CrossEntropy(**{k: v for k, v in options.items() if k in (*RANGES, "ignore_index")})
    reduction = Reduction(options.get("reduction", "mean"), options.get("normalizer"))
    weights = options.get("weight"), options.get("sample_weight")
    grad, shards = np.empty_like(logits), [slice(*pair) for pair in itertools.pairwise(edges)]
    batches = [
        Batch(
            logits[:, own],
            targets[:, own] if targets.ndim == 2 else targets,
            *weights,
            loss,
            backend=backend,
            shard=Shard(own.start, edges[-1]),
        )
        for own, backend in zip(shards, itertools.cycle(backends))
    ]
    merged, losses = merge(np.stack([batch.measure() for batch in batches]), loss), []
    for batch, own in zip(batches, shards, strict=True):
        batch.statistics = merged
        losses.append(batch.evaluate(reduction))
        batch.evaluate(reduction, grad[:, own], options.get("grad_scale", 1))
    if len(backends) == 1:
        for other in losses:
            np.testing.assert_array_equal(other, losses[0])
    return Result((losses[0], grad))


@pytest.mark.parametrize("mixed", [False, True], ids=["one backend", "beside numba"])
def test_random_splits(backend, mixed):
    for seed in range(150):
        with seeded(seed) as rng:
            rows, classes = int(rng.integers(1, 6)), int(rng.integers(2, [9, 400, 12000][seed % 3]))
            logits, dtype, axis = random_logits(rng, (rows,), classes)
            logits = np.moveaxis(logits, axis, -1).astype(dtype)
            options = random_options(rng, (rows,), classes) | {"extras": ()}
            targets = random_targets(rng, logits.astype(float), options)
            edges = sorted({0, classes, *rng.integers(classes, size=3).tolist()})
            got = in_shards(logits, targets, edges, [backend, *["numba"] * mixed], options)
            assert_matches_reference(got, logits, targets, **options)


def test_a_confident_row_stays_exact_when_a_shard_is_all_masked(backend):
    logits = np.float32([[-np.inf, -np.inf, 20, 0]])
    loss, grad = in_shards(logits, np.array([2]), [0, 2, 3, 4], [backend], {})
    np.testing.assert_allclose([loss, -grad[0, 2], grad[0, 3]], 2.0611536e-9, rtol=1e-6)
    assert_same_bits(grad[0, :2], np.zeros(2, "float32"))
