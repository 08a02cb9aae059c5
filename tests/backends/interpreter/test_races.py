import pytest
import torch

from attnkit import dsl
from attnkit._errors import LaunchError
from attnkit.layout import Axis, MemoryLayout, lane, plane, register
from attnkit.targets import DType, get_target
from tests.dsl.harness import declare, run

LAYOUT = MemoryLayout.rows(("row", 4), ("column", 32))
COLUMNS = Axis("column", [lane(32)])
HALVES = Axis("row", [register(2), plane(2)]), COLUMNS
ALTERNATE = Axis("row", [plane(2), register(2)]), COLUMNS
REARRANGED_HALVES = Axis("row", [lane(2), plane(2)]), Axis("column", [register(2), lane(16, 2)])
SOURCE = torch.arange(128.0).view(4, 32)


def through_shared(body, planes=2, axes=HALVES):
    out = torch.zeros(4, 32)
    with dsl.kernel("stage", get_target("sm_80"), planes) as kernel:
        tile = body(
            dsl.SharedBuffer("stage", DType.float32, LAYOUT, 2), declare("x", SOURCE).load(*map(dsl.iota, axes))
        )
        declare("out", out, True).store(tile, *map(dsl.iota, tile.axes))
    run(kernel, x=SOURCE, out=out)
    return out


def exchange(between, axes):
    def body(stage, tile):
        stage[0].store(tile)
        between()
        return stage[0].load(*axes)

    return body


def test_fresh_shared_memory_holds_nan():
    assert through_shared(lambda stage, tile: stage[1].load(*HALVES)).isnan().all()


def test_a_slot_out_of_range_is_a_fault():
    with pytest.raises(LaunchError, match="no slot 2"):
        through_shared(lambda stage, tile: stage[2].load(*HALVES))


def test_planes_need_a_barrier_to_exchange_data():
    assert torch.equal(through_shared(exchange(dsl.barrier, ALTERNATE)), SOURCE)
    with pytest.raises(LaunchError, match=r"test_races.py.*reads slot 0 of 'stage' after a write"):
        through_shared(exchange(lambda: None, ALTERNATE))


def test_a_single_plane_needs_no_barrier():
    axes = Axis("row", [register(4)]), COLUMNS
    assert torch.equal(through_shared(exchange(lambda: None, axes), 1, axes), SOURCE)


def test_a_plane_barrier_serves_only_data_that_stays_in_its_plane():
    assert torch.equal(through_shared(exchange(lambda: dsl.barrier(plane_only=True), REARRANGED_HALVES)), SOURCE)
    with pytest.raises(LaunchError, match="after a write"):
        through_shared(exchange(lambda: dsl.barrier(plane_only=True), ALTERNATE))


def test_overwriting_what_others_may_still_be_reading_is_a_fault():
    def body(stage, tile):
        result = exchange(dsl.barrier, ALTERNATE)(stage, tile)
        stage[0].store(tile + 1)
        return result

    with pytest.raises(LaunchError, match="overwrites slot 0 of 'stage' after a read"):
        through_shared(body)


def copied(slot, barrier=True):
    def body(stage, tile):
        for each in range(2):
            stage[each].copy_async(tile)
            dsl.commit_copies()
        dsl.wait_copies(1)
        if barrier:
            dsl.barrier()
        return stage[slot].load(*ALTERNATE)

    return body


def test_an_asynchronous_copy_needs_its_wait_and_then_a_barrier():
    assert torch.equal(through_shared(copied(0)), SOURCE)
    with pytest.raises(LaunchError, match="has not been waited for"):
        through_shared(copied(1))
    with pytest.raises(LaunchError, match="no barrier or signal"):
        through_shared(copied(0, barrier=False))
