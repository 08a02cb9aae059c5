"""Attention inside torch.compile(fullgraph=True)."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import attnkit as ak
from attnkit.components import Alibi, Causal, Softmax, Softpick, StickBreaking
from attnkit.ops.compiled import library
from attnkit.ops.compiled.recording import record

from .dense import assert_same, leaves, problem, scores_of
from .layers import Layer

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script(_method)?` is deprecated")

GAIN = 1.0


@pytest.fixture
def graphs():
    """A back end that counts the graphs that it is given."""
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def compiled(function, backend, **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def tempered(score, b, h, q_idx, kv_idx, *, heat, period):
    return score * heat + torch.tensor([0.0, 1.0, -1.0])[kv_idx % period]


def scaled(load, b, h, token, column, *, slopes):
    return load(token, column) * 2


def with_everything():
    attend = ak.Attention(
        score=[Alibi(), tempered],
        mask=Causal(),
        state=Softmax(sinks=True),
        key_reader=scaled,
        writer=lambda value, b, h, token, column: value.tanh(),
        dropout=0.2,
    )
    slopes, sinks = leaves(2, 2)
    return attend, {"slopes": slopes, "sinks": sinks, "heat": 0.7, "period": 3}


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_the_function_compiles_once_for_all_lengths(interpreted, graphs, causal):
    call = compiled(ak.attention, graphs, dynamic=True)
    for queries, keys in ((21, 30), (3, 70), (66, 5)):
        tensors = problem(queries, keys)
        assert_same(call(*tensors, causal=causal), ak.attention(*tensors, causal=causal), tensors)
    assert graphs.frame_count == 1


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_lse_dropout_readers_and_writers_give_what_they_give_eagerly(interpreted, graphs, dynamic):
    (attend, inputs), tensors = with_everything(), problem()

    def call(q, k, v, inputs):
        out, lse = attend(q, k, v, inputs=inputs, scale=0.4, return_lse=True)
        return out + lse[..., None]

    for mode, numbers in ((True, {}), (True, {"heat": 1.5, "period": 2}), (False, {})):
        attend.train(mode)
        results = []
        for each in (compiled(call, graphs, dynamic=dynamic), call):
            torch.manual_seed(1)
            results.append(each(*tensors, inputs | numbers))
        assert_same(*results, [*tensors, inputs["slopes"], inputs["sinks"]])


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, Softpick(), StickBreaking()], ids=repr)
def test_layers_that_are_alike_share_a_graph_and_train_their_own_parameters(interpreted, graphs, state):
    tensors = problem()
    for layer in [Layer(state=state).double() for _ in range(2)]:
        assert_same(compiled(layer, graphs)(*tensors), layer(*tensors), [*tensors, *layer.parameters()])
    assert graphs.frame_count == 1


def test_a_captured_tensor_is_read_afresh_without_recompiling(interpreted, graphs):
    (q, k, v), (table,) = problem(), leaves(30)
    call = compiled(ak.Attention(score=lambda s, b, h, i, j: s + table.cumsum(0)[j]), graphs)
    for _ in range(2):
        assert_same(call(q, k, v), (scores_of(q, k) + table.cumsum(0)).softmax(-1) @ v, [q, k, v, table])
        (table,) = leaves(30)
    assert graphs.frame_count == 1


@pytest.mark.slow
def test_a_shape_that_user_code_reads_is_never_stale(interpreted, graphs):
    (q, k, v), table = problem(), None
    call = compiled(ak.Attention(score=lambda s, b, h, i, j: s + table[j % len(table)]), graphs, dynamic=True)
    for size in (5, 6, 5):
        (table,) = leaves(size)
        assert_same(call(q, k, v), (scores_of(q, k) + table[torch.arange(30) % size]).softmax(-1) @ v, [q, table])


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("built", ["inside", "outside"])
def test_packed_sequences_train_in_one_graph_and_their_offsets_are_checked(interpreted, graphs, built):
    layer = Layer().double()

    def call(q, k, v, sequences):
        sequences = ak.Packed(sequences, sequences) if built == "inside" else sequences
        out, lse = layer.attend(q, k, v, sequences=sequences, return_lse=True)
        return out + lse[..., None].exp()

    def arguments(*offsets):
        given = torch.tensor(offsets, dtype=torch.int32)
        tensors = leaves((offsets[-1], 2, 8), (offsets[-1], 1, 8), (offsets[-1], 1, 8))
        return *tensors, given if built == "inside" else ak.Packed(given, given)

    layer.attend.components[1].keys.fill_(True)
    graph = compiled(call, graphs, dynamic=True)
    for given in (arguments(0, 20, 20, 45), arguments(0, 7, 30, 31, 50)):
        assert_same(graph(*given), call(*given), [*given[:3], *layer.parameters()])
    assert graphs.frame_count == 1
    with pytest.raises(ak.InvalidInput, match="never decrease"):
        graph(*arguments(0, 20, 10, 45))


def test_decoding_from_pages_compiles(interpreted, graphs):
    attend, (q, k, v) = ak.Attention(mask=Causal()), leaves((2, 2, 1, 8), (6, 16, 1, 8), (6, 16, 1, 8))
    table, lengths = torch.randperm(6).int().view(2, 3), torch.tensor([40, 17], dtype=torch.int32)

    def call(q, k, v):
        return attend(q, k, v, sequences=ak.Paged(table, lengths), num_splits=2)

    with torch.no_grad():
        assert torch.equal(compiled(call, graphs)(q, k, v), call(q, k, v))


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.calls = 1.0, 0

    def forward(self, score, b, h, q_idx, kv_idx):
        return score * self.value


def gain_held_in(place):
    """An attention that multiplies its scores by a constant, and what sets the constant."""
    value, values, module = 1.0, {"gain": 1.0}, Gain()

    def in_closure(new):
        nonlocal value
        value = new

    def in_global(new):
        global GAIN
        GAIN = new

    def in_dictionary(new):
        values["gain"] = new

    def in_attribute(new):
        module.value = new

    score, put = {
        "closure": (lambda s, b, h, i, j: s * value, in_closure),
        "global": (lambda s, b, h, i, j: s * GAIN, in_global),
        "dictionary": (lambda s, b, h, i, j: s * values["gain"], in_dictionary),
        "attribute": (module, in_attribute),
    }[place]
    put(1.0)
    return ak.Attention(score=score), put


places = pytest.mark.parametrize("place", ["closure", "global", "dictionary", "attribute"])


@pytest.mark.slow
@places
def test_a_changed_constant_is_never_stale_and_the_backward_pass_keeps_the_forwards(interpreted, graphs, place):
    (attend, put), (q, k, v) = gain_held_in(place), problem()
    call = compiled(attend, graphs)
    for gain in (2.0, 3.0, 2.0):
        put(gain)
        out = call(q, k, v)
        put(-1.0)
        assert_same(out, (scores_of(q, k) * gain).softmax(-1) @ v, [q, k, v])
    assert graphs.frame_count == 2


@places
def test_a_constant_that_the_compiled_function_changes_breaks_the_graph(interpreted, graphs, place):
    (attend, put), (q, k, v) = gain_held_in(place), problem()

    def call(q, k, v):
        put(2.0)
        return attend(q, k, v)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="Pass the value in `inputs`"):
        compiled(call, graphs)(q, k, v)
    torch.compiler.reset()
    assert_same(torch.compile(call, backend=graphs)(q, k, v), (scores_of(q, k) * 2).softmax(-1) @ v, [q, k, v])


def test_constants_stay_fresh_after_torch_stops_recompiling(interpreted, graphs):
    (attend, put), (q, k, v) = gain_held_in("attribute"), problem()
    call = torch.compile(attend, backend=graphs)
    with torch._dynamo.config.patch(recompile_limit=1):
        for gain in (2.0, 3.0, 2.0):
            put(gain)
            assert_same(call(q, k, v), (scores_of(q, k) * gain).softmax(-1) @ v, [q, k, v])


def test_the_compiled_function_may_change_what_no_hook_reads(interpreted, graphs):
    gain, tensors = Gain(), problem()
    attend = ak.Attention(score=gain)

    def call(q, k, v):
        gain.calls += 1
        return attend(q, k, v)

    assert_same(compiled(call, graphs)(*tensors), attend(*tensors), tensors)
    assert gain.calls == 1


def test_an_attention_that_is_built_in_the_compiled_function_breaks_the_graph(interpreted, graphs):
    (q, k, v), (gates,) = problem(), leaves(30)

    def call(q, k, v, gates):
        kept = gates.cumsum(0)
        return ak.Attention(score=lambda s, b, h, i, j: s - kept[j])(q, k, v)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="outside the compiled function"):
        compiled(call, graphs)(q, k, v, gates)
    torch.compiler.reset()
    assert_same(torch.compile(call, backend=graphs)(q, k, v, gates), call(q, k, v, gates), [q, k, v, gates])


@pytest.mark.slow
def test_checkpointing_and_autocast_work_inside_a_graph(interpreted, graphs):
    layer, tensors, results = Layer(dropout=0.3), [each.float() for each in problem()], []

    def call(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(layer, q, k, v, use_reentrant=False)

    for each in (compiled(call, graphs), call):
        torch.manual_seed(1)
        results.append(each(*tensors))
    assert results[0].dtype is torch.bfloat16
    assert_same(*results, [*tensors, *layer.parameters()])


def test_a_graph_runs_where_the_call_is_sent_and_its_backward_pass_follows(graphs):
    """Every CPU widens float16, and so rounds otherwise than a GPU. Some multiply bfloat16 as a GPU does."""
    tensors, call = [each.half() for each in problem()], compiled(ak.attention, graphs)
    results = []
    for target in ("cpu", "sm_80"):
        with ak.interpret(target):
            results.append((call(*tensors), ak.attention(*tensors)))
    assert not torch.equal(results[0][0], results[1][0])
    for pair in results:
        assert_same(*pair, tensors)


@pytest.mark.parametrize("training", [False, True])
def test_the_operators_pass_opcheck(interpreted, training):
    (attend, inputs), (q, k, v) = with_everything(), problem()
    name, *roots = attend._observed
    tensors = [each.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for each in (q, k, v)]
    with torch.set_grad_enabled(training):
        call, operands, *rest = record(name, roots, tensors, inputs, None, training, training)
    recording = call.name
    operands = [each.detach().requires_grad_(training) for each in operands]
    assert set(torch.library.opcheck(library.attention, (recording, operands, *rest)).values()) == {"SUCCESS"}
    if training:
        operands, (numbers, seed) = [each.detach() for each in operands], rest
        out, lse, *kept = library.attention(recording, operands, *rest)
        arguments = recording, operands, numbers, [out, *kept, seed], out.clone(), lse.clone()
        assert set(torch.library.opcheck(library.attention_backward, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_trains_a_layer_with_dropout(graphs, device):
    torch.manual_seed(0)
    layer = Layer(dropout=0.5).to(device)
    call = compiled(lambda x: layer(*x.permute(2, 0, 3, 1, 4).unbind()), "inductor", dynamic=True)
    for length in (19, 30):
        x = torch.randn(3, length, 3, 2, 16).to(device, torch.bfloat16).requires_grad_()
        out = call(x)
        # The output is linear in V, so V's gradient gives it back only if both passes dropped the same weights.
        (gradient,) = torch.autograd.grad(out, x, out)
        torch.testing.assert_close(
            (gradient * x)[:, :, 2].float().sum(), out.float().square().sum(), rtol=2**-7, atol=0
        )
        assert not torch.equal(out, call(x))


@pytest.mark.slow
def test_an_eager_call_loads_neither_dynamo_nor_the_operators():
    script = """
import sys, torch, attnkit as ak
with ak.interpret():
    ak.attention(*torch.ones(3, 1, 1, 2, 8, requires_grad=True)).sum().backward()
    assert not {"torch._dynamo", "attnkit.ops.compiled.library"} & sys.modules.keys()
    print(torch.compile(ak.attention, backend="eager", fullgraph=True)(*torch.ones(3, 1, 1, 2, 8)).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "16.0"
