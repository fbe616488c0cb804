"""Code that reads a patched model's logits, against the unpatched model."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_xent.torch as ours
from fused_xent.transformers import patch
from fused_xent.transformers._lazy import evaluation
from tiny_models import CLASSES, assert_same_step, batch, is_lazy, step, tiny

TOKENS, LABELS = batch()["input_ids"], batch()["labels"]
INDEX, MASK = TOKENS[:, 1:, None], LABELS[:, 1:] >= 0
WEIGHT = torch.linspace(0.5, 2, CLASSES)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(evaluation, "_CHUNK_BYTES", 5 * 4 * CLASSES)


def weighted_cross_entropy(logits):
    shifted = logits[..., :-1, :].contiguous().float()
    return F.cross_entropy(shifted.view(-1, CLASSES), LABELS[:, 1:].flatten(), WEIGHT)


def entropy(logits):
    log_p = F.log_softmax(logits[:, :-1].float() / 0.7, dim=-1)
    return -(log_p.exp() * log_p).sum(-1)


def row_by_row(logits):
    logits = logits[:, :-1].float()
    return logits.gather(-1, INDEX)[..., 0] - torch.stack([t.logsumexp(dim=-1) for t in logits])


def with_a_constant_part(logits):
    with torch.no_grad():
        constant = logits[:, :-1].float().log_softmax(-1)
    return (
        constant.gather(2, INDEX)
        * logits.detach().amax(-1)[:, 1:, None]
        * logits.float().gather(2, INDEX)
    )


USES = {
    "cross_entropy": weighted_cross_entropy,
    "classes first": lambda x: F.cross_entropy(x.float().transpose(1, 2), LABELS),
    "a prior": lambda x: (x.float() + 100 + WEIGHT).log_softmax(-1).gather(-1, TOKENS[..., None]),
    "listed rows": lambda x: x.cpu()[torch.tensor(1), [0, 4]].float().pow(2).sum(dim=[-1]),
    "soft targets": lambda x: F.cross_entropy(x[0].float(), WEIGHT.expand(9, -1) / 50),
    "a mask": lambda x: F.cross_entropy(x[:, :-1][MASK].float(), TOKENS[:, 1:][MASK]),
    "gather": lambda x: torch.gather(x[:, :-1].float().log_softmax(-1), dim=2, index=INDEX),
    "fewer rows": lambda x: (
        (x.float() / 2).log_softmax(dim=-1).gather(-1, TOKENS[:, :6].view(2, 2, 3))
    ),
    "nll_loss": lambda x: F.nll_loss(
        x.flatten(0, 1).log_softmax(1, dtype=torch.float32), LABELS.flatten(), WEIGHT
    ),
    "sum": lambda x: (-F.log_softmax(x.float(), dim=-1)).sum(dim=-1, keepdim=True),
    "entropy": entropy,
    "entropy of a softmax": lambda x: ((z := x.float()).log_softmax(-1) * z.softmax(-1)).sum(-1),
    "mean logit": lambda x: ((z := x.float()).softmax(-1) * z).sum(-1),
    "logsumexp": row_by_row,
    "max": lambda x: x.float().max(-1).values * x.argmax(dim=-1),
    "halves": lambda x: x.chunk(2)[1].float().masked_fill(WEIGHT > 1.9, -1e4).logsumexp(-1, True),
    "constants": with_a_constant_part,
    "our cross_entropy": lambda x: ours.cross_entropy(
        x, LABELS, axis=-1, z_loss=0.1, sample_weight=TOKENS
    ),
    "our token_log_probs": lambda x: sum(
        ours.token_log_probs(x[:, :-1, :48], INDEX[..., 0] % 48, return_entropy=True, temperature=2)
    ),
    "our divergence": lambda x: ours.divergence(
        x, WEIGHT.expand(2, 9, -1), beta=0.5, sample_weight=TOKENS
    ),
    "our divergence, as the teacher": lambda x: ours.divergence(WEIGHT.expand(2, 9, -1), x),
}


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


MODELS = {
    "plain": lambda: tiny("llama"),
    "softcap": lambda: tiny("gemma2", final_logit_softcapping=2.0),
    "scale": lambda: tiny("granite", logits_scaling=3.0),
    "LoRA": lambda: with_lora(tiny("llama")),
}


def step_of(use, *models, autocast=False, **keywords):
    with torch.autocast("cpu", enabled=autocast):
        logits = [model(input_ids=TOKENS, **keywords).logits for model in models]
    value = use(*logits)
    value = (value * torch.arange(2, 2 + value.numel()).view(value.shape).sqrt()).sum()
    parameters = [p for model in models for p in model.parameters() if p.requires_grad]
    return [value, *logits], torch.autograd.grad(value, parameters, materialize_grads=True)


def assert_fused_use(use, *models, tolerance=1e-5, **keywords):
    want = step_of(use, *models, **keywords)
    got = step_of(use, *(patch(model, lazy_logits=True) for model in models), **keywords)
    assert_same_step(got, want, tolerance)
    for lazy, real in zip(got[0][1:], want[0][1:], strict=True):
        assert is_lazy(lazy)
        assert (lazy.shape, lazy.dtype, lazy.device) == (real.shape, real.dtype, real.device)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("use", USES)
def test_a_fused_use_gives_the_values_and_the_gradients(use, kind, autocast):
    assert_fused_use(
        USES[use], MODELS[kind](), autocast=autocast, tolerance=3e-2 if autocast else 1e-5
    )


@pytest.mark.parametrize(
    "use", ["cross_entropy", "gather", "nll_loss", "sum", "entropy", "logsumexp"]
)
def test_a_fused_use_takes_at_most_four_products(use):
    model = patch(tiny("llama").requires_grad_(False), lazy_logits=True)
    model.lm_head.requires_grad_(), model.model.norm.requires_grad_()
    logits = model(TOKENS).logits
    with FlopCounterMode(display=False) as counter:
        USES[use](logits).sum().backward()
    assert 0 < counter.get_total_flops() <= 4 * 2 * TOKENS.numel() * 16 * CLASSES


def test_the_models_own_loss_beside_the_users():
    assert_fused_use(weighted_cross_entropy, tiny("llama"), labels=LABELS)


@pytest.mark.parametrize("teacher", ["plain", "softcap", "scale"])
@pytest.mark.parametrize("student", ["plain", "LoRA"])
def test_distillation_from_a_teacher_with_more_classes(student, teacher):
    wider = MODELS[teacher]()
    wider.resize_token_embeddings(CLASSES + 6, mean_resizing=False)

    def use(x, t):
        return ours.divergence(
            x[:, :-1], t[:, :-1, :CLASSES], beta=0.3, temperature=2, sample_weight=MASK
        )

    assert_fused_use(use, MODELS[student](), wider)


def test_a_dpo_step_with_a_frozen_reference():
    def step(prepare):
        policy, reference = (
            prepare(tiny("llama")),
            prepare(tiny("llama", initializer_range=0.2).eval()),
        )
        with torch.no_grad():
            frozen = reference(TOKENS).logits

        def use(logits):
            sums = [USES["gather"](x)[..., 0].where(MASK, 0).sum(1) for x in (logits, frozen)]
            chosen, rejected = sums[0] - sums[1]
            return -F.logsigmoid(0.1 * (chosen - rejected))

        result = step_of(use, policy)
        assert all(p.grad is None for p in reference.parameters())
        return result, frozen

    got, frozen = step(lambda model: patch(model, lazy_logits=True))
    assert_same_step(got, step(lambda model: model)[0])
    assert is_lazy(frozen)


def test_a_grpo_step_with_an_entropy_bonus():
    def use(logits):
        log_p = USES["gather"](logits / 0.7)[..., 0]
        ratio = (log_p - log_p.detach()).exp()
        return -(ratio * torch.tensor([[1.0], [-2]]) + 0.1 * entropy(logits))[MASK].mean()

    assert_fused_use(use, tiny("llama"))


def test_any_other_use_computes_them_with_one_warning():
    def use(logits):
        with torch.inference_mode():
            logits.cumsum(0)
        view = logits[:, 1:]
        logits.mul_(2)
        return view.sort().values[..., -2]

    model = tiny("llama")
    want = step_of(use, model)
    with pytest.warns(RuntimeWarning, match="holds its logits, because of cumsum"):
        step_of(use, patch(model, lazy_logits=True))
    assert_same_step(step_of(use, model), want)


def edited_then_checkpointed(logits):
    view = logits[:, :-1]
    logits.div_(2)
    logits[:, 0] = 0
    return sum(checkpoint(USES["sum"], t, use_reentrant=True).sum() for t in (logits, view))


def hooked(logits):
    logits.register_hook(lambda grad: 3 * grad)
    return (
        USES["gather"](logits / 2) + checkpoint(USES["gather"], logits, use_reentrant=True)
    ).sum()


@pytest.mark.filterwarnings("ignore:.* holds its logits")
@pytest.mark.parametrize("use", [edited_then_checkpointed, hooked])
def test_computed_logits_keep_their_history(use):
    def run(model):
        loss = use(model(TOKENS).logits)
        loss.backward()
        return [loss], [p.grad for p in model.parameters()]

    assert_same_step(run(patch(tiny("llama"), lazy_logits=True)), run(tiny("llama")))


@pytest.mark.filterwarnings("ignore:.* holds its logits")
def test_a_gradient_that_would_be_wrong_is_refused():
    model = patch(tiny("llama"), lazy_logits=True)
    with pytest.raises(RuntimeError, match="retain_grad would miss the gradient of an earlier use"):
        model(**batch()).logits.retain_grad()
    logits = model(TOKENS).logits
    logits.transpose(0, 1).mul_(2)
    with pytest.raises(RuntimeError, match="edited in place through a view"):
        checkpoint(USES["sum"], logits, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:.* holds its logits")
@pytest.mark.parametrize(
    "use", [lambda s, t: (t - s).square(), lambda s, t: (t.softmax(-1) * s.log_softmax(-1)).sum(-1)]
)
def test_a_teacher_from_inference_mode(use):
    def run(model):
        with torch.inference_mode():
            teacher = model(TOKENS.flip(0)).logits
        return step_of(lambda student: use(student, teacher), model)

    assert_same_step(run(patch(tiny("llama"), lazy_logits=True)), run(tiny("llama")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    def run(model):
        def outputs(embedded):
            loss = model(inputs_embeds=embedded, labels=LABELS, use_cache=False).loss
            return loss, model(inputs_embeds=embedded, use_cache=False).logits

        loss, logits = checkpoint(
            outputs, model.model.embed_tokens(TOKENS), use_reentrant=reentrant
        )
        (loss + USES["gather"](logits).sum()).backward()
        return [loss], [p.grad for p in model.parameters()]

    assert_same_step(run(patch(tiny("llama"), lazy_logits=True)), run(tiny("llama")))


def test_types_bounds_and_printing():
    logits, first = patch(tiny("llama"))(**batch()).logits, torch.tensor(2)
    assert F.cross_entropy(logits[0].double(), LABELS[0]).dtype == torch.float64
    with torch.autocast("cpu"):
        assert F.nll_loss(logits[0].bfloat16().log_softmax(-1), LABELS[0]).dtype == torch.float32
    part = logits[:, first:4]
    first -= 1
    assert repr(part) == "<lazy logits of shape (2, 2, 50), torch.float32, on cpu>"
    with pytest.warns(RuntimeWarning, match="because of topk"):
        assert part.topk(3).values.shape == (2, 2, 3)


CHANGES = {
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-6, fused=True).step(),
    "one bit": lambda model: model.lm_head.weight.data.view(torch.int16)[3, 4].add_(1),
    "negation": lambda model: model.lm_head.weight.data.neg_(),
    "order": lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_never_come_from_newer_weights(change):
    model, want = patch(tiny("llama")), step(tiny("llama"))[0].logits.argmax(-1)
    logits = step(model)[0].logits
    assert torch.equal(logits.argmax(-1), want)
    shifted = logits[:, 1:] / 2
    with torch.no_grad():
        CHANGES[change](model)
    for use in lambda x: x.argmax(-1), lambda x: x.sort(), lambda x: ours.divergence(x, x):
        for lazy in logits, shifted:
            with pytest.raises(RuntimeError, match="read them earlier"):
                use(lazy)


def test_unused_logits_go_with_the_output():
    gc.disable()
    try:
        output = step(patch(tiny("llama")))[0]
        held = weakref.ref(output.logits), weakref.ref(output.logits.expression.input.tensor)
        del output
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["gemma2", "t5"])
def test_generation_gives_the_same_tokens(kind, use_cache):
    model, options = tiny(kind).eval(), {"max_new_tokens": 5, "use_cache": use_cache}
    want = model.generate(TOKENS, **options)
    assert torch.equal(patch(model, lazy_logits=True).generate(TOKENS, **options), want)


def test_they_are_real_without_labels_unless_asked():
    assert type(patch(tiny("llama"))(TOKENS).logits) is torch.Tensor


def test_focal_gamma_and_class_weights():
    model, options = tiny("llama"), {"focal_gamma": 2.0, "weight": WEIGHT}
    want = step_of(
        lambda x: ours.cross_entropy(x[:, :-1], LABELS[:, 1:], axis=-1, **options), model
    )
    output, grads = step(patch(model, **options))
    assert_same_step(([2**0.5 * output.loss], [2**0.5 * grad for grad in grads]), want)


class ReadingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        accuracy = (output.logits.argmax(-1) == inputs["labels"]).float().mean()
        return output.loss * (1 + accuracy) + own_loss(output, inputs["labels"])


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), WEIGHT)


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("way", ["compute_loss", "compute_loss_func", "label_smoothing_factor"])
def test_trainer(way, bf16, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv(
        "ACCELERATE_MIXED_PRECISION", "no"
    )  # Transformers 4 leaves its choice there.

    def train(model):
        settings = {"label_smoothing_factor": 0.1} if way == "label_smoothing_factor" else {}
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            learning_rate=0.1,
            optim="sgd",
            bf16=bf16,
            gradient_checkpointing=True,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            **settings,
        )
        data = batch(shape=(6, 9))
        rows = [{name: t[i] for name, t in data.items()} for i in range(6)]
        kind = ReadingTrainer if way == "compute_loss" else transformers.Trainer
        function = own_loss if way == "compute_loss_func" else None
        loss = (
            kind(model, arguments, train_dataset=rows, compute_loss_func=function)
            .train()
            .training_loss
        )
        return [torch.tensor(loss)], [
            p.detach() - q for p, q in zip(model.parameters(), start, strict=True)
        ]

    model = tiny("llama")
    start = [p.detach().clone() for p in model.parameters()]
    patched = patch(copy.deepcopy(model), lazy_logits=way != "compute_loss")
    assert_same_step(train(patched), train(model), 3e-2 if bf16 else 1e-4)


class Quantised(torch.Tensor):
    pass


def test_the_warning_names_the_true_cause():
    hooked, quantised = patch(tiny("llama")), patch(tiny("llama"))
    hooked.lm_head.register_full_backward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="because of a module's backward hook"):
        assert_same_step(step(hooked), step(tiny("llama")))
    quantised.lm_head.weight = torch.nn.Parameter(
        quantised.lm_head.weight.data.as_subclass(Quantised)
    )
    with pytest.warns(RuntimeWarning, match="because of a head whose weight is a Quantised"):
        assert_close(step(quantised)[0].loss.item(), step(tiny("llama"))[0].loss.item())
