import ctypes
import signal

import pytest
import torch

from attnkit._errors import LaunchError
from attnkit.runtime.simulator.launch import SimulatedFunction
from tests.runtime.handwritten import hip_source, launch, pointers, simulate

BARRIER, WAVE_BARRIER = "__builtin_amdgcn_s_barrier();", "__builtin_amdgcn_wave_barrier();"


def exchange(partner: int, after_write: str, after_read: str, seed: int = 0) -> list[int]:
    out = torch.zeros(128, dtype=torch.int32)
    body = f"""AK_SHARED_MEMORY(2048);
      for (int round = 0; round < 2; round++) {{
        AK_SHARED_STORE(u32x4, unit * 16, u32x4(unit + round));
        {after_write}
        AK_STORE(int, out + unit, AK_SHARED_LOAD(u16, (unit ^ {partner}) * 16 + 4));
        {after_read}
      }}"""
    simulate(body, units=128, seed=seed, out=out)
    return out.tolist()


@pytest.mark.parametrize(("partner", "barrier"), [(64, BARRIER), (1, BARRIER), (1, WAVE_BARRIER), (0, "")])
def test_ordered_exchanges_through_shared_memory_succeed(partner, barrier):
    assert exchange(partner, barrier, barrier) == [(unit ^ partner) + 1 for unit in range(128)]


@pytest.mark.parametrize(
    ("partner", "after_write", "after_read"),
    [
        (64, "", BARRIER),
        (64, BARRIER, ""),
        (64, WAVE_BARRIER, WAVE_BARRIER),
        (1, "", WAVE_BARRIER),
        (1, WAVE_BARRIER, ""),
    ],
)
def test_a_dropped_barrier_is_a_race_under_every_seed(partner, after_write, after_read):
    for seed in range(8):
        with pytest.raises(LaunchError, match="race in shared memory"):
            exchange(partner, after_write, after_read, seed)


def test_units_may_write_the_same_value_but_not_different_ones():
    simulate("AK_SHARED_MEMORY(4); AK_SHARED_STORE(int, 0, 7);", units=128)
    with pytest.raises(LaunchError, match="overwrites what was written in wave"):
        simulate("AK_SHARED_MEMORY(4); AK_SHARED_STORE(int, 0, unit / 64);", units=128)


def test_each_cube_finds_nan_in_shared_memory():
    out = torch.zeros(3, 64)
    body = """AK_SHARED_MEMORY(256);
      AK_STORE(float, out + cube * 64 + unit, AK_SHARED_LOAD(float, unit * 4));
      AK_SHARED_STORE(float, unit * 4, 1);"""
    simulate(body, cubes=3, out=out)
    assert out.isnan().all()


def test_waves_may_meet_at_different_barriers():
    out = torch.zeros(128, dtype=torch.int32)
    body = f"if (unit < 64) {BARRIER}\n AK_STORE(int, out + unit, 1);\n if (unit >= 64) {BARRIER}"
    simulate(body, units=128, out=out)
    assert out.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("AK_SHARED_MEMORY(508); AK_SHARED_STORE(int, unit * 4, 0);", "writes 4 bytes at 508, out of bounds"),
        ("AK_SHARED_MEMORY(512); AK_SHARED_LOAD(int, unit * 4 - 4);", "reads 4 bytes at -4, out of bounds"),
        ("AK_SHARED_MEMORY(512); AK_SHARED_LOAD(u32x4, 8);", "misaligned"),
        ("AK_SHARED_MEMORY(65540);", "the chip has 65536"),
        ("AK_LOAD(int, x + unit + 1);", "at byte 512 of 'x', which spans 512: out of bounds"),
        ("AK_STORE(int, x + unit - 1, 0);", "at byte -4 of 'x'"),
        ("AK_ATOMIC_ADD(x + 128, 1);", "out of bounds"),
        ("AK_LOAD(u32x4, x + 1);", "misaligned"),
        (
            "__builtin_amdgcn_raw_buffer_load_b8(__builtin_amdgcn_make_buffer_rsrc(x, 0, 999, 1 << 17), 512, 0, 0);",
            "'x'",
        ),
        (f"if (unit % 64 < 32) {BARRIER}", "diverged"),
        (f"if (unit % 2) {WAVE_BARRIER}\n else {WAVE_BARRIER}", "diverged"),
        ("if (unit != 3) __builtin_amdgcn_ballot_w64(true);", "diverged"),
        (f"if (unit < 64) {BARRIER}", "deadlock"),
        ("AK_STORE(int, x, 1 / AK_LOAD(int, x));", "division by zero"),
        ("int local[4] = {}; AK_STORE(int, x, local[unit]);", "outside a local array"),
        ("*(volatile int*)(i64)(unit + 8 & ~3) = 1;", "invalid pointer"),
    ],
)
def test_a_fault_raises_and_leaves_the_simulator_usable(body, message):
    with pytest.raises(LaunchError, match=message):
        simulate(body, units=128, x=torch.zeros(128, dtype=torch.int32))
    assert exchange(64, BARRIER, BARRIER)[0] == 65


def test_a_fault_quotes_its_line():
    with pytest.raises(LaunchError, match=r"\| AK_LOAD\(float, x \+ 1\);"):
        simulate("AK_LOAD(float, x + 1);", x=torch.zeros(1))


def test_an_empty_tensor_has_no_element_to_read():
    with pytest.raises(LaunchError, match="spans 0"):
        simulate("AK_LOAD(float, x);", x=torch.zeros(4, 0))


def test_a_store_must_land_on_an_element_of_a_strided_tensor():
    whole, body = torch.zeros(8, 16), "AK_STORE(float, x + unit / 8 * 16 + unit % 8, 1);"
    simulate(body, x=whole[:, :8].T)
    assert whole[:, :8].all()
    with pytest.raises(LaunchError, match="between its elements"):
        simulate("AK_STORE(float, x + 8, 1);", x=whole[:, :8].T)
    assert not whole[:, 8:].any()


def test_a_store_to_a_read_only_tensor_is_a_fault():
    x = torch.zeros(1)
    with pytest.raises(LaunchError, match="read-only"):
        launch(SimulatedFunction(hip_source("AK_STORE(float, x, 1);", pointers(x=x)), 0, {"x"}), x=x)


def test_ctrl_c_ends_a_kernel_that_never_would():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, interrupt)
    send = ctypes.cast(getattr(ctypes.CDLL(None), "raise"), ctypes.c_void_p).value
    body = f"for (;;) ((int (*)(int))AK_LOAD(i64, send))({signal.SIGINT:d});"
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate(body, send=torch.tensor([send]))
    finally:
        signal.signal(signal.SIGINT, previous)
