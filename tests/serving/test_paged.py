"""Caches, and the one call that serves a mixed batch."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Bias, Causal, NewTokenBias, SlidingWindow, Softcap, Softmax
from attnkit.testing import assert_accurate

from .batches import Batch, indices, on, pack, same_bits

CAUSAL = ak.Attention(mask=Causal())
DECODE, MIXED = ([1, 1, 1, 1], [1, 17, 48, 0]), ([1, 70, 0, 3], [130, 150, 5, 3])
BOTH = pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])


@BOTH
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_shuffled_pages_with_nan_in_unused_slots_match_dense_attention(family, lengths, layout):
    batch = Batch(family, *lengths)
    batch.check(CAUSAL, batch.paged(batch.pages(layout=layout)))


@pytest.mark.slow
@on("interpret-sm_90", "interpret-cpu")
@BOTH
@pytest.mark.parametrize(("page_size", "contiguous"), [(1, False), (7, False), (256, False), (150, True)])
def test_pages_may_have_any_size(family, lengths, page_size, contiguous):
    batch = Batch(family, *lengths)
    batch.check(CAUSAL, batch.paged(batch.pages(page_size, contiguous=contiguous)))


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 40])
def test_dense_queries_read_a_contiguous_cache(family, queries):
    batch = Batch(family, [queries] * 3, [90, 40, 0], heads=6, kv_heads=2)
    batch.check(CAUSAL, batch.paged(batch.pages(100, contiguous=True), dense=True))


@pytest.mark.slow
@on("interpret-sm_90", "interpret-gfx942", "interpret-cpu")
@pytest.mark.parametrize(("head", "dtype"), [(59, torch.float16), (8, torch.float32), (256, torch.bfloat16)], ids=str)
def test_decoding_takes_any_head_size_and_group(family, head, dtype):
    batch = Batch(family, [1, 4], [70, 9], heads=21, kv_heads=1, head=head, dtype=dtype)
    batch.check(CAUSAL, batch.paged())


def serving_variant(backend):
    attend = ak.Attention(
        score=[Softcap(20.0), Alibi(), NewTokenBias()], mask=Causal() & SlidingWindow(8), state=Softmax(sinks=True)
    )
    tree = backend.randn(3, 3)
    tree[2, 1] = -math.inf
    return attend, {"slopes": backend.randn(4).abs(), "sinks": backend.randn(4), "new_token_bias": tree}


@pytest.mark.slow
@BOTH
def test_a_window_softcap_alibi_sinks_and_a_tree_ignore_nan_before_the_window(family, lengths):
    batch, (attend, inputs) = Batch(family, *lengths), serving_variant(family)
    clean = batch.check(attend, batch.paged(), inputs)
    for q, k, v in zip(batch.q, batch.k, batch.v, strict=True):
        forgotten = max(k.shape[2] - q.shape[2] - 7, 0)
        k[:, :, :forgotten] = v[:, :, :forgotten] = math.nan
    assert same_bits(attend(**batch.paged(), inputs=inputs), clean)


@on("interpret-sm_90")
def test_a_tree_biases_only_the_new_tokens_of_its_own_sequence(family):
    batch, trees = Batch(family, [4, 2, 6], [30, 2, 19]), family.randn(3, 4, 4)
    out = ak.Attention(score=NewTokenBias("tree"), mask=Causal())(**batch.paged(), inputs={"tree": trees})

    def whole(b):
        new, keys = batch.q_lengths[b], batch.kv_lengths[b]
        return {"bias": torch.nn.functional.pad(trees[b], (keys - new, new - 4, 0, new - 4))}

    batch.verify(ak.Blueprint(score=Bias(), mask=Causal()), out, inputs=whole)


@pytest.mark.slow(most=0)
@BOTH
def test_the_output_goes_where_the_caller_says(family, lengths):
    batch = Batch(family, *lengths)
    call, buffer = batch.paged(), torch.zeros(sum(lengths[0]), 4, 128, dtype=torch.bfloat16, device=family.device)
    out = buffer[..., :64]
    assert CAUSAL(**call, out=out) is out
    assert torch.equal(out, CAUSAL(**call)) and not buffer[..., 64:].any()


def test_splits_use_the_callers_workspace_and_refuse_a_small_one(family):
    call = Batch(family, *DECODE).paged()
    workspace = torch.full((2**18,), 255, dtype=torch.uint8, device=family.device)
    assert torch.equal(CAUSAL(**call, num_splits=3, workspace=workspace), CAUSAL(**call, num_splits=3))
    assert (workspace != 255).any()
    with pytest.raises(ak.InvalidInput, match="workspace"):
        CAUSAL(**call, num_splits=3, workspace=workspace[:256])


@pytest.mark.slow
@on("interpret-cpu", "interpret-sm_90", "simulate-gfx942", "gpu")
@pytest.mark.parametrize(("lengths", "splits"), [(DECODE, 1), (DECODE, 2), (MIXED, None)], ids=["1", "2", "mixed"])
def test_an_fp8_output_is_scaled_and_saturates(family, lengths, splits):
    call = Batch(family, *lengths).paged() | {"num_splits": splits}
    expected = CAUSAL(**call).float() * 256
    out = CAUSAL(**call, out=torch.empty_like(expected, dtype=torch.float8_e4m3fn), out_scale=2**-8)
    assert expected.abs().max() > 448
    # Half a step of e4m3, and half a step of the bfloat16 that it is compared with.
    torch.testing.assert_close(out.float(), expected.clamp(-448, 448), rtol=2**-4 + 2**-8, atol=2**-10)


class RelativeBias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 32))

    def forward(self, score, b, h, q_idx, kv_idx, *, q_pos):
        return score + self.table[h, torch.clamp(q_pos - kv_idx, 0, 31)]


@pytest.mark.slow(most=0)
@on("cpu", "interpret-gfx942", "gpu")
def test_a_learned_bias_gives_the_same_outputs_in_training_prefill_and_decoding(family):
    attend, lengths = ak.Attention(score=RelativeBias(), mask=Causal()).to(family.device), [50, 37]
    batch = Batch(family, lengths, lengths)
    trained = batch.check(attend, batch.packed())
    trained.float().square().sum().backward()
    assert all(parameter.grad.abs().min() > 0 for parameter in attend.parameters())

    pages, outputs = batch.pages(), [[], []]
    k_cache, v_cache = (torch.full_like(pages.cache(batch.k), math.nan) for _ in "kv")
    for starts, ends in (([0, 0], [30, 11]), ([30, 11], [49, 36]), ([49, 36], lengths)):
        chunks = [slice(*each) for each in zip(starts, ends, strict=True)]
        q, k, v = (
            pack([x[:, :, c] for x, c in zip(each, chunks, strict=True)]) for each in (batch.q, batch.k, batch.v)
        )
        counts, pages.lengths = [each.stop - each.start for each in chunks], ends
        with torch.no_grad():
            ak.append_kv(k, v, k_cache, v_cache, pages.paged(counts))
            out = attend(q, k_cache, v_cache, sequences=pages.paged(counts))
        for pieces, piece in zip(outputs, out.split(counts), strict=True):
            pieces.append(piece)
    batch.verify(attend, torch.cat(outputs[0] + outputs[1]))


@on("cpu", "gpu")
def test_pages_beyond_four_gibibytes_are_written_and_read(family):
    pages = 2**32 // (16 * 2 * 64 * 2) + 8
    # On the CPU, pages that are never touched take no memory.
    storage = torch.UntypedStorage(pages * 16 * 2 * 64 * 2, device=family.device)
    cache = torch.tensor([], dtype=torch.bfloat16, device=family.device).set_(storage).view(pages, 16, 2, 64)
    table = indices([[pages - 1, 3, pages // 2 + 1]], family.device)
    k_cache, v_cache = cache[:-1], cache[1:]
    q, k, v = family.tensors(40, heads=4, kv_heads=2)

    def paged(queries):
        return ak.Paged(table - 1, indices([40], family.device), indices([0, queries], family.device))

    ak.append_kv(pack([k]), pack([v]), k_cache, v_cache, paged(40))
    assert torch.equal(cache[pages - 1], pack([v])[:16])
    for queries in (1, 40):
        out = CAUSAL(pack([q])[-queries:], k_cache, v_cache, sequences=paged(queries))
        assert_accurate(out.transpose(0, 1)[None], CAUSAL, q[:, :, -queries:], k, v)


@on("gpu")
@pytest.mark.caching_allocator
def test_a_captured_step_replays_with_new_tokens_lengths_and_tables(family):
    def step_of(lengths):
        batch = Batch(family, [1] * 3, lengths)
        pages = batch.pages()
        table = torch.nn.functional.pad(pages.table, (0, 64 - pages.table.shape[1]))
        caches = [torch.full((128, 16, 2, 64), math.nan, dtype=torch.bfloat16, device=family.device) for _ in "kv"]
        for cache, tokens in zip(caches, (batch.k, batch.v), strict=True):
            cache[: pages.count] = pages.cache(tokens)
            cache.flatten(0, 1)[[pages.slots(b)[-1] for b in range(3)]] = math.nan
        new = [pack([each[:, :, -1:] for each in tokens]) for tokens in (batch.q, batch.k, batch.v)]
        return batch, [*new, *caches, table, indices(lengths, family.device), indices([0, 1, 2, 3], family.device)]

    def run(q, k, v, k_cache, v_cache, *places):
        ak.append_kv(k, v, k_cache, v_cache, ak.Paged(*places))
        return CAUSAL(q, k_cache, v_cache, sequences=ak.Paged(*places))

    (_, static), graph = step_of([5, 17, 2]), torch.cuda.CUDAGraph()
    run(*static)
    with torch.cuda.graph(graph):
        out = run(*static)
    for lengths in ([900, 1, 333], [16, 640, 49]):
        batch, tensors = step_of(lengths)
        for place, tensor in zip(static, tensors, strict=True):
            place.copy_(tensor)
        graph.replay()
        batch.verify(CAUSAL, out)
        assert torch.equal(out, run(*tensors))
