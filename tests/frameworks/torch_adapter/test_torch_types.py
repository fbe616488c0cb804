"""The types and sizes of labels, weights and options that the torch adapter is given."""

import pytest

torch = pytest.importorskip("torch")

from fused_xent.torch import CrossEntropyLoss, cross_entropy
from torch_models import (
    EAGER_WAYS,
    FORMS_AND_WAYS,
    FUNCTIONS,
    LOSSES,
    assert_same_results,
    compiled,
    eager,
    problem,
)

UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
OPTIONS = {"temperature": 0.75, "softcap": 3.0, "z_loss": 0.125, "label_smoothing": 0.25}
FORMS_AND_OPTIONS = [(form, name) for form in LOSSES for name in OPTIONS]
FORMS_AND_OPTIONS.append(("token_log_probs", "temperature"))


@pytest.mark.parametrize(("form", "way"), FORMS_AND_WAYS)
def test_unsigned_labels_are_as_good_as_int64(form, way):
    model, x, y = problem(form)
    want = eager(problem("torch")[0], x, y)
    for dtype in [torch.uint16] if way is compiled else UNSIGNED:
        assert_same_results(way(model, x, y.to(dtype)), want)


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize("form", FUNCTIONS)
def test_ignore_index_is_compared_with_unsigned_labels_by_value(form, way, dtype):
    largest = min(torch.iinfo(dtype).max, 2**63 - 1)
    model, x, y = problem(form, ignore_index=largest)
    y[1] = largest
    want = eager(problem("torch", ignore_index=largest)[0], x, y)
    assert_same_results(way(model, x, y.to(dtype)), want)

    # In an unsigned type, -100 wraps to a large label, which is no class.
    y[1] = -100
    with pytest.raises(IndexError):
        way(problem(form)[0], x, y.to(dtype))


@pytest.mark.parametrize("size", [1e-50, 1e50])
@pytest.mark.parametrize("name", ["sample_weight", "weight"])
@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize("form", LOSSES)
def test_the_size_of_float64_weights_cancels_in_a_mean(form, way, name, size):
    weights = {name: torch.full((7,), size, dtype=torch.float64)}
    model, x, y = problem(form, rows=7, weight=weights.get("weight"), label_smoothing=0.1)
    want = eager(problem("torch", rows=7, label_smoothing=0.1)[0], x, y)
    assert_same_results(way(model, x, y, weights.get("sample_weight")), want)


@pytest.mark.parametrize("rows_require_grad", [False, True])
@pytest.mark.parametrize("form", FUNCTIONS)
def test_the_size_of_float64_weights_cancels_when_compiled(form, rows_require_grad):
    model, x, y = problem(form, weight=torch.full((7,), 1e50, dtype=torch.float64))
    rows = torch.full((6,), 1e-60, dtype=torch.float64, requires_grad=rows_require_grad)
    assert_same_results(compiled(model, x, y, rows), eager(problem("torch")[0], x, y))


@pytest.mark.parametrize("size", [1e-50, 1e50])
@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize("form", LOSSES)
def test_a_normalizer_cancels_row_weights_of_its_size(form, way, size):
    model, x, y = problem(form, normalizer=6 * size)
    rows = torch.full((6,), size, dtype=torch.float64)
    assert_same_results(way(model, x, y, rows), eager(problem("torch")[0], x, y))


@pytest.fixture
def _restore_default_type():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_restore_default_type")
@pytest.mark.parametrize(("form", "way"), FORMS_AND_WAYS)
def test_the_default_type_changes_nothing(form, way):
    model, x, y = problem(form)
    want = eager(problem("torch")[0], x, y)
    for default in [torch.float64] if way is compiled else [torch.float64, torch.bfloat16]:
        torch.set_default_dtype(default)
        assert_same_results(way(model, x, y), want)


@pytest.mark.usefixtures("_restore_default_type")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize("form", FUNCTIONS)
def test_float64_weights_targets_and_defaults_leave_a_float32_loss(form, way, reduction, dtype):
    torch.set_default_dtype(torch.float64)
    model, x, y = problem(form, dtype, reduction=reduction, weight=torch.ones(7), **OPTIONS)
    for targets in y, torch.eye(7)[y]:
        results = way(model, x, targets, torch.ones(6))
        assert [t.dtype for t in results] == [torch.float32, dtype, dtype, dtype]


@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize(("form", "name"), FORMS_AND_OPTIONS)
def test_an_option_may_be_a_tensor(form, name, way):
    want = eager(*problem(form, **{name: OPTIONS[name]}))
    for dtype in torch.float32, torch.float64:
        option = torch.tensor(OPTIONS[name], dtype=dtype)
        assert_same_results(way(*problem(form, **{name: option})), want)


@pytest.mark.parametrize(("form", "name"), FORMS_AND_OPTIONS)
def test_a_tensor_option_is_read_anew_at_each_call(form, name):
    option = torch.tensor(0.5)
    model, x, y = problem(form, **{name: option})
    for value in 0.5, OPTIONS[name]:
        option.fill_(value)
        assert_same_results(eager(model, x, y), eager(*problem(form, **{name: value})))


@pytest.mark.parametrize(("form", "name"), FORMS_AND_OPTIONS)
def test_a_tensor_option_out_of_range_is_refused(form, name):
    for value in -1.0, torch.nan:
        with pytest.raises(ValueError, match=name):
            eager(*problem(form, **{name: torch.tensor(value)}))


@pytest.mark.parametrize("way", EAGER_WAYS)
@pytest.mark.parametrize(("form", "name"), FORMS_AND_OPTIONS)
def test_an_option_that_requires_grad_is_refused(form, name, way):
    with pytest.raises(TypeError, match=name):
        way(*problem(form, **{name: torch.tensor(OPTIONS[name], requires_grad=True)}))


@pytest.mark.parametrize("form", LOSSES)
def test_a_normalizer_that_requires_grad_gets_it(form):
    model, x, y = problem(form)
    normalizer = torch.tensor(2.5, requires_grad=True)
    total = problem("torch", reduction="sum")[0](x, y)
    got, want = (
        (loss, *torch.autograd.grad(loss, [x, normalizer]))
        for loss in (model.evaluate(x, y, normalizer=normalizer), total / normalizer)
    )
    assert_same_results(got, want)


@pytest.mark.parametrize(
    "call",
    [cross_entropy, CrossEntropyLoss(), torch.func.grad(cross_entropy)],
    ids=["function", "module", "transformed"],
)
def test_classes_on_the_last_of_three_axes_get_a_hint(call):
    logits, labels = torch.zeros(2, 5, 11, requires_grad=True), torch.zeros(2, 5, dtype=torch.long)
    with pytest.raises(ValueError, match="axis=-1"):
        call(logits, labels)
