"""The formulas as they are written, in mpmath, with the edges as separate rules."""

import math
from types import SimpleNamespace

import mpmath
import numpy as np

mpmath.mp.dps = 400  # enough to see exp(-700) beside 1


def _number(value):
    return mpmath.mpf(float(value))


def _log_term(mass, log_p):
    """No mass on a masked class costs nothing."""
    return -mass * log_p if mass else 0


def _row(
    x, q, weight=None, label_smoothing=0, temperature=1, softcap=None, z_loss=0, focal_gamma=0
):
    """One unweighted row, as arrays of mpmath numbers."""
    if not np.isfinite(np.max(np.asarray(x, np.float64))):
        row = np.full(len(x), mpmath.nan)
        return {"grad": row, "hessian": row} | dict.fromkeys(
            ["loss", "logsumexp", "entropy"], mpmath.nan
        )
    x, q = (np.array([_number(v) for v in values]) for values in (x, q))
    w = 1 if weight is None else np.array([_number(v) for v in weight])
    eps, temperature, z_loss = map(_number, (label_smoothing, temperature, z_loss))

    z, slope = x.copy(), np.ones_like(x)
    for c, v in enumerate(x):
        if softcap and mpmath.isfinite(v):
            cap = _number(softcap)
            z[c], slope[c] = cap * mpmath.tanh(v / cap), mpmath.sech(v / cap) ** 2
    z, slope = z / temperature, slope / temperature
    lse = mpmath.log(sum(map(mpmath.exp, z)))
    log_p = z - lse
    p = np.array([mpmath.exp(v) for v in log_p])
    a = w * (q * (1 - eps) + eps / len(x))

    cross_entropy, pull = sum(map(_log_term, a, log_p)), p * sum(a) - a
    if focal_gamma:
        label, gamma = q.argmax(), _number(focal_gamma)
        others = sum(np.delete(p, label))
        factor = others**gamma
        if others and p[label]:
            # This is the derivative of the factor, times the cross-entropy.
            pull = pull + (p - q) * (gamma * p[label] / others * cross_entropy)
        cross_entropy, pull = cross_entropy * factor, pull * factor
    return {
        "loss": cross_entropy + z_loss * lse**2,
        "grad": (pull + p * (2 * z_loss * lse)) * slope,
        "hessian": (p * (1 - p) * (sum(a) + 2 * z_loss * lse) + p**2 * (2 * z_loss))
        / temperature**2,
        "logsumexp": lse,
        "entropy": sum(map(_log_term, p, log_p)),
    }


def exact_row(x, q, **options):
    return {name: np.array(value, np.float64) for name, value in _row(x, q, **options).items()}


def exact_xent(
    logits,
    targets,
    *,
    weight=None,
    sample_weight=None,
    ignore_index=-100,
    reduction="mean",
    normalizer=None,
    axis=-1,
    grad_scale=1,
    extras=(),
    **options,
):
    """What `fused_softmax_xent` returns, rounded once to float64, and with every extra."""
    x = np.moveaxis(np.asarray(logits, np.float64), axis, -1)
    batch_shape, classes = x.shape[:-1], x.shape[-1]
    soft = targets.shape == logits.shape and (classes > 1 or targets.dtype.kind not in "iub")
    targets = np.moveaxis(targets, axis, -1) if soft else targets.reshape(batch_shape)
    weights = np.ones(batch_shape) if sample_weight is None else sample_weight

    counted, total = {}, 0
    for i in np.ndindex(batch_shape):
        s = _number(weights[i])
        if s == 0 or (not soft and int(targets[i]) == ignore_index):
            continue
        q = targets[i] if soft else np.arange(classes) == int(targets[i])
        counted[i] = s, _row(x[i], q, weight, **options)
        total += s if soft or weight is None else s * _number(weight[int(targets[i])])
    divisor = 1 if reduction != "mean" else total if normalizer is None else _number(normalizer)

    losses = np.zeros(batch_shape, object)
    grad, hessian = np.zeros(x.shape), np.zeros(x.shape)
    logsumexp, entropy = np.zeros(batch_shape), np.zeros(batch_shape)
    prediction = np.full(batch_shape, -1)
    for i, (s, row) in counted.items():
        losses[i], logsumexp[i], entropy[i] = s * row["loss"], row["logsumexp"], row["entropy"]
        prediction[i] = x[i].argmax()
        if divisor:
            grad[i] = row["grad"] * (s * _number(grad_scale) / divisor)
            hessian[i] = row["hessian"] * (s / divisor)
    if reduction != "none":
        losses = losses.sum() / divisor if divisor else math.nan
    return SimpleNamespace(
        loss=np.array(losses, np.float64),
        grad=np.moveaxis(grad, -1, axis),
        hessian=np.moveaxis(hessian, -1, axis),
        logsumexp=logsumexp,
        entropy=entropy,
        prediction=prediction,
    )


def exact_divergence(x, teacher, beta=0, temperature=1, softcap=None, teacher_softcap=None):
    """One row's loss and gradient, and the size of the terms that cancel in that."""
    if not all(np.isfinite(np.max(np.asarray(side, np.float64))) for side in (x, teacher)):
        return math.nan, np.full(len(x), math.nan), 0

    def softmax(row, cap):
        row = [_number(v) for v in row]
        capped = [cap * mpmath.tanh(v / cap) if cap and mpmath.isfinite(v) else v for v in row]
        top = max(capped)
        e = np.array([mpmath.exp((z - top) / _number(temperature)) for z in capped])
        return e / sum(e), [
            mpmath.sech(v / cap) ** 2 if cap and mpmath.isfinite(v) else 1 for v in row
        ]

    def log_ratios(a, b):
        """Each a * log(a / b)."""
        return np.array(
            [
                0 if not u else u * mpmath.log(u / v) if v else mpmath.inf
                for u, v in zip(a, b, strict=True)
            ]
        )

    (p, slope), t, beta = softmax(x, softcap), softmax(teacher, teacher_softcap)[0], _number(beta)
    if beta == 0:
        loss, u = sum(log_ratios(t, p)), p - t
    elif beta == 1:
        loss, u = sum(log_ratios(p, t)), log_ratios(p, t)
    else:
        m = beta * t + (1 - beta) * p
        u = (1 - beta) * log_ratios(p, m)
        loss = beta * sum(log_ratios(t, m)) + sum(u)
    if mpmath.isinf(sum(u)):
        return math.inf, np.full(len(x), math.nan), 0
    others = np.delete(u, p.argmax())
    size = sum(abs(others)) / temperature if beta else 0
    return float(loss), np.array((u - p * sum(u)) * slope / temperature, np.float64), float(size)
