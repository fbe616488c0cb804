"""What the torch adapter keeps alive, in bytes counted at the allocators."""

import functools
import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

import fused_xent

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint

from torch_models import (
    FORMS,
    FUNCTIONS,
    LOSSES,
    assert_same_results,
    compile_whole,
    eager,
    problem,
)

FEATURES, CLASSES = 64, 1000
# A call may keep a few numbers for each row beyond what torch keeps.
ROW_BYTES = 64


def live_tensor_bytes(work):
    """The new bytes in torch's allocator after each of its steps, while the result is alive."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate((event.nbytes() for event in events), initial=0)), result


def kept_bytes(work):
    """The new bytes that the result of `work` keeps alive, in tensors and in arrays."""
    tracemalloc.start()
    try:
        tensors, _result = live_tensor_bytes(work)
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    return tensors[-1] + sum(trace.size for trace in arrays.traces)


def peak_bytes(work):
    return max(live_tensor_bytes(work)[0])


def checkpointed(model):
    return functools.partial(checkpoint, model, use_reentrant=False, preserve_rng_state=False)


def kept_for_backward(form, wrap, dtype, rows):
    model, x, y = problem(form, dtype, rows, FEATURES, CLASSES)
    call = wrap(model)
    call(x, y)  # What only a first call allocates does not count.
    return kept_bytes(lambda: call(x, y))


def test_the_count_sees_tensors_and_arrays():
    def work():
        torch.empty(5000, dtype=torch.uint8)
        return torch.empty(300, dtype=torch.uint8), torch.from_numpy(np.empty(20, np.uint8))

    assert (kept_bytes(work), peak_bytes(work)) == (320, 5000)


@pytest.mark.parametrize("rows", [16, 80, 400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["linear_cross_entropy", "LinearCrossEntropyLoss"])
def test_the_linear_form_keeps_no_more_than_torch(form, dtype, rows):
    ours, torchs = (kept_for_backward(f, lambda model: model, dtype, rows) for f in (form, "torch"))
    assert ours <= torchs + rows * ROW_BYTES


def test_the_compiled_linear_form_keeps_no_more_than_torch():
    ours = kept_for_backward("linear_cross_entropy", compile_whole, torch.float32, 16)
    torchs = kept_for_backward("torch", lambda model: model, torch.float32, 16)
    assert ours <= torchs + 16 * ROW_BYTES


@pytest.mark.parametrize("rows", [16, 400])
@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_keeps_no_more_than_with_torch(form, rows):
    ours, torchs = (
        kept_for_backward(f, checkpointed, torch.float32, rows) for f in (form, "torch")
    )
    assert ours <= torchs + rows * ROW_BYTES


@pytest.mark.parametrize("wrap", [lambda model: model, checkpointed], ids=["plain", "checkpoint"])
def test_many_small_calls_and_one_backward_peak_no_higher_than_torch(wrap):
    calls, rows = 30, 16

    def peak(form):
        model, x, y = problem(form, torch.float32, rows, 256, CLASSES)
        x.data /= 16  # Subnormal probabilities would slow the products down.
        return peak_bytes(lambda: sum(wrap(model)(x, y) for _ in range(calls)).backward())

    assert peak("linear_cross_entropy") <= peak("torch") + calls * rows * ROW_BYTES


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("form", LOSSES)
def test_a_running_total_keeps_no_inputs_alive(form, soft, reduction):
    model, x, y = problem(form, reduction=reduction)
    total, storages = 0, []
    for _ in range(3):
        inputs = [2 * x, torch.eye(7)[y] if soft else y.clone(), torch.ones(6)]
        storages += [weakref.ref(t.untyped_storage()) for t in inputs]
        assert all(storage() is not None for storage in storages[-3:])
        loss = model(*inputs).sum()
        loss.backward()
        total += loss
    del inputs, loss
    gc.collect()
    assert total.requires_grad
    assert [storage() is None for storage in storages] == [True] * 9


@pytest.mark.parametrize("rows", [16, 400])
@pytest.mark.parametrize("form", FORMS)
def test_a_loss_keeps_only_itself_after_its_backward(form, rows):
    model, x, y = problem(form, torch.float32, rows, FEATURES, CLASSES)

    def work():
        loss = model(x, y)
        torch.autograd.grad(loss, [x, *model.parameters()])
        return loss

    work()
    assert kept_bytes(work) <= 64


def free(tensors):
    """Frees the memory of live tensors, as FSDP does."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [0] * len(tensors)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("form", LOSSES)
def test_every_input_can_be_freed_after_a_loss(form, soft):
    weight, rows, normalizer = torch.ones(7), torch.ones(6), torch.tensor(3.0)
    model, x, y = problem(form, weight=weight)
    targets = torch.eye(7)[y] if soft else y
    model.evaluate(x, targets, sample_weight=rows, normalizer=normalizer).backward()
    free([x, targets, weight, rows, normalizer, *model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", [*FUNCTIONS, "token_log_probs"])
def test_inputs_can_be_freed_before_backward_and_filled_again(form, dtype):
    model, x, y = problem(form, dtype, features=7)
    if form != "linear_cross_entropy":
        model.linear = torch.nn.Identity()
    leaves = [x, *model.parameters()]
    want, saved = eager(model, x.clone(), y.clone()), [t.detach().clone() for t in (*leaves, y)]
    loss = model(x, y)
    free([*leaves, y])
    for tensor, values in zip((*leaves, y), saved, strict=True):
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.data.copy_(values)
    assert_same_results([loss, *torch.autograd.grad(loss, leaves)], want)


@pytest.mark.parametrize("upstream", [1.0, 2.0])
@pytest.mark.parametrize("form", [*FUNCTIONS, "token_log_probs"])
def test_gradients_can_be_freed(form, upstream):
    model, x, y = problem(form, features=7)
    if form != "linear_cross_entropy":
        model.linear = torch.nn.Identity()
    free(eager(model, x, y, upstream=upstream)[1:])


def test_tensors_given_as_data_can_be_freed():
    logits, labels, out = torch.zeros(6, 7), torch.arange(6), torch.empty(6, 7)
    fused_xent.fused_softmax_xent(logits, labels, out=out)
    free([logits, labels, out])


@pytest.mark.parametrize("rows", [16, 60, 500])
def test_a_step_of_the_linear_form_peaks_no_higher_than_torchs(rows):
    def peak(form):
        model, x, y = problem(form, torch.float32, rows, FEATURES, CLASSES)
        return peak_bytes(lambda: eager(model, x, y))

    assert peak("linear_cross_entropy") <= peak("torch") + rows * (ROW_BYTES + 8 * FEATURES)
