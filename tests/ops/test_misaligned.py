"""Misaligned rows are read in the widest pieces that they allow, or ahead into aligned workspaces."""

import itertools

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal, Rotary, SlidingWindow, StickBreaking
from attnkit.ops.call import tiles
from attnkit.testing import assert_accurate, assert_accurate_gradients


@pytest.fixture
def realigning(monkeypatch):
    """Even small calls are read ahead."""
    monkeypatch.setattr(tiles, "LEAST_REALIGNED", 0)


def shifted(tensor, elements):
    """A copy that starts so many elements into its memory."""
    return tensor.new_empty(elements + tensor.numel())[elements:].view_as(tensor).copy_(tensor)


def squashed(value, b, h, token, column):
    return torch.tanh(value)


@pytest.mark.slow(most=2)
@pytest.mark.usefixtures("realigning")
@pytest.mark.parametrize(
    ("head", "value", "dtype", "shift"),
    [
        (20, 20, torch.bfloat16, 0),
        (100, 100, torch.bfloat16, 0),
        (35, 6, torch.float16, 0),
        (64, 64, torch.bfloat16, 1),
        (132, 250, torch.bfloat16, 4),
        (22, 22, torch.float32, 0),  # in place
    ],
)
def test_realigned_calls_train(family, head, value, dtype, shift):
    tensors = family.tensors(90, 150, batch=2, kv_heads=1, head=head, value=value, dtype=dtype)
    family.train(*(shifted(each, shift) for each in tensors), mask=Causal())


@pytest.mark.slow(most=1)
@pytest.mark.usefixtures("realigning")
@pytest.mark.parametrize("name", ["window", "slopes", "rotary", "writer", "ordered", "deterministic"])
def test_so_do_variants(quick, name):
    angles = quick.randn(140, 8)
    fields, inputs = {
        "window": ({"mask": SlidingWindow(30)}, None),
        "slopes": ({"score": Alibi()}, {"slopes": quick.randn(2).abs() / 20}),
        "rotary": ({"key_reader": Rotary(16)}, {"cos": angles.cos(), "sin": angles.sin()}),
        "writer": ({"writer": squashed}, None),
        "ordered": ({"state": StickBreaking(), "mask": Causal()}, None),
        "deterministic": ({"deterministic": True}, None),
    }[name]
    quick.train(*quick.tensors(70, 140, head=36), inputs=inputs, **fields)


@pytest.mark.slow(most=1)
@pytest.mark.usefixtures("realigning")
@pytest.mark.parametrize("trains", [False, True])
def test_so_do_packed_sequences(family, trains):
    lengths = [200, 3, 0, 130]
    bounds = [0, *itertools.accumulate(lengths)]
    q, k, v = (x.requires_grad_(trains) for x in family.tensors(bounds[-1], kv_heads=1, head=20))
    offsets = torch.tensor(bounds, dtype=torch.int32, device=family.device)
    out = ak.Attention(mask=Causal())(*(x[0].transpose(0, 1) for x in (q, k, v)), sequences=ak.Packed(offsets, offsets))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(family.device)
    dense = ak.Blueprint(mask=Causal() & (lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx]))
    assert_accurate(out.transpose(0, 1)[None], dense, q, k, v)
    if trains:
        assert_accurate_gradients(out.transpose(0, 1)[None], dense, q, k, v)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("place", ["q", "upstream", "saved"])
def test_a_repeated_call_notices_that_an_address_has_moved(quick, place):
    q, k, v = (each.requires_grad_() for each in quick.tensors(40, head=20))
    upstream, results = quick.randn(*q.shape, dtype=q.dtype), []
    for shift in 0, 0, 1:
        moves = {each: shift * (each == place) for each in ("q", "upstream", "saved")}
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x, by=moves["saved"]: shifted(x, by)):
            out = ak.attention(shifted(q, moves["q"]), k, v)
        results.append([out, *torch.autograd.grad(out, (q, k, v), shifted(upstream, moves["upstream"]))])
    torch.testing.assert_close(results[0], results[2], atol=0, rtol=0)


@pytest.mark.slow(most=2)
@pytest.mark.parametrize(
    ("target", "sizes", "realigned"),
    [
        ("sm_90", {}, True),
        ("gfx942", {}, True),
        ("cpu", {}, False),
        ("sm_90", {"q_len": 1, "kv_len": 2**20}, False),
        ("sm_90", {"q_len": 100}, False),
        ("sm_90", {"head_dim": 104}, False),
    ],
)
def test_only_large_calls_that_read_their_keys_often_are_realigned(target, sizes, realigned):
    problem = {"head_dim": 100, "dtype": torch.bfloat16, "heads": 32, "q_len": 2048} | sizes
    assert ("attnkit_read_key" in [each.name for each in ak.Attention().emit(target, **problem).kernels]) == realigned
