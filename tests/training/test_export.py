"""Attention in torch.export, and the operators that write to their arguments in torch.compile."""

import gc
import subprocess
import sys

import pytest
import torch

import attnkit as ak
from attnkit.compat import create_block_mask, flex_attention
from attnkit.components import Alibi, Causal, Softcap

from .dense import assert_same, leaves, problem
from .layers import Layer

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::FutureWarning")]
strictly = pytest.mark.parametrize("strict", [False, True])


class Standard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.rand(2, dtype=torch.float64))
        self.attend = ak.Attention(score=[Softcap(3.0), Alibi()], mask=Causal())

    def forward(self, q, k, v):
        out, lse = self.attend(q, k, v, inputs={"slopes": self.slopes}, scale=q.shape[2] / 40, return_lse=True)
        return out + lse[..., None]


class Step(torch.nn.Module):
    """Appends, attends into a buffer, and merges."""

    def __init__(self, **fields):
        super().__init__()
        self.attend = ak.Attention(mask=Causal(), **fields)

    def forward(self, q, k, v, cache, lengths, out):
        pages = ak.Paged(None, lengths)
        ak.append_kv(k, v, cache[0], cache[1], pages, k_scale=0.5)
        _, lse = self.attend(q, cache[0], cache[1], sequences=pages, out=out, return_lse=True)
        return ak.merge([out, q], [lse, lse * 2])


class Flex(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(30, dtype=torch.float64))

    def forward(self, q, k, v):
        mask = create_block_mask(lambda b, h, i, j: j % 3 > 0, None, None, q.shape[2], k.shape[2])
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + self.bias[j], mask, enable_gqa=True)


def step_arguments(seed):
    torch.manual_seed(seed)
    lengths = torch.tensor([9, 4 + seed], dtype=torch.int32)
    return *torch.randn(3, 2, 2, 3, 8).unbind(), torch.randn(2, 2, 10, 2, 8), lengths, torch.zeros(2, 2, 3, 8)


def assert_steps_alike(first, second):
    ours, theirs = step_arguments(1), step_arguments(1)
    torch.testing.assert_close((first(*ours), ours), (second(*theirs), theirs), rtol=0, atol=0)


def export_standard(model, strict):
    lengths = [{2: torch.export.Dim.DYNAMIC}] * 3
    return torch.export.export(model, tuple(x.detach() for x in problem()), dynamic_shapes=lengths, strict=strict)


@pytest.mark.slow
@strictly
def test_an_exported_program_takes_other_lengths_and_trains(strict):
    model, tensors = Standard(), problem(5, 11)
    program = export_standard(model, strict)
    for each in (program, program.run_decompositions()):
        assert_same(each.module()(*tensors), model(*tensors), [*tensors, model.slopes])


@pytest.mark.slow(most=0)
@strictly
@pytest.mark.parametrize("kind", [Layer, Flex])
def test_a_program_with_any_hooks_outlives_its_model(kind, strict):
    model, tensors = kind().double(), problem()
    module = torch.export.export(model, tuple(problem()), strict=strict).module()
    expected, parameters = model(*tensors), [*model.parameters()]
    del model
    gc.collect()
    assert_same(module(*tensors), expected, [*tensors, *parameters])


@pytest.mark.slow
def test_a_saved_program_runs_in_a_new_process_or_says_why_not(tmp_path):
    model, tensors = Standard(), [x.detach() for x in problem(7, 9)]
    programs = {
        "standard": export_standard(model, True).run_decompositions(),
        "step": torch.export.export(Step(), step_arguments(0)),
        "layer": torch.export.export(Layer().double(), tuple(tensors)),
    }
    for name, program in programs.items():
        torch.export.save(program, tmp_path / f"{name}.pt2")
    torch.save([tensors, model(*tensors), step_arguments(1), Step()(*step_arguments(1))], tmp_path / "data.pt")
    script = """
import sys, pytest, torch, attnkit as ak, attnkit.compat.export
standard, step, layer = (torch.export.load(f"{sys.argv[1]}/{x}.pt2").module() for x in ("standard", "step", "layer"))
tensors, expected, given, merged = torch.load(f"{sys.argv[1]}/data.pt")
with ak.interpret():
    torch.testing.assert_close((standard(*tensors), step(*given)), (expected, merged))
    with pytest.raises(ak.Unavailable, match="only in the process that exported it.*Relative is not registered"):
        layer(*tensors)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.slow
def test_an_exported_program_compiles_for_inference():
    model, tensors = Standard(), problem()
    call = torch.compile(export_standard(model, False).module(), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert torch.equal(call(*tensors), model(*tensors))
    with pytest.raises(Exception, match="cannot train"):
        call(*tensors)


@pytest.mark.slow
@strictly
def test_a_serving_step_exports(strict):
    assert_steps_alike(torch.export.export(Step(), step_arguments(0), strict=strict).module(), Step())


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.slow)]
)
def test_a_serving_step_compiles_to_one_graph(backend, dynamic):
    (gain,) = leaves(2)
    step = Step(score=lambda s, b, h, i, j: s * gain[h])
    with torch.no_grad():
        assert_steps_alike(torch.compile(step, backend=backend, fullgraph=True, dynamic=dynamic), step)


def test_a_compiled_call_writes_packed_eight_bit_output():
    attend, tensors, offsets = ak.Attention(), torch.randn(3, 10, 2, 16), torch.tensor([0, 3, 10], dtype=torch.int32)

    def call(q, k, v, out):
        attend(q, k, v, sequences=ak.Packed(offsets, offsets), out=out, out_scale=0.01)

    ours, theirs = torch.zeros(2, 10, 2, 16).to(torch.float8_e4m3fn)
    torch.compile(call, backend="aot_eager", fullgraph=True)(*tensors, ours)
    call(*tensors, theirs)
    assert theirs.float().any() and torch.equal(ours.float(), theirs.float())
