import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from exact import exact_xent
from random_problems import check_random_problem, check_seed, hard_problem, seeded
from support import check, numpy_reference

seeds = st.integers(0, 2**32 - 1)


def test_a_slice_of_the_long_run(xent):
    for seed in range(500):
        check_seed(xent, seed)


def test_the_reference_matches_the_exact_formulas():
    for seed in range(500):
        with seeded(seed) as rng:
            logits, targets, options = hard_problem(rng)
            check(numpy_reference, logits, targets, reference=exact_xent, **options)


def test_any_label_type_and_awkward_weights_match_the_reference(xent):
    for seed in range(300):
        with seeded(seed) as rng:
            logits, targets, options = hard_problem(rng)
            check(xent, logits, targets, **options)


@settings(max_examples=300)
@given(seeds, array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7), st.integers(1, 140))
def test_small_problems_match_the_reference(xent, seed, batch_shape, classes):
    check_random_problem(xent, np.random.default_rng(seed), batch_shape, classes)


@settings(max_examples=40)
@given(seeds, st.integers(1, 5), st.integers(500, 13000))
def test_wide_problems_match_the_reference(xent, seed, rows, classes):
    check_random_problem(xent, np.random.default_rng(seed), (rows,), classes)


@settings(max_examples=150)
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, max_side=70),
        elements=st.floats(-(2.0**120), 2.0**120, width=32),
    )
)
def test_logits_of_any_size_match_the_reference(xent, logits):
    check(
        xent,
        logits,
        np.arange(len(logits)) % logits.shape[1],
        reduction="none",
        extras=["prediction", "entropy"],
    )
