"""Fine-tune distilgpt2 for a few steps with Trainer, on the fused loss.

Needs `pip install ".[transformers]" accelerate`. Downloads the model (350 MB) on the first run.
"""

import argparse
import tempfile
from pydoc_data.topics import topics  # the text of Python's own help

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from fused_xent.transformers import causal_lm_loss, patch

MODEL = "distilbert/distilgpt2"


def make_examples(count: int, length: int) -> list[dict[str, list[int]]]:
    """Pieces of text whose prompts, of different lengths, are left out of the loss."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], verbose=False)["input_ids"]
    pieces = [tokens[i * length : (i + 1) * length] for i in range(count)]
    return [
        {
            "input_ids": piece,
            "labels": [-100] * (i % 4 * length // 5) + piece[i % 4 * length // 5 :],
        }
        for i, piece in enumerate(pieces)
    ]


def finetune(loss: str, steps: int = 4) -> list[float]:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if loss == "fused":
        model.loss_function = causal_lm_loss
    elif loss == "patched":
        patch(model)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, train_dataset=make_examples(4 * steps, 32))
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", choices=["fused", "patched", "stock"], default="patched")
    print(finetune(parser.parse_args().loss))
