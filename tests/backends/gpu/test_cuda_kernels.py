"""The CUDA source of whole kernels compiles, and the default kernels compile well. No GPU is needed."""

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.traits import Tiling

pytest.importorskip("cuda.bindings")
pytest.importorskip("nvidia", reason="NVRTC is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("head", [64, 128, 256])
@pytest.mark.parametrize("mask", [None, c.Causal()], ids=["full", "causal"])
def test_default_kernels_keep_their_tiles_in_registers_and_their_products_asynchronous(target, head, mask):
    compiled = ak.Attention(mask=mask).emit(target, head_dim=head, dtype=torch.bfloat16).compile()
    # The fastest tilings fill the register file and spill a few addresses. The smallest tile takes 16 registers.
    assert compiled.resources.spills < 16
    assert "serialized" not in compiled.log


@pytest.mark.slow
def test_documents_numbered_in_64_bits_spill_nothing():
    ids = torch.arange(2048) // 700
    attend = ak.Attention(mask=lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (ids[q_idx] == ids[kv_idx]))
    assert attend.emit("sm_90", head_dim=128, dtype=torch.bfloat16).kernels[-1].compile().resources.spills == 0


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"score": [c.Softcap(30.0), c.Alibi()], "mask": c.TensorMask(), "state": c.Softmax(sinks=True)}, {}),
        ({}, {"head_dim": 59, "q_len": 1}),
        ({}, {"dtype": torch.float32}),
    ],
    ids=["variant", "misaligned-decoding", "float32"],
)
def test_other_kernels_compile(target, fields, problem):
    program = ak.Attention(**fields).emit(target, **{"head_dim": 64, "dtype": torch.float16, **problem})
    assert all(f".entry {kernel.name}(" in kernel.compile().assembly for kernel in program.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_backward_kernels_compile_without_serialising_their_products(target):
    program = ak.Attention(mask=c.Causal()).emit(target, head_dim=128, dtype=torch.bfloat16, backward=True).backward
    assert {kernel.name for kernel in program.kernels if "serialized" in kernel.compile().log} == set()


def test_an_odd_number_of_16_bit_registers_compiles():
    attend = ak.Attention(tile=c.RegisterTile(), tiling=Tiling(partition={"seq_kv": 5}))
    assert attend.emit("sm_80", head_dim=16, dtype=torch.bfloat16).compile().binary
