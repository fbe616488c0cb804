"""Distil GPT-2 into distilgpt2 for a few steps, without holding either model's logits.

Needs `pip install ".[transformers]"`. Downloads both models (900 MB) on the first run.
"""

from pydoc_data.topics import topics  # the text of Python's own help

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_xent.torch import linear_divergence

TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"


def distil(steps: int = 6, rows: int = 4) -> list[float]:
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER).requires_grad_(False)
    student = AutoModelForCausalLM.from_pretrained(STUDENT)
    text = AutoTokenizer.from_pretrained(STUDENT)(topics["execmodel"], verbose=False)
    tokens = torch.tensor(text["input_ids"][: rows * 32]).view(rows, 32)
    taught = teacher.transformer(tokens).last_hidden_state
    optimizer, losses = torch.optim.Adam(student.parameters(), lr=2e-5), []
    for step in range(steps):
        hidden = student.transformer(tokens).last_hidden_state
        loss = linear_divergence(hidden, student.lm_head.weight, taught, teacher.lm_head.weight)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: KL {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    distil()
