"""Attention over the blocks that each query lists, against dense attention under the mask that they amount to."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnkit as ak
from attnkit import components as c
from attnkit.ops.call import tiles
from attnkit.ops.plan import forward
from attnkit.ops.recent import Recent
from attnkit.testing import assert_accurate, assert_accurate_gradients
from tests.serving.batches import Batch, on, pack

CHIPS = on("cpu", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu")


def draw(q, k, groups, block, places):
    """Unsorted, and with repeats and unused places."""
    return torch.randint(-1, -(-k.shape[2] // block), (len(q), groups, q.shape[2], places)).int().to(q.device)


def verify(out, q, k, v, lists, block, *, lse=None, inputs=None, mask=None, **fields):
    listed = (lists[..., None] == torch.arange(k.shape[2], device=k.device) // block).any(-2)
    inputs = {**(inputs or {}), "mask": listed.repeat_interleave(q.shape[1] // lists.shape[1], 1)}
    dense = ak.Blueprint(mask=c.TensorMask() if mask is None else c.TensorMask() & mask, **fields)
    assert_accurate(out, dense, q, k, v, inputs=inputs, lse=lse)
    if out.requires_grad:
        assert_accurate_gradients(out, dense, q, k, v, inputs=inputs, lse=lse)


def train(tensors, groups, block, places, inputs=None, **fields):
    q, k, v = (each.requires_grad_() for each in tensors)
    lists, has_lse = draw(q, k, groups, block, places), "state" not in fields or fields["state"].has_lse
    result = ak.Attention(**fields)(
        q, k, v, selected=ak.Selected(lists, block=block), inputs=inputs, return_lse=has_lse
    )
    out, lse = result if has_lse else (result, None)
    verify(out, q, k, v, lists, block, lse=lse, inputs=inputs, **fields)


@pytest.mark.slow(most=1)
@CHIPS
@pytest.mark.parametrize(
    ("heads", "kv_heads", "groups", "block", "head", "dtype"),
    [
        (32, 2, 2, 64, 128, torch.bfloat16),
        (4, 2, 4, 160, 64, torch.float16),
        (6, 2, 1, 24, 40, torch.bfloat16),
        (20, 1, 1, 1, 64, torch.bfloat16),
        (6, 2, 3, 7, 32, torch.float32),
    ],
)
def test_lists_train_whoever_shares_them(family, heads, kv_heads, groups, block, head, dtype):
    tensors = family.tensors(7, 200, batch=2, heads=heads, kv_heads=kv_heads, head=head, dtype=dtype)
    train(tensors, groups, block, 3 if block > 7 else 40, mask=c.Causal())


@pytest.mark.slow(most=0)
@on("cpu", "gpu")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_block_that_many_list_is_shared_among_jobs(family, deterministic):
    train(family.tensors(700, 100, heads=16, kv_heads=1, head=32), 1, 64, 4, deterministic=deterministic)


@pytest.fixture
def by_blocks(monkeypatch):
    """Sort by block however small the call is."""
    monkeypatch.setattr(tiles, "LEAST_GATHERED", 0)
    monkeypatch.setattr(forward, "_PLANS", plans := Recent(8))
    yield
    assert any(plan.call.signature.selection.by_blocks for plan in plans.values())


@pytest.mark.slow(most=1)
@CHIPS
@pytest.mark.parametrize(
    ("heads", "groups", "block", "places", "dtype", "fields"),
    [
        (2, 2, 128, 2, torch.bfloat16, {"mask": c.SlidingWindow(120)}),
        (3, 1, 56, 3, torch.float16, {"state": c.StickBreaking(), "mask": c.Causal()}),
        (2, 1, 64, 1, torch.float32, {"state": c.Softmax(sinks=True), "score": c.Alibi()}),
    ],
    ids=["window", "ordered", "learned"],
)
def test_with_few_heads_a_block_serves_its_listers_together(
    family, by_blocks, heads, groups, block, places, dtype, fields
):
    tensors = family.tensors(150, 300, heads=heads, kv_heads=1, head=64, dtype=dtype)
    inputs = {name: (family.randn(heads) / 20).requires_grad_() for name in ("sinks", "slopes") if "score" in fields}
    train(tensors, groups, block, places, inputs, **fields)


@pytest.mark.slow(most=0)
@on("interpret-sm_90", "gpu")
def test_by_blocks_packed_padding_gets_zeros_and_bad_input_nan(family, by_blocks, unchecked):
    batch = Batch(family, [40, 0, 30, 5], [70, 9, 100, 8], heads=2, kv_heads=1, head=32)
    lists, call = [draw(q, k, 2, 32, 2) for q, k in zip(batch.q, batch.k, strict=True)], batch.packed()
    starts, keys = (each[:-1] for each in (call["sequences"].cu_seqlens_q, call["sequences"].cu_seqlens_k))
    call |= {"sequences": ak.Packed(starts, keys), "selected": ak.Selected(pack(lists), block=32)}
    outs = batch.split(ak.Attention()(**call), True)
    for b in (0, 2):
        verify(outs[b], batch.q[b], batch.k[b], batch.v[b], lists[b], 32)
    assert not outs[3].any()
    call["selected"].blocks[3, 1, 0] = 3
    assert ak.Attention()(**call).isnan().any(-1).nonzero().tolist() == [[3, 1]]
    assert unchecked.named() == {"selected"}
    call["selected"].blocks.clamp_(max=0)
    starts[1] = 60
    assert ak.Attention()(**call).isnan().all()
    assert "cu_seqlens_q" in unchecked.named()


def by_head(score, b, h, q_idx, kv_idx, *, q_pos, rate, gate, table):
    return score * rate[h] + gate[kv_idx] + table[(q_pos - kv_idx).clamp(0, 39)]


@pytest.mark.slow(most=0)
@on("cpu", "interpret-sm_90", "gpu")
@pytest.mark.parametrize("name", ["learned", "sinks", "ordered", "readers"])
def test_any_variant_trains(family, name):
    fields, shapes = {
        "learned": ({"score": by_head}, {"rate": 8, "gate": 90, "table": 40}),
        "sinks": ({"state": c.Softmax(sinks=True), "score": c.Softcap(5.0)}, {"sinks": 8}),
        "ordered": ({"state": c.StickBreaking(), "mask": c.Causal()}, {}),
        "readers": ({"key_reader": lambda load, b, h, token, column: load(token, column).tanh() * (h + 1)}, {}),
    }[name]
    inputs = {key: family.randn(size).requires_grad_() for key, size in shapes.items()}
    train(family.tensors(6, 90, heads=8, kv_heads=2, head=32), 2, 16, 4, inputs, **fields)


@pytest.mark.slow(most=0)
@CHIPS
@pytest.mark.parametrize("block", [2, 32])
def test_packed_sequences_count_their_own_blocks(family, block):
    batch = Batch(family, [5, 0, 3, 2], [70, 9, 33, 0], heads=24, kv_heads=2, head=32)
    for each in (*batch.q, *batch.k, *batch.v):
        each.requires_grad_()
    lists = [draw(q, k, 2, block, 3) for q, k in zip(batch.q, batch.k, strict=True)]
    out = ak.Attention(mask=c.Causal())(**batch.packed(), selected=ak.Selected(pack(lists).long(), block=block))
    for b in (0, 2):
        verify(batch.split(out, True)[b], batch.q[b], batch.k[b], batch.v[b], lists[b], block, mask=c.Causal())


@pytest.mark.slow(most=0)
@CHIPS
def test_blocks_are_read_from_pages(family):
    batch = Batch(family, [2, 1], [300, 70], heads=16, kv_heads=2)
    lists = [draw(q, k, 2, 64, 3) for q, k in zip(batch.q, batch.k, strict=True)]
    attend, call = ak.Attention(), batch.paged()
    for _ in range(2):  # the second is a warm call
        outs = batch.split(attend(**call, selected=ak.Selected(pack(lists), block=64)), True)
        for each in zip(outs, batch.q, batch.k, batch.v, lists, strict=True):
            verify(*each, 64)


@pytest.mark.slow(most=0)
@on("cpu", "interpret-sm_90", "gpu")
def test_unlisted_keys_and_those_before_every_window_may_hold_nan(family):
    clean = family.tensors(3, 100, heads=4, kv_heads=1, head=32)
    lists = torch.tensor([0, 1, 3], device=family.device).expand(1, 1, 3, 3)
    results = []
    for spoilt in (False, True):
        q, k, v = tensors = [each.clone() for each in clean]
        for each in (k, v) * spoilt:
            each[:, :, :28] = each[:, :, 48:72] = each[:, :, 96:] = math.nan
        for each in tensors:
            each.requires_grad_()
        out = ak.Attention(mask=c.SlidingWindow(70))(q, k, v, selected=ak.Selected(lists, block=24))
        results.append((out, *torch.autograd.grad(out.sum(), tensors)))
    torch.testing.assert_close(*results)


@pytest.mark.slow(most=0)
def test_a_key_that_a_plain_list_repeats_counts_twice_in_its_gradient_too(quick):
    q, k, v = tensors = [each.requires_grad_() for each in quick.tensors(1, 9, head=32)]
    keys = torch.tensor([4, 1, 4], dtype=torch.int32, device=quick.device)
    outs = ak.Attention()(q, k, v, selected=keys[None, None]), ak.attention(q, k[:, :, keys], v[:, :, keys])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), tensors) for out in outs), atol=0.02, rtol=0.02)


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("exported", [False, True])
def test_a_graph_holds_a_selection(exported):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = ak.Attention(mask=c.Causal())

        def forward(self, q, k, v, lists):
            return self.attend(q, k, v, selected=ak.Selected(lists, block=16))

    q, k, v = (torch.randn(1, heads, 40, 16, requires_grad=True) for heads in (4, 2, 2))
    given = q, k, v, draw(q, k, 2, 16, 2)
    layer = (
        torch.export.export(Layer(), given).module()
        if exported
        else torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    )
    verify(layer(*given), *given, 16, mask=c.Causal())


@pytest.mark.slow(most=0)
@on("cpu", "interpret-sm_90", "gpu")
def test_statistics_of_the_same_pass_see_only_listed_keys(family, by_blocks):
    q, k, v = family.tensors(60, 200, heads=2, kv_heads=1, head=32)
    lists = torch.rand(1, 2, 60, 4, device=q.device).topk(2).indices
    statistics, inputs = {"top": ak.RowMax("score")}, {"blocks": ak.ops.blocks_from_indices(lists, key_blocks=4)}
    with torch.no_grad():
        found = ak.Attention(statistics=statistics)(
            q, k, v, selected=ak.Selected(lists, block=64), return_statistics=True
        )
    masked = ak.Attention(mask=c.BlockSparse(1, 64), statistics=statistics)
    torch.testing.assert_close(found[1], masked(q, k, v, inputs=inputs, return_statistics=True)[1])


def test_flops_follow_the_number_selected():
    q, k, v = torch.empty(3, 1, 2, 4096, 16, device="meta")
    with FlopCounterMode(display=False) as counter:
        ak.Attention()(q, k, v, selected=ak.Selected(torch.empty(1, 2, 4096, 3, device="meta").int(), block=8))
    assert counter.get_total_flops() == 2 * 4096 * 3 * 8 * 16 * 4


@pytest.mark.parametrize(
    ("lists", "block", "message"),
    [
        (torch.zeros(1, 3, 5, 1).int(), 4, "3 groups do not divide q's 4 heads"),
        (torch.zeros(1, 2, 6, 1).int(), 4, "a row for each query"),
        (torch.zeros(1, 5, 1).int(), 4, "of 4 dimensions"),
        (torch.zeros(1, 2, 5, 1), 4, "int32 or int64"),
        (torch.zeros(1, 2, 5, 1).int(), 0, "1 or more"),
        (torch.full((1, 2, 5, 1), 3), 4, r"selected\[0, 0, 0, 0\] is 3, .* 3 blocks of 4, .* \[1, 2, 5, 1\]"),
    ],
)
def test_bad_lists_are_refused(lists, block, message):
    q, k = torch.ones(1, 4, 5, 8), torch.ones(1, 2, 9, 8)
    with ak.interpret(), pytest.raises(ak.InvalidInput, match=message):
        ak.Attention()(q, k, k, selected=ak.Selected(lists, block=block))


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("index", [-2, 3, 2**31 - 1, 2**32])
def test_on_a_gpu_a_bad_index_spoils_its_own_rows(quick, unchecked, index):
    q, k, v = (each.requires_grad_() for each in quick.tensors(3, 70, heads=4, kv_heads=2, head=32))
    lists = torch.zeros(1, 2, 3, 2, dtype=torch.int64, device=quick.device)
    lists[0, 1, 2, 0] = index
    out = ak.Attention()(q, k, v, selected=ak.Selected(lists, block=32))
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 2, 2], [0, 3, 2]]
    assert unchecked.named() == {"selected"}
    out.sum().backward()
    assert k.grad[:, 0].isfinite().all()


@pytest.mark.slow(most=0)
@on("cpu", "interpret-sm_90", "gpu")
@pytest.mark.parametrize(("heads", "block"), [(16, 1), (4, 7), (1, 32)])
def test_dropout_drops_the_weights_that_it_would_under_a_mask(family, monkeypatch, heads, block):
    monkeypatch.setattr(tiles, "LEAST_GATHERED", 0)
    q, k, v = tensors = [x.requires_grad_() for x in family.tensors(21, 70, heads=heads, kv_heads=1, head=32)]
    lists = draw(q, k, 1, block, 5)
    listed = (lists[..., None] == torch.arange(70, device=k.device) // block).any(-2)
    calls = {None: {"selected": ak.Selected(lists, block=block)}, c.TensorMask(): {"inputs": {"mask": listed}}}
    results = []
    for mask, options in calls.items():
        torch.manual_seed(1)
        out = ak.Attention(mask=mask, dropout=0.5)(q, k, v, **options)
        results.append([each.float() for each in (out, *torch.autograd.grad(out.sum(), tensors))])
    for ours, masked in zip(*results, strict=True):
        assert (ours - masked).norm() < 0.02 * masked.norm()


@pytest.mark.slow(most=0)
def test_packed_lists_are_made_and_used_in_one_graph_of_any_length():
    choose, attend = ak.TopK(2, mask=c.Causal()), ak.Attention(mask=c.Causal())

    def layer(q, k, v, offsets):
        sequences = ak.Packed(offsets, offsets)
        return attend(q, k, v, sequences=sequences, selected=ak.Selected(choose(q, k, sequences=sequences)))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for total in (50, 61):
        q, k, v = (torch.randn(total, heads, 16, requires_grad=True) for heads in (4, 2, 2))
        outs = [each(q, k, v, torch.tensor([0, 9, total]).int()) for each in (layer, compiled)]
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), (q, k, v))) for out in outs))


def test_packed_padding_s_upstream_gradient_goes_nowhere(quick):
    q, k, v = (quick.randn(tokens, 2, 64, dtype=torch.bfloat16).requires_grad_() for tokens in (12, 13, 13))
    ends = (torch.tensor([0, end], dtype=torch.int32, device=quick.device) for end in (9, 10))
    lists = torch.arange(2, dtype=torch.int32, device=quick.device).repeat(12, 1)
    out = ak.Attention()(q, k, v, sequences=ak.Packed(*ends), selected=lists)
    upstream = torch.zeros_like(out)
    upstream[9:] = math.nan
    assert not any(each.any() for each in torch.autograd.grad(out, (q, k, v), upstream))


@pytest.mark.parametrize("backward", [False, True])
def test_a_copy_engine_is_refused(backward):
    forced = {"tile": c.MatrixTile("16x8x16"), "memory": c.BulkCopy(), "schedule": c.Sequential()}
    attend = ak.Attention(**{"backward": ak.blueprint.Implementation(**forced)} if backward else forced)
    q, k, v = torch.randn(3, 1, 2, 4, 64, dtype=torch.bfloat16, requires_grad=True)
    with ak.interpret("sm_90"), pytest.raises(ak.InvalidConfig, match=r"memory: .* `selected` keys"):
        attend(q, k, v, selected=ak.Selected(torch.zeros(1, 1, 4, 1, dtype=torch.int32), block=64))
