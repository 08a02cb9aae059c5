"""The instruction probes pass on what is sound, and cover what a target declares."""

import attrs
import pytest
import torch

from attnkit.backends.gpu import print_kernel
from attnkit.layout import lane, register
from attnkit.runtime import interpreter, simulator
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.devices import executor_for
from attnkit.runtime.probes import probes_for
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


@pytest.mark.slow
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


@pytest.mark.gpu
def test_probes_pass_on_this_gpu():
    device = torch.device("cuda", 0)
    assert mismatches(executor_for(device), device) == {}
