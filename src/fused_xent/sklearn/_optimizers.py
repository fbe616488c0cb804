"""L-BFGS and gradient steps. Each returns the parameters and the objective's values on the way."""

import warnings

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fused_xent._backends.protocol import Array
from fused_xent.sklearn._objective import Objective


def _record(curve: list[float], progress: tqdm, loss: float) -> None:
    curve.append(float(loss))
    progress.set_postfix(loss=f"{loss:.6g}", refresh=False)
    progress.update()


def lbfgs(
    objective: Objective, start: Array, max_iter: int, tol: float, verbose: int
) -> tuple[Array, list[float]]:
    curve: list[float] = []
    options = {"maxiter": max_iter, "maxls": 50, "gtol": tol, "ftol": 64 * np.finfo(float).eps}
    with tqdm(total=max_iter, disable=not verbose) as progress, objective.on_threads() as function:
        result = scipy.optimize.minimize(
            function,
            start,
            method="L-BFGS-B",
            jac=True,
            callback=lambda intermediate_result: _record(curve, progress, intermediate_result.fun),
            options=options,
        )
    if not result.success:
        message = (
            f"L-BFGS stopped after {result.nit} iterations without converging ({result.message})"
        )
        warnings.warn(
            f"{message}: raise max_iter, or scale the data", ConvergenceWarning, stacklevel=4
        )
    return result.x, curve


def gradient_steps(
    objective: Objective, start: Array, batch_size: int, learning_rate: float, verbose: int
) -> tuple[Array, list[float]]:
    curve: list[float] = []
    batches = [slice(i, i + batch_size) for i in range(0, len(objective.labels), batch_size)]
    batches = [rows for rows in batches if objective.row_weights[rows].sum() > 0]
    parameters = start
    with tqdm(total=len(batches), disable=not verbose) as progress:
        for rows in batches:
            with objective.select(rows).on_threads() as function:
                value, gradient = function(parameters)
            # This makes the penalty's step implicit, so that a small C cannot make it diverge.
            objective.split(gradient)[0][...] /= 1 + learning_rate * objective.penalty
            parameters = parameters - learning_rate * gradient
            _record(curve, progress, value)
    return parameters, curve
