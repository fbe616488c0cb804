"""The torch adapter when it is compiled, exported or traced."""

import pickle

import pytest

torch = pytest.importorskip("torch")

from fused_xent.torch import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    cross_entropy,
    divergence,
    linear_cross_entropy,
)
from torch_models import FORMS, FUNCTIONS, assert_same_results, compile_whole, eager, problem

# This is more values than torch.compile would compile again for.
STEPS = 12


def assert_trains_like_the_model(traced, model):
    """Compares on other values than were traced."""
    _, x, y = problem(model.form, seed=1)
    want = eager(model, x, y, upstream=3.0)
    loss = traced(x, y)
    (3 * loss).backward()
    parameters = dict(traced.named_parameters())
    grads = [parameters[name].grad for name, _ in model.named_parameters()]
    assert_same_results([loss, x.grad, *grads], want)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_an_exported_and_decomposed_model_gets_its_gradients(form, strict):
    model, x, y = problem(form, temperature=0.75)
    program = torch.export.export(model, (x, y), strict=strict)
    assert_trains_like_the_model(program.run_decompositions().module(), model)


@pytest.mark.parametrize("form", FUNCTIONS)
def test_an_export_does_not_depend_on_what_required_grad(form):
    model, x, y = problem(form)
    program = torch.export.export(model, (x.detach(), y), strict=True)
    assert_trains_like_the_model(program.module(), model)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", FORMS)
def test_jit_trace_gives_the_result(form):
    model, x, y = problem(form, temperature=0.75)
    assert_trains_like_the_model(torch.jit.trace(model, (x, y)), model)


class TwoInputs(torch.nn.Module):
    """A symbolic trace would take an optional argument for a tensor that is always there."""

    def __init__(self, model):
        super().__init__()
        self.model, self.form = model, model.form

    def forward(self, x, y):
        return self.model(x, y)


@pytest.mark.parametrize("form", FORMS)
def test_symbolic_trace_gives_the_result(form):
    model = TwoInputs(problem(form, temperature=0.75)[0])
    assert_trains_like_the_model(torch.fx.symbolic_trace(model), model)


def options_at(step, form):
    options = {"temperature": 0.5 + step / 8}
    if form != "token_log_probs":
        options |= {
            "softcap": 2.5 + step,
            "z_loss": (1 + step) / 64,
            "label_smoothing": (1 + step) / 32,
            "normalizer": 1.5 + step,
        }
    return options


def with_gradients(loss, model, x):
    return loss, *torch.autograd.grad(loss, [x, *model.parameters()])


@pytest.mark.parametrize(
    ("form", "kind", "rows_require_grad", "backend"),
    [
        *(
            (form, kind, False, "aot_eager")
            for form in [*FUNCTIONS, "token_log_probs"]
            for kind in (float, torch.tensor)
        ),
        ("cross_entropy", float, True, "aot_eager"),
        ("linear_cross_entropy", torch.tensor, True, "aot_eager"),
        ("linear_cross_entropy", float, False, "inductor"),
    ],
)
def test_options_that_change_at_each_step_need_few_compilations(
    form, kind, rows_require_grad, backend
):
    model, x, y = problem(form)
    rows = torch.ones(6, requires_grad=True) if rows_require_grad else None
    step_of = compile_whole(model.evaluate, backend)
    for step in range(STEPS):
        options = options_at(step, form)
        with torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile"):
            got = step_of(x, y, sample_weight=rows, **{k: kind(v) for k, v in options.items()})
        want = model.evaluate(x, y, **options)
        assert_same_results(with_gradients(got, model, x), with_gradients(want, model, x))


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("form", ["CrossEntropyLoss", "LinearCrossEntropyLoss"])
def test_a_compiled_module_follows_its_changing_attributes(form, kind):
    model, x, y = problem(form)
    compiled = compile_whole(model)
    for step in range(STEPS):
        options = options_at(step, form)
        for name, value in options.items():
            setattr(model.loss, name, kind(value))
        with torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile"):
            got = eager(compiled, x, y)
        assert_same_results(got, eager(*problem(form, **options)))


@pytest.mark.parametrize("form", FUNCTIONS)
def test_a_compiled_normalizer_that_requires_grad_gets_it(form):
    model, x, y = problem(form)
    normalizer = torch.tensor(2.5, requires_grad=True)
    got = compile_whole(model.evaluate)(x, y, normalizer=normalizer)
    want = problem("torch", reduction="sum")[0](x, y) / normalizer
    assert_same_results(
        *((loss, *torch.autograd.grad(loss, [x, normalizer])) for loss in (got, want))
    )


@pytest.mark.parametrize(
    ("form", "path"),
    [
        *((form, "kernel") for form in FORMS),
        *((form, "weights that require grad") for form in FUNCTIONS),
        *((form, "transformed") for form in [*FUNCTIONS, "token_log_probs"]),
    ],
)
def test_a_label_out_of_range_raises_when_compiled(form, path):
    model, x, y = problem(form)
    rows = torch.ones(6, requires_grad=True) if path == "weights that require grad" else None
    call = torch.func.grad(model) if path == "transformed" else model
    compiled = compile_whole(call)
    # A sound call comes first, so that a failure to compile cannot pass for the error.
    assert_same_results([compiled(x, y, rows)], [call(x, y, rows)])
    for bad in 7, -1:
        y[2] = bad
        with pytest.raises((IndexError, RuntimeError)):
            compiled(x, y, rows)
        y[2] = 0
        assert compiled(x, y, rows).isfinite().all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_the_modules_follow_a_changing_focal_gamma(linear, compiled):
    module = LinearCrossEntropyLoss(5, 7) if linear else CrossEntropyLoss()
    x, y = torch.randn(6, 5, requires_grad=True), torch.randint(5, (6,))
    torch.compiler.reset()
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    for step in range(STEPS):
        module.focal_gamma = step / 4
        plain = torch.nn.functional.cross_entropy(
            module.linear(x) if linear else x, y, reduction="none"
        )
        losses = run(x, y), ((-torch.expm1(-plain)) ** (step / 4) * plain).mean()
        torch.testing.assert_close(*((t, *torch.autograd.grad(t, x)) for t in losses))


@pytest.mark.parametrize("form", FUNCTIONS)
def test_a_symbolic_trace_survives_a_pickle(form):
    model = TwoInputs(problem(form, temperature=0.75)[0])
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    assert_trains_like_the_model(traced, model)


class Weighted(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, x, q, weight, rows, count):
        options = {"sample_weight": rows, "normalizer": count}
        if self.form == "divergence":
            return divergence(x, q, **options) + weight.sum()
        if self.form == "linear":
            return linear_cross_entropy(x, torch.eye(5), q, weight=weight, **options)
        return cross_entropy(x, q, weight, **options)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["plain", "linear", "divergence"])
@pytest.mark.parametrize("way", ["export", "trace"])
@pytest.mark.parametrize("required", [False, True])
def test_a_recorded_program_has_every_gradient(form, way, required):
    torch.manual_seed(0)
    inputs = [torch.rand(shape).requires_grad_() for shape in [(4, 5), (4, 5), (5,), (4,), ()]]
    model, samples = Weighted(form), tuple(t.detach().requires_grad_(required) for t in inputs)
    if way == "trace":
        recorded = torch.jit.trace(model, samples)
    else:
        recorded = torch.export.export(model, samples, strict=True).module()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (recorded, model))
    )


def test_a_recorded_operator_refuses_forward_mode():
    model, x, y = problem("cross_entropy")
    recorded = torch.export.export(model, (x, y), strict=True).module()
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(lambda x: recorded(x, y), (x.detach(),), (torch.ones_like(x),))
