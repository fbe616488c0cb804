"""What each rank runs. Usage: rank_checks.py STORE_FILE RANKS RANK"""

import datetime
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

from fused_xent.torch import (
    _formulas,
    _kernels,
    cross_entropy,
    linear_cross_entropy,
    linear_divergence,
)

store, ranks, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank)
group = dist.group.WORLD
own = slice(*[[0, 4, 13], [0, 1, 8, 13]][ranks - 2][rank : rank + 2])
OPTIONS = {
    "weight": torch.arange(1.0, 14),
    "sample_weight": torch.arange(6) % 5,
    "label_smoothing": 0.1,
    "temperature": 2,
    "softcap": 9,
    "z_loss": 0.01,
}


def run_fragment(containing, names):
    page = (Path(__file__).parents[3] / "docs/pytorch.md").read_text("utf-8")
    [code] = [code for code in re.findall(r"(?s)```py\n(.*?)```", page) if containing in code]
    exec(code, names)
    return names


def randn(*shape):
    return (3 * torch.randn(shape, dtype=torch.float64)).requires_grad_()


def check_sharded(options, reduction, soft):
    x, w, b, logits = randn(6, 5), randn(13, 5), randn(13), randn(6, 13)
    y = torch.rand(6, 13) if soft else torch.tensor([0, 12, -100, 4, 7, 3])
    local_y, upstream = y[:, own] if soft else y, torch.randn(6 if reduction == "none" else ())
    options = options | {"reduction": reduction}

    got = cross_entropy(logits[:, own], local_y, process_group=group, **options)
    want = cross_entropy(logits, y, **options)
    assert_close(got, want)
    firsts = [
        torch.autograd.grad((loss * upstream).sum(), logits, create_graph=True)[0]
        for loss in (got, want)
    ]
    seconds = [torch.autograd.grad(first.square().sum(), logits)[0] for first in firsts]
    for ours, whole in firsts, seconds:
        assert_close(ours[:, own], whole[:, own])

    got = linear_cross_entropy(
        x, w[own], local_y, linear_bias=b[own], process_group=group, chunk_size=4, **options
    )
    want = linear_cross_entropy(x, w, y, linear_bias=b, **options)
    ours, whole = (torch.autograd.grad((loss * upstream).sum(), (x, w, b)) for loss in (got, want))
    assert_close(
        (got, ours[0], ours[1][own], ours[2][own]), (want, whole[0], whole[1][own], whole[2][own])
    )


def check_edges():
    logits = torch.zeros(6, 13)
    logits[0, 5] = 30
    logits[1] = 3e8
    logits[2, :8] = -torch.inf
    logits[3, 0] = torch.nan
    logits[4] = -torch.inf
    logits[5, :8] = -torch.inf
    logits, y = logits.requires_grad_(), torch.tensor([5, 0, 9, 12, 1, 0])
    got = cross_entropy(logits[:, own], y, reduction="none", process_group=group)
    want = cross_entropy(logits, y, reduction="none")
    ours, whole = (torch.autograd.grad(loss.sum(), logits)[0][:, own] for loss in (got, want))
    assert_close((got, ours), (want, whole), rtol=1e-5, atol=0, equal_nan=True)


def check_bad_labels():
    for y in torch.tensor([13, 0]), torch.tensor([-1 if rank == 1 else 0, 0]):
        with pytest.raises(IndexError):
            cross_entropy(randn(2, 13)[:, own], y, process_group=group)
        with pytest.raises(IndexError):
            linear_cross_entropy(randn(2, 5), randn(13, 5)[own], y, process_group=group)


def check_refusals_reach_every_rank():
    x, w, y = randn(2, 5), randn(13, 5)[own], torch.tensor([3, 0])
    with pytest.raises((TypeError, ValueError), match=r"input's type|rank 1 refused"):
        linear_cross_entropy(x, w.float() if rank == 1 else w, y, process_group=group)
    with pytest.raises(ValueError, match=r"temperature|rank 0 refused"):
        cross_entropy(x @ w.T, y, temperature=rank, process_group=group)
    with pytest.raises(ValueError, match="weight must not require grad"):
        cross_entropy(x @ w.T, y, randn(13), process_group=group)
    if ranks == 3:  # the first rank has one class, so it would take these for probabilities
        with pytest.raises(ValueError, match="labels on all ranks"):
            cross_entropy(x @ w.T, y[:, None].double(), process_group=group)


def check_the_documented_shards():
    hidden, head, tokens = randn(6, 5), torch.nn.Linear(5, 1000).double(), torch.randint(1000, (6,))
    loss = run_fragment("process_group=", globals() | locals())["loss"]
    assert_close(loss, cross_entropy(hidden @ head.weight.T, tokens))


def check_a_device_without_a_kernel():
    x, w, y = randn(6, 5), randn(13, 5), torch.tensor([0, 12, -100, 4, 7, 3])
    want = cross_entropy(x @ w.T, y, focal_gamma=2)
    options = {"process_group": group, "focal_gamma": 2}
    with mock.patch.object(_kernels, "choose_kernel", return_value=_kernels.operations):
        for got in (
            cross_entropy(x @ w[own].T, y, **options),
            linear_cross_entropy(x, w[own], y, chunk_size=4, **options),
        ):
            grads = (torch.autograd.grad(t, w, retain_graph=True)[0][own] for t in (got, want))
            assert_close(got, want)
            assert_close(*grads)


def check_first_derivatives_run_on_the_kernel():
    logits, y = randn(6, 13), torch.tensor([0, 12, -100, 4, 7, 3])
    options = {"focal_gamma": 2, "z_loss": 0.1}
    with mock.patch.object(_formulas, "cross_entropy", side_effect=AssertionError):
        got = cross_entropy(logits[:, own], y, process_group=group, **options)
        ours = torch.autograd.grad(got, logits)[0]
        linear_cross_entropy(logits, randn(13, 13)[own], y, process_group=group).backward()
    want = cross_entropy(logits, y, **options)
    assert_close((got, ours[:, own]), (want, torch.autograd.grad(want, logits)[0][:, own]))


def check_the_global_mean_under_ddp():
    model = torch.nn.Linear(5, 13).double()
    x = randn(4 * ranks, 5)
    y = torch.randint(13, (4 * ranks,))
    y[:3] = -100
    want = torch.autograd.grad(cross_entropy(model(x), y), model.weight)[0]
    x, y = x.chunk(ranks)[rank], y.chunk(ranks)[rank]
    names = {"model": torch.nn.parallel.DistributedDataParallel(model), "inputs": x, "labels": y}
    run_fragment("all_reduce", globals() | names)["loss"].backward()
    assert_close(model.weight.grad, want)


def check_dtensor():
    mesh = init_device_mesh("cpu", (ranks,))
    logits, y = randn(6, 12), torch.tensor([0, 11, -100, 4, 7, 3])
    want = cross_entropy(logits, y, label_smoothing=0.1, softcap=5.0)
    for placements in (Shard(0), Shard(0)), (Shard(1), Replicate()):
        x, labels = (
            distribute_tensor(t.detach(), mesh, [p])
            for t, p in zip((logits, y), placements, strict=True)
        )
        got = cross_entropy(x.requires_grad_(), labels, label_smoothing=0.1, softcap=5.0)
        got.backward()
        assert_close(
            (got.full_tensor(), x.grad.full_tensor()),
            (want, *torch.autograd.grad(want, logits, retain_graph=True)),
        )


def check_divergences_of_dtensors():
    mesh, x, w = init_device_mesh("cpu", (ranks,)), randn(6, 5), randn(12, 5)
    want = linear_divergence(x, w, 2 * x.detach(), w.detach(), beta=0.5)
    spread = [distribute_tensor(t.detach(), mesh, [Replicate()]) for t in (x, w, 2 * x, w)]
    got = linear_divergence(spread[0].requires_grad_(), *spread[1:], beta=0.5)
    assert_close(got.full_tensor(), want)
    assert_close(
        torch.autograd.grad(got, spread[0])[0].full_tensor(), torch.autograd.grad(want, x)[0]
    )


def check_class_sharded_dtensors_take_one_collective():
    mesh, logits = init_device_mesh("cpu", (ranks,)), randn(6, 13)
    labels, q = torch.tensor([0, 12, -100, 4, 7, 3]), torch.rand(6, 13)
    x = distribute_tensor(logits.detach(), mesh, [Shard(1)]).requires_grad_()
    spread = [distribute_tensor(t, mesh, [p]) for t, p in [(labels, Replicate()), (q, Shard(1))]]
    for given, plain in zip([labels, q, *spread], [labels, q] * 2, strict=True):
        with (
            loss_parallel(),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        ):
            got = cross_entropy(x, given, **OPTIONS)
            (grad,) = torch.autograd.grad(got, x)
        assert gather.call_count == 1
        want = cross_entropy(logits, plain, **OPTIONS)
        assert_close(
            (got.full_tensor(), grad.full_tensor()), (want, *torch.autograd.grad(want, logits))
        )
    with pytest.raises(IndexError):
        cross_entropy(x, labels + 1)


torch.manual_seed(0)
for case in itertools.product([{}, OPTIONS], ["mean", "none"], [False, True]):
    check_sharded(*case)
check_edges()
check_bad_labels()
check_refusals_reach_every_rank()
check_the_documented_shards()
check_a_device_without_a_kernel()
check_first_derivatives_run_on_the_kernel()
check_the_global_mean_under_ddp()
check_dtensor()
if not torch.__version__.startswith("2.9."):  # The manual states this limit.
    check_divergences_of_dtensors()
check_class_sharded_dtensors_take_one_collective()
dist.barrier()
dist.destroy_process_group()
