"""Data as people hold it gives the clean result. Bad input is refused with nothing written."""

import pickle
import re

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import as_strided

import fused_xent
from support import BFLOAT16, FLOAT_TYPES, assert_same_bits, batch, soft_targets

LOGITS, LABELS = batch(4, 3)
LABELS[:] = 1, 0, 1, 0
WHOLE = np.arange(12.0).reshape(4, 3) % 5


def assert_same_result(got, want):
    assert_same_bits(got.loss, want.loss)
    assert_same_bits(got.grad, want.grad)


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)
    moved = memory[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def swapped(array):
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder())


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("hold", [unaligned, swapped, read_only])
def test_odd_memory_in_every_argument(xent, dtype, hold):
    for targets in LABELS, soft_targets((4, 3)):
        clean = {
            "logits": LOGITS.astype(dtype),
            "targets": targets,
            "weight": np.arange(1.0, 4),
            "sample_weight": np.arange(1.0, 5),
        }
        assert_same_result(
            xent(**{name: hold(value) for name, value in clean.items()}), xent(**clean)
        )


@pytest.mark.parametrize("hold", [unaligned, swapped])
def test_odd_memory_in_place(xent, hold):
    logits = hold(LOGITS)
    assert xent(logits, LABELS, out=logits).grad is logits
    np.testing.assert_array_equal(logits, xent(LOGITS, LABELS).grad)


def test_memory_maps(xent, tmp_path):
    np.save(tmp_path / "x.npy", LOGITS)
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=(4, 3))
    logits = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same_result(xent(logits, LABELS, out=out), xent(LOGITS, LABELS))


@pytest.mark.parametrize(
    "logits",
    [
        WHOLE.astype("u1"),
        WHOLE.astype("i8"),
        WHOLE.tolist(),
        list(WHOLE.astype("f4")),
        pd.DataFrame(WHOLE, dtype="f4"),
        pd.DataFrame(WHOLE).astype({0: "Int64", 1: "Float32"}),
    ],
    ids=["uint8", "int64", "lists", "list of arrays", "frame", "nullable frame"],
)
def test_other_logits_become_float64(xent, logits):
    assert_same_result(xent(logits, LABELS), xent(WHOLE, LABELS))


@pytest.mark.parametrize(
    "labels",
    [
        *(
            LABELS.astype(t)
            for t in [
                *np.typecodes["AllInteger"],
                *np.typecodes["Float"],
                bool,
                object,
                BFLOAT16,
                ml_dtypes.int4,
            ]
        ),
        *(
            LABELS.tolist(),
            tuple(LABELS),
            LABELS[:, None],
            LABELS.repeat(2)[::2],
            pd.DataFrame(LABELS),
        ),
        *(pd.Series(LABELS, index=[9, 3, 5, 1], dtype=t) for t in ("i8", "Int64", "category")),
    ],
)
def test_labels_of_any_type_and_container(xent, labels):
    assert_same_result(xent(LOGITS, labels), xent(LOGITS, LABELS))


@pytest.mark.parametrize(
    "dtype", [bool, "u1", "i8", ml_dtypes.float8_e4m3fn, *FLOAT_TYPES], ids=str
)
def test_probabilities_of_any_type(xent, dtype):
    q = np.eye(3)[LABELS]
    assert_same_result(xent(LOGITS, q.astype(dtype)), xent(LOGITS, q))


def test_with_one_class_floats_are_probabilities_and_integers_labels(xent):
    logits = np.zeros((2, 1))
    assert xent(logits, [[0.5], [1.0]]).loss == xent(logits, [[0], [0]]).loss == 0
    with pytest.raises(fused_xent.LabelError):
        xent(logits, [[0], [1]])


@pytest.mark.parametrize(
    ("dtype", "label", "ignore_index", "ignored"),
    [
        ("u1", 156, -100, False),
        ("u1", 255, -1, False),
        ("u1", 255, 255, True),
        ("i1", -1, 255, False),
        ("i4", 5, 2**32 + 5, False),
        ("i8", 2**32 + 1, None, False),
        ("i8", -100, None, False),
        ("i8", 2**63 - 1, 2**63 - 1, True),
        ("i8", 2**63 - 2, 2**63 - 1, False),
        ("i8", -1, 2**64 - 1, False),
        ("u8", 2**64 - 100, -100, False),
        ("u8", 2**64 - 1, 2**64 - 1, True),
        ("f4", -100, -100, True),
        ("f4", 2**24, 2**24 + 1, False),
        ("f8", 2**53, 2**53 + 1, False),
        ("f2", 2048, 2049, False),
        ("f8", -100.5, -100, False),
    ],
)
@pytest.mark.parametrize("copies", [1, 10])
def test_ignore_index_is_compared_by_value(xent, dtype, label, ignore_index, ignored, copies):
    logits = np.tile(LOGITS, (copies, 1))
    labels = np.array([0, 1, label, 2] * copies, dtype)
    if ignored:
        assert_same_result(
            xent(logits, labels, ignore_index=ignore_index), xent(logits, [0, 1, -100, 2] * copies)
        )
    else:
        with pytest.raises(ValueError, match=re.escape(f"targets[2] is {labels[2].item()}")):
            xent(logits, labels, ignore_index=ignore_index)


@pytest.mark.parametrize("label", [2**32 + 1, 2**32 - 100, 1 - 2**32, -(2**63)])
def test_all_64_bits_of_a_label_count_at_any_position(xent, label):
    for row in range(40):
        with pytest.raises(ValueError, match=re.escape(f"targets[{row}] is {label}")):
            xent(np.zeros((40, 3), np.float32), np.where(np.arange(40) == row, label, 0))


@pytest.mark.parametrize("logits_type", ["float32", "float64"])
@pytest.mark.parametrize("labels_type", ["float32", "float64"])
def test_float_labels_are_checked_at_any_position(xent, logits_type, labels_type):
    logits, labels = batch(40, 3, logits_type)
    given = np.where(labels, labels, -0.0).astype(labels_type)
    assert_same_result(xent(logits, given), xent(logits, labels))
    for row, label in enumerate(
        [0.5, 1.5, 2.0000005, 1e-40, -1e-9, -1, 3, 2**23, np.nan, np.inf] * 4
    ):
        with pytest.raises(ValueError, match=re.escape(f"targets[{row}] is")):
            xent(logits, np.where(np.arange(40) == row, label, given).astype(labels_type))


def test_options_as_numpy_scalars(xent):
    options = {
        "ignore_index": np.int8(0),
        "axis": np.int64(1),
        "normalizer": np.array(2),
        "temperature": np.float16(2),
        "z_loss": 1,
    }
    plain = {name: np.asarray(value).item() for name, value in options.items()}
    assert_same_result(xent(LOGITS, LABELS, **options), xent(LOGITS, LABELS, **plain))


def test_the_result_is_a_pair_with_attributes(xent):
    result = pickle.loads(pickle.dumps(xent(LOGITS, LABELS, extras="prediction")))
    loss, grad = result
    assert result.loss is loss
    assert result.grad is grad
    assert list(result.prediction) == list(LOGITS.argmax(1))
    assert not hasattr(result, "entropy")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan, np.inf, 1e30])
def test_a_bad_label_is_located_before_anything_is_written(xent, order, label):
    logits = np.ones((300, 400, 3), np.float32, order)
    labels = np.zeros((300, 400), type(label))
    labels[298, 123] = label
    with pytest.raises(
        ValueError, match=re.escape(f"targets[298, 123] is {label}") + r".*\[0, 3\)"
    ):
        xent(logits, labels, out=logits, reduction="none")
    assert (logits == 1).all()


REFUSED = [
    ("logits", LOGITS.astype(complex), TypeError, "complex128"),
    ("logits", np.ma.array(LOGITS), TypeError, "masked"),
    ("logits", list(np.ma.array(LOGITS)), TypeError, "masked"),
    ("targets", [0, 0, 0, 10**400], TypeError, "fit float64"),
    ("logits", LOGITS.astype(str), TypeError, "text"),
    ("logits", [[1, 2], [3]], ValueError, "rectangular"),
    ("logits", None, TypeError, "None"),
    ("logits", 1.0, ValueError, "scalar"),
    ("logits", np.zeros((4, 0)), ValueError, "at least one class"),
    ("targets", list("abcd"), TypeError, "text"),
    ("targets", pd.Series(list("0101")), TypeError, "'0'"),
    ("targets", pd.Series([0, 1, None, 1], dtype=object), TypeError, "None"),
    ("targets", np.ma.array(LABELS), TypeError, "masked"),
    ("targets", LABELS[:3], ValueError, r"\(4,\).*\(4, 3\).*got \(3,\)"),
    ("targets", LABELS[None], ValueError, r"got \(1, 4\)"),
    ("targets", np.ones((4, 2)), ValueError, r"got \(4, 2\)"),
    ("weight", np.ones(4), ValueError, r"\(3,\).*got \(4,\)"),
    ("weight", np.ones(3, complex), TypeError, "complex"),
    ("weight", {0: 1.0}, TypeError, "real numbers"),
    ("sample_weight", np.ones(3), ValueError, r"\(4,\).*got \(3,\)"),
    ("sample_weight", np.ma.ones(4), TypeError, "masked"),
    *(("label_smoothing", v, ValueError, "from 0 to 1") for v in (-0.1, 1.1, np.nan)),
    *(
        (n, v, ValueError, "> 0")
        for n in ("temperature", "softcap")
        for v in (0, -1, np.inf, np.nan)
    ),
    *(
        (n, v, ValueError, ">= 0")
        for n in ("z_loss", "normalizer")
        for v in (-1, np.inf, np.nan, 10**400)
    ),
    *(("grad_scale", v, ValueError, "finite") for v in (np.inf, np.nan)),
    *(("temperature", v, TypeError, "real number") for v in ("2", None, 1j, np.ones(2), [1.0])),
    *(("ignore_index", v, TypeError, "integer") for v in (0.5, "pad", True)),
    *(("reduction", v, ValueError, "'mean', 'sum' or 'none'") for v in ("avg", None, [])),
    ("axis", 2, ValueError, r"\[-2, 2\)"),
    *(("axis", v, TypeError, "integer") for v in (None, (0, 1), 1.0)),
    ("extras", ["lse"], ValueError, "'lse'"),
    ("extras", 3, TypeError, "sequence"),
    *(("backend", v, ValueError, "numpy") for v in ("fast", "cuda", [])),
    ("out", [[0.0] * 3] * 4, TypeError, "list"),
    ("out", np.ma.zeros((4, 3), "f4"), TypeError, "MaskedArray"),
    ("out", np.zeros((3, 4), "f4"), ValueError, r"\(4, 3\), got \(3, 4\)"),
    ("out", np.zeros((4, 3)), TypeError, "float32, got float64"),
    ("out", read_only(np.zeros((4, 3), "f4")), ValueError, "read-only"),
    *(
        ("out", as_strided(np.zeros(20, "f4"), (4, 3), s), ValueError, "overlap itself")
        for s in [(0, 4), (4, 0), (8, 4), (12, 2)]
    ),
]


@pytest.mark.parametrize(("name", "value", "error", "cause"), REFUSED)
def test_bad_arguments_are_named(xent, name, value, error, cause):
    out = np.ones_like(LOGITS)
    with pytest.raises(error, match=f"(?s){name}.*{cause}"):
        xent(**{"logits": LOGITS, "targets": LABELS, "out": out, name: value})
    assert (out == 1).all()


def test_options_that_exclude_each_other(xent):
    with pytest.raises(ValueError, match=r"normalizer.*'sum'"):
        xent(LOGITS, LABELS, normalizer=2, reduction="sum")
    with pytest.raises(ValueError, match=r"hessian.*softcap"):
        xent(LOGITS, LABELS, softcap=2, extras=["hessian"])


def test_out_may_not_overlap_an_input(xent):
    memory = np.zeros((5, 4), np.float32)
    square, apart = memory[:4], np.zeros((4, 4), np.float32)
    overlapping = [
        ("logits", memory[1:]), ("logits", square.T), ("logits", square[::-1]), ("targets", square),
        ("targets", square[:, 0]), ("weight", square[0]), ("sample_weight", square[0]),
    ]  # fmt: skip
    for name, value in overlapping:
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            xent(**{"logits": apart, "targets": [0] * 4, name: value}, out=square)
    assert not memory.any()


def test_out_may_interleave_with_the_logits_or_be_another_view_of_them(xent):
    memory = LOGITS.repeat(2, 1)
    want = xent(LOGITS, LABELS)
    assert_same_result(xent(memory[:, ::2], LABELS, out=memory[:, 1::2]), want)
    assert_same_result(xent(memory[:, ::2], LABELS, out=memory[:, ::2]), want)
