import copy
import inspect
import pickle
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import fused_xent
from support import assert_rows_close, assert_values_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.testing import assert_close
from transformers.loss.loss_utils import ForCausalLMLoss

from fused_xent.transformers import causal_lm_loss, patch

DISTILGPT2 = "distilbert/distilgpt2"
TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **TINY | changes)
    ).train()


def step(model, **keywords):
    torch.manual_seed(1)
    tokens = torch.randint(3, 50, (2, 9))
    output = model(tokens, labels=tokens.where(tokens > 15, -100), **keywords)
    return output, torch.autograd.grad(output[0], list(model.parameters()))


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
    finetune = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune_gpt2.py"))[
        "finetune"
    ]
    stock = finetune("stock", 3)
    assert len(stock) == 3
    for loss in "fused", "patched":
        assert finetune(loss, 3) == pytest.approx(stock, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("gemma3_text", {}),
        ("phi", {}),
        ("granite", {}),
        ("mixtral", {"output_router_logits": True}),
    ],
)
@pytest.mark.parametrize("keywords", [{}, {"num_items_in_batch": 30, "return_dict": False}])
def test_a_patched_model_trains_alike_without_logits(kind, changes, keywords):
    model = tiny(kind, **changes)
    want, want_grads = step(model, **keywords)
    got, got_grads = step(patch(model), **keywords)
    assert_close((got[0], got_grads), (want[0], want_grads))
    assert got[2 if kind == "mixtral" else 1] is None if keywords else got.logits is None


def test_all_else_still_works(tmp_path):
    stock = tiny("gemma2").eval()
    model, tokens = patch(patch(copy.deepcopy(stock))), torch.tensor([[5, 6, 7]])
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_close(model.generate(tokens, max_new_tokens=4), stock.generate(tokens, max_new_tokens=4))
    assert_close(model(tokens, labels=tokens)[:2], stock(tokens, labels=tokens)[:2])
    assert model.train()(tokens).logits.shape == (1, 3, 50)
    model.save_pretrained(tmp_path)
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(patch(tiny("llama")))):
        assert step(clone)[0].logits is None
    model.resize_token_embeddings(60, mean_resizing=False)
    model.gradient_checkpointing_enable()
    assert step(model)[0].logits is None


class Adapter(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


def test_heads_that_do_more_are_refused_by_name():
    with pytest.raises(ValueError, match=r"CohereForCausalLM.*logit_scale"):
        patch(tiny("cohere"))
    with pytest.raises(ValueError, match=r"GraniteForCausalLM.*logits_scaling"):
        patch(tiny("granite", logits_scaling=8.0))
    with pytest.raises(ValueError, match="not a causal language model"):
        patch(tiny("llama").model)

    model = patch(tiny("granite"))
    model.config.logits_scaling = 8.0
    with pytest.raises(ValueError, match=r"GraniteForCausalLM.*divide by 8"):
        step(model)
    model = patch(tiny("llama"))
    with (
        model.lm_head.register_forward_hook(lambda *call: 2 * call[2]),
        pytest.raises(ValueError, match="hooks"),
    ):
        step(model)
    model.lm_head = Adapter(16, 50)
    for use in patch, step:
        with pytest.raises(ValueError, match=r"LlamaForCausalLM.*Adapter"):
            use(model)


def test_unsigned_labels_are_shifted_like_signed_ones():
    logits, labels = torch.randn(2, 5, 9), torch.randint(9, (2, 5))
    assert causal_lm_loss(logits, labels.to(torch.uint16)) == causal_lm_loss(logits, labels)
