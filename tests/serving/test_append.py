"""`append_kv` puts each new token in its slot, and nothing anywhere else."""

import pytest
import torch

import attnkit as ak

from .batches import Pages, indices, junk, on, pack, rotary_tables, rotated, same_bits

LENGTHS, NEW = [5, 0, 37, 16, 9], [5, 0, 19, 1, 0]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def draw(backend, lengths=LENGTHS, heads=3, head=64, dtype=torch.bfloat16):
    return [backend.randn(1, heads, length, head, dtype=dtype) for length in lengths]


def newest(sequences, counts=NEW):
    return [each[:, :, each.shape[2] - count :] for each, count in zip(sequences, counts, strict=True)]


def before(pages, sequences, counts=NEW):
    """The cache without its newest tokens."""
    older = [each.clone() for each in sequences]
    for each in newest(older, counts):
        each.copy_(junk(each.shape, each))
    return pages.cache(older)


@pytest.mark.parametrize(
    ("page_size", "options"), [(16, {}), (1, {}), (7, {"layout": "HND"}), (40, {"contiguous": True})], ids=str
)
def test_packed_tokens_land_at_the_ends_of_their_sequences(family, page_size, options):
    k, v, pages = draw(family), draw(family), Pages(LENGTHS, page_size, family.device, **options)
    caches = before(pages, k), before(pages, v)
    padding = family.randn(2, 3, 64, dtype=torch.bfloat16)
    ak.append_kv(*(torch.cat([pack(newest(each)), padding]) for each in (k, v)), *caches, pages.paged(NEW))
    assert same_bits(caches[0], pages.cache(k))
    assert same_bits(caches[1], pages.cache(v))


def test_dense_tokens_of_any_head_size_and_stride_are_appended(family):
    lengths, counts = [3, 20], [3, 3]
    k, v = (draw(family, lengths, heads=11, head=head, dtype=torch.float32) for head in (59, 6))
    pages = Pages(lengths, 4, family.device)
    caches = before(pages, k, counts), before(pages, v, counts)
    strided = torch.cat(newest(v, counts)).repeat_interleave(2, -1)[..., ::2]
    ak.append_kv(torch.cat(newest(k, counts)), strided, *caches, pages.paged())
    assert same_bits(caches[0], pages.cache(k))
    assert same_bits(caches[1], pages.cache(v))


@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (32, True), (12, False), (5, True)])
def test_keys_are_rotated_by_their_positions_and_values_are_not(family, pairs, interleaved):
    k, v = (draw(family, dtype=torch.float32) for _ in "kv")
    pages, tables = Pages(LENGTHS, 16, family.device), rotary_tables(37, pairs, family.device)
    turned = [rotated(each, **tables, interleaved=interleaved).float() for each in k]
    caches = before(pages, turned), before(pages, v)
    ak.append_kv(pack(newest(k)), pack(newest(v)), *caches, pages.paged(NEW), **tables, interleaved=interleaved)
    torch.testing.assert_close(caches[0], pages.cache(turned), rtol=0, atol=2**-20, equal_nan=True)
    assert same_bits(caches[1], pages.cache(v))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_fp8_caches_hold_the_saturated_quotients(family, dtype):
    k, v, pages = draw(family), draw(family), Pages(LENGTHS, 16, family.device)
    by_head, largest = torch.tensor([0.3, 1e-5, 0.0], device=family.device), torch.finfo(dtype).max
    stored_k = [(each.float() / 2**-7).clamp(-largest, largest).to(dtype) for each in k]
    stored_v = [(each / by_head[:, None, None]).nan_to_num(0, 0, 0).clamp(-largest, largest).to(dtype) for each in v]
    caches = before(pages, stored_k), before(pages, stored_v)
    ak.append_kv(pack(newest(k)), pack(newest(v)), *caches, pages.paged(NEW), k_scale=2**-7, v_scale=by_head)
    assert same_bits(caches[0], pages.cache(stored_k))
    assert same_bits(caches[1], pages.cache(stored_v))


def test_each_row_may_have_its_own_scale_and_values_may_be_left_out(family):
    k, pages = draw(family), Pages(LENGTHS, 16, family.device)
    scales = [each.float().abs().amax(-1) / 448 for each in k]
    stored = [(each / scale[..., None]).to(torch.float8_e4m3fn) for each, scale in zip(k, scales, strict=True)]
    cache = before(pages, stored)
    ak.append_kv(pack(newest(k)), None, cache, None, pages.paged(NEW), k_scale=pack(newest(scales)))
    assert same_bits(cache, pages.cache(stored))


def test_codes_are_copied_as_they_are(family):
    codes = [torch.randint(0, 255, (1, 3, length, 32), dtype=torch.uint8).to(family.device) for length in LENGTHS]
    pages = Pages(LENGTHS, 16, family.device)
    cache = before(pages, codes)
    ak.append_kv(pack(newest(codes)), None, cache, None, pages.paged(NEW))
    assert torch.equal(cache, pages.cache(codes))


BAD_PLACES = {
    "past the capacity": ([[0, 1], [2, 3]], [4, 33], [0, 1, 2], "sequence 1 has 33 keys"),
    "a page too high": ([[0, 1], [2, 4]], [4, 17], [0, 1, 2], r"block_table\[1, 1\] is 4"),
    "a negative page": ([[0, 1], [-1, 3]], [4, 3], [0, 1, 2], r"block_table\[1, 0\] is -1"),
    "an uncounted token": ([[0, 1], [2, 3]], [4, 0], [0, 1, 2], "must count"),
    "a negative length": ([[0, 1], [2, 3]], [4, -(2**31)], [0, 1, 2], "sequence 1 has"),
    "offsets that decrease": ([[0, 1], [2, 3]], [4, 4], [0, 1, 0], "never decrease"),
    "offsets that overrun": ([[0, 1], [2, 3]], [4, 4], [0, 1, 2**31 - 1], "end by 2"),
}


def append_two(backend, case, check):
    """Two tokens, of which the second has no place; the caches lie in the middle of a buffer of zeros."""
    table, lengths, offsets = (indices(each, backend.device) for each in BAD_PLACES[case][:3])
    buffer = torch.zeros(2, 8, 16, 3, 64, dtype=torch.bfloat16, device=backend.device)
    ones = torch.ones_like(buffer[0, 0, :2])
    return buffer, lambda: ak.append_kv(ones, ones, *buffer[:, 2:6], ak.Paged(table, lengths, offsets, check=check))


@pytest.mark.parametrize("case", BAD_PLACES)
def test_a_checked_append_with_no_place_raises_and_writes_nothing(family, case):
    buffer, run = append_two(family, case, check=family.device.type != "cpu")
    with pytest.raises(ak.InvalidInput, match=BAD_PLACES[case][3]):
        run()
    assert not buffer.any()


@pytest.mark.parametrize("case", BAD_PLACES)
@on("interpret-sm_90", "simulate-gfx942", "gpu")
def test_an_unchecked_append_reports_a_token_that_has_no_place_and_writes_it_nowhere(family, case, unchecked):
    buffer, run = append_two(family, case, check=False)
    run()
    # Of two offsets that decrease, either may be the wrong one.
    written = [] if case == "offsets that decrease" else [[0, 2, 3], [1, 2, 3]]
    assert buffer.any(-1).any(-1).nonzero().tolist() == written
    assert unchecked.named() == {
        "block_table" if "page" in case else "cu_seqlens_q" if "offsets" in case else "kv_lens"
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sequences": None}, "expected an attnkit.Paged"),
        ({"v_cache": None}, "give both"),
        ({"k": torch.zeros(1, 2, 8)}, "need cu_seqlens_q"),
        ({"k_cache": torch.zeros(1, 2, 4, 8)}, r"expected \[pages, page_size, 2, 8\]"),
        ({"k_cache": torch.zeros(1, 4, 2, 16)[..., ::2]}, "contiguous rows"),
        ({"k_cache": torch.zeros(1, 4, 2, 8, dtype=torch.int8)}, "cannot be stored"),
        ({"v_cache": torch.zeros(1, 3, 2, 8)}, "Only dim may differ"),
        ({"cos": torch.zeros(4, 4)}, "give both"),
        ({"cos": torch.zeros(4, 8), "sin": torch.zeros(4, 8)}, "1 to 4 pairs"),
        ({"cos": torch.zeros(2, 4), "sin": torch.zeros(2, 4)}, "it has 2 positions"),
        ({"k_scale": torch.ones(3)}, "k_scale: expected a number"),
        ({"k_scale": float("nan")}, "finite"),
        ({"k": torch.zeros(1, 2, 1, 8, requires_grad=True)}, "no backward pass"),
    ],
)
def test_mistakes_are_named(change, message):
    new, cache, paged = torch.zeros(1, 2, 1, 8), torch.zeros(1, 4, 2, 8), ak.Paged(None, indices([3], "cpu"))
    with ak.interpret(), pytest.raises(ak.AttnkitError, match=message):
        ak.append_kv(**{"k": new, "v": new, "k_cache": cache, "v_cache": cache, "sequences": paged} | change)
