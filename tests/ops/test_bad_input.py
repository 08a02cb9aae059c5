"""What cannot be done is refused by name, before any kernel is built."""

import math

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.ops.plan import launches as plan
from attnkit.traits import Precision, Tiling


@pytest.fixture(autouse=True)
def no_kernel_is_built(monkeypatch):
    monkeypatch.setattr(plan.Runnable, "__init__", lambda *_: pytest.fail("a kernel was built"))


def ones(*shape, **options):
    return torch.ones(shape or (2, 4, 8, 48), **options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"q": 1.0}, "q: expected a dense torch.Tensor; got float"),
        ({"k": None}, "k: expected a dense torch.Tensor"),
        ({"v": ones().to_sparse()}, "v: expected a dense torch.Tensor"),
        ({"q": ones(4, 8, 48)}, r"q: expected \[batch, heads, seq, dim\]; got the shape \[4, 8, 48\]"),
        ({"k": ones(1, 2, 4, 8, 48)}, r"k: expected \[batch, heads, seq, dim\]"),
        ({"k": ones().half()}, "k: its dtype is torch.float16, but q's is torch.float32"),
        ({"v": ones(device="meta")}, "v: its device is meta, but q's is cpu"),
        (dict.fromkeys("qkv", ones().int()), "q: expected float16, .*, or 8-bit codes; got torch.int32"),
        (dict.fromkeys("kv", ones(3, 4, 8, 48)), "k: its batch size is 3, but q's is 2"),
        ({"k": ones(2, 4, 8, 32)}, "k: its head size is 32, but q's is 48"),
        ({"v": ones(2, 4, 9, 48)}, "v: its length is 9, but k's is 8"),
        ({"v": ones(2, 2, 8, 48)}, "v: its number of heads is 2, but k's is 4"),
        (dict.fromkeys("kv", ones(2, 3, 8, 48)), "k: its 3 heads do not divide q's 4"),
        (dict.fromkeys("kv", ones(2, 0, 8, 48)), "k: its 0 heads do not divide q's 4"),
        ({"v": ones(2, 4, 8, 2000)}, "value_dim: head sizes run from 1 to 1024; got 2000"),
        (dict.fromkeys("kv", ones(2, 4, 1, 48).expand(2, 4, 2**30, 48)), "sequences of up to"),
        ({"scale": math.nan}, "scale: expected a finite Python number"),
        ({"scale": torch.tensor(0.5)}, "scale: expected a finite Python number"),
        ({"scale": [0.5]}, "scale: expected a finite Python number"),
    ],
)
def test_arguments_that_do_not_fit_are_named(changed, message):
    with pytest.raises(ak.AttnkitError, match=message):
        ak.attention(**{"q": ones(), "k": ones(), "v": ones(), **changed})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "'mask' is missing"),
        ([ones()], "inputs: expected a mapping"),
        ({"masks": ones(8, 8).bool()}, "no input 'masks'. Did you mean 'mask'"),
        ({"mask": True}, r"inputs\['mask'\]: expected a tensor; got bool"),
        ({"mask": ones(8, 8)}, "expected a bool tensor; got torch.float32"),
        ({"mask": ones(128, 256).bool()}, r"\[128, 256\] does not broadcast to \[batch, heads, queries, keys\]"),
        ({"mask": ones(8, 8, device="meta").bool()}, "it is on meta, but q is on cpu"),
    ],
)
def test_run_time_inputs_that_do_not_fit_are_named(inputs, message):
    with pytest.raises(ak.InvalidInput, match=message):
        ak.Attention(mask=c.TensorMask())(ones(), ones(), ones(), inputs=inputs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ak.Attention(masks=c.Causal()), "masks: a blueprint has no such field"),
        (lambda: ak.Attention(mask=c.Causal), r"mask: got the class Causal. Write Causal\(\)"),
        (lambda: ak.Attention(mask=c.Causal() and c.SlidingWindow(4)), "Write &"),
        (lambda: ak.Attention(score=3.0), "score: expected a component or a function"),
        (lambda: ak.Attention(state=c.Causal()), "state: .* is not a RunningState"),
        (lambda: ak.Attention(dropout=1.5), "dropout: expected a probability"),
        (lambda: ak.Attention("gemma2.toml"), "use Blueprint.load"),
        (lambda: c.SlidingWindow(0), "size"),
        (lambda: c.Softcap(-1.0), "cap"),
        (lambda: c.Causal(align="left"), "align"),
        (lambda: ak.interpret("gfx9999"), "gfx9999"),
    ],
)
def test_an_unsound_blueprint_is_refused_when_it_is_made(build, message):
    with pytest.raises(ak.AttnkitError, match=message):
        build()


@pytest.mark.parametrize(
    ("target", "fields", "error", "message"),
    [
        ("cpu", {"tile": c.MatrixTile("16x8x16")}, ak.Unavailable, "tile: cpu has no 16x8x16 matrix instruction"),
        ("gfx942", {"tile": c.MatrixTile("32x32x16")}, ak.Unavailable, 'Use instruction "32x32x8"'),
        ("gfx942", {"tile": c.MatrixTile(), "partitioner": c.UnitPartitioner()}, ak.InvalidConfig, "whole plane"),
        ("gfx942", {"partitioner": c.PlanePartitioner(32)}, ak.Unavailable, "at most 16 planes"),
        ("gfx942", {"tiling": Tiling(partition={"seq_kv": 12})}, ak.Unavailable, "bytes of shared memory"),
        ("gfx942", {"tiling": Tiling(partition={"head_dim": 1})}, ak.InvalidConfig, "do not cover a head of 128"),
        ("gfx942", {"memory": c.AsyncCopy()}, ak.Unavailable, "memory: gfx942 has no instruction for AsyncCopy"),
        ("sm_80", {"schedule": c.ProducerConsumer()}, ak.Unavailable, "schedule: the planes of sm_80"),
        ("sm_90", {"partitioner": c.PlanePartitioner(6)}, ak.InvalidConfig, "groups of 4 planes"),
        ("sm_90", {"precision": Precision(accumulator="bf16")}, ak.InvalidConfig, "precision.accumulator"),
    ],
)
def test_an_implementation_that_cannot_work_says_why(target, fields, error, message):
    attend, q = ak.Attention(**fields), ones(1, 1, 8, 128).bfloat16()
    with pytest.raises(error, match=message) as raised, ak.interpret(target):
        attend(q, q, q)
    verdict = attend.supports(target, head_dim=128, dtype=torch.bfloat16)
    assert not verdict and verdict.reason == str(raised.value)


def branching(score, b, h, q_idx, kv_idx):
    return score if q_idx > 3 else -score


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"score": branching}, r"test_bad_input.py:\d+, in branching: .*torch.where"),
        ({"score": lambda score, b, h, q_idx, kv_idx: None}, "returned None"),
        ({"mask": lambda b, h, q_idx, kv_idx: kv_idx * 0.5}, "must return booleans"),
    ],
)
def test_a_function_that_cannot_be_traced_is_refused(fields, message):
    with pytest.raises(ak.InvalidConfig, match=message):
        ak.Attention(**fields)(ones(), ones(), ones())


def test_only_amd_targets_are_simulated():
    with pytest.raises(ak.Unavailable, match=r'interpret\("sm_90"\)'):
        ak.simulate("sm_90")
