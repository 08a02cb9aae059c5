"""Attention on DTensors, in forked processes, against the same call on whole tensors."""

import math
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import attnkit as ak
from attnkit.components import Alibi, Bias, Causal, Softmax

from ..ops.test_ring import assert_all_succeed, joined
from .dense import leaves


def on_ranks(shape, work, store):
    def run(rank):
        torch.manual_seed(0)
        with joined(store, rank, math.prod(shape)), ak.interpret():
            work(init_device_mesh("cpu", shape))
            dist.barrier()

    fork = multiprocessing.get_context("fork")
    assert_all_succeed([fork.Process(target=run, args=(rank,)) for rank in range(math.prod(shape))])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_as_unsharded(mesh, placements, kv_heads=2, wrap=lambda function: function):
    """Inputs and captured tensors are plain, replicated and sharded; hooks, a reader and the state read b and h."""
    originals = leaves((2, 4, 6, 8), (2, kv_heads, 9, 8), (2, kv_heads, 9, 8), 4, 4, (2, 1, 6, 9), (2, 4), 4)
    replicated, first = [Replicate()] * mesh.ndim, [Shard(0)] + [Replicate()] * (mesh.ndim - 1)
    of_keys = [Replicate() if each == Shard(1) and kv_heads == 1 else each for each in placements]
    layouts = placements, of_keys, of_keys, None, first, replicated, None, first
    sharded = [
        x if layout is None else distribute_tensor(x.detach(), mesh, layout).requires_grad_()
        for x, layout in zip(originals, layouts, strict=True)
    ]

    def results(q, k, v, slopes, sinks, bias, table, gain, wrap=lambda function: function):
        attend = ak.Attention(
            score=[Alibi(), Bias(), lambda s, b, h, i, j: s * gain.exp()[h] + table[b, h] * j],
            mask=Causal() & (lambda b, h, i, j: (j + b + h) % 3 > 0),
            state=Softmax(sinks=True),
            value_reader=lambda load, b, h, token, column: load(token, column) * (1 + b + 2 * h),
        )
        out, lse = wrap(attend)(q, k, v, inputs={"slopes": slopes, "sinks": sinks, "bias": bias}, return_lse=True)
        loss = whole(out).square().sum() + whole(lse).sin().sum()
        return [*map(whole, (out, lse, *torch.autograd.grad(loss, (q, k, v, slopes, sinks, bias, table, gain))))]

    torch.testing.assert_close(results(*sharded, wrap), results(*originals), rtol=1e-11, atol=1e-11)


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def dropout_differs_between_shards_alone(mesh):
    attend, ones = ak.Attention(dropout=0.5), torch.ones(1, 2, 20, 8)
    for placement, seed, alike in ((Shard(1), 0, False), (Replicate(), dist.get_rank(), True)):
        x = distribute_tensor(ones, mesh, [placement])
        torch.manual_seed(seed)
        out = DTensor.from_local(attend(x, x, x).to_local(), mesh, [Shard(0)]).full_tensor()
        assert torch.equal(*out) == alike


def mistakes_raise(mesh):
    x, plain = distribute_tensor(torch.ones(1, 4, 5, 8), mesh, [Shard(1)]), torch.ones(1, 4, 5, 8)
    attend, slopes = ak.Attention(score=Alibi()), distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    for pattern, call in {
        "all must be": lambda: ak.attention(x, plain, plain),
        "to 4 heads": lambda: attend(x, x, x, inputs={"slopes": torch.ones(2)}),
        "but q is not": lambda: attend(plain, plain, plain, inputs={"slopes": slopes}),
        "returns a new one": lambda: ak.Attention()(x, x, x, out=x.clone()),
    }.items():
        with pytest.raises(ak.AttnkitError, match=pattern):
            call()


CASES = {
    "heads": ((2,), lambda mesh: assert_as_unsharded(mesh, [Shard(1)])),
    "one shared key head": ((2,), lambda mesh: assert_as_unsharded(mesh, [Shard(1)], kv_heads=1)),
    "tokens": ((2,), lambda mesh: assert_as_unsharded(mesh, [Shard(2)])),
    "batch and heads": ((2, 2), lambda mesh: assert_as_unsharded(mesh, [Shard(0), Shard(1)])),
    "compiled": ((2,), lambda mesh: assert_as_unsharded(mesh, [Shard(1)], wrap=compiled)),
    "dropout": ((2,), dropout_differs_between_shards_alone),
    "mistakes": ((2,), mistakes_raise),
}


@pytest.mark.slow(most=0)
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("case", CASES)
def test_ranks_give_what_one_process_does(case, tmp_path):
    on_ranks(*CASES[case], tmp_path / "store")


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("groups", [1, 4])
def test_each_rank_ranks_and_selects_for_its_own_groups(tmp_path, groups):
    def work(mesh):
        originals = leaves((1, 4, 6, 8), (1, 2, 20, 8), (1, 2, 20, 8))
        sharded = [distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_() for x in originals]

        def results(q, k, v):
            lists = ak.top_k(q, k, 3, groups=groups)
            out = ak.Attention()(q, k, v, selected=ak.Selected(lists))
            return [*map(whole, (lists, out, *torch.autograd.grad(whole(out).square().sum(), (q, k, v))))]

        torch.testing.assert_close(results(*sharded), results(*originals), rtol=1e-11, atol=1e-11)

    on_ranks((2,), work, tmp_path / "store")
