"""A few steps of direct preference optimisation on distilgpt2, without holding any logits.

Needs `pip install ".[transformers]"`. Downloads the model (350 MB) on the first run.
"""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_xent.transformers import patch

MODEL, BETA = "distilbert/distilgpt2", 0.1
PROMPT = "The meeting has moved to Friday."
CHOSEN, REJECTED = " Thank you for letting me know.", " Nobody cares."


def answer_log_probs(
    model: torch.nn.Module, tokens: torch.Tensor, is_answer: torch.Tensor
) -> torch.Tensor:
    """This is the usual code. The patched model's logits run it in chunks."""
    log_p = model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])
    return (log_p[..., 0] * is_answer[:, 1:]).sum(-1)


def align(steps: int = 6) -> list[float]:
    policy = patch(AutoModelForCausalLM.from_pretrained(MODEL), lazy_logits=True)
    reference, tokenizer = copy.deepcopy(policy), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    pair = tokenizer([PROMPT + CHOSEN, PROMPT + REJECTED], padding=True, return_tensors="pt")
    tokens, is_answer = pair["input_ids"], pair["attention_mask"]
    is_answer[:, : len(tokenizer(PROMPT)["input_ids"])] = 0
    with torch.no_grad():
        before = answer_log_probs(reference, tokens, is_answer)
    optimizer, losses = torch.optim.Adam(policy.parameters(), lr=2e-6), []
    for step in range(steps):
        chosen, rejected = answer_log_probs(policy, tokens, is_answer) - before
        loss = -F.logsigmoid(BETA * (chosen - rejected))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    align()
