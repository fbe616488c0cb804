"""Widths, row counts and layouts, with guard values around the output."""

import numpy as np
import pytest

import fused_xent
from support import (
    EXTRAS,
    FLOAT_TYPES,
    WIDTHS,
    assert_matches_reference,
    assert_same_bits,
    batch,
    check,
    soft_targets,
)

GUARD = 7


def check_guarded(xent, logits, targets, order="C", gap=0, **options):
    rows, width = logits.shape
    shape = (rows, width + gap) if order == "C" else (rows + gap, width)
    memory = np.full(shape[0] * shape[1] + 2 * 67, GUARD, logits.dtype)
    out = memory[67:-67].reshape(shape, order=order)[:rows, :width]
    assert check(xent, logits, targets, out=out, **options).grad is out
    out[...] = GUARD
    assert (memory == GUARD).all()


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_width_to_130(xent, dtype):
    for width in range(1, 131):
        logits, labels = batch(64 + width % 2 * 3, width, dtype, seed=width)
        labels[:2] = 0, width - 1
        check_guarded(xent, logits, labels, gap=width % 3)
        check_guarded(
            xent,
            logits[:5],
            soft_targets((5, width)),
            weight=np.arange(1, width + 1),
            extras=EXTRAS,
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("block", [512, 1024, 2048, 4096, 8192, 32768])
def test_widths_around_a_block_boundary(xent, dtype, block):
    for width in range(block - 1, block + 18):
        logits, _ = batch(3, width, dtype, seed=width)
        check_guarded(xent, logits, [width - 1, block - 2, 0], label_smoothing=width % 2 / 10)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [2, 5, 70])
def test_row_counts_around_vector_and_group_boundaries(xent, order, width):
    for rows in [*range(1, 35), 63, 64, 65, 511, 512, 513, 1023, 1024, 1025, 2049]:
        logits, labels = batch(rows, width, seed=rows)
        check_guarded(xent, np.asarray(logits, order=order), labels, order, gap=rows % 2)


LAYOUTS = {
    "contiguous": lambda x: x,
    "fortran": np.asfortranarray,
    "shifted": lambda x: np.concatenate([x, x[:, :1]], 1)[:, :-1],
    "every other class": lambda x: x.repeat(2, 2)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "time major": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "classes in the middle": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
}


@pytest.mark.parametrize("width", [3, 17, 131])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_each_matrix(xent, width, dtype, layout):
    x = batch(3 * 37, width, dtype)[0].reshape(3, 37, width)
    labels = np.random.default_rng(0).integers(width, size=(3, 37))
    options = {"sample_weight": soft_targets((3, 37)), "reduction": "none", "extras": EXTRAS}
    arrange = LAYOUTS[layout]
    got = check(xent, arrange(x), labels, **options)
    assert got.grad.strides == np.empty_like(arrange(x)).strides
    check(xent, x, arrange(soft_targets(x.shape)), **options)
    check(xent, x, labels, out=arrange(np.empty_like(x)), **options)
    check(xent, arrange(x), labels, out=np.empty_like(x), **options)


def test_a_new_axis_leaves_the_memory_order(xent):
    logits, labels = batch(4, 5)
    assert xent(np.asfortranarray(logits)[None], labels[None]).grad.flags.f_contiguous


@pytest.mark.parametrize("axis", range(-4, 4))
def test_any_class_axis(xent, axis):
    logits = batch(1, 2 * 5 * 40 * 7)[0].reshape(2, 5, 40, 7)
    labels = logits.argmin(axis)
    got = xent(logits, labels, axis=axis, reduction="none")
    want = xent(
        np.moveaxis(logits, axis, -1).reshape(labels.size, -1), labels.ravel(), reduction="none"
    )
    np.testing.assert_allclose(got.loss.ravel(), want.loss, rtol=1e-5)
    np.testing.assert_allclose(
        np.moveaxis(got.grad, axis, -1).ravel(), want.grad.ravel(), rtol=1e-5
    )
    assert_same_bits(
        xent(logits, np.expand_dims(labels, axis), axis=axis, reduction="none").grad, got.grad
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_broadcast_and_unbatched_logits(xent, width):
    row = batch(1, width)[0][0]
    assert check(
        xent, np.broadcast_to(row, (40, width)), np.arange(40) % width
    ).grad.flags.c_contiguous
    check(xent, np.broadcast_to(row[:3, None], (3, width)), [0, 1, 2])
    got = check(xent, row, 2, reduction="none", extras=EXTRAS, sample_weight=2.0)
    assert got.loss.shape == got.prediction.shape == ()
    check(xent, row, soft_targets(width))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 3.0, "label_smoothing": 0.1}, {"extras": EXTRAS}],
    ids=["plain", "softcap", "extras"],
)
def test_in_place_gives_the_same_bits(xent, width, dtype, order, options):
    logits, labels = batch(19, width, dtype)
    logits = np.asarray(logits, order=order)
    original = logits.copy("K")
    want = xent(logits, labels, **options)
    assert_same_bits(logits, original)
    got = xent(logits, labels, out=logits, **options)
    assert got.grad is logits
    assert_same_bits(got.loss, want.loss)
    assert_same_bits(got.grad, want.grad)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**15 + 1, 2**16), (2**27 + 5, 16)])
def test_more_than_2_to_the_31_elements(backend, shape):
    if backend == "numpy":
        pytest.skip("the reference would need over 100 GB")
    logits = np.zeros(shape, np.float16)
    logits[-2:] = batch(2, shape[1], "float16")[0]
    last, labels = logits[-2:].copy(), np.ones(shape[0], np.int32)
    loss, grad = fused_xent.fused_softmax_xent(
        logits, labels, out=logits, reduction="none", backend=backend
    )
    assert_matches_reference(
        fused_xent.Result((loss[-2:], grad[-2:])), last, labels[-2:], reduction="none"
    )
