"""A reader that many tiles would need runs once, in a pass of its own."""

import itertools
import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Dequantise, Rotary, SlidingWindow
from attnkit.testing import assert_accurate, assert_accurate_gradients
from tests.serving.batches import Batch


def squashed(load, b, h, token, column):
    return torch.tanh(load(token, column)) * (1 + h)


def convolved(load, b, h, token, column, *, taps):
    return sum(taps[h, place] * load(token + place - 2, column) for place in range(4))


def mirrored(load, b, h, token, column):
    return load(token, column) * load(token, 23 - column)


def pooled(load, b, h, token, column):
    return load(token // 2, column) + load(token, 0)


def tables(positions, pairs, device="cpu"):
    angles = torch.randn(positions, pairs).to(device)
    return {"cos": angles.cos(), "sin": angles.sin()}


GATHERED = {
    "squashed": (squashed, lambda device: {}),
    "rotary": (Rotary(16), lambda device: tables(70, 8, device)),
    "interleaved": ([squashed, Rotary(24, interleaved=True)], lambda device: tables(70, 12, device)),
    "convolved": (convolved, lambda device: {"taps": torch.randn(5, 4).to(device) / 2}),
}
READERS = {**GATHERED, "mirrored": (mirrored, lambda device: {}), "pooled": (pooled, lambda device: {})}


def kernels(program):
    return [each.name.removeprefix("attnkit_") for each in program.kernels]


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("name", READERS)
def test_gradients_go_back_through_any_reader(family, name):
    reader, inputs = READERS[name]
    q, k, v = family.tensors(37, 70, batch=2, heads=5, head=24)
    family.train(q, k, v, inputs=inputs(family.device), mask=Causal(), query_reader=reader, key_reader=reader)


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("name", ["convolved", "pooled"])
def test_a_packed_sequence_reads_none_of_its_neighbours(quick, name):
    reader, inputs = READERS[name][0], READERS[name][1](quick.device)
    attend, bounds = ak.Attention(mask=Causal(), value_reader=reader), [0, 33, 33, 34, 75]
    tensors = [x.requires_grad_() for x in quick.tensors(80, heads=4, kv_heads=2, head=24)]
    offsets = torch.tensor(bounds, dtype=torch.int32, device=quick.device)
    packed = attend(*(x[0].transpose(0, 1) for x in tensors), inputs=inputs, sequences=ak.Packed(offsets, offsets))
    parts = [[x[:, :, a:b] for x in tensors] for a, b in itertools.pairwise(bounds)]
    alone = torch.cat([attend(*each, inputs=inputs) for each in parts], 2)[0].transpose(0, 1)
    upstream = torch.randn_like(packed)
    torch.testing.assert_close(packed[:75], alone)
    torch.testing.assert_close(
        torch.autograd.grad(packed, tensors, upstream), torch.autograd.grad(alone, tensors, upstream[:75])
    )


def test_keys_before_every_window_may_hold_nan_and_be_past_a_readers_table(quick):
    q, k, v = (x.requires_grad_() for x in quick.tensors(9, 150, heads=1, head=16))
    gain = quick.randn(20)
    attend = ak.Attention(mask=SlidingWindow(12), key_reader=lambda load, b, h, t, c: load(t, c).tanh() * gain[149 - t])
    expected = ak.Attention(
        mask=SlidingWindow(12), key_reader=lambda load, b, h, t, c: load(t, c).tanh() * gain[(149 - t).clamp(max=19)]
    )
    out = attend(q, k.masked_fill(torch.arange(150, device=quick.device)[:, None] < 130, math.nan), v)
    assert_accurate(out, expected, q, k, v)
    assert_accurate_gradients(out, expected, q, k, v)


@pytest.mark.slow
def test_a_prompt_reads_quantised_keys_and_values_ahead(family):
    q, k, v = family.tensors(80, heads=4, kv_heads=2)
    k, v = (k * 30).clamp(-127, 127).to(torch.int8), v.to(torch.float8_e4m3fn)
    family.check(q, k, v, inputs={"scale": 2.0**-5}, key_reader=Dequantise("scale"))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [Causal(), SlidingWindow(21)], ids=repr)
@pytest.mark.parametrize("page_size", [16, 5])
def test_a_chunk_of_a_prompt_reads_its_pages_ahead(quick, mask, page_size):
    batch = Batch(quick, [150, 1, 0, 120], [201, 77, 9, 120])
    attend, inputs = ak.Attention(mask=mask, key_reader=Rotary(64)), tables(201, 32, quick.device)
    batch.check(attend, batch.paged(batch.pages(page_size)), inputs)
    sizes = {"head_dim": 64, "dtype": torch.bfloat16, "sequences": "paged", "q_len": 200, "inputs": tables(9000, 32)}
    assert ["read_key" in kernels(attend.emit("gfx942", kv_len=keys, **sizes)) for keys in (900, 9000)] == [True, False]


def test_a_cache_with_no_table_is_read_ahead_by_its_rows(quick):
    q, k, v = quick.tensors(140, 200, batch=3, heads=1, head=16)
    lengths, rows = (torch.tensor(each, dtype=torch.int32, device=quick.device) for each in ([190, 140], [2, 0]))
    attend = ak.Attention(mask=Causal(), value_reader=squashed)
    out = attend(q[:2], k, v, sequences=ak.Paged(None, lengths, rows=rows, layout="HND"))
    for b, (length, row) in enumerate(zip(lengths, rows, strict=True)):
        assert_accurate(out[b, None], attend, q[b, None], k[row, None, :, :length], v[row, None, :, :length])


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_attending_is_as_without_readers_and_decoding_reads_in_place(target):
    sizes = {"head_dim": 128, "dtype": torch.bfloat16, "heads": 8, "kv_heads": 2, "kv_len": 1024}
    attend = ak.Attention(mask=Causal(), query_reader=squashed, value_reader=squashed)
    program, plain = (each.emit(target, **sizes) for each in (attend, ak.Attention(mask=Causal())))
    assert kernels(program) == ["read_query", "read_value", "forward"]
    assert program.config.implementation == plain.config.implementation
    assert not any(name.startswith("read_") for name in kernels(attend.emit(target, q_len=1, **sizes)))


@pytest.mark.slow
@pytest.mark.parametrize("name", GATHERED)
def test_loads_at_fixed_distances_need_no_atomics(name):
    reader, inputs = GATHERED[name]
    program = ak.Attention(key_reader=reader).emit(
        "sm_90", head_dim=24, dtype=torch.bfloat16, q_len=70, inputs=inputs("cpu"), backward=True
    )
    (kernel,) = (each for each in program.backward.kernels if each.name.endswith("read_key_backward"))
    assert "key_gradient" in kernel.source and "total_key" not in kernel.source
