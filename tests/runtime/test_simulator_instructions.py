import math

import pytest
import torch

from attnkit._errors import CompileError, LaunchError, Unavailable
from attnkit.runtime import simulator
from attnkit.targets import get_target
from tests.runtime.handwritten import simulate

LANES = torch.arange(64, dtype=torch.int32)


def integers(expression: str, setup: str = "", units: int = 64, **tensors: torch.Tensor) -> list[int]:
    out = torch.zeros(units, dtype=torch.int64)
    simulate(f"{setup} AK_STORE(i64, out + unit, {expression});", units=units, out=out, **tensors)
    return out.tolist()


def test_every_unit_of_every_cube_runs_once():
    counts = torch.zeros(5, 1024, dtype=torch.int32)
    simulate("AK_ATOMIC_ADD(counts + cube * 1024 + unit, 1);", units=1024, cubes=5, counts=counts)
    assert (counts == 1).all()


def test_the_seed_alone_decides_the_order_of_waves():
    def order(seed: int) -> tuple[int, ...]:
        clock, times = torch.zeros(1, dtype=torch.int32), torch.zeros(8, dtype=torch.int32)
        body = "if (unit % 64 == 0) AK_STORE(int, times + unit / 64, AK_ATOMIC_ADD(clock, 1));"
        simulate(body, units=512, seed=seed, clock=clock, times=times)
        return tuple(times.tolist())

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(5)}) == 5


def test_lanes_exchange_values_within_their_own_wave():
    assert integers("__builtin_amdgcn_ds_bpermute((unit ^ 33) * 4 + 256, unit)", units=128) == [
        unit ^ 33 for unit in range(128)
    ]
    assert integers("__builtin_amdgcn_readfirstlane(unit + 1)", units=128) == [1] * 64 + [65] * 64
    assert integers("__builtin_amdgcn_ballot_w64(unit == 62 || unit == 65)", units=128) == [2**62] * 64 + [2] * 64


def test_perm_selects_bytes_signs_and_constants():
    picked = integers("__builtin_amdgcn_perm(0x77665544, 0x33228100, 0x0c0c0c00 + unit)")
    assert picked[:15] == [0x00, 0x81, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77, 0xFF, 0, 0, 0, 0, 0xFF, 0xFF]


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("exp2f", torch.exp2),
        ("logf", torch.log2),
        ("rcpf", torch.reciprocal),
        ("rsqf", torch.rsqrt),
        ("sqrtf", torch.sqrt),
        ("sinf", lambda x: torch.sin(2 * math.pi * x)),
        ("cosf", lambda x: torch.cos(2 * math.pi * x)),
    ],
)
def test_transcendentals_have_the_hardware_s_base_and_units(name, reference):
    x = torch.linspace(0.01, 9, 64)
    expected = reference(x.double()).float()
    simulate(f"AK_STORE(float, x + unit, __builtin_amdgcn_{name}(AK_LOAD(float, x + unit)));", x=x)
    torch.testing.assert_close(x, expected)


def test_transcendentals_flush_denormals():
    assert integers("__builtin_amdgcn_exp2f(-100.f - unit) > 0") == [1] * 27 + [0] * 37


def test_16_bit_conversions_match_torch_bit_for_bit():
    generator = torch.Generator().manual_seed(0)
    ties = (torch.arange(2**15) * 2**12 + (100 << 23)).int()
    ties = torch.cat([ties, ties + (1 << 28)]).view(torch.float32)
    x = torch.cat([ties, torch.randint(-(2**31), 2**31, [2**16], generator=generator).int().view(torch.float32)])
    x[:4] = torch.tensor([math.inf, -math.inf, -0.0, 1e-40])
    every = torch.arange(2**17).short().view(torch.float16)
    half, brain, widened = torch.empty_like(every), torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x)
    body = """const int i = cube * 1024 + unit;
      AK_STORE(_Float16, half + i, (_Float16)AK_LOAD(float, x + i));
      const auto pair = __builtin_convertvector(Vector<float, 2>(AK_LOAD(float, x + i)), Vector<__bf16, 2>);
      AK_STORE(__bf16, brain + i, pair[1]);
      AK_STORE(float, widened + i, AK_LOAD(_Float16, every + i));"""
    simulate(body, units=1024, cubes=128, target="gfx950", x=x, half=half, brain=brain, every=every, widened=widened)
    for actual, expected in [(half, x.half()), (brain, x.bfloat16()), (widened, every.float())]:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


BUFFER = "auto buffer = __builtin_amdgcn_make_buffer_rsrc(x, 0, 128, 0x00020000);"


def test_a_buffer_reads_zero_at_and_past_its_end():
    load = "__builtin_amdgcn_raw_buffer_load_b32(buffer, unit % 2 ? 0x80000000 : unit * 4, 4, 0)"
    assert integers(load, BUFFER, x=LANES) == [unit + 1 if unit < 32 and unit % 2 == 0 else 0 for unit in range(64)]


@pytest.mark.parametrize("load", ["b32(buffer, 124, 4, 0)", "b128(buffer, 120, 0, 0)[0]"])
def test_a_buffer_load_that_chips_treat_differently_is_a_fault(load):
    with pytest.raises(LaunchError, match="depends on the chip"):
        integers(f"__builtin_amdgcn_raw_buffer_load_{load}", BUFFER, x=LANES)


@pytest.mark.parametrize(("target", "expected"), [("gfx90a", 0), ("gfx942", 16)])
def test_only_gfx90a_flushes_denormal_matrix_operands(target, expected):
    out = torch.empty(64)
    product = "mfma_f32_16x16x16f16(Vector<_Float16, 4>(0x1p-15f16), Vector<_Float16, 4>(0x1p15f16), {}, 0, 0, 0)"
    simulate(f"AK_STORE(float, out + unit, __builtin_amdgcn_{product}[0]);", target=target, out=out)
    assert (out == expected).all()


def test_an_instruction_that_the_chip_lacks_does_not_compile():
    with pytest.raises(CompileError, match="mfma_f32_32x32x16_f16"):
        simulate("__builtin_amdgcn_mfma_f32_32x32x16_f16({}, {}, {}, 0, 0, 0);", target="gfx942")


def test_only_amd_targets_are_simulated():
    with pytest.raises(Unavailable, match="only AMD targets are simulated; got sm_90"):
        simulator.executor(get_target("sm_90"))
