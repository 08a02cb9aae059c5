"""Bad offsets, lengths and pages raise where they are checked, and stay inside their tensors where they are not."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal

from .batches import Batch, indices, on

CAUSAL = ak.Attention(mask=Causal())
HUGE = 2**31 - 1
OFFSETS = {"decrease": [0, 30, 12], "overrun": [0, 12, 41], "huge": [0, HUGE, HUGE], "negative": [-5, -HUGE, 40]}
PAGES = {
    "too long": ([[0, 1], [2, 3]], [20, 33], "sequence 1 has 33"),
    "far too long": ([[0, 1], [2, 3]], [20, HUGE], "sequence 1 has"),
    "negative length": ([[0, 1], [2, 3]], [20, -1], "sequence 1 has -1"),
    "page too high": ([[0, 1], [2, 4]], [20, 17], r"block_table\[1, 1\] is 4"),
    "huge page": ([[0, 1], [HUGE, 3]], [20, 17], r"block_table\[1, 0\]"),
    "negative page": ([[0, 1], [-1, 3]], [20, 17], r"block_table\[1, 0\] is -1"),
}


def between_nans(backend, *shape):
    """Ones, so that the mean of anything that lies inside is one."""
    buffer = torch.full((3, *shape), torch.nan, dtype=torch.bfloat16, device=backend.device)
    return buffer[1].fill_(1)


def packed_call(backend, side, case, check):
    good, bad = indices([0, 12, 40], backend.device), indices(OFFSETS[case], backend.device)
    sequences = ak.Packed(*((bad, good) if side == "q" else (good, bad)), check=check)
    return {name: between_nans(backend, 40, 2, 64) for name in "qkv"} | {"sequences": sequences}


def paged_call(backend, case, queries, check):
    places = (indices(each, backend.device) for each in (*PAGES[case][:2], [0, queries, 2 * queries]))
    caches = {name: between_nans(backend, 4, 16, 2, 64) for name in "kv"}
    return {"q": between_nans(backend, 2 * queries, 2, 64), **caches, "sequences": ak.Paged(*places, check=check)}


@on("cpu", "gpu")
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("case", OFFSETS)
def test_bad_offsets_are_named(family, side, case):
    with pytest.raises(ak.InvalidInput, match=rf"cu_seqlens_{side}\[\d\] is"):
        CAUSAL(**packed_call(family, side, case, check=family.name == "gpu"))


@on("cpu", "gpu")
@pytest.mark.parametrize("case", PAGES)
def test_bad_lengths_and_pages_are_named(family, case):
    with pytest.raises(ak.InvalidInput, match=PAGES[case][2]):
        CAUSAL(**paged_call(family, case, 1, check=family.name == "gpu"))


@on("interpret-sm_90", "simulate-gfx942", "gpu")
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("case", OFFSETS)
def test_unchecked_offsets_never_leave_their_tensors(family, unchecked, side, case):
    buffer = torch.zeros(3, 40, 2, 64, dtype=torch.bfloat16, device=family.device)
    CAUSAL(**packed_call(family, side, case, check=False), out=buffer[1])
    assert buffer[1, 12:].isnan().all() and not buffer[::2].any() and unchecked.named() == {f"cu_seqlens_{side}"}


@on("interpret-sm_90", "interpret-cpu")
def test_a_batch_of_no_sequences_writes_nothing_and_gives_zeros(family):
    tokens, cache, none = torch.ones(3, 2, 16), torch.zeros(2, 4, 2, 16), indices([], "cpu")
    paged = ak.Paged(none.view(0, 1), none, indices([0], "cpu"))
    ak.append_kv(tokens, tokens, cache, cache, paged)
    assert not cache.any() and not CAUSAL(tokens, cache + 1, cache + 1, sequences=paged).any()


@pytest.mark.slow
def test_a_full_table_is_not_read_past_its_end(family):
    batch = Batch(family, [1], [32])
    pages = batch.pages()
    pages.table = pages.table[:, :2].clone()
    batch.check(CAUSAL, batch.paged(pages))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ak.Packed(torch.tensor([0.0, 1.0]), indices([0, 1], "cpu")), "cu_seqlens_q: expected an int32"),
        (lambda: ak.Packed(indices([0, 1], "cpu"), indices([0, 1, 2], "cpu")), "has 2 offsets"),
        (lambda: ak.Paged(indices([[0]], "cpu"), indices([1, 1], "cpu")), "block_table: expected 2 rows"),
        (lambda: ak.Paged(None, indices([1], "cpu"), layout="DHN"), "layout"),
        (lambda: CAUSAL(*torch.zeros(3, 1, 1, 1, 8), sequences=ak.Packed(*indices([[0, 1]] * 2, "cpu"))), "packed"),
    ],
)
def test_malformed_descriptions_are_refused(build, message):
    with pytest.raises(ak.InvalidInput, match=message):
        build()


@on("interpret-cpu")
def test_a_cache_cannot_be_trained_through(family):
    call = Batch(family, [1], [9]).paged()
    with pytest.raises(ak.Unavailable, match="inference"):
        CAUSAL(**call | {"q": call["q"].requires_grad_()}).sum().backward()
