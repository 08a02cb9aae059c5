"""On a GPU, bad input makes the rows concerned NaN, leaves other sequences right, and is raised by a later call."""

import concurrent.futures

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, SlidingWindow, StickBreaking
from tests.serving.batches import Batch, indices, on, pack, rotary_tables, same_bits

CAUSAL = ak.Attention(mask=Causal())
HUGE = 2**31 - 1
like_gpus = on("interpret-sm_90", "simulate-gfx942", "gpu")
like_a_gpu = on("interpret-sm_90", "gpu")


def assert_spoilt(batch, found, expected, spoilt):
    """Those sequences are NaN in every result, and the others have the bits that a sound call gives them."""
    for got, wanted in zip(found, expected, strict=True):
        for b, (own, right) in enumerate(zip(batch.split(got, True), batch.split(wanted, True), strict=True)):
            assert own.isnan().all() if b in spoilt else same_bits(own, right), b


OFFSETS = {
    "not from zero": (0, 2, {0}),
    "huge": (2, HUGE, {1, 2}),
    "negative": (2, -HUGE, {1, 2}),
    "too small": (3, 1, {1, 2, 3}),
    "too large": (2, 22, {1, 2, 3}),
    "overrun": (5, 36, {4}),
}


@pytest.mark.slow
@like_gpus
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("case", OFFSETS)
def test_a_bad_offset_spoils_the_sequences_beside_it(family, unchecked, side, case):
    (index, value, spoilt), batch = OFFSETS[case], Batch(family, [7] * 5, [7] * 5, heads=1, kv_heads=1)
    call = batch.packed()
    expected = CAUSAL(**call, return_lse=True)
    assert not unchecked.take()
    getattr(call["sequences"], f"cu_seqlens_{side}")[index] = value
    found = CAUSAL(**call, return_lse=True)
    assert unchecked.named() == {f"cu_seqlens_{side}"}
    assert_spoilt(batch, found, expected, spoilt)


@like_a_gpu
def test_offsets_that_start_again_leave_no_row_unwritten(family, unchecked):
    call = Batch(family, [7] * 5, [7] * 5, heads=1, kv_heads=1).packed()
    expected = CAUSAL(**call)
    call["sequences"].cu_seqlens_q[3:] = 0
    found = CAUSAL(**call)
    assert (found.isnan() | (found == expected)).all() and found[14:].isnan().all() and unchecked.take()


@like_a_gpu
def test_the_gradients_of_a_spoilt_sequence_are_nan(family, unchecked):
    batch = Batch(family, [7] * 4, [7] * 4, heads=1, kv_heads=1)
    call = batch.packed()
    leaves = [call[name].requires_grad_() for name in "qkv"]
    expected = torch.autograd.grad(CAUSAL(**call).sum(), leaves)
    call["sequences"].cu_seqlens_q[2] = HUGE
    found = torch.autograd.grad(CAUSAL(**call).sum(), leaves)
    assert found[0][7:21].isnan().all() and unchecked.take()
    for got, right in zip(found, expected, strict=True):
        assert got[14:21].isnan().all() and same_bits(got[:7], right[:7]) and same_bits(got[21:], right[21:])


@pytest.mark.slow
@like_gpus
@pytest.mark.parametrize(("queries", "splits"), [(1, 1), (1, 3), (10, None)])
def test_a_bad_length_or_page_spoils_its_sequence(family, unchecked, queries, splits):
    batch = Batch(family, [queries] * 3, [20, 150, 33], heads=2, kv_heads=1)
    call = batch.paged() | {"return_lse": True, "num_splits": splits}
    expected, paged = CAUSAL(**call), call["sequences"]
    assert not unchecked.take()
    for name, place, value in (
        *(("kv_lens", 1, length) for length in (-1, 177, HUGE)),
        *(("block_table", (1, entry), page) for entry, page in ((0, -1), (4, HUGE), (9, len(call["k"])))),
    ):
        tensor = getattr(paged, name)
        before, tensor[place] = tensor[place].item(), value
        assert_spoilt(batch, CAUSAL(**call), expected, {1})
        assert name in unchecked.named()
        tensor[place] = before


@like_a_gpu
def test_pages_are_checked_under_a_block_table_and_without_an_lse(family, unchecked):
    attend = ak.Attention(mask=lambda b, h, q_idx, kv_idx: kv_idx // 64 % 2 == 0, state=StickBreaking())
    batch = Batch(family, [1, 1], [20, 150], heads=1, kv_heads=1)
    call = batch.paged() | {"num_splits": 2}
    expected = attend(**call)
    call["sequences"].block_table[1, 3] = -1
    assert_spoilt(batch, [attend(**call)], [expected], {1})
    assert unchecked.named() == {"block_table"}


@pytest.mark.slow
@like_gpus
def test_a_bad_selection_spoils_its_query(family, unchecked):
    batch = Batch(family, [1, 1, 1], [20, 40, 9], heads=2, kv_heads=1)
    selected = indices([[3, -1, 19], [39, 0, -1], [-1, 8, 2], [HUGE, 5, -9]], family.device)
    call = batch.paged() | {"selected": selected, "return_lse": True}
    call["q"] = torch.cat([call["q"], call["q"][:1]])  # padding, whose selection may hold anything
    expected = CAUSAL(**call)
    assert not unchecked.take() and not expected[0][3].any()
    for index in (40, -2):
        selected[1, 2] = index
        assert_spoilt(batch, CAUSAL(**call), expected, {1})
        assert unchecked.named() == {"selected"}
    selected[1, 2], call["sequences"].block_table[1, 2] = -1, -1
    assert_spoilt(batch, CAUSAL(**call), expected, {1})
    assert unchecked.named() == {"block_table"}


def by_sequence(score, b, h, q_idx, kv_idx, *, table):
    return score + table[b * 100]


def by_distance(score, b, h, q_idx, kv_idx, *, q_pos, table):
    return score + table[q_pos - kv_idx]


def by_bucket(score, b, h, q_idx, kv_idx, *, q_pos, table):
    return score + table[(q_pos - kv_idx) * 3 // 2]


def by_clamp(score, b, h, q_idx, kv_idx, *, q_pos, table):
    return score + table[torch.clamp(q_pos - kv_idx, 0, 400)]


def by_score(score, b, h, q_idx, kv_idx, *, table):
    return score + table[(score > -1e9).int() * b * 100]


def hiding(b, h, q_idx, kv_idx, *, table):
    return table[kv_idx] > -1


def limiting(b, h, q_idx, kv_idx, *, table):
    return kv_idx < table[b * 100].int() + 1000


def reading(load, b, h, token, column, *, table):
    return load(token, column) * table[token]


def writing(value, b, h, token, column, *, table):
    return value * table[b * 100]


HOOKS = {
    **{each.__name__: {"score": each} for each in (by_sequence, by_distance, by_bucket, by_clamp, by_score)},
    **{each.__name__: {"mask": Causal() & each} for each in (hiding, limiting)},
    "reading": {"key_reader": reading},
    "writing": {"writer": writing},
}


@pytest.mark.slow(most=2)
@like_gpus
@pytest.mark.parametrize("queries", [1, 10])
@pytest.mark.parametrize("hook", HOOKS)
def test_an_index_out_of_range_in_any_hook_spoils_its_sequence(family, unchecked, hook, queries):
    attend, table = ak.Attention(**{"mask": Causal()} | HOOKS[hook]), family.randn(500)
    batch = Batch(family, [queries] * 2, [30, 300], heads=2, kv_heads=1)
    call = batch.packed()
    expected = attend(**call, inputs={"table": table})
    assert not unchecked.take() and expected.isfinite().all()
    assert_spoilt(batch, [attend(**call, inputs={"table": table[:100]})], [expected], {1})
    assert all("out of range for 'input_table'" in each for each in unchecked.take() or [""])


@like_a_gpu
@pytest.mark.parametrize(("score", "needed"), [(by_distance, 8), (by_bucket, 11)])
def test_an_index_may_be_out_of_range_where_it_is_hidden_and_nowhere_else(family, unchecked, score, needed):
    attend, tensors = ak.Attention(score=score, mask=SlidingWindow(8)), family.tensors(40, 200, heads=1)
    assert attend(*tensors, inputs={"table": family.randn(needed)}).isfinite().all() and not unchecked.take()
    assert attend(*tensors, inputs={"table": family.randn(needed - 1)}).isnan().all() and unchecked.take()


@like_a_gpu
@pytest.mark.parametrize(
    "fields",
    [
        {"score": lambda score, b, h, q_idx, kv_idx: score + 5 // (kv_idx - 200)},
        {"mask": lambda b, h, q_idx, kv_idx: 5 // (kv_idx - 200) < 9},
    ],
    ids=["score", "mask"],
)
def test_a_division_by_zero_spoils_its_sequence(family, unchecked, fields):
    out = ak.Attention(**fields)(**Batch(family, [10, 10], [30, 300], heads=1, kv_heads=1).packed())
    assert out[:10].isfinite().all() and out[10:].isnan().all()
    assert any("divided by zero" in each for each in unchecked.take())


@like_a_gpu
def test_a_key_beyond_the_rotary_tables_is_stored_as_nan(family, unchecked):
    batch = Batch(family, [2, 2], [4, 9], heads=1, kv_heads=1)
    call, new = batch.paged(), pack(batch.q)
    ak.append_kv(new, new, call["k"], call["v"], call["sequences"], **rotary_tables(8, 4, family.device))
    assert any("'cos'" in each or "'sin'" in each for each in unchecked.take())
    out = CAUSAL(**call)
    assert out[:3].isfinite().all() and out[3].isnan().all()


@pytest.mark.gpu
@pytest.mark.caching_allocator
def test_a_later_call_raises_once_for_a_graph_in_any_thread():
    q, cache = torch.ones(2, 2, 1, 64, device="cuda").bfloat16(), torch.ones(2, 16, 2, 64, device="cuda").bfloat16()
    paged, graph = ak.Paged(indices([[0], [1]], "cuda"), indices([5, 5], "cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = CAUSAL(q, cache, cache, sequences=paged)
    paged.block_table[1] = 2
    graph.replay()
    assert (out[0] == 1).all() and out[1].isnan().all()
    paged.block_table[1] = 1
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        errors = [
            each.exception() for each in [pool.submit(CAUSAL, q, cache, cache, sequences=paged) for _ in range(8)]
        ]
    (error,) = filter(None, errors)
    assert isinstance(error, ak.InvalidInput) and "an earlier call" in str(error) and "block_table" in str(error)
    graph.replay()
    assert (out == 1).all()
