import pytest
import torch

from attnkit import dsl
from attnkit.layout import Axis, MemoryLayout, lane, register, spread
from attnkit.targets import DType

LAYOUTS = {
    "along-columns": lambda lanes: ([register(32)], [lane(lanes), register(48 // lanes)]),
    "down-rows": lambda lanes: ([register(2), lane(lanes), register(16 // lanes)], [register(37)]),
    "both-ways": lambda lanes: ([lane(2), register(16)], [register(3), lane(lanes // 2, 2), register(32 // lanes)]),
    "two-rows": lambda lanes: ([lane(2, lanes // 2), register(16)], [lane(lanes // 2), register(80 // lanes)]),
    "repeated": lambda lanes: ([lane(2, 2), register(16)], [register(40)]),
    "no-lanes": lambda lanes: ([register(32)], [register(48)]),
}


def coordinates(layout, lanes):
    rows, columns = LAYOUTS[layout](lanes)
    return dsl.iota(Axis("row", rows)), dsl.iota(Axis("column", columns))


def numbers(*shape, dtype=torch.float32):
    return torch.randint(0, 2 if dtype is torch.bool else 9, shape).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bounded_copies_touch_only_what_is_in_range(machine, layout):
    def body(x, out, out_padded):
        row, column = coordinates(layout, machine.lanes)
        tile = x.load(row + 3, column, bounded=[0, 1])
        out_padded.store(tile, row, column)
        out.store(tile, row + 1, column + 2, where=row != 5, bounded=[0, 1])

    whole = torch.full((40, 60), -1.0)
    x = numbers(40, 60, dtype=torch.bfloat16)[:30, :35]
    machine.agrees(body, x=x, out=whole[:25, :33], out_padded=torch.ones(32, 48))
    assert (whole[25:] == -1).all() and (whole[:, 33:] == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.int64, torch.float64], ids=str)
def test_every_element_width_moves_in_every_pattern(host, dtype):
    def body(x, out):
        for place, layout in enumerate(("along-columns", "down-rows", "both-ways")):
            row, column = coordinates(layout, host.lanes)
            out.store(x.load(row, column, bounded=[0, 1]), place, row, column, bounded=[1, 2])

    host.agrees(body, x=numbers(20, 30, dtype=dtype), out=numbers(3, 25, 35, dtype=dtype))


@pytest.mark.parametrize("layout", ["along-columns", "down-rows", "no-lanes"])
def test_indices_may_be_loaded_and_columns_strided(machine, layout):
    def body(x, strided, table, out):
        row, column = coordinates(layout, machine.lanes)
        paged = x.load(table.load(row), column) + x.load(row, table.load(column), where=row < column)
        out.store(paged + strided.load(row, column) + table.load(3, where=row > 4), row, column)

    tensors = {"x": numbers(48, 48), "strided": numbers(48, 48).T, "table": torch.randperm(48).int()}
    machine.agrees(body, out=torch.zeros(32, 48), **tensors)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_atomic_additions_count_each_element_once(machine, layout):
    def body(x, out, out_bins):
        row, column = coordinates(layout, machine.lanes)
        tile = x.load(row, column)
        out.atomic_add(tile, row, column, bounded=[0, 1])
        out_bins.atomic_add(tile, (row + column) % 3)
        out_bins.atomic_add(tile, 3)

    machine.agrees(body, 3, x=numbers(32, 48), out=numbers(30, 35, dtype=torch.float16), out_bins=torch.zeros(4))


@pytest.mark.parametrize("swizzled", [False, True])
def test_shared_memory_changes_a_layout(machine, swizzled):
    shape = ("row", 32), ("column", 48)
    layout = MemoryLayout.panels(*shape, width=16, chunk=4) if swizzled else MemoryLayout.rows(*shape, padding=3)

    def body(x, out):
        buffer = dsl.SharedBuffer("tile", DType.float32, layout, slots=2)
        row, column = map(dsl.iota, spread(*shape, planes=1, lanes=machine.lanes, vector=1))
        for slot in dsl.loop(2):
            buffer[slot].store(x.load(slot, row, column))
        dsl.barrier()
        axes = Axis("row", [lane(machine.lanes), register(32 // machine.lanes)]), Axis("column", [register(48)])
        out.store(buffer[0].load(*axes) - 2 * buffer[1].load(*axes), *map(dsl.iota, axes))

    machine.agrees(body, x=numbers(2, 32, 48), out=torch.zeros(32, 48))


@pytest.mark.parametrize("layout", ["along-columns", "down-rows", "no-lanes"])
def test_rows_of_memory_move_as_vectors(host, layout):
    def body(x, out):
        row, column = coordinates(layout, host.lanes)
        out.store(x.load(row, column, bounded=[0, 1]) + 1, row, column, bounded=[0, 1])

    text = host.text(body, x=torch.zeros(2, 2), out=torch.zeros(2, 2))
    assert f"<{host.lanes} x float>" in text
    assert "gather" not in text and "scatter" not in text


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["along-columns", "down-rows", "no-lanes"])
def test_clamped_indices_hold_whether_or_not_they_are_consecutive(machine, layout):
    def body(x, out):
        row, column = coordinates(layout, machine.lanes)
        clamped = dsl.minimum(column, 20)
        out.atomic_add(x.load(row, clamped) + column, row, clamped, bounded=[0])

    machine.agrees(body, x=numbers(32, 21), out=numbers(30, 21))


def test_loops_prefetch_the_next_page_without_reading_past_the_table(host):
    def body(x, table, out):
        row, column = coordinates("along-columns", host.lanes)
        for turn in dsl.loop(0, table.size(0), 2):
            out.store(x.load(table.load(table.load(turn)), row, column), turn, row, column)

    # An entry past the end would send the second look-up far outside the table.
    table = torch.tensor([2, 0, 3, 1, 2**31 - 1], dtype=torch.int32)[:4]
    tensors = {"x": numbers(4, 32, 48), "table": table, "out": torch.zeros(4, 32, 48)}
    assert "prefetch" in host.text(body, **tensors)
    host.agrees(body, **tensors)
