"""The checked description of a call, which is all that a backend sees.

The C++ bindings read these tuples by position, and the enumerations by value.
"""

from typing import Any, Final, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

FLOAT16: Final = np.dtype(np.float16)
BFLOAT16: Final = np.dtype(ml_dtypes.bfloat16)
FLOAT32: Final = np.dtype(np.float32)
FLOAT64: Final = np.dtype(np.float64)
INT32: Final = np.dtype(np.int32)
INT64: Final = np.dtype(np.int64)

# The type of the loss for each type of logits.
LOSS_TYPES: Final[dict[np.dtype[Any], np.dtype[Any]]] = {
    FLOAT16: FLOAT32,
    BFLOAT16: FLOAT32,
    FLOAT32: FLOAT32,
    FLOAT64: FLOAT64,
}

MEAN, SUM, NONE = range(3)
GRADIENT, SOFTMAX, LOG_SOFTMAX = range(3)


class Options(NamedTuple):
    ignore_index: int | None = None
    reduction: int = NONE
    label_smoothing: float = 0.0
    normalizer: float | None = None
    temperature: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    grad_scale: float = 1.0


class Problem(NamedTuple):
    """All arrays are aligned and in native byte order.

    A matrix has the classes on its last axis, any strides, and one of the four floating types.
    A column is contiguous, with a value for each row of the logits, counted in C order.
    """

    logits: Array
    labels: Array | None = None  # column of int32, int64, float32 or float64
    probabilities: Array | None = None  # matrix
    weight: Array | None = None  # contiguous float64, one per class
    sample_weight: Array | None = None  # column of float32 or float64
    options: Options = Options()
    output: int = GRADIENT  # what `out` receives; the others have no targets and no loss
    out: Array | None = None  # matrix; may be the logits
    hessian: Array | None = None  # matrix
    row_loss: Array | None = None  # this and the next two: columns of the loss's type
    logsumexp: Array | None = None
    entropy: Array | None = None
    prediction: Array | None = None  # column of int64


class Result(tuple[Any, Any]):
    """Unpacks to `(loss, grad)`. Each requested extra is an attribute."""

    logsumexp: Any
    entropy: Any
    prediction: Any
    hessian: Any

    @property
    def loss(self) -> Any:
        return self[0]

    @property
    def grad(self) -> Any:
        return self[1]


class BadRowError(Exception):
    """A backend's report of the first row whose label is no class. Its argument is the row."""


class Backend(Protocol):
    def evaluate(self, problem: Problem, threads: int, /) -> float:
        """Fill the outputs and return the reduced loss, already rounded to its type.

        Raises BadRowError before it writes anything.
        """

    def denominator(self, problem: Problem, threads: int, /) -> float:
        """Return the mean's own denominator without reading the logits, or raise BadRowError."""
