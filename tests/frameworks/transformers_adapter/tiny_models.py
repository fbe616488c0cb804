"""Tiny random language models, and a training step."""

import torch
import transformers
from torch.testing import assert_close

from fused_xent.transformers._lazy.tensor import Pending

CLASSES = 50
SHARED = {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SHARED | {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
}
BART = SHARED | {"d_model": 16, "decoder_start_token_id": 1, "init_std": 0.3}
for side in "encoder", "decoder":
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
SEQ2SEQ = {
    "t5": SHARED
    | {
        "d_model": 16,
        "d_ff": 16,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "bart": BART,
    "t5gemma": SHARED | {"encoder": DECODER, "decoder": DECODER},
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ.get(kind, DECODER) | changes)
    auto = "AutoModelForSeq2SeqLM" if kind in SEQ2SEQ else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(config).train()
    if kind == "bart":
        model.final_logits_bias.normal_()
    return model


def batch(seed=1, shape=(2, 9)):
    torch.manual_seed(seed)
    tokens = torch.randint(3, CLASSES, shape)
    return {"input_ids": tokens, "labels": tokens.flip(1).where(tokens > 15, -100)}


def step(model, data=None, **keywords):
    """Return the output, and the gradients. Dropout is the same each time."""
    data = data or batch()
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**data, **keywords)
    output[0].backward()
    return output, [p.grad for p in model.parameters() if p.grad is not None]


def assert_same_step(got, want, tolerance=1e-5):
    assert_close(got[0][0], want[0][0], rtol=tolerance, atol=0, check_dtype=False)
    floor = max(grad.norm() for grad in want[1]) / 10
    for ours, theirs in zip(got[1], want[1], strict=True):
        assert (ours - theirs).norm() <= tolerance * (theirs.norm() + floor)


def is_skipped(logits):
    """They are None where the head's weights are not at hand after the forward pass."""
    return logits is None or is_lazy(logits)


def is_lazy(logits):
    return isinstance(logits, Pending) and not logits.is_computed()


def assert_fused_step(model, want, tolerance=1e-5, data=None, **keywords):
    got = step(model, data, **keywords)
    assert_same_step(got, want, tolerance)
    assert is_skipped(got[0].logits)
