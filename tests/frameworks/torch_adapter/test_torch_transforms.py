"""First derivatives stay on the kernel under `torch.func`, and when more than the logits learn."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.func import grad, hessian, jacrev, vmap
from torch.testing import assert_close

from fused_xent.torch import _formulas, cross_entropy, linear_cross_entropy, token_log_probs


@pytest.fixture
def without_formulas(monkeypatch):
    monkeypatch.setattr(_formulas, "cross_entropy", None)


def problem(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64), torch.randint(shape[-1], shape[:-1])


@pytest.mark.usefixtures("without_formulas")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, y: grad(f)(x[0], y[0]),
        lambda f: vmap(f),
        lambda f: vmap(grad(f)),
        lambda f: lambda x, y: vmap(grad(f), (None, 0))(x[0], y),
        lambda f: lambda x, y: vmap(grad(f), (1, None))(x.transpose(0, 1), y[0]),
        lambda f: grad(lambda x, y: vmap(f)(x, y).square().sum()),
        lambda f: lambda x, y: jacrev(functools.partial(f, reduction="none"))(x[0], y[0]),
    ],
)
def test_reverse_mode_and_vmap(transform):
    x, y = problem(3, 4, 5)
    y[0, 1], options = -100, {"weight": torch.arange(1.0, 6).double()}
    functions = (functools.partial(f, **options) for f in (cross_entropy, F.cross_entropy))
    assert_close(*(transform(f)(x, y) for f in functions))


@pytest.mark.parametrize(
    "second", [hessian, lambda f: jacrev(jacrev(f)), lambda f: grad(lambda x: grad(f)(x).norm())]
)
def test_second_derivatives_leave_an_ignored_nan_row_alone(second):
    x, y = problem(4, 5)
    y[0] = -100
    want = second(lambda x: F.cross_entropy(x, y))(x)
    x[0] = torch.nan
    assert_close(second(lambda x: cross_entropy(x, y))(x), want)


@pytest.mark.usefixtures("without_formulas")
def test_targets_row_weights_and_a_normalizer_that_learn():
    x, q, s = problem(4, 5)[0], torch.rand(4, 5).double(), torch.tensor([0.0, 1, 2, 3]).double()
    inputs = [t.requires_grad_() for t in (x, q, s, torch.tensor(3.0).double())]
    options = {"weight": torch.arange(1.0, 6).double(), "label_smoothing": 0.1}
    got = cross_entropy(x, q, sample_weight=s, normalizer=inputs[3], temperature=2, **options)
    want = (s * F.cross_entropy(x / 2, q, reduction="none", **options)).sum() / inputs[3]
    assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in (got, want)))


class Marked(torch.Tensor):
    pass


@pytest.mark.usefixtures("without_formulas")
def test_a_subclass_that_only_marks_a_tensor():
    x, y = problem(4, 5)
    marked, want = y.as_subclass(Marked), F.cross_entropy(x.requires_grad_(), y)
    for got in (
        cross_entropy(x, marked),
        cross_entropy(x.as_subclass(Marked), marked),
        linear_cross_entropy(x, torch.eye(5).double(), marked),
        -token_log_probs(x, marked).mean(),
    ):
        assert_close(*((t, torch.autograd.grad(t, x, retain_graph=True)) for t in (got, want)))


@pytest.mark.parametrize("gap", [0.05, 1, 1e4, 1e12, 1e30])
def test_the_focal_formulas_hold_however_low_the_label_lies(gap):
    x, y = torch.tensor([[2 - gap, 0, 1, 2]], dtype=torch.float64), torch.tensor([0])
    x, weight = x.requires_grad_(), torch.ones(4, dtype=torch.float64)
    # A weight that learns takes the call to the formulas.
    losses = [cross_entropy(x, y, w, focal_gamma=2) for w in (None, weight.requires_grad_())]
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses), rtol=1e-13, atol=0)


def test_a_numpy_number_as_an_option_when_compiled():
    x, y = problem(4, 5)
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    for smoothing in np.linspace(0.1, 0.2, 2):
        want = F.cross_entropy(x, y, label_smoothing=smoothing)
        assert_close(compiled(x, y, label_smoothing=smoothing), want)


def ratio_to_a_constant(loss, y):
    def ratio(x):
        with torch.no_grad():
            before = loss(x, y)
        return (before - loss(x, y)).exp()

    return ratio


def times_a_constant_gradient(loss, y):
    return lambda x: (torch.autograd.grad(loss(x, y), x)[0] * x).sum()


@pytest.mark.parametrize("build", [ratio_to_a_constant, times_a_constant_gradient])
def test_what_has_no_graph_is_constant_at_every_level(build):
    x, y = problem(4, 5)
    assert_close(*(jacrev(grad(build(f, y)))(x) for f in (cross_entropy, F.cross_entropy)))


def test_labels_from_inference_mode_and_logits_that_outlived_a_transform():
    x, y = problem(4, 5)
    with torch.inference_mode():
        labels = y.clone()
    assert_close(grad(lambda x: cross_entropy(x, labels))(x), grad(F.cross_entropy)(x, y))
    escaped = []
    grad(lambda x: (escaped.append(x), x.sum())[1])(x)
    assert_close(cross_entropy(escaped[0], y), F.cross_entropy(x, y))


@pytest.mark.usefixtures("without_formulas")
def test_constants_may_be_arguments_of_the_transformed_function():
    (x, y), weight = problem(4, 5), torch.arange(1.0, 6).double()
    got = grad(lambda x, w, t: cross_entropy(x, y, w, temperature=t))(x, weight, torch.tensor(2))
    assert_close(got, grad(lambda x: F.cross_entropy(x / 2, y, weight))(x))


def test_the_mapped_axis_is_never_taken_for_the_classes():
    x = torch.ones(3, 5)
    with pytest.raises(ValueError, match=r"axis must be in \[-1, 1\) for shape \(5,\), got -2"):
        vmap(functools.partial(cross_entropy, axis=-2))(x, x)
    with pytest.raises(ValueError, match="must have a class axis"):
        vmap(cross_entropy)(x[0], x[0])


def test_a_tiny_row_weight_gets_its_gradient():
    s = torch.tensor([1e-42, 0, 1], requires_grad=True)
    cross_entropy(
        torch.zeros(3, 2), torch.zeros(3).long(), sample_weight=s, reduction="sum"
    ).backward()
    assert_close(s.grad, torch.full((3,), np.log(2)))
