"""What softmax regression minimises, and the threads that evaluate it."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from fused_xent._backends.protocol import Array
from fused_xent._host.chunks import LinearLoss, even_chunk_size, most_chunk_rows, split_rows
from fused_xent._inputs.tensors import Data
from fused_xent._runtime.threads import get_num_threads
from fused_xent._spec.cross_entropy import CrossEntropy

# Less work than this does not pay for handing it to a thread.
_LOGITS_PER_THREAD: Final = 1 << 16

_blas_lock: Final = threading.Lock()


@contextlib.contextmanager
def _one_blas_thread(libraries: ThreadpoolController) -> Iterator[None]:
    """The limit is the whole process's. A second fit would note it as the one to put back."""
    with contextlib.ExitStack() as stack:
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            stack.enter_context(libraries.limit(limits=1, user_api="blas"))
        yield


class Objective(NamedTuple):
    """The weighted mean loss plus penalty * ||W||^2 / 2, of flat parameters: W, then b if any."""

    X: Data
    labels: Array
    row_weights: Array
    classes: int
    loss: CrossEntropy
    penalty: float

    def split(self, parameters: Array) -> tuple[Array, Array]:
        """Views of W and b. With two classes the first one's logit is 0, and has no parameters."""
        rows = 1 if self.classes == 2 else self.classes
        size = rows * self.X.shape[1]
        return parameters[:size].reshape(rows, -1), parameters[size:]

    def select(self, rows: slice) -> "Objective":
        return self._replace(
            X=self.X[rows], labels=self.labels[rows], row_weights=self.row_weights[rows]
        )

    @contextlib.contextmanager
    def on_threads(self) -> Iterator[Callable[[Array], tuple[float, Array]]]:
        """Yields the function from parameters to the value and its gradient.

        Threads that each take their rows through all steps keep them in cache, where the BLAS's
        threads and the kernel's would take turns and spin in each other's way.
        """
        rows, weights = len(self.labels), self.row_weights / self.row_weights.sum()
        threads = max(1, min(get_num_threads(), rows * self.classes // _LOGITS_PER_THREAD))
        size = even_chunk_size(rows, most_chunk_rows(self.classes * self.X.dtype.itemsize))
        parts = [
            LinearLoss(
                self.X,
                self.labels,
                weights,
                split_rows(counted, size),
                self.loss,
                threads=1 if threads > 1 else None,
            )
            for counted in np.array_split(np.flatnonzero(weights), threads)
        ]
        if threads == 1:
            yield lambda parameters: self._evaluate(parameters, parts, map)
            return
        limited = _one_blas_thread(ThreadpoolController())(self._evaluate)
        with ThreadPoolExecutor(threads) as pool:
            yield lambda parameters: limited(parameters, parts, pool.map)

    def _evaluate(
        self, parameters: Array, parts: list[LinearLoss], run: Callable[..., Iterable[Data]]
    ) -> tuple[float, Array]:
        coef, intercept = self.split(parameters)
        fixed, dtype = self.classes - len(coef), self.X.dtype
        weight = np.pad(coef.astype(dtype), ((fixed, 0), (0, 0)))
        bias = np.pad(intercept.astype(dtype), (fixed, 0)) if len(intercept) else None
        losses, grad_weights, grad_biases = zip(
            *run(lambda part: part(weight, bias), parts), strict=True
        )
        flat = [(np.sum(grad_weights, 0)[fixed:] + self.penalty * coef).ravel()]
        if bias is not None:
            flat.append(np.sum(grad_biases, 0)[fixed:])
        return float(sum(losses) + self.penalty / 2 * np.square(coef).sum()), np.concatenate(flat)
