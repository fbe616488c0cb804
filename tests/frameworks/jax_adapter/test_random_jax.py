"""Random problems through the JAX adapter, held to the accuracy table."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from random_problems import harden, random_logits, random_options, random_targets, seeded
from support import check

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax import export

from fused_xent._spec.cross_entropy import RANGES
from fused_xent.jax import softmax_cross_entropy, softmax_cross_entropy_with_integer_labels


def reverse(losses_of, logits, targets, upstream, traced):
    losses, pull_back = jax.vjp(lambda x: losses_of(x, targets, **traced), logits)
    return losses, pull_back(upstream.astype(losses.dtype))[0]


def exported(losses_of, *operands):
    """An export holds the JAX operations that other platforms run."""
    with_formulas = jax.jit(functools.partial(reverse, losses_of))
    return export.export(with_formulas)(*operands).call(*operands)


def under_a_second_derivative(losses_of, logits, *others):
    return jax.jvp(lambda x: reverse(losses_of, x, *others), [logits], [jnp.ones_like(logits)])[0]


def make_xent(way, traced_names):
    """The upstream gradient stands for the row weights, and 0 there for an ignored label."""

    @functools.partial(jax.jit, static_argnums=(3, 4))
    def run(logits, targets, upstream, axis, known, traced):
        soft = targets.shape == logits.shape
        function = softmax_cross_entropy if soft else softmax_cross_entropy_with_integer_labels
        losses_of = functools.partial(function, axis=axis, **dict(known))
        return way(losses_of, logits, targets, upstream, traced)

    def xent(logits, targets, sample_weight, axis, reduction, ignore_index=None, **options):
        if ignore_index is not None:
            sample_weight = np.where(targets.astype(int) == ignore_index, 0, sample_weight)
        traced = {name: x for name, x in options.items() if name in traced_names}
        known = tuple((name, x) for name, x in options.items() if name not in traced)
        losses, grad = map(np.asarray, run(logits, targets, sample_weight, axis, known, traced))
        losses = np.where(sample_weight == 0, 0, losses) * sample_weight.astype(losses.dtype)
        return SimpleNamespace(loss=losses, grad=grad)

    return xent


@pytest.mark.parametrize(
    ("way", "seeds"),
    [(reverse, range(20)), (exported, range(20, 36)), (under_a_second_derivative, range(36, 42))],
)
@pytest.mark.usefixtures("jax_core_at_any_size")
def test_random_problems(way, seeds):
    for seed in seeds:
        with seeded(seed) as rng, jax.enable_x64():
            batch_shape = tuple(rng.integers(1, 12, rng.choice([0, 1, 1, 2, 2])).tolist())
            logits, dtype, axis = random_logits(rng, batch_shape, int(rng.integers(1, 40)))
            rows = np.array(rng.choice([0, 0.25, 1, -2], batch_shape))
            drawn = random_options(rng, batch_shape, logits.shape[axis])
            options = {name: drawn[name] for name in ("weight", *RANGES) if name in drawn}
            options |= {"axis": axis, "reduction": "none", "sample_weight": rows}
            targets = random_targets(rng, logits, options)
            targets = harden(rng, batch_shape, dtype, targets, options)
            if targets.shape == batch_shape and targets.dtype.kind not in "iu":
                targets = targets.astype(np.int32)
            xent = make_xent(way, ["weight", *(name for name in RANGES if rng.random() < 0.3)])
            # Each compilation serves several sets of values.
            for _ in range(5):
                logits = rng.permuted(logits)
                check(xent, logits.astype(dtype), targets, **options)
