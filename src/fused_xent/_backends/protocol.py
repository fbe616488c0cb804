"""What a backend is given, and what it offers."""

import dataclasses
from typing import Any, Final, Literal, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
SoftmaxForm: TypeAlias = Literal["softmax", "log_softmax"]

FLOAT16: Final = np.dtype(np.float16)
BFLOAT16: Final = np.dtype(ml_dtypes.bfloat16)
FLOAT32: Final = np.dtype(np.float32)
FLOAT64: Final = np.dtype(np.float64)
INT32: Final = np.dtype(np.int32)
INT64: Final = np.dtype(np.int64)

# The type of the loss for each type of logits.
LOSS_TYPES: Final[dict[DType, DType]] = {
    FLOAT16: FLOAT32,
    BFLOAT16: FLOAT32,
    FLOAT32: FLOAT32,
    FLOAT64: FLOAT64,
}

# Here z is the logits after the softcap, e = exp((z - max) / temperature), and a is the target
# mass from probabilities and smoothing. A label's own mass is added in the finish stage.
STATISTICS: Final = np.dtype(
    [
        ("max", "f8"),  # of z, and finite even if all classes are masked
        ("rest", "f8"),  # sum(e) - 1, formed without the top class
        ("mass", "f8"),  # sum(a)
        ("gap", "f8"),  # sum(a * (max - z))
        ("low_mass", "f8"),  # sum(a) without the top class, if that is alone
        ("top_mass", "f8"),  # a at the top class, if that is alone
        ("label_logit", "f8"),  # z at the label, or -inf if another shard has it
    ]
)


class Shard(NamedTuple):
    """Where the logits lie among the classes that labels and class weights refer to."""

    first_class: int
    all_classes: int


@dataclasses.dataclass
class Problem:
    """A checked call. All arrays are aligned and in native byte order.

    A matrix has the classes on its last axis, any strides, and one of the four floating types.
    A column is contiguous, with a value for each row of the logits, counted in C order.
    """

    logits: Array
    loss: CrossEntropy
    threads: int
    shard: Shard | None = None
    labels: Array | None = None  # column of int32, int64, float32 or float64
    ignore_index: int | None = None  # as it compares with `labels`
    probabilities: Array | None = None  # matrix
    weight: Array | None = None  # contiguous float64, one per class
    sample_weight: Array | None = None  # column of float32 or float64
    statistics: Array | None = None  # column of STATISTICS, merged over all shards
    divisor: float | None = None  # as Reduction.divisor
    grad_scale: float = 1.0
    softmax_form: SoftmaxForm | None = None  # what `out` gets in place of the gradient of a loss
    out: Array | None = None  # matrix, which may be the logits
    hessian: Array | None = None  # matrix
    row_loss: Array | None = None  # this and the next two are columns of the loss's type
    logsumexp: Array | None = None
    entropy: Array | None = None
    prediction: Array | None = None  # column of int64


@dataclasses.dataclass
class DivergenceProblem:
    """Its fields mean what they mean in Problem."""

    logits: Array
    teacher: Array  # matrix
    loss: Divergence
    threads: int
    sample_weight: Array | None = None
    divisor: float | None = None
    grad_scale: float = 1.0
    out: Array | None = None
    row_loss: Array | None = None


class BadRowError(Exception):
    """A backend's report of the first row whose label is no class. Its argument is the row."""


class Backend(Protocol):
    """Each call raises BadRowError before it writes anything. merge.py serves all backends."""

    def scan(self, problem: Problem, row_weights: Array | None, /) -> float:
        """Return the mean's denominator, and fill a float64 column with 0 for ignored rows."""

    def measure(self, problem: Problem, statistics: Array, /) -> None:
        """Fill a column of STATISTICS."""

    def evaluate(self, problem: Problem, /) -> float:
        """Finish the rows and write the outputs, after measuring unless there are `statistics`.

        Returns the reduced loss, rounded to its type, unless the problem has `row_loss`.
        """

    def evaluate_divergence(self, problem: DivergenceProblem, /) -> float:
        """As `evaluate`, for a divergence."""

    def entropy(self, weights: Array, entropies: Array, threads: int, /) -> None:
        """Fill a column with the entropy of each row of a matrix, or NaN if it has none."""
