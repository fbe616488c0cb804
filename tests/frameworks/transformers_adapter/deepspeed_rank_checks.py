"""A patched model under ZeRO-3, on one rank. Usage: deepspeed_rank_checks.py STORE RANKS RANK"""

import os
import sys
import tempfile
import warnings

store, ranks, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.environ |= {"DS_ACCELERATOR": "cpu", "TORCH_COMPILE_DISABLE": "1"}
os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
os.environ |= {"LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

from fused_xent.transformers import patch
from tiny_models import batch, tiny

# That would compile an extension.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
warnings.filterwarnings("error", ".* holds its logits")
# Without these zeros, a small head would never be released.
STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def make(tied=False, lora=None, prepare=lambda model: model):
    model = tiny("llama", tie_word_embeddings=tied)
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=lora, init_lora_weights=False)
        )
    return prepare(model)


def by_initialize(model, bf16=False, stage=3):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": STAGE_3 | {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": bf16},
    }
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    losses = []
    for _ in range(4):
        output = engine(**batch(rank, (2, 5 + 4 * rank)))
        engine.backward(output.loss)
        engine.step()
        losses.append(output.loss.detach().float())
    assert (model.get_output_embeddings().weight.numel() == 0) == (stage == 3)
    return torch.stack(losses), output.logits


def by_trainer(model):
    config = {
        "train_batch_size": "auto",
        "zero_optimization": STAGE_3,
        "zero_force_ds_cpu_optimizer": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=3,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            optim="adamw_torch",
            deepspeed=config,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = batch(shape=(12, 9))
        rows = [{name: t[i] for name, t in data.items()} for i in range(12)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    return loss


for settings in {}, {"tied": True}, {"lora": ["q_proj"]}, {"lora": ["q_proj", "lm_head"]}:
    for bf16 in False, True:
        want, _ = by_initialize(make(**settings), bf16)
        got, logits = by_initialize(make(**settings, prepare=patch), bf16)
        assert logits is None
        assert (want[1:] - want[0]).abs().max() > 0.01
        assert_close(got, want, rtol=2e-2 if bf16 else 1e-5, atol=0)
(got, logits), (want, _) = (by_initialize(m, stage=2) for m in (make(prepare=patch), make()))
assert logits is None
assert_close(got, want)
models = make(prepare=patch), make()
assert_close(*map(by_trainer, models), rtol=1e-5, atol=0)
dist.barrier()
dist.destroy_process_group()
