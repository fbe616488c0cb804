"""Random problems through each path of the torch adapter, held to the accuracy table."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from random_problems import check_linear_problem, hard_problem, seeded
from support import BFLOAT16, check

torch = pytest.importorskip("torch")

from torch_models import EAGER_WAYS, Model, compiled, eager, problem, transformed, with_graph


def to_torch(value):
    """Keeps the order of the axes in memory."""
    if not isinstance(value, np.ndarray):
        return value.item() if isinstance(value, np.generic) else value
    if value.dtype == BFLOAT16:
        return to_torch(value.view(np.int16)).view(torch.bfloat16)
    reversed_axes = min(value.strides, default=0) < 0
    return torch.from_numpy(value.copy("K") if reversed_axes else value).detach()


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def run(way, rows_require_grad, form, layer, x, targets, grad_scale, sample_weight=None, **options):
    if rows_require_grad and sample_weight is None:
        sample_weight = np.ones(np.delete(x.shape, options.get("axis", -1)))
    rows = None if sample_weight is None else to_torch(sample_weight).clone()
    if rows_require_grad:
        rows.requires_grad_()
    model = Model(form, *map(to_torch, layer), **{k: to_torch(v) for k, v in options.items()})
    results = way(model, to_torch(x).requires_grad_(), to_torch(targets), rows, upstream=grad_scale)
    return [to_numpy(result) for result in results]


def xent(way, rows_require_grad, logits, targets, **options):
    loss, grad = run(way, rows_require_grad, "cross_entropy", (), logits, targets, **options)
    return SimpleNamespace(loss=loss, grad=grad)


def linear_xent(way, rows_require_grad, x, w, targets, linear_bias, **options):
    layer = w, linear_bias
    results = run(way, rows_require_grad, "linear_cross_entropy", layer, x, targets, **options)
    return [*results, None] if linear_bias is None else results


def random_upstream(rng):
    """An upstream gradient of exactly 1 may take a shorter path."""
    return float(rng.choice([1, 1, 2, -0.375]))


PATHS = pytest.mark.parametrize(
    ("way", "rows_require_grad", "seeds"),
    [
        pytest.param(eager, False, range(400), id="kernel"),
        pytest.param(eager, True, range(400, 600), id="weights that require grad"),
        pytest.param(with_graph, False, range(600, 800), id="create_graph"),
        pytest.param(transformed, False, range(800, 1000), id="vjp"),
        pytest.param(compiled, False, range(1000, 1008), id="compiled kernel"),
        pytest.param(compiled, True, range(1008, 1011), id="compiled torch operations"),
    ],
)


@PATHS
def test_cross_entropy(way, rows_require_grad, seeds):
    for seed in seeds:
        with seeded(seed) as rng:
            logits, targets, options = hard_problem(rng)
            options.pop("extras", None)
            options["grad_scale"] = random_upstream(rng)
            check(functools.partial(xent, way, rows_require_grad), logits, targets, **options)


@PATHS
def test_linear_cross_entropy(way, rows_require_grad, seeds):
    for seed in seeds:
        with seeded(seed) as rng:
            call = functools.partial(linear_xent, way, rows_require_grad)
            check_linear_problem(call, rng, grad_scale=random_upstream(rng))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("way", EAGER_WAYS)
def test_a_single_class_that_is_not_finite_has_a_nan_gradient(way, value):
    logits = torch.tensor([[value], [1.0]], requires_grad=True)
    loss, grad = way(Model("cross_entropy"), logits, torch.tensor([0, 0]))
    assert loss.isnan()
    assert grad[0].isnan()
    assert grad[1] == 0


@pytest.mark.parametrize("way", EAGER_WAYS)
def test_a_mean_of_nothing_has_zero_gradients_whatever_the_input_holds(way):
    model, x, y = problem("linear_cross_entropy", normalizer=0)
    x.data[0] = torch.nan
    loss, *grads = way(model, x, y)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)
