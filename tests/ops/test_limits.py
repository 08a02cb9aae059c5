"""What docs/limits.md says is reached, and what lies past it is refused before anything is compiled or allocated."""

import re

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, SlidingWindow, StickBreaking
from attnkit.ops.plan import launches as plan
from attnkit.runtime.cpu import CpuExecutor

LONGEST = 2**30 - 1


def repeated(batch=1, heads=1, length=8, head=8, value=0.0):
    """A tensor of any size that takes no memory."""
    return torch.full((head,), value).expand(batch, heads, length, head)


def documents(b, h, q_idx, kv_idx, *, document):
    return document[q_idx] == document[kv_idx]


def checkered(b, h, q_idx, kv_idx):
    return (q_idx // 128 + kv_idx // 128) % 2 == 0


@pytest.fixture
def nothing_is_built(monkeypatch):
    monkeypatch.delattr(CpuExecutor, "load")
    monkeypatch.delattr(torch, "empty_strided")


@pytest.mark.slow
def test_the_last_keys_of_the_longest_sequence_are_the_right_ones(family):
    def from_the_end(load, b, h, token, column):
        return load(token, column) + (token - (LONGEST - 10))

    q, k = (torch.zeros(16, device=family.device).bfloat16().expand(1, 1, n, 16) for n in (6, LONGEST))
    out = family.attention(mask=SlidingWindow(3), value_reader=from_the_end)(q, k, k)
    assert out[0, 0, :, 0].tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        ({"length": LONGEST + 1}, {}, str(LONGEST)),
        ({}, {"length": LONGEST + 1}, str(LONGEST)),
        ({"batch": 2**16, "heads": 2**15, "length": 1}, {"batch": 2**16}, "rows of queries"),
        ({"head": 1025}, {"head": 1025}, "1 to 1024"),
    ],
)
def test_sizes_past_the_limits_are_refused(nothing_is_built, queries, keys, message):
    with pytest.raises(ak.Unavailable, match=message):
        ak.attention(repeated(**queries), repeated(**keys), repeated(**keys))


def test_a_workspace_that_the_device_could_never_hold_is_refused(nothing_is_built, monkeypatch):
    monkeypatch.setattr(plan, "memory_of", lambda device: 2**28)
    q = repeated(length=2**21)
    with pytest.raises(ak.Unavailable, match=r"bytes of workspace.*cpu has 268435456.*ak\.Packed"):
        ak.Attention(mask=checkered)(q, q, q)


def test_a_backward_pass_that_is_too_large_is_refused_before_the_forward_runs(monkeypatch):
    attend = ak.Attention(state=StickBreaking(), deterministic=True)
    small, large = repeated().requires_grad_(), repeated(batch=2**10, length=LONGEST).requires_grad_()
    with ak.interpret():
        attend(small, small, small)
        monkeypatch.delattr(torch, "empty_strided")
        with pytest.raises(ak.Unavailable, match="Split the"):
            attend(repeated(batch=2**10), large, large)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_only_a_table_with_an_entry_for_each_block_limits_the_length(target):
    problem = {"head_dim": 128, "dtype": torch.bfloat16, "q_len": 2**26}
    assert re.search(r"cubes.*ak\.Packed", ak.Attention(mask=checkered).supports(target, **problem).reason)
    assert ak.Attention(mask=documents).supports(target, inputs={"document": torch.zeros(1).int()}, **problem)
    assert ak.Attention(mask=Causal()).supports(target, **problem | {"q_len": LONGEST})
