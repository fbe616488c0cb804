"""Each form of the torch loss behind one interface, and each way to differentiate it."""

import torch
import torch.nn.functional as F

from fused_xent.torch import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    cross_entropy,
    linear_cross_entropy,
    token_log_probs,
)

FUNCTIONS = ["cross_entropy", "linear_cross_entropy"]
LOSSES = [*FUNCTIONS, "CrossEntropyLoss", "LinearCrossEntropyLoss"]
FORMS = [*LOSSES, "token_log_probs"]


class Model(torch.nn.Module):
    """A linear layer and a loss, or without `w` the loss alone. The form "torch" is torch's own."""

    def __init__(self, form, w=None, b=None, **options):
        super().__init__()
        self.form, self.options, self.linear = form, options, torch.nn.Identity()
        if w is not None:
            self.linear = torch.nn.Linear(1, 1, bias=False)
            self.linear.weight = torch.nn.Parameter(w)
            self.linear.bias = None if b is None else torch.nn.Parameter(b)
        if form == "CrossEntropyLoss":
            self.loss = CrossEntropyLoss(**options)
        if form == "LinearCrossEntropyLoss":
            self.loss = LinearCrossEntropyLoss(w.shape[1], len(w), bias=b is not None, **options)
            self.loss.linear = self.linear
            del self.linear

    def forward(self, x, y, sample_weight=None):
        return self.evaluate(x, y, sample_weight=sample_weight)

    def evaluate(self, x, y, **keywords):
        keywords = {name: value for name, value in keywords.items() if value is not None}
        if self.form == "LinearCrossEntropyLoss":
            return self.loss(x, y, **keywords)
        if self.form == "CrossEntropyLoss":
            return self.loss(self.linear(x), y, **keywords)
        keywords = self.options | keywords
        if self.form == "linear_cross_entropy":
            w, b = self.linear.weight, self.linear.bias
            return linear_cross_entropy(x, w, y, linear_bias=b, **keywords)
        if self.form == "token_log_probs":
            return -token_log_probs(self.linear(x), y, **keywords).mean()
        function = {"cross_entropy": cross_entropy, "torch": F.cross_entropy}[self.form]
        return function(self.linear(x), y, **keywords)


def problem(form, dtype=torch.float32, rows=6, features=4, classes=7, seed=0, **options):
    """A model, its input and labels. The logits are exact in every type if features are few."""
    generator = torch.Generator().manual_seed(seed)
    x, w, b = (
        torch.randint(-3, 4, shape, generator=generator).to(dtype) / 2
        for shape in [(rows, features), (classes, features), (classes,)]
    )
    y = torch.randint(classes, (rows,), generator=generator)
    return Model(form, w, b, **options), x.requires_grad_(), y


def compile_whole(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


# Each way returns the loss, and then the gradients of the input and of the parameters.


def eager(model, x, *rest, upstream=1.0, create_graph=False):
    loss = model(x, *rest)
    grads = torch.autograd.grad(
        loss, [x, *model.parameters()], torch.full_like(loss, upstream), create_graph=create_graph
    )
    return [t.detach() for t in (loss, *grads)]


def with_graph(model, *inputs, upstream=1.0):
    return eager(model, *inputs, upstream=upstream, create_graph=True)


def transformed(model, x, *rest, upstream=1.0):
    loss, pull_back = torch.func.vjp(
        lambda x, parameters: torch.func.functional_call(model, parameters, (x, *rest)),
        x,
        dict(model.named_parameters()),
    )
    grad_x, grads = pull_back(torch.full_like(loss, upstream))
    return [t.detach() for t in (loss, grad_x, *grads.values())]


def compiled(model, *inputs, upstream=1.0):
    return eager(compile_whole(model), *inputs, upstream=upstream)


EAGER_WAYS = [eager, with_graph, transformed]
WAYS = [*EAGER_WAYS, compiled]
# The modules only pass their arguments on, so they are not compiled in every test.
FORMS_AND_WAYS = [
    (form, way) for form in FORMS for way in (EAGER_WAYS if form.endswith("Loss") else WAYS)
]


def assert_same_results(got, want):
    """Holds a loss and its gradients to the accuracy table, relative to each one's norm."""
    for ours, exact in zip(got, want, strict=True):
        assert ours is not None
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        relative = 1e-13 if ours.dtype == torch.float64 else 1e-5
        assert (ours.double() - exact.double()).norm() <= relative * exact.double().norm()
