"""The instructions of gfx950 and RDNA that move values between lanes, or straight into shared memory."""

import pytest
import torch

from attnkit._errors import LaunchError
from tests.runtime.handwritten import simulate

WAIT, BARRIER = "__builtin_amdgcn_s_waitcnt(0x0f70 + {});", "__builtin_amdgcn_s_barrier();"


def by_lane(target: str, expression: str, setup: str = "", **tensors: torch.Tensor) -> list[int]:
    out = torch.zeros(64, dtype=torch.int64)
    simulate(f"{setup} AK_STORE(i64, out + unit, {expression});", target=target, out=out, **tensors)
    return out.tolist()


def test_a_wave_of_rdna_has_32_lanes():
    assert by_lane("gfx1100", "__builtin_amdgcn_readfirstlane(unit)") == [0] * 32 + [32] * 32
    assert by_lane("gfx1201", "__builtin_amdgcn_ballot_w32(unit == 31 || unit == 33)") == [2**31] * 32 + [2] * 32


def test_permlanex16_reads_the_selected_lane_of_the_other_row():
    reversed_row = "__builtin_amdgcn_permlanex16(0, unit, 0x89abcdef, 0x01234567, false, false)"
    assert by_lane("gfx1100", reversed_row) == [unit ^ 31 for unit in range(64)]


@pytest.mark.parametrize(
    ("row", "first", "second"),
    [(16, (0, 100, 32, 132), (16, 116, 48, 148)), (32, (0, 16, 100, 116), (32, 48, 132, 148))],
)
def test_lane_swaps_trade_odd_rows_for_even_ones(row, first, second):
    for place, starts in enumerate((first, second)):
        swapped = by_lane("gfx950", f"__builtin_amdgcn_permlane{row}_swap(unit, unit + 100, false, false)[{place}]")
        assert swapped == [start + lane for start in starts for lane in range(16)]


def test_a_transposing_read_gives_each_lane_a_column_of_four_rows():
    setup = f"""AK_SHARED_MEMORY(512);
      for (int i = 0; i < 4; i++) AK_SHARED_STORE(short, unit * 8 + i * 2, unit * 4 + i);
      {BARRIER}"""
    read = by_lane("gfx950", "__builtin_bit_cast(i64, __builtin_amdgcn_ds_read_tr16_b64_v4i16(unit * 8))", setup)
    expected = torch.arange(256, dtype=torch.int16).view(4, 4, 16).mT
    assert torch.equal(torch.tensor(read).view(torch.int16), expected.flatten())


def after_two_direct_loads(waiting: str, read: int, base: str = "0") -> list[int]:
    setup = f"""AK_SHARED_MEMORY(4096);
      auto buffer = __builtin_amdgcn_make_buffer_rsrc(data, 0, 1008, 0x00020000);
      __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, {base}, 16, (63 - unit) * 16, 0, 0, 0);
      __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, 2048, 16, unit * 16, 0, 0, 0);
      {waiting}"""
    data = torch.arange(1, 257, dtype=torch.int32)
    return by_lane("gfx950", f"AK_SHARED_LOAD(int, {read} + (unit ^ 1) * 16)", setup, data=data)


def test_direct_loads_land_in_lane_order_with_zeros_out_of_range():
    landed = [0] + [1 + 4 * (63 - lane) for lane in range(1, 64)]
    assert after_two_direct_loads(WAIT.format(1) + BARRIER, 0) == [landed[lane ^ 1] for lane in range(64)]


@pytest.mark.parametrize(
    ("waiting", "read", "fault"),
    [
        (BARRIER, 0, "has not been waited for"),
        (WAIT.format(1) + BARRIER, 2048, "has not been waited for"),
        (BARRIER + WAIT.format(0), 0, "has not been waited for|race in shared memory"),
    ],
    ids=["no-wait", "too-short-a-wait", "barrier-before-wait"],
)
def test_a_direct_load_is_unreadable_until_its_wait_and_a_barrier(waiting, read, fault):
    with pytest.raises(LaunchError, match=fault):
        after_two_direct_loads(waiting, read)


def test_a_direct_load_takes_one_base_for_the_whole_wave():
    with pytest.raises(LaunchError, match="differ in its base"):
        after_two_direct_loads("", 0, base="unit * 16")


def test_a_buffer_with_another_line_s_flags_is_refused():
    with pytest.raises(LaunchError, match="flags 0x31004000"):
        by_lane("gfx1100", "0", "__builtin_amdgcn_make_buffer_rsrc(out, 0, 4, 0x00020000);")
