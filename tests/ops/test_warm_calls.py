"""A repeated call skips its checks, and gives what a first call would."""

import contextlib
import importlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import attnkit as ak
from attnkit.blueprint.routine import routines
from attnkit.blueprint.selection import use_routine
from attnkit.components import Alibi, Causal
from attnkit.ops import warm
from attnkit.ops.attention import repeater_of

eager = importlib.import_module("attnkit.ops.eager")


@pytest.fixture
def full_calls(monkeypatch):
    """Counts the calls that go the whole way."""
    calls, original = [], eager._checked_call
    monkeypatch.setattr(eager, "_checked_call", lambda *args: calls.append(1) or original(*args))
    return calls


def first_call(function):
    warm._CHECKED.clear()
    return function()


def test_new_values_and_numbers_need_no_checks(quick, full_calls):
    table = quick.randn(40)
    attend = ak.Attention(score=[Alibi(), lambda s, b, h, i, j, *, gain: s * gain + table.exp()[j]], dropout=0.5).eval()
    calls = []
    for gain in (0.5, 1.5, 2.5):
        given, inputs = quick.tensors(40, head=16), {"gain": gain, "slopes": quick.randn(2)}
        calls.append(lambda x=given, y=inputs: attend(*x, inputs=y, scale=y["gain"] / 8, return_lse=True))
    results = [first_call(calls[0]), calls[1](), calls[2]()]
    assert len(full_calls) == 1
    torch.testing.assert_close(results, [*map(first_call, calls)], rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_a_repeated_training_call_gives_the_gradients_that_are_wanted_now(quick, full_calls, packed, monkeypatch):
    monkeypatch.setattr(eager, "looks_at_values", lambda *_: False)
    attend, offsets = ak.Attention(mask=Causal()), torch.tensor([0, 7, 20], dtype=torch.int32, device=quick.device)
    shape, sequences = ((20, 2, 16), ak.Packed(offsets, offsets)) if packed else ((1, 2, 20, 16), None)

    def gradients(given, wanted):
        leaves = [x.clone().requires_grad_(place in wanted) for place, x in enumerate(given)]
        attend(*leaves, sequences=sequences).square().sum().backward()
        return [x.grad for x in leaves]

    cases = [(quick.randn(3, *shape), wanted) for wanted in ((0, 1, 2), (0, 1, 2), (2,))]
    results = [first_call(lambda: gradients(*cases[0])), *(gradients(*case) for case in cases[1:])]
    assert len(full_calls) == 2
    torch.testing.assert_close(results, [first_call(lambda x=case: gradients(*x)) for case in cases])


def test_a_repeated_backward_pass_notices_another_kind_of_gradient(quick):
    given = [x.requires_grad_() for x in quick.tensors(20, head=16)]
    output = ak.attention(*given)
    usual = torch.randn_like(output)
    shifted = torch.cat([usual.flatten()[:1], usual.flatten()])[1:].view(usual.shape)
    alike = [usual, usual, shifted, usual.mT.contiguous().mT, (-usual)._neg_view(), usual]
    first, *others = (torch.autograd.grad(output, given, each, retain_graph=True) for each in alike)
    torch.testing.assert_close(others, [first] * len(others))


CHANGES = {
    "strides": lambda q, k, v: (q.transpose(1, 2).contiguous().transpose(1, 2), k, v),
    "columns": lambda q, k, v: (q.mT.contiguous().mT, k, v),
    "dtype": lambda q, k, v: (q.half(), k.half(), v.half()),
    "alignment": lambda q, k, v: (torch.cat([q.flatten()[:1], q.flatten()])[1:].view(q.shape), k, v),
    "aliasing": lambda q, k, v: (q, k, k),
    "values": lambda q, k, v: (q, k, v[..., :8]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_layout_is_noticed_in_either_direction(quick, change):
    usual = quick.tensors(3, 40, head=16)
    other = CHANGES[change](*usual)
    expected = [first_call(lambda x=x: ak.attention(*x)) for x in (usual, other)]
    assert all(
        torch.equal(ak.attention(*x), y)
        for x, y in zip([usual, other, other, usual], [*expected, *expected[::-1]], strict=True)
    )


def test_modes_gradients_and_bad_tensors_are_noticed(quick):
    attend, (q, k, v) = ak.Attention(dropout=0.5).eval(), quick.tensors(20, head=16)
    plain = attend(q, k, v)
    with torch.autocast(quick.device.type, torch.float16):
        assert attend(q, k, v).dtype is torch.float16
    assert attend(q.clone().requires_grad_(), k, v).requires_grad
    with pytest.raises(ak.InvalidInput, match="negated"):
        attend(q, k, v.clone()._neg_view())
    assert not torch.equal(attend.train()(q, k, v), plain)


@pytest.mark.parametrize("into", [False, True])
def test_paged_steps_are_repeated_where_the_host_does_not_read_their_indices(quick, full_calls, into, monkeypatch):
    monkeypatch.setattr(eager, "looks_at_values", lambda *_: False)
    attend, (k, v) = ak.Attention(mask=Causal()), quick.randn(2, 6, 16, 1, 16, dtype=torch.bfloat16)
    calls = []
    for lengths, offsets in (([40, 17], [0, 2, 5]), ([9, 48], [0, 4, 5])):
        q, table = quick.randn(5, 2, 16, dtype=torch.bfloat16), torch.randperm(6).view(2, 3)
        paged = ak.Paged(*(torch.as_tensor(x).to(quick.device, torch.int32) for x in (table, lengths, offsets)))
        calls.append(lambda q=q, x=paged: attend(q, k, v, sequences=x, return_lse=True, out=q * 0 if into else None))
    results = [first_call(calls[0]), calls[1]()]
    assert len(full_calls) == 1
    torch.testing.assert_close(results, [*map(first_call, calls)], rtol=0, atol=0)


def by_token(backend, gradients=True):
    """q, k and v, as a model's projections lay them out."""
    return [backend.randn(2, 20, heads, 16).transpose(1, 2).requires_grad_(gradients) for heads in (2, 1, 1)]


def repeater(given):
    attend = ak.Attention(mask=Causal())
    attend(*given, scale=0.3)
    return attend, repeater_of(attend, *given, 0.3)


def test_a_repeater_gives_the_transposed_output_and_its_gradients(quick):
    attend, again = repeater(by_token(quick))
    for upstream in (*quick.randn(3, 2, 20, 2, 16), quick.randn(2, 2, 20, 16).transpose(1, 2)):
        given = by_token(quick)
        outputs = again(*given), attend(*given, scale=0.3).transpose(1, 2)
        assert outputs[0].is_contiguous() and torch.equal(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(each, given, upstream) for each in outputs))


@pytest.mark.slow
def test_a_repeater_s_output_has_second_and_batched_derivatives(quick):
    given, upstream = by_token(quick), quick.randn(2, 2, 20, 2, 16)
    attend, again = repeater(given)

    def derivatives(output):
        batched = torch.autograd.grad(output, given, upstream, retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(output.square().sum(), given[0], create_graph=True)
        return batched, torch.autograd.grad(first.square().sum(), given)

    torch.testing.assert_close(derivatives(again(*given)), derivatives(attend(*given, scale=0.3).transpose(1, 2)))


@contextlib.contextmanager
def deterministic(device):
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type),
    "dispatch mode": lambda device: FlopCounterMode(display=False),
    "function mode": lambda device: device,
    "forward AD": lambda device: forward_ad.dual_level(),
    "profiler": lambda device: torch.autograd.profiler.profile(),
    "saved-tensor hooks": lambda device: torch.autograd.graph.save_on_cpu(),
    "deterministic": deterministic,
    "executor": lambda device: ak.interpret("sm_80"),
    "routine": lambda device: use_routine(routines("attention")[0].name),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_repeater_declines_in_another_mode(quick, mode):
    _, again = repeater(given := by_token(quick))
    with MODES[mode](quick.device):
        assert again(*given) is None
    assert again(*given) is not None


def test_a_repeater_declines_other_tensors_and_transforms(quick):
    _, again = repeater(given := by_token(quick, gradients=False))
    q, k, v = given
    freed = q.clone()
    freed.untyped_storage().resize_(0)
    shifted = quick.randn(q.numel() + 1).as_strided(q.shape, q.stride(), 1)
    for other in (q.contiguous(), q.half(), q[:1], q._neg_view(), q.clone().requires_grad_(), freed, shifted, None):
        assert again(other, k, v) is None
    assert torch.func.vmap(lambda x: x * (again(*given) is None))(torch.ones(1))
    assert repeater([x.contiguous() for x in given])[1] is None  # its output would have to be copied
