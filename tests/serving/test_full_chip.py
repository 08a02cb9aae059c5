"""Problems that keep every processor of a GPU busy for many steps. Some races show only then."""

import pytest

import attnkit as ak
from attnkit import components as c

from .batches import Batch, on, same_bits

VARIANTS = {
    "causal": ({"mask": c.Causal()}, 128),
    "full": ({}, 128),
    "capped-window": ({"score": c.Softcap(30.0), "mask": c.SlidingWindow(1024)}, 128),
    "stripes": ({"mask": lambda b, h, q_idx, kv_idx: (q_idx // 100 + kv_idx // 300) % 3 != 1}, 128),
    "sigmoid": ({"state": c.Sigmoid(bias=-7.0)}, 128),
    "softpick": ({"state": c.Softpick(), "mask": c.Causal()}, 128),
    "head-64": ({"mask": c.Causal()}, 64),
    "head-256": ({"mask": c.Causal()}, 256),
}


@on("gpu")
@pytest.mark.parametrize("layout", ["packed", "paged"])
@pytest.mark.parametrize("name", VARIANTS)
def test_long_sequences_are_right_and_repeat_exactly(family, name, layout):
    fields, head = VARIANTS[name]
    lengths, repeats = ((3000, 130, 2048, 700), 20) if family.large else ((700, 130, 512), 1)
    attend, batch = ak.Attention(**fields), Batch(family, lengths, lengths, heads=16, kv_heads=8, head=head)
    call = getattr(batch, layout)()
    out = attend(**call)
    batch.verify(attend, out)
    assert all(same_bits(attend(**call), out) for _ in range(repeats))


@on("gpu")
@pytest.mark.parametrize("name", VARIANTS)
def test_long_sequences_train(family, name):
    fields, head = VARIANTS[name]
    family.train(*family.tensors(2100, heads=24, kv_heads=12, head=head), **fields)
