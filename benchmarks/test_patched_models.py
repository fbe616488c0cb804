"""A training step of tiny models with 100000 classes, whose logits take 781 MiB."""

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
