"""The instruction probes pass on what is sound, and cover what a target declares."""

import re
from types import SimpleNamespace

import attrs
import pytest
import torch

from attnkit.backends.gpu import print_kernel
from attnkit.layout import lane, register
from attnkit.runtime import interpreter, simulator
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.devices import executor_for
from attnkit.runtime.probes import probes_for
from attnkit.runtime.simulator.launch import SimulatedFunction
from attnkit.targets import get_target, target_names

HOST = torch.device("cpu")
GPUS = [target for target in map(get_target, target_names()) if target.vendor != "cpu"]
# Chips that differ in name alone print the same probes.
DISTINCT = list({(each.vendor, each.instructions, each.features): each for each in GPUS}.values())


def mismatches(executor, device=HOST, probes=None):
    probes = probes or probes_for(executor.target)
    findings = [each for probe in probes for each in probe.run(executor.load(probe.kernel), device)]
    assert findings
    return {name: mismatch for name, mismatch in findings if mismatch}


@pytest.mark.slow
@pytest.mark.parametrize("target", DISTINCT, ids=str)
def test_probes_pass_without_hardware(target, clang):
    assert mismatches((simulator if target.vendor == "amd" else interpreter).executor(target)) == {}


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("target", DISTINCT, ids=str)
def test_machine_code_holds_every_matrix_instruction(target, clang):
    sources = [print_kernel(probe.kernel) for probe in probes_for(target)]
    assert all(compile_source(source).binary for source in sources)
    for instruction in target.instructions:
        assert (
            instruction.mnemonic.format(n=128 // instruction.dtype.bytes)
            in sources[0 if instruction.dtype.bytes > 1 else -1].text
        )


def test_a_wrong_layout_in_a_target_s_record_is_found(clang):
    target = get_target("gfx942")
    mistaken = attrs.evolve(target.instructions[0], c_m=(register(16), lane(2, 32)))
    target = attrs.evolve(target, instructions=(mistaken,))
    found = mismatches(simulator.executor(target), probes=probes_for(target)[:1])
    assert len(found) == 3 and all(name.startswith("mfma 32x32x8 float16") for name in found)


def wmma_mismatches(target, error):
    """What the products' probe finds on a simulated chip that adds `error` to the result of every WMMA."""

    def load(kernel):
        source = print_kernel(kernel)
        text, count = re.subn(r"__builtin_amdgcn_wmma_\w+\(", rf"{error}f + \g<0>", source.text)
        assert count
        return SimulatedFunction(attrs.evolve(source, text=text), 0)

    return mismatches(SimpleNamespace(load=load), probes=probes_for(target)[:1])


def test_wmma_may_round_inexactly_but_not_be_off_by_one(clang):
    target = get_target("gfx1151")
    target = attrs.evolve(target, instructions=target.instructions[:1])
    assert wmma_mismatches(target, 0.002) == {}
    assert len(wmma_mismatches(target, 0.5)) == 3  # Each result passes through two instructions.


def test_a_wrong_layout_is_found_where_wmma_is_inexact(clang):
    target = get_target("gfx1151")
    mistaken = attrs.evolve(target.instructions[0], c_m=get_target("gfx1201").instructions[0].c_m)
    assert len(wmma_mismatches(attrs.evolve(target, instructions=(mistaken,)), 0.002)) == 3


@pytest.mark.gpu
def test_probes_pass_on_this_gpu():
    device = torch.device("cuda", 0)
    assert mismatches(executor_for(device), device) == {}
