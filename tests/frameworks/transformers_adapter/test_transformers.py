import copy
import functools
import inspect
import itertools
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import fused_xent
from support import assert_rows_close, assert_values_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from fused_xent.transformers import causal_lm_loss, patch
from tiny_models import CLASSES, DECODER, assert_fused_step, assert_same_step, batch, step, tiny

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.mark.parametrize("count", [None, 7, torch.tensor(7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "keywords", [{}, {"ignore_index": 3, "use_cache": True}, {"shift_labels": torch.arange(10)}]
)
def test_the_loss_function_follows_the_stock_one(count, dtype, keywords):
    logits, labels = torch.randn(2, 5, 11).to(dtype).requires_grad_(), torch.arange(10).view(2, 5)
    losses = [f(logits, labels, 11, count, **keywords) for f in (causal_lm_loss, ForCausalLMLoss)]
    assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))


def test_every_token_of_a_real_model_is_exact(backend, real_logits):
    logits, labels = real_logits
    got = fused_xent.fused_softmax_xent(logits, labels, reduction="none", backend=backend)
    want = fused_xent.fused_softmax_xent(
        logits.astype(float), labels, reduction="none", backend="numpy"
    )
    assert want.loss.min() < 1e-3
    assert_values_close(got.loss, want.loss, 1e-5)
    assert_rows_close(got.grad, want.grad, 1e-5)


@pytest.fixture(scope="module")
def real_logits():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    tokens = tokenizer(
        topics["execmodel"][:500] * 3, return_tensors="pt", truncation=True, max_length=257
    ).input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)(tokens).logits
    return logits[0, :-1].numpy(), tokens[0, 1:].numpy()


def test_the_trainer_example_matches_the_stock_model():
    finetune = runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune_gpt2.py"))[
        "finetune"
    ]
    stock = finetune("stock", 3)
    assert len(stock) == 3
    for loss in "fused", "patched":
        assert finetune(loss, 3) == pytest.approx(stock, abs=1e-4)


def test_unsigned_labels_are_shifted_like_signed_ones():
    logits, labels = torch.randn(2, 5, 9), torch.randint(9, (2, 5))
    assert causal_lm_loss(logits, labels.to(torch.uint16)) == causal_lm_loss(logits, labels)


def test_the_loss_function_takes_options():
    logits, labels = torch.randn(2, 5, 9), torch.randint(9, (2, 5))
    got = functools.partial(causal_lm_loss, label_smoothing=0.3, z_loss=0.1)(logits, labels, 9)
    rows = logits[:, :-1].flatten(0, 1)
    want = torch.nn.functional.cross_entropy(rows, labels[:, 1:].flatten(), label_smoothing=0.3)
    assert_close(got, want + 0.1 * rows.logsumexp(1).square().mean())
    with pytest.raises(ValueError, match=r"labels must have one entry for each of the 10 .* got 8"):
        causal_lm_loss(logits, labels[:, 1:])


class LossModule(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return causal_lm_loss(*args, **kwargs)


def behind_wrappers(function, count):
    inner = function if count == 1 else behind_wrappers(function, count - 1)
    return lambda *args, **kwargs: inner(*args, **kwargs)


LOSS_FUNCTIONS = {
    "plain": causal_lm_loss,
    "partial": functools.partial(causal_lm_loss, z_loss=0),
    "in a module": behind_wrappers(LossModule(), 1),
    "behind three wrappers": behind_wrappers(causal_lm_loss, 3),
    "with other arguments": lambda logits, labels, *_, **__: causal_lm_loss(logits, labels + 0),
}


@pytest.mark.parametrize("kind", ["t5gemma", "llama"])
@pytest.mark.parametrize("way", LOSS_FUNCTIONS)
def test_the_loss_function_shifts_only_where_the_models_own_does(kind, way):
    model = tiny(kind)
    want = step(model)
    model.loss_function = LOSS_FUNCTIONS[way]
    assert_same_step(step(model), want)
    assert_same_step(step(copy.deepcopy(model)), want)
    assert_fused_step(patch(model), want)


@pytest.mark.parametrize(
    ("kind", "task"), [("modernbert", "MaskedLM"), ("llama", "TokenClassification")]
)
def test_the_loss_function_does_not_shift_for_other_tasks(kind, task):
    config = transformers.AutoConfig.for_model(kind, **DECODER, num_labels=CLASSES)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    want, model.loss_function = step(model), LOSS_FUNCTIONS["in a module"]
    assert_same_step(step(model), want)


@pytest.mark.parametrize("kind", ["t5gemma", "llama"])
def test_the_loss_function_compiles_whole(kind):
    model = tiny(kind)
    want, model.loss_function = step(model), causal_lm_loss
    assert_same_step(step(torch.compile(model, fullgraph=True, backend="aot_eager")), want)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler looks at its inputs.
def test_a_compiled_loss_function_follows_each_model_that_shares_it():
    shared = torch.compile(causal_lm_loss, fullgraph=True, backend="aot_eager")
    for model in tiny("llama"), tiny("t5gemma"):
        want, model.loss_function = step(model), shared
        assert_same_step(step(model), want)


def test_a_models_alignment_reaches_no_other_loss():
    model, teacher, data = tiny("t5gemma"), tiny("llama"), batch()
    want, teacher.loss_function = teacher(**data), causal_lm_loss
    losses = []

    def failing_loss(*args, **kwargs):
        losses.append(teacher(**data).loss)
        raise ZeroDivisionError

    model.loss_function = failing_loss
    with pytest.raises(ZeroDivisionError):
        model(**data)
    losses.append(causal_lm_loss(want.logits, data["labels"]))
    assert_close(losses, [want.loss, want.loss])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_would_shift_in_its_second_run_is_refused(reentrant):
    def checkpointed(logits, labels, *_, shifts=True):
        loss = functools.partial(causal_lm_loss, shift_labels=None if shifts else labels)
        return checkpoint(loss, logits, labels, use_reentrant=reentrant)

    model = tiny("t5gemma")
    want, model.loss_function = step(model), checkpointed
    with pytest.raises(ValueError, match="pass shift_labels=labels"):
        step(model)
    model.loss_function = functools.partial(checkpointed, shifts=False)
    assert_same_step(step(model), want)


def test_a_loss_function_that_is_taken_from_another_model():
    for kinds in itertools.permutations(["t5gemma", "llama"]):
        source, model = map(tiny, kinds)
        want, source.loss_function = step(model), causal_lm_loss
        model.loss_function = source.loss_function
        assert_same_step(step(model), want)
    for model in tiny("t5gemma"), tiny("llama"):
        model.loss_function = None
        assert model.loss_function is None


def test_another_thread_is_refused_unless_it_runs_a_model():
    model, causal, data = tiny("t5gemma"), tiny("llama"), batch()
    want, causal.loss_function = causal(**data).loss, causal_lm_loss
    with ThreadPoolExecutor(1) as pool:
        model.loss_function = lambda *args, **_: pool.submit(causal_lm_loss, *args).result()
        with pytest.raises(ValueError, match="another thread"):
            model(**data)
        model.loss_function = lambda *_, **__: pool.submit(causal, **data).result().loss
        assert_close(model(**data).loss, want)


def test_a_loss_function_stays_within_reach():
    model, own = tiny("t5gemma"), functools.partial(causal_lm_loss)
    assert model.loss_function is ForMaskedLMLoss
    want, model.loss_function = step(model), own
    model.loss_function.epoch = 3
    assert own.epoch == model.loss_function.epoch == 3
    assert model.loss_function == own
    assert inspect.signature(model.loss_function) == inspect.signature(own)
    model.loss_function = functools.partial(model.loss_function, z_loss=0)
    assert_same_step(step(pickle.loads(pickle.dumps(model))), want)


def test_the_distillation_example_learns():
    distil = runpy.run_path(str(Path(__file__).parents[3] / "examples/distil_gpt2.py"))["distil"]
    losses = distil(steps=3, rows=1)
    assert losses[0] > losses[1] > losses[2] > 0


def test_the_dpo_example_learns():
    losses = runpy.run_path(str(Path(__file__).parents[3] / "examples/dpo_gpt2.py"))["align"](3)
    assert losses[0] == pytest.approx(0.693147)
    assert losses[0] > losses[1] > losses[2] > 0
