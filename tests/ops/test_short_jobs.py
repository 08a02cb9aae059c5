"""Hopper gives short jobs to small cubes, and multiplies odd head sizes with little padding."""

import itertools

import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import Alibi, Causal, SlidingWindow, Softcap, Softpick, StickBreaking
from attnkit.ops.call import short_jobs
from attnkit.testing import assert_accurate, assert_accurate_gradients


def checkered(b, h, q_idx, kv_idx):
    return (q_idx // 50 + kv_idx // 70) % 3 != 0


@pytest.fixture
def hopper(quick, monkeypatch):
    """Where even a few short jobs get small cubes."""
    monkeypatch.setattr(short_jobs, "LEAST_JOBS", 0)
    return quick


def emitted(fields=None, **sizes):
    problem = {"head_dim": 64, "dtype": torch.bfloat16, "batch": 64, "heads": 8, "backward": True} | sizes
    return ak.Attention(**fields or {}).emit("sm_90", **problem)


@pytest.mark.slow(most=2)
@pytest.mark.parametrize(
    ("queries", "keys", "head", "value", "fields"),
    [
        (49, 49, 32, 32, {}),
        (197, 197, 64, 64, {"mask": Causal(), "score": Softcap(5.0)}),
        (70, 330, 64, 64, {"mask": Causal(), "score": Alibi()}),
        (260, 300, 40, 40, {"mask": checkered}),
        (60, 300, 64, 64, {"dropout": 0.2}),
        (130, 77, 80, 80, {"state": Softpick()}),
        (130, 130, 64, 64, {"state": StickBreaking(), "mask": Causal()}),
        (150, 150, 128, 128, {"mask": Causal(), "deterministic": True}),
        (60, 60, 192, 128, {"mask": SlidingWindow(13)}),
        (60, 130, 256, 256, {}),
    ],
)
def test_small_cubes_are_accurate(hopper, queries, keys, head, value, fields):
    sizes = {
        "batch": 60 if hopper.large else 1,
        "heads": 6 if hopper.large else 2,
        "kv_heads": 2 if hopper.large else 1,
    }
    inputs = {"slopes": hopper.randn(sizes["heads"]).abs() / 20} if isinstance(fields.get("score"), Alibi) else None
    tensors = hopper.tensors(queries, keys, head=head, value=value, **sizes)
    if "dropout" not in fields:
        hopper.train(*tensors, inputs=inputs, **fields)
        return
    # The pattern follows from the seed and the coordinates alone, so the usual cubes must draw the same.
    results = []
    for forced in ({}, {"partitioner": ak.components.PlanePartitioner()}):
        torch.manual_seed(0)
        out = ak.Attention(**fields, **forced)(*(x.requires_grad_() for x in tensors))
        results.append([out, *torch.autograd.grad(out, tensors, tensors[0])])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.02)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [64, 80, 96, 128])
@pytest.mark.parametrize("lengths", [[1, 0, 70, 9] * 9, [200, 3, 130]], ids=["short", "long"])
def test_so_are_packed_sequences(hopper, head, lengths):
    bounds = [0, *itertools.accumulate(lengths)]
    q, k, v = (x.requires_grad_() for x in hopper.tensors(bounds[-1], heads=2, kv_heads=1, head=head))
    offsets = torch.tensor(bounds, dtype=torch.int32, device=hopper.device)
    out = ak.Attention(mask=Causal())(*(x[0].transpose(0, 1) for x in (q, k, v)), sequences=ak.Packed(offsets, offsets))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(hopper.device)
    dense = ak.Blueprint(mask=Causal() & (lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx]))
    assert_accurate(out.transpose(0, 1)[None], dense, q, k, v)
    assert_accurate_gradients(out.transpose(0, 1)[None], dense, q, k, v)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(("head", "value"), [(8, 48), (72, 72), (96, 96), (112, 80), (144, 144), (192, 128)])
def test_products_that_stop_within_a_panel_are_accurate(quick, head, value):
    quick.train(*quick.tensors(140, 270, head=head, value=value), mask=Causal())


@pytest.mark.slow(most=2)
@pytest.mark.parametrize(
    ("fields", "sizes", "small", "passes"),
    [
        ({}, {"q_len": 197}, True, 2),
        ({}, {"q_len": 197, "batch": 1}, False, 1),
        ({}, {"q_len": 46, "kv_len": 16000, "batch": 20}, True, 1),
        ({"mask": Causal()}, {"q_len": 1024, "head_dim": 40}, False, 1),
        ({}, {"q_len": 4096}, False, 1),
        ({}, {"q_len": 4096, "kv_len": 77}, False, 2),
        ({"mask": Causal()}, {"q_len": 1024}, True, 1),
        ({"mask": Causal()}, {"q_len": 1024, "head_dim": 128}, False, 1),
        ({"mask": Causal()}, {"q_len": 8192}, False, 1),
        ({"mask": SlidingWindow(128)}, {"q_len": 8192}, True, 1),
        ({"mask": Causal()}, {"q_len": 60, "sequences": "packed"}, True, 2),
        ({"mask": Causal()}, {"q_len": 300, "sequences": "packed"}, False, 1),
    ],
)
def test_only_many_short_jobs_get_them(fields, sizes, small, passes):
    program = emitted(fields, **sizes)
    assert (program.config.schedule_config.resident_cubes > 1) == small
    assert sum(kernel.role == "attend" for kernel in program.backward.kernels) == passes


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [32, 96])
def test_planes_that_add_up_dq_themselves_send_whole_panels(quick, head):
    stage = ak.components.GradientStage(held="shared", fused=True)
    backward = Implementation(stage=stage, schedule=ak.components.Prefetch(), memory=ak.components.RegisterStaged())
    assert "ak_bulk_add" in emitted({"backward": backward}, head_dim=head).backward.source
    quick.train(*quick.tensors(140, head=head), backward=backward)


def test_a_head_of_72_is_multiplied_as_80():
    stage = emitted(head_dim=72, backward=False).config.stage_config
    assert (stage.head.size, stage.key_memory.columns[1]) == (80, 96)
