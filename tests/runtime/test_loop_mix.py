import pytest

from attnkit._errors import InvalidInput
from attnkit.runtime.loop_mix import LoopMix, loop_mix


def repeat(count: int, instruction: str) -> str:
    return f"\t{instruction} v0, v1 ; v_exp_f32 in a comment\n" * count


def loop(label: str, *, tiles: int = 1, vector: int = 100, exponentials: int = 32) -> str:
    return (
        f".L{label}: ; header\n"
        + repeat(32 * tiles, "v_mfma_f32_32x32x8_bf16")
        + f"\ts_cbranch_vccz .L{label}_common\n"
        + repeat(64, "v_mul_f32")
        + f".L{label}_common:\n"
        + repeat(exponentials * tiles, "v_exp_f32_e32")
        + repeat(vector * tiles, "v_add_f32")
        + repeat(32 * tiles, "v_mfma_f32_32x32x8_bf16")
        + repeat(38 * tiles, "ds_read_b128")
        + repeat(6 * tiles, "buffer_load_dwordx4")
        + "\ts_barrier\n" * tiles
        + f"\ts_cbranch_scc1 .L{label}\n"
    )


EXPECTED = LoopMix(matrix=64, vector=132, shared=38, scratch=0, global_memory=6, barrier=1)


@pytest.mark.parametrize("tiles", [1, 2])
def test_counts_are_for_one_tile_and_leave_out_the_rare_branch(tiles):
    assert loop_mix(repeat(9, "v_mov_b32") + loop("main", tiles=tiles) + "\ts_endpgm\n") == EXPECTED


def test_the_cheapest_whole_loop_is_the_steady_state():
    assert loop_mix(loop("masked", vector=200) + loop("main") + loop("product", vector=0, exponentials=0)) == EXPECTED


def test_branches_after_the_loop_do_not_multiply_the_search():
    epilogue = "".join(f"\ts_cbranch_execz .L{n}\n\tglobal_store_dword v0\n.L{n}:\n" for n in range(64))
    assert loop_mix(loop("main") + epilogue) == EXPECTED


def test_a_kernel_with_no_attention_loop_is_refused():
    with pytest.raises(InvalidInput, match="no loop"):
        loop_mix(loop("product", exponentials=0))
