"""On the CPU, a thread that has a whole head of keys finds all three gradients in one pass."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.blueprint import Implementation
from attnkit.ops.plan import launches as plan
from attnkit.ops.recent import Recent
from tests.ops import calls
from tests.ops.cases import Case
from tests.ops.strategies import contiguous, misaligned, tokens_first
from tests.serving.batches import on

ONE_PASS, TWO_PASSES = ["backward_key_query_value"], ["backward_key_value", "backward_query"]


def stripes(b, h, q_idx, kv_idx):
    return (q_idx // 30 + kv_idx // 70 + h) % 3 != 1


CHANGES = {
    "grouped": {},
    "half a vector": {"head": 72, "value": 40, "layouts": (tokens_first, misaligned, tokens_first)},
    "table": {"variant": {"mask": stripes, "state": c.Softmax(sinks=True)}},
    "window": {"variant": {"mask": c.SlidingWindow(30), "state": c.Sigmoid()}},
    "packed": {"packed": True, "q_lengths": (33, 0, 90), "kv_lengths": (150, 9, 70), "padding": 3},
    "dropout": {"q_lengths": (70, 70), "kv_lengths": (130, 130), "dropout": 0.2, "dtype": torch.bfloat16},
    "float64": {"dtype": torch.float64},
    "another order": {"backward": Implementation(batch=c.Persistent())},
}


@on("cpu")
@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_one_pass_obeys_the_accuracy_rule(family, set_threads, name):
    set_threads(2)
    case = Case(
        variant={"mask": c.Causal(), "state": c.Softmax()},
        dtype=torch.float32,
        kv_heads=4,
        group=3,
        head=64,
        value=64,
        q_lengths=(150,),
        kv_lengths=(200,),
        layouts=(contiguous,) * 3,
        trains=True,
    )
    calls.check(attrs.evolve(case, **CHANGES[name]), family)


@pytest.mark.parametrize(
    ("batch", "head", "deterministic", "expected"),
    [(4, 64, False, ONE_PASS), (5, 64, False, TWO_PASSES), (4, 65, False, ONE_PASS), (4, 64, True, TWO_PASSES)],
    ids=["even", "idle threads", "odd head size", "deterministic"],
)
def test_one_pass_is_taken_only_where_it_pays(set_threads, monkeypatch, batch, head, deterministic, expected):
    set_threads(4)
    traced = []
    monkeypatch.setattr("attnkit.ops.plan.specialised._KNOWN", Recent(1))

    def note(runnable, kernels, executor, *_):
        runnable.executor, runnable.load = executor, list
        traced.extend(kernel.name for kernel in kernels if kernel.name.startswith("backward"))

    monkeypatch.setattr(plan.Runnable, "__init__", note)
    sizes = {"batch": batch, "heads": 2, "kv_heads": 1, "head_dim": head}
    ak.Attention(deterministic=deterministic).prepare(**sizes, dtype=torch.float32, backward=True, device="cpu")
    assert traced == expected


@pytest.mark.slow
@pytest.mark.parametrize("heads", [3, 1], ids=["one pass", "two passes"])
def test_gradients_repeat_bit_for_bit_on_the_same_threads(set_threads, heads):
    set_threads(3)
    q, k, v, upstream = torch.randn(4, 1, heads, 700, 64, generator=torch.Generator().manual_seed(0))
    tensors = [each.requires_grad_() for each in (q, k, v)]
    out = ak.attention(*tensors, causal=True)
    first, *others = (torch.stack(torch.autograd.grad(out, tensors, upstream, retain_graph=True)) for _ in range(5))
    assert all(torch.equal(first, each) for each in others)


def test_an_invariant_sequence_gets_the_same_gradients_in_any_batch(set_threads):
    set_threads(2)
    tensors = torch.randn(3, 2, 1, 200, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    attend = ak.Attention(mask=c.Causal())
    alone, together = (
        torch.autograd.grad(attend(*tensors[:, :batch], batch_invariant=True)[0].square().sum(), tensors)[0]
        for batch in (1, 2)
    )
    assert torch.equal(alone, together)
