"""A call sees the present value of whatever its hooks read, and pays nothing for what they do not."""

import copy
import functools
import gc
import importlib
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit as ak
from attnkit.components import BlockSparse, Causal, Normaliser
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan import forward, specialised

Q, K, V = torch.randn(3, 1, 2, 12, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def interpreted():
    torch.compiler.reset()
    with ak.interpret():
        yield


@pytest.fixture
def built(monkeypatch):
    """Lists the kernels and the plans that are made."""
    made = []
    for kind in (specialised.Specialised, forward.ForwardPlan):

        def init(self, *args, original=kind.__init__):
            made.append(type(self).__name__)
            original(self, *args)

        monkeypatch.setattr(kind, "__init__", init)
    return made


def dense(gain=1.0, bias=0.0):
    return (Q @ K.mT * 8**-0.5 * gain + bias).softmax(-1) @ V


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


class Holder:
    pass


def hidden_in(place, tmp_path, monkeypatch):
    """What reads a value from somewhere that is hard to watch, and what writes it."""
    holder, local, path = Holder(), threading.local(), tmp_path / "gain"
    proxy, cached = weakref.proxy(holder), functools.cache(types.SimpleNamespace)
    if place == "installed":
        (folder := tmp_path / "site-packages").mkdir()
        (folder / "trainer.py").write_text("import argparse\n_A = argparse.Namespace()\ndef arguments(): return _A\n")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "trainer", raising=False)
        arguments = importlib.import_module("trainer").arguments
        return lambda: arguments().gain, lambda x: setattr(arguments(), "gain", x)
    return {
        "cached": (lambda: cached().gain, lambda x: setattr(cached(), "gain", x)),
        "thread": (lambda: local.gain, lambda x: setattr(local, "gain", x)),
        "proxy": (lambda: proxy.gain, lambda x: setattr(holder, "gain", x)),
        "environment": (lambda: float(os.environ["GAIN"]), lambda x: monkeypatch.setenv("GAIN", str(x))),
        "file": (lambda: float(path.read_text()), lambda x: path.write_text(str(x))),
        "torch": (lambda: torch.initial_seed() * 1.0, lambda x: torch.manual_seed(int(x))),
    }[place]


@pytest.mark.parametrize("place", ["installed", "cached", "thread", "proxy", "environment", "file", "torch"])
def test_a_value_that_cannot_be_watched_is_read_again(place, tmp_path, monkeypatch, built):
    read, write = hidden_in(place, tmp_path, monkeypatch)
    attend = ak.Attention(score=lambda s, b, h, i, j: s * read())
    for gain in (2.0, 3.0, 2.0, 2.0):
        write(gain)
        torch.testing.assert_close(attend(Q, K, V), dense(gain))
    assert built.count("Specialised") <= 2


def test_a_compiled_graph_reads_it_again_too(tmp_path, monkeypatch):
    read, write = hidden_in("environment", tmp_path, monkeypatch)
    call = compiled(ak.Attention(score=lambda s, b, h, i, j: s * read()))
    for gain in (2.0, 3.0, 2.0):
        write(gain)
        torch.testing.assert_close(call(Q, K, V), dense(gain))


def test_a_state_reads_it_again_too(tmp_path, monkeypatch):
    read, write = hidden_in("cached", tmp_path, monkeypatch)

    class Scaled(Normaliser):
        def weight(self, score):
            return score * read()

    attend = ak.Attention(state=Scaled())
    for gain in (2.0, 3.0):
        write(gain)
        torch.testing.assert_close(attend(Q, K, V), Q @ K.mT * 8**-0.5 * gain @ V)


def test_a_tensor_that_cannot_be_watched_is_found_again_and_trained(tmp_path, monkeypatch):
    read, write = hidden_in("cached", tmp_path, monkeypatch)
    attend = ak.Attention(score=lambda s, b, h, i, j: s * read()[h])
    for _ in range(2):
        write(gain := torch.rand(2, requires_grad=True))
        results = attend(Q, K, V), dense(gain[:, None, None])
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), gain) for each in results))


def test_a_hook_may_fill_a_cache_of_its_own():
    slopes, q = functools.cache(lambda heads: torch.arange(heads) / 2), Q.clone().requires_grad_()
    out = ak.Attention(score=lambda s, b, h, i, j: s * slopes(2)[h])(q, K, V)
    out.sum().backward()
    torch.testing.assert_close(out, dense(slopes(2)[:, None, None]))


def test_a_hook_that_never_traces_alike_is_refused():
    with pytest.raises(ak.TraceError, match="pass it in `inputs`"):
        ak.Attention(score=lambda s, b, h, i, j: s * random.random())(Q, K, V)


def test_a_hook_that_asks_for_a_mode_that_its_trace_would_hide_is_refused():
    with pytest.raises(ak.TraceError, match=r"torch\.is_grad_enabled"):
        ak.Attention(score=lambda s, b, h, i, j: s * (2 if torch.is_grad_enabled() else 1))(Q, K, V)


def test_the_autocast_of_an_earlier_call_leaves_no_trace():
    table = torch.randn(12, 12)
    attend = ak.Attention(score=lambda s, b, h, i, j: s + (table @ table)[i, j])
    with torch.autocast("cpu", torch.bfloat16):
        attend(Q.double(), K.double(), V.double())
    torch.testing.assert_close(attend(Q.double(), K.double(), V.double()).float(), dense(bias=table @ table))


def test_a_hook_follows_the_default_dtype():
    attend, given = ak.Attention(score=lambda s, b, h, i, j: s * torch.tensor(0.1)), [x.double() for x in (Q, K, V)]
    attend(*given)
    torch.set_default_dtype(torch.float64)
    try:
        out = attend(*given)
    finally:
        torch.set_default_dtype(torch.float32)
    expected = (given[0] @ given[1].mT * 8**-0.5 * 0.1).softmax(-1) @ given[2]
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-13)


def test_a_first_call_draws_what_its_recomputation_does():
    attend, v = ak.Attention(score=lambda s, b, h, i, j: s + torch.randn(12)[j]), V.clone().requires_grad_()
    out = checkpoint(attend, Q, K, v, use_reentrant=False)
    torch.testing.assert_close((torch.autograd.grad(out, v, out)[0] * v).sum(), out.square().sum())


class Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.step, self.options = 2.0, 0, {"shift": 1.0, "losses": []}

    def forward(self, s, b, h, i, j):
        return s * self.gain


class Derived(Base):
    def forward(self, s, b, h, i, j):
        return super().forward(s, b, h, i, j) + self.options["shift"]


class HandsItselfOn(Base):
    def forward(self, s, b, h, i, j):
        return Base.forward(self, s, b, h, i, j)


@pytest.mark.parametrize("kind", [Derived, HandsItselfOn])
@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_state_that_is_never_read_makes_no_kernel_plan_or_graph(kind, wrap, built):
    hook = kind()
    call = wrap(ak.Attention(score=hook))
    call(Q, K, V)
    built.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        for hook.step in range(1, 4):
            hook.options["losses"].append(0.5)
            torch.testing.assert_close(call(Q, K, V), dense(2.0))
    assert not built
    hook.gain = 3.0
    torch.testing.assert_close(call(Q, K, V), dense(3.0))


def test_inherited_methods_and_literal_keys_are_watched_exactly():
    hook = Derived()
    before = Hooks(hook).snapshot()
    hook.step, hook.options["losses"] = 1, [0.5]
    assert Hooks(hook).snapshot().key == before.key and not before.opaque
    hook.options["shift"] = 2.0
    assert Hooks(hook).snapshot().key != before.key


def test_a_captured_array_is_watched_without_being_copied():
    table = np.zeros((2, 4096), "f")
    hook = lambda s, b, h, i, j: s + torch.as_tensor(table)[h, j]  # noqa: E731
    attend = ak.Attention(score=hook)
    attend(Q, K, V)
    table[:, 3] = 5
    torch.testing.assert_close(attend(Q, K, V), dense(bias=torch.as_tensor(table)[:, None, :12]))
    assert max(map(sys.getsizeof, Hooks(hook).snapshot().key)) < table.nbytes / 8


def test_changing_numbers_share_a_plan_and_each_backward_pass_keeps_its_own(built):
    attend, q = ak.Attention(score=lambda s, b, h, i, j, *, rate, n: s + rate * (j % n)), Q.clone().requires_grad_()
    numbers = [(0.5, 2, 0.3), (-1.5, 3, 0.7), (2.0, 5, 1)]
    outs = [attend(q, K, V, inputs={"rate": rate, "n": n}, scale=scale) for rate, n, scale in numbers]
    assert built.count("ForwardPlan") == 1
    for out, (rate, n, scale) in zip(outs, numbers, strict=True):
        expected = (q @ K.mT * scale + rate * (torch.arange(12) % n)).softmax(-1) @ V
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), q) for each in (out, expected)))


def test_a_changing_float_compiles_no_third_graph():
    attend = ak.Attention(score=lambda s, b, h, i, j, *, gain: s * gain)
    call = compiled(lambda gain: attend(Q, K, V, inputs={"gain": gain}, scale=gain / 8))
    for step, gain in enumerate((0.5, 1.5, 2.5, 0.1)):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(call(gain), dense(gain**2 * 8**-0.5))


@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_what_only_a_mask_reads_gets_no_gradient(wrap):
    span, q = torch.tensor(5.0, requires_grad=True), Q.clone().requires_grad_()
    wrap(ak.Attention(mask=lambda b, h, i, j: (i - j).abs() <= span))(q, K, V).sum().backward()
    assert span.grad is None and q.grad is not None


WRITES = {
    "data": lambda blocks: blocks.data.fill_(True),
    "numpy": lambda blocks: blocks.numpy().fill(True),
    "inference mode": torch.inference_mode()(lambda blocks: blocks.fill_(True)),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_reused_table_follows_writes_that_torch_does_not_count(how, hardware):
    q, k, v = hardware.tensors(256, head=16)
    attend = hardware.attention(mask=BlockSparse(128))
    with torch.inference_mode(how == "inference mode"):
        blocks = torch.eye(2, dtype=torch.bool, device=hardware.device)
    if how == "numpy" and not blocks.is_cpu:
        pytest.skip("numpy cannot reach a GPU")
    with ak.reuse_block_tables(), ak.ops.modes.running_on(None):
        attend(q, k, v, inputs={"blocks": blocks})
        WRITES[how](blocks)
        inside = attend(q, k, v, inputs={"blocks": blocks})
    with ak.ops.modes.running_on(None):
        assert torch.equal(inside, attend(q, k, v, inputs={"blocks": blocks}))


def test_a_reused_table_follows_numbers():
    attend, (q, k, v) = ak.Attention(mask=lambda b, h, i, j, *, n: j // n % 2 == 0), torch.randn(3, 1, 1, 200, 8)
    with ak.reuse_block_tables():
        inside = [attend(q, k, v, inputs={"n": n}) for n in (64, 128)]
    assert torch.equal(inside[1], attend(q, k, v, inputs={"n": 128}))


class Layer(torch.nn.Module):
    def __init__(self, how, outside):
        super().__init__()
        self.gain, later = torch.nn.Parameter(torch.ones(2)), torch.nn.Embedding(2, 1)
        gain, weak, bundle = self.gain, weakref.ref(self), types.SimpleNamespace(layer=self)
        read = {
            "self": lambda h: self.gain[h],
            "parameter": lambda h: gain[h],
            "default": lambda h, gain=gain: gain[h],
            "weak": lambda h: weak().gain[h],
            "namespace": lambda h: bundle.layer.gain[h],
            "later sibling": lambda h: later.weight[h, 0],
        }[how]
        self.attend = ak.Attention(score=lambda s, b, h, i, j: s * read(h) * outside[h])
        self.later = later


@pytest.mark.parametrize("how", ["self", "parameter", "default", "weak", "namespace", "later sibling"])
def test_a_copy_reads_its_own_parameters_and_shares_what_lies_outside(how):
    outside = torch.ones(2)
    original = torch.nn.Sequential(Layer(how, outside))
    before, twin = original[0].attend(Q, K, V), copy.deepcopy(original)
    for parameter in twin.parameters():
        parameter.data.fill_(3)
    assert torch.equal(original[0].attend(Q, K, V), before)
    outside.fill_(0.5)
    out = twin[0].attend(Q, K, V)
    out.sum().backward()
    torch.testing.assert_close(out, dense(1.5))
    assert all(each.grad is None for each in original.parameters())


def test_assigned_fields_take_effect():
    attend = ak.Attention(dropout=0.5, mask=Causal())
    attend(Q, K, V)
    attend.dropout, attend.mask, attend.scale, attend.score = 0.0, None, 8**-0.5 * 3, Base()
    torch.testing.assert_close(attend(Q, K, V), dense(6.0))
    assert attend.dropout == 0 and list(attend.components) == list(attend.score)
    attend.blueprint = ak.Blueprint()
    torch.testing.assert_close(attend(Q, K, V), dense())
    for name, value in (("dropout", 2), ("causal", True), ("blueprint", "llama")):
        with pytest.raises(ak.InvalidConfig):
            setattr(attend, name, value)


@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_a_replaced_submodule_takes_effect(wrap):
    attend, other = ak.Attention(score=Base()), Base()
    call, other.gain = wrap(attend), 3.0
    call(Q, K, V)
    attend.set_submodule("components.0", other)
    torch.testing.assert_close(call(Q, K, V), dense(3.0))


def test_a_removed_submodule_is_refused():
    attend = ak.Attention(score=Base())
    del attend.components[0]
    with pytest.raises(ak.InvalidConfig, match="not added to or removed"):
        attend(Q, K, V)


def test_no_cache_keeps_a_model_alive():
    layer = Layer("self", torch.ones(2))
    layer.attend(Q, K, V).sum().backward()
    gone = weakref.ref(layer)
    del layer
    gc.collect()
    assert gone() is None


@pytest.mark.slow
def test_a_graph_s_entries_go_with_its_module_and_its_pending_backward_pass():
    from attnkit.ops.compiled.hook_states import STATES

    attend, q = ak.Attention(score=lambda s, b, h, i, j: s * 1.25), Q.clone().requires_grad_()
    out, name = compiled(attend)(q, K, V), attend._observed[0]
    del attend
    torch.compiler.reset()
    gc.collect()
    out.sum().backward()
    del out
    gc.collect()
    assert q.grad is not None and name not in [each.name for each in STATES.values()]


@pytest.mark.parametrize("name", ["out", "workspace"])
@pytest.mark.parametrize("place", range(4))
def test_a_destination_that_overlaps_any_input_is_refused(name, place):
    memory = torch.randn(4, 1, 2, 13, 8)
    q, k, v, table = memory[:, :, :, :12]
    attend = ak.Attention(score=lambda s, b, h, i, j: s + table[b, h, i, 0])
    with pytest.raises(ak.InvalidInput, match=f"{name}: it shares memory"):
        attend(q, k, v, **{name: memory[place, :, :, 1:]})


def test_an_output_may_lie_between_its_inputs():
    packed = torch.stack([Q, K, V, Q], 3)
    *given, out = packed.unbind(3)
    torch.testing.assert_close(ak.Attention()(*given, out=out), dense())
