"""Hopper's fused backward jobs prepare and deliver other heads' rows, which takes more heads than one wave holds."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.blueprint import Implementation
from tests.ops import calls
from tests.ops.cases import Case
from tests.ops.strategies import contiguous, misaligned, tokens_first


def no_odd_heads(b, h, q_idx, kv_idx):
    return (h % 2 == 0) & (kv_idx < 100)


CHANGES = {
    "plain": {},
    "more strips than jobs": {"group": 3, "q_lengths": (130,), "kv_lengths": (20,)},
    "more jobs than strips": {"q_lengths": (9,), "kv_lengths": (300,)},
    "odd heads": {"head": 72, "value": 40, "layouts": (tokens_first, misaligned, tokens_first)},
    "sinks": {"variant": {"mask": c.Causal(), "state": c.Softmax(sinks=True)}},
    "sigmoid": {"variant": {"mask": None, "state": c.Sigmoid()}},
    "jobs with no steps": {"variant": {"mask": no_odd_heads}, "kv_lengths": (140,)},
    "window": {"variant": {"mask": c.SlidingWindow(30)}, "kv_lengths": (200,)},
    "packed": {"packed": True, "q_lengths": (33, 0, 20), "kv_lengths": (50, 9, 0), "padding": 3},
    "batch": {"q_lengths": (40, 40), "kv_lengths": (50, 50), "dropout": 0.2},
}


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("name", CHANGES)
def test_every_head_is_prepared_and_delivered_once(quick, name):
    heads = 9 if quick.interpreted else 400
    case = Case(
        variant={"mask": c.Causal(), "state": c.Softmax()},
        dtype=torch.bfloat16,
        kv_heads=heads,
        group=1,
        head=64,
        value=64,
        q_lengths=(70,),
        kv_lengths=(70,),
        layouts=(contiguous,) * 3,
        trains=True,
    )
    changes = CHANGES[name] | {"variant": case.variant | CHANGES[name].get("variant", {})}
    calls.check(attrs.evolve(case, **changes), quick)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"deterministic": True}, False),
        ({"backward": Implementation(batch=c.Persistent())}, False),
        ({"backward": Implementation(stage=c.GradientStage(held="shared", fused=True))}, False),
    ],
)
def test_jobs_wait_for_one_another_only_where_that_is_safe(fields, expected):
    program = ak.Attention(**fields).emit("sm_90", head_dim=128, dtype=torch.bfloat16, backward=True)
    assert ("ak_acquire" in program.backward.source) == expected
