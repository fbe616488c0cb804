import numpy as np
import pytest
import scipy.special
import scipy.stats

from fused_xent import _backends, entropy, log_softmax, logsumexp, softmax
from support import FLOAT_TYPES, WIDTHS, assert_rows_close, assert_values_close, batch, bounds


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_values_match_scipy(backend, width, dtype, axis):
    x = batch(37, width, dtype)[0]
    x[0, 1] = -np.inf
    exact, (relative, _) = x.astype(np.float64), bounds(dtype)
    for ours, theirs in (softmax, scipy.special.softmax), (log_softmax, scipy.special.log_softmax):
        got = ours(x, axis, backend=backend)
        assert got.dtype == dtype
        assert_rows_close(got, theirs(exact, axis), relative, axis=axis)
    got = logsumexp(x, axis, backend=backend)
    assert got.dtype == (np.float64 if dtype == np.float64 else np.float32)
    assert_values_close(got, scipy.special.logsumexp(exact, axis), relative, relative)


@pytest.mark.parametrize("width", WIDTHS)
def test_confident_rows_keep_their_small_logarithm(backend, width):
    x = np.full(width, -40, np.float32)
    x[-1] = 0
    rest = (width - 1) * np.exp(-40)
    assert_values_close(log_softmax(x, backend=backend)[-1], -rest, 1e-5)
    assert_values_close(logsumexp(x, backend=backend), rest, 1e-5)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_undefined_rows(backend, dtype):
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.inf, np.nan], [0, -np.inf]], dtype)
    np.testing.assert_array_equal(logsumexp(x, backend=backend), [-np.inf, np.inf, np.nan, 0])
    np.testing.assert_array_equal(
        softmax(x, backend=backend).astype(float), [[np.nan] * 2] * 3 + [[1, 0]]
    )
    np.testing.assert_array_equal(
        log_softmax(x, backend=backend).astype(float), [[np.nan] * 2] * 3 + [[0, -np.inf]]
    )


def test_entropy_in_nats_and_bits():
    assert entropy([0.5, 0.25, 0.25, 0], base=2) == pytest.approx(1.5, rel=1e-15)
    assert str(entropy([1, 0])) == "0.0"
    p = softmax(batch(6, 20)[0].reshape(2, 3, 20), axis=1)
    assert entropy(p, axis=1).dtype == np.float32
    np.testing.assert_allclose(
        entropy(p, axis=1), scipy.stats.entropy(p.astype(float), axis=1), rtol=1e-6
    )
    assert np.isnan(entropy([np.nan, 1]))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_entropy_on_each_backend(backend, monkeypatch, width, dtype):
    monkeypatch.setitem(_backends._loaded, None, _backends.get_backend(backend))
    p = softmax(batch(40, width, "float64")[0] * np.arange(40)[:, None] / 8).astype(dtype)
    p[1, 1:], p[2, :2], p[3], p[4, 1], p[5, 0] = 0, 7, 0, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        ordered = np.sort(p.astype(np.longdouble))
        ratios = ordered[:, :-1] / ordered[:, -1:]
        rest, terms = ratios.sum(1), (ratios * np.log(ratios + (ratios == 0))).sum(1)
        want = np.log1p(rest) - terms / (1 + rest)
    want[5] = np.nan
    for given, axis in (p, 1), (p.T.copy(), 0):
        assert_values_close(entropy(given, axis), want, bounds(dtype)[0], 1e-33)
    p[-1, -1] = -1
    with pytest.raises(ValueError, match=r"p must.*-1"):
        entropy(p)


def test_logsumexp_of_a_few_rows_without_a_softmax(backend):
    x = np.zeros((20, 5, 4), "float32")
    x[3, 1], x[7, 2, 0], x[8, 0, 1] = -np.inf, np.inf, np.nan
    for given in x, np.asfortranarray(x):
        assert_values_close(logsumexp(given, backend=backend), scipy.special.logsumexp(x, -1), 1e-6)


def test_entropy_refuses_what_is_no_probability_or_base():
    with pytest.raises(ValueError, match=r"p must.*-0\.5"):
        entropy([1.5, -0.5])
    for base in 1, 0, -2, np.nan:
        with pytest.raises(ValueError, match="base"):
            entropy([1.0], base=base)


@pytest.mark.parametrize("axis", [None, (0, 2), (-1, 1), (1,), (0, 1, 2), (), 1], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_axes_match_scipy(backend, axis, order):
    x = np.asarray(batch(12, 5, "float64")[0].reshape(3, 4, 5), order=order)
    for ours, theirs in (softmax, scipy.special.softmax), (log_softmax, scipy.special.log_softmax):
        assert_values_close(ours(x, axis, backend=backend), theirs(x, axis), 1e-13, 1e-14)
    for keepdims in False, True:
        got = logsumexp(x, axis, keepdims=keepdims, backend=backend)
        assert_values_close(got, scipy.special.logsumexp(x, axis, keepdims=keepdims), 1e-13, 1e-14)
    p = np.abs(x) / np.abs(x).sum(axis, keepdims=True)
    assert_values_close(entropy(np.abs(x), axis), scipy.special.entr(p).sum(axis), 1e-13)


@pytest.mark.parametrize("axis", [(0, 0), (0, 2), (0.5,)], ids=str)
def test_bad_axes_are_refused(axis):
    with pytest.raises((TypeError, ValueError), match="axis"):
        logsumexp(np.zeros((2, 3)), axis)


@pytest.mark.parametrize("size", [5, 1e308, 5e-324])
def test_entropy_normalises_counts_of_any_size(size):
    assert entropy([size, size]) == pytest.approx(np.log(2), rel=1e-15)


def test_entropy_of_a_confident_row_is_relatively_exact_and_of_no_mass_is_undefined():
    assert entropy([1, 1e-30]) == pytest.approx(1e-30 * (1 + np.log(1e30)), rel=1e-13, abs=0)
    assert np.isnan(entropy([[0, 0], [np.inf, 1]])).all()
