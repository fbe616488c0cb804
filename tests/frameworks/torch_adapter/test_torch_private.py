"""Each private name of torch still does what we use it for."""

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from fused_xent.torch import _private


def seen_under(transform, question):
    answers = []
    transform(lambda x: (answers.append(question(x)), x.sum())[1])(torch.ones(2))
    return answers[0]


def test_tracers_and_transforms_are_noticed():
    assert not any([_private.is_traced(), _private.is_transformed(), _private.is_jit_tracing()])
    with FlopCounterMode(display=False):
        assert not _private.is_traced()
    with FlopCounterMode(display=False), FakeTensorMode():
        assert _private.is_traced()
        with _private.without_transforms():
            assert not _private.is_traced()
    assert seen_under(torch.func.vmap, _private.is_transformed)
    assert seen_under(torch.func.grad, _private.is_wrapped_by_transform)
    assert seen_under(torch.func.grad, lambda _: _private.has_only_reverse_mode())
    assert not seen_under(torch.func.jacfwd, lambda _: _private.has_only_reverse_mode())


def test_a_derivative_is_expected_at_any_level():
    func, varies = torch.func, _private.may_have_derivative
    assert not varies(torch.ones(2))
    assert not seen_under(func.vmap, varies)
    assert not seen_under(func.grad, lambda _: varies(torch.ones(2)))
    assert seen_under(func.jacfwd, varies)
    assert seen_under(lambda f: func.grad(lambda w: func.grad(lambda x: f(w) * x)(w[0])), varies)


def test_autograds_special_gradients_and_hooks():
    x, batched = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: batched.append(_private.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert batched == [True]
    assert _private.with_memory(torch._efficientzerotensor(2)).data_ptr()
    assert _private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, abs):
        assert _private.saved_tensor_hooks() == (abs, abs)


def test_autocast_module_hooks_and_the_rest():
    layer = torch.nn.Linear(1, 1)
    layer.register_forward_hook(pytest.fail)
    _private.remove_hooks(layer, pytest.fail)
    with torch.autocast("cpu"), _private.without_autocast():
        assert layer(torch.ones(1)).dtype == torch.float32
    assert _private.cpu_has("avx2") == (torch.backends.cpu.get_cpu_capability()[:3] == "AVX")
    with pytest.raises(RuntimeError, match="why"):
        _private.assert_async(torch.tensor(False), "why")
