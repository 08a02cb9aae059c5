"""With too few tiles of keys to fill the chip, several cubes share each in the backward pass."""

import itertools

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal, SlidingWindow
from attnkit.ops.call import tiles
from attnkit.ops.problem import call_of
from attnkit.testing import assert_accurate_gradients
from tests.serving.batches import on


def checkered(b, h, q_idx, kv_idx):
    return (q_idx // 50 + kv_idx // 70) % 3 != 0


@pytest.fixture
def gpu_like(family, monkeypatch):
    """A chip that these small calls do not fill."""
    if family.device.type == "cpu":
        monkeypatch.setattr(type(ak.ops.modes.override.get()), "processors", lambda _: 12)
    monkeypatch.setattr(tiles, "_LONG_JOB", 256)
    return family


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
@pytest.mark.parametrize(
    "fields",
    [{}, {"mask": Causal(), "score": Alibi()}, {"mask": SlidingWindow(40)}, {"mask": checkered, "deterministic": True}],
    ids=["plain", "learned", "window", "table"],
)
def test_gradients_are_summed_over_the_splits(gpu_like, fields):
    inputs = {"slopes": gpu_like.randn(7).abs() / 20} if "score" in fields else None
    gpu_like.train(*gpu_like.tensors(201, 270, heads=7, kv_heads=1), inputs=inputs, **fields)


@pytest.mark.slow
@on("simulate-gfx942")
def test_so_are_those_of_cdnas_interleaved_kernel(gpu_like):
    gpu_like.train(*gpu_like.tensors(201, 270, heads=7, kv_heads=1), mask=Causal())


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
def test_each_packed_sequence_has_its_own_splits(gpu_like):
    attend, bounds = ak.Attention(mask=Causal()), [0, 20, 220]
    q, k, v = (x.requires_grad_() for x in gpu_like.tensors(220, heads=6, kv_heads=1))
    offsets = torch.tensor(bounds, dtype=torch.int32, device=gpu_like.device)
    out = attend(*(x[0].transpose(0, 1) for x in (q, k, v)), sequences=ak.Packed(offsets, offsets))
    document = torch.cat([torch.full((b - a,), a, device=gpu_like.device) for a, b in itertools.pairwise(bounds)])
    dense = ak.Blueprint(mask=Causal() & (lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx]))
    assert_accurate_gradients(out.transpose(0, 1)[None], dense, q, k, v)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "keys", "split"),
    [
        (1, 8, 1, 8192, 8192, True),
        (1, 10, 10, 4096, 77, True),
        (4, 8, 8, 4096, 4096, False),
        (1, 2, 2, 99, 99, False),
    ],
)
def test_only_calls_that_would_leave_the_chip_idle_are_split(batch, heads, kv_heads, queries, keys, split):
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": queries, "kv_len": keys}
    problem = ak.Problem(head_dim=128, dtype=torch.bfloat16, backward=True, **sizes)
    call = call_of(problem, ak.Blueprint(), target=ak.targets.get_target("sm_90"), processors=132)
    assert call.signature.few_key_tiles == split
