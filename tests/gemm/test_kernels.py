"""Routines, the components that serve them, and what the compilers make of the kernels."""

import re

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.backends.gpu import print_kernel
from attnkit.backends.gpu.banks import bank_conflicts
from attnkit.blueprint import Implementation, Proposal, Scope, register_routine, registry, use_routine
from attnkit.components.kernels.gemm import gemm_kernels
from attnkit.ops import gemm
from attnkit.ops.matmul.plan import expand_gemm
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.cuda import target_of
from attnkit.runtime.steady_loop import steady_loop
from attnkit.targets import DType, get_target, target_names
from attnkit.traits import GemmSignature

BOTH = (True, True)


def config(target, dtype=DType.bfloat16, **traits):
    return expand_gemm(get_target(target), GemmSignature(dtype=dtype, out_dtype=dtype, **traits))


def compiled(target, **traits):
    return [compile_source(print_kernel(kernel)) for kernel in gemm_kernels(config(target, **traits))]


@pytest.mark.parametrize(
    ("target", "aligned", "unaligned"),
    [
        ("gfx950", "gemm_gfx950", "gemm_portable"),
        ("gfx942", "gemm_portable", "gemm_portable"),
        ("sm_90", "gemm_hopper", "gemm_portable"),
        ("sm_80", "gemm_ampere", "gemm_portable"),
        ("cpu", "gemm_cpu", "gemm_cpu"),
    ],
)
def test_the_most_specialised_routine_that_fits_is_chosen(target, aligned, unaligned):
    assert (config(target).routine, config(target, aligned=False).routine) == (aligned, unaligned)


def test_every_class_of_call_fits_every_chip():
    classes = [{"rows": rows} for rows in (1, 4, 16, 64)] + [{"share": each} for each in (4096, 16384, 32768, None)]
    for target in [*target_names(), target_of(8, 6, 99 * 1024)]:
        for traits in classes:
            for transposed in (False, False), (False, True), BOTH:
                assert config(target, transposed=transposed, **traits).stage.rows.size >= traits.get("rows", 64)


def test_an_override_is_obeyed_or_refused_and_leaves_attention_alone(check):
    a = torch.randn(8, 16).bfloat16()
    with ak.interpret("sm_90"):
        with use_routine("gemm_ampere"):
            check(a, a)
            assert config("sm_90").routine == "gemm_ampere"
            assert ak.Attention().supports("gfx942", head_dim=64, dtype=torch.float16)
        with use_routine("gemm_gfx950"), pytest.raises(ak.Unavailable, match="Use gemm_hopper or gemm_ampere"):
            gemm(a, a)


@attrs.frozen
class Fixed:
    proposal: Proposal
    name = "fixed"
    priority = 19
    scope = Scope(operator="gemm", traits={"split": [False]})

    def decline(self, request, forced, blueprint):
        return None

    def propose(self, request, forced, blueprint):
        yield self.proposal


@pytest.fixture
def offer():
    def offer(tile, memory, schedule, batch, depth=64):
        components = Implementation(
            tile=tile, partitioner=c.PlanePartitioner(), memory=memory, schedule=schedule, batch=batch
        )
        register_routine(Fixed(Proposal(components=components, rows=16, columns=64, planes=4, depth=depth)))

    yield offer
    del registry.ROUTINES["fixed"]


@pytest.mark.parametrize(
    ("target", "components"),
    [
        ("sm_90", (c.MatrixTile(), c.SignalledCopy(), c.ProducerConsumer(take_turns=True), c.Persistent())),
        ("sm_90", (c.MatrixTile(), c.BulkCopy(3), c.Prefetch(), c.Chiplets())),
        ("sm_80", (c.RegisterTile(), c.AsyncCopy(), c.Sequential(), c.Grid())),
        ("gfx950", (c.MatrixTile(), c.AsyncCopy(3), c.Staggered(), c.Persistent())),
    ],
)
def test_a_users_routine_may_combine_any_components(target, components, offer, check, clang):
    offer(*components)
    with ak.simulate(target) if target.startswith("gfx") else ak.interpret(target):
        check(torch.randn(136, 328).half(), torch.randn(200, 328).half())
    assert config(target).routine == "fixed"


def test_a_proposal_that_does_not_fit_says_so(offer):
    offer(c.MatrixTile(), c.RegisterStaged(8), c.Prefetch(), c.Grid())
    with pytest.raises(ak.Unavailable, match=r"need \d+ bytes of shared memory; gfx942 has 65536"):
        config("gfx942")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "traits", "instruction", "load"),
    [
        ("gfx942", {}, "32x32x8_bf16", "buffer_load_dwordx4"),
        ("gfx942", {"dtype": DType.float16, "transposed": BOTH}, "32x32x8_f16", "buffer_load_dwordx"),
        ("gfx942", {"rows": 4, "split": True}, "16x16x16_bf16", "buffer_load_dwordx4"),
        ("gfx942", {"aligned": False}, "32x32x8_bf16", "buffer_load_"),
        ("gfx950", {}, "32x32x16_bf16", "offen lds"),
        ("gfx950", {"dtype": DType.float16, "transposed": BOTH}, "32x32x16_f16", "ds_read_b64_tr_b16"),
        ("gfx950", {"aligned": False}, "32x32x16_bf16", "buffer_load_"),
    ],
)
def test_cdna_kernels_use_the_chips_instruction_and_do_not_spill(target, traits, instruction, load, clang):
    kernels = compiled(target, **traits)
    assert set(re.findall(r"v_mfma_f32_(\w+)", kernels[0].assembly)) == {instruction} and load in kernels[0].assembly
    assert {(each.resources.spills, each.resources.scratch_bytes) for each in kernels} == {(0, 0)}


@pytest.mark.parametrize(("target", "shared", "loads"), [("gfx942", 22, 6), ("gfx950", 24, 8)])
def test_a_cdna_step_moves_each_byte_once_and_has_no_bank_conflicts(target, shared, loads, clang):
    mix = steady_loop(compiled(target)[0].assembly).counts
    assert (mix["matrix"], mix["shared"], mix["global_memory"]) == (32, shared, loads) and mix["vector"] <= 48
    assert [each for each in bank_conflicts(gemm_kernels(config(target))[0]) if each.degree > 1] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "traits", "wanted"),
    [
        ("sm_90", {}, ["m64n256k16", "cp.async.bulk.tensor.2d", "setmaxnreg"]),
        ("sm_90", {"transposed": BOTH}, ["m64n256k16"]),
        ("sm_90", {"rows": 1, "split": True}, ["m64n64k16"]),
        ("sm_80", {}, ["m16n8k16", "cp.async.cg"]),
    ],
)
def test_cuda_kernels_neither_spill_nor_serialise_their_products(target, traits, wanted):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("nvidia", reason="NVRTC is not installed")
    kernels = compiled(target, **traits)
    assert [each for each in wanted if each not in kernels[0].assembly] == []
    assert all(each.resources.scratch_bytes == 0 and not re.search("serialized|ignored", each.log) for each in kernels)
