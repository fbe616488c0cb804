"""A training step of tiny models with 100000 classes, whose logits take 781 MiB."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"vocab_size": 100_000, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def make(kind):
    torch.manual_seed(0)
    if kind == "T5":
        config = transformers.T5Config(
            vocab_size=100_000,
            d_model=64,
            d_kv=32,
            d_ff=64,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=64))
    if kind == "Llama":
        return model
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"]))


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("kind", ["Llama", "Llama with LoRA on its head", "T5"])
def test_patched_step(measure, kind, name):
    model, tokens = make(kind).train(), torch.randint(100_000, (16, 128))

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.item()

    stock = step()
    if name == "fused-xent":
        pytest.importorskip("fused_xent.transformers").patch(model)
    measure(
        "patch",
        kind,
        name,
        step,
        lambda loss: np.testing.assert_allclose(loss, stock, 1e-5),
        rounds=3,
        large=True,
    )


def log_probs(logits, tokens):
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def weighted(model, _, tokens):
    logits, weight = model(tokens).logits[:, :-1], torch.linspace(1, 2, CLASSES)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), weight)


def smoothed(model, _, tokens):
    smoother = transformers.trainer_pt_utils.LabelSmoother()
    return smoother(model(tokens), tokens, shift_labels=True)


def with_accuracy(model, _, tokens):
    output = model(tokens, labels=tokens)
    return output.loss + (output.logits.argmax(-1) == tokens).float().mean()


def dpo(model, other, tokens):
    with torch.no_grad():
        before = log_probs(other(tokens).logits, tokens)
    chosen, rejected = (log_probs(model(tokens).logits, tokens) - before).sum(1).chunk(2)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(model, _, tokens):
    logits = model(tokens).logits / 0.7
    log_p = logits.log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return -log_probs(logits, tokens).mean() - 0.01 * entropy.mean()


def distillation(model, other, tokens):
    with torch.no_grad():
        teacher = other(tokens).logits
    return pytest.importorskip("fused_xent.torch").divergence(model(tokens).logits, teacher)


CLASSES = 50_257
STEPS = {
    "weighted cross-entropy": weighted,
    "label_smoothing_factor": smoothed,
    "own loss and accuracy": with_accuracy,
    "DPO": dpo,
    "GRPO with entropy": grpo,
    "distillation": distillation,
}


@pytest.mark.parametrize("name", ["fused-xent", "torch"])
@pytest.mark.parametrize("work", STEPS)
@pytest.mark.parametrize("hidden", [64, 768])
def test_lazy_logits(measure, hidden, work, name):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": CLASSES, "hidden_size": hidden, "intermediate_size": 64}
    models = [transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)) for _ in range(2)]
    tokens = torch.randint(CLASSES, (16, 128))

    def step():
        loss = STEPS[work](*models, tokens)
        loss.backward()
        models[0].zero_grad()
        return loss.item()

    stock = step()
    for model in models if name == "fused-xent" else ():
        pytest.importorskip("fused_xent.transformers").patch(model, lazy_logits=True)
    check = functools.partial(np.testing.assert_allclose, desired=stock, rtol=1e-4)
    measure("lazy", f"{work}, {hidden}", name, step, check, rounds=2, large=True)
