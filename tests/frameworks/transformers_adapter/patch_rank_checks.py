"""A patched model on two ranks. Usage: patch_rank_checks.py STORE_FILE RANKS RANK"""

import datetime
import functools
import itertools
import sys
import warnings

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fused_xent.torch._distributed.dtensor import whole
from fused_xent.transformers import patch
from fused_xent.transformers._lazy import evaluation
from tiny_models import CLASSES, assert_same_step, batch, is_lazy, step, tiny

store, ranks, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank)
mesh = init_device_mesh("cpu", (ranks,))
warnings.filterwarnings("error", ".* holds its logits")
evaluation._CHUNK_BYTES = 5 * 4 * CLASSES


def as_accelerate_shards(model, **options):
    tail = [model.model.norm, model.lm_head]
    if model.config.tie_word_embeddings:
        tail.insert(1, model.model.embed_tokens)
    fully_shard(model.model.layers[0], mesh=mesh, **options)
    fully_shard(tail, mesh=mesh, reshard_after_forward=False, **options)
    return fully_shard(model, mesh=mesh, **options)


def in_bfloat16(model):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    return as_accelerate_shards(model, mp_policy=policy)


def freeing_the_head(model):
    fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True)
    return fully_shard(model, mesh=mesh)


def freeing_a_lora_head(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["lm_head"])
    return freeing_the_head(peft.inject_adapter_in_model(config, model))


def gathering_head(model):
    return parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def gathering_head_of_transformers(model):
    from transformers.distributed.tensor_parallel import ColwiseParallel

    style = ColwiseParallel(output_layouts=Replicate())
    style.shard_param(model.lm_head, "weight", mesh)
    style.install_forward(model.lm_head, mesh)
    return model


def sharded_head(model):
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    return parallelize_module(model, mesh, {"lm_head": style})


def run(model, data):
    """The second step shows whether the first left the wrapper in order."""
    for _ in range(2):
        output, grads = step(model, data)
    return output, ([whole(output.loss)], [whole(grad) for grad in grads])


def check(wrap, data, kind="llama", tolerance=1e-5, **changes):
    _, want = run(wrap(tiny(kind, **changes)), data)
    for first, second in itertools.permutations([wrap, patch]):
        model = second(first(tiny(kind, **changes)))
        output, got = run(model, data)
        assert (
            is_lazy(output.logits) if wrap is DistributedDataParallel else output.logits is None
        ), wrap
        assert_same_step(got, want, tolerance)
    with torch.no_grad():
        loss = patch(model, eval_logits=False).eval()(**data).loss
    torch.testing.assert_close(whole(loss), want[0][0], rtol=tolerance, atol=0)


def check_own_loss(wrap, data):
    """These kinds of DDP pass each output through an autograd function."""

    def train(model):
        for labels in data["labels"], None, data["labels"]:
            model.zero_grad()
            logits = model(data["input_ids"], labels=labels).logits
            loss = logits.log_softmax(-1).gather(-1, data["input_ids"][..., None]).mean()
            loss.backward()
        return [loss, logits], [p.grad for p in model.parameters()]

    got = train(wrap(patch(tiny("llama"), lazy_logits=True)))
    assert is_lazy(got[0][1])
    assert_same_step(got, train(wrap(tiny("llama"))))
    assert_same_step(run(wrap(patch(tiny("llama"))), data)[1], run(wrap(tiny("llama")), data)[1])


own, same = batch(rank, (2, 4 + 7 * rank)), batch()
for wrap in DistributedDataParallel, freeing_the_head, freeing_a_lora_head:
    check(wrap, own)
for keywords in {"find_unused_parameters": True}, {"static_graph": True}:
    check_own_loss(functools.partial(DistributedDataParallel, **keywords), own)
for tied in False, True:
    check(as_accelerate_shards, own, tie_word_embeddings=tied)
check(in_bfloat16, own, tolerance=2e-2)
if rank == 0:
    own["labels"][:] = -100
check(freeing_the_head, own | {"num_items_in_batch": 9})

check(gathering_head, same, "phi")
check(gathering_head, same, "granite", logits_scaling=-2.0)
if not transformers.__version__.startswith("4."):  # That has no such style.
    with warnings.catch_warnings():
        # Without grad, this head multiplies its own shard and wraps the result itself.
        warnings.filterwarnings("ignore", ".* holds its logits")
        check(gathering_head_of_transformers, same, vocab_size=51)
with loss_parallel():
    check(sharded_head, same, "granite", logits_scaling=2.0)
dist.barrier()
dist.destroy_process_group()
