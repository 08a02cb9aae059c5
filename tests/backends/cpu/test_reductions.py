import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput
from attnkit.layout import Axis, lane, register

LAYOUTS = {
    "lanes-along-rows": lambda lanes: ([lane(lanes), register(2)], [register(12)]),
    "lanes-along-both": lambda lanes: ([register(3), lane(2)], [register(2), lane(lanes // 2, 2), register(3)]),
    "one-register": lambda lanes: ([], [lane(lanes)]),
    "no-lanes": lambda lanes: ([register(3)], [register(32)]),
}


def axes(layout, lanes):
    return [Axis(name, digits) for name, digits in zip(("row", "column"), LAYOUTS[layout](lanes), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_fold_either_axis_at_once_or_in_two_steps(machine, layout):
    rows, columns = axes(layout, machine.lanes)

    def body(x, out):
        tile = x.load(dsl.iota(rows), dsl.iota(columns))
        for place, reduce in enumerate((dsl.reduce_sum, dsl.reduce_max, dsl.reduce_min)):
            out.store(reduce(tile, rows), place, 0, dsl.iota(columns))
            out.store(reduce(reduce(tile, columns, partial=True), "column"), place, 1, dsl.iota(rows))
            out.store(reduce(reduce(tile.to("int32") - 99, columns), rows), place, 2, 0)

    machine.agrees(body, x=torch.randint(-50, 50, (rows.size, columns.size)).float(), out=torch.zeros(3, 3, 48))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_running_sums_follow_coordinates(machine, layout):
    rows, columns = axes(layout, machine.lanes)

    def body(x, out):
        index = dsl.iota(rows), dsl.iota(columns)
        for place, (axis, reverse) in enumerate([(columns, False), (columns, True), (rows, False)]):
            out.store(dsl.running_sum(x.load(*index), axis, reverse=reverse), place, *index)

    x = torch.randint(-50, 50, (rows.size, columns.size)).float()
    machine.agrees(body, x=x, out=torch.zeros(3, *x.shape))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_sees_every_element(machine, layout):
    rows, columns = axes(layout, machine.lanes)
    count = rows.size * columns.size

    def body(out):
        with dsl.when(dsl.any_in_plane(dsl.iota(rows) * columns.size + dsl.iota(columns) == dsl.cube_index())):
            out.store(1, dsl.cube_index())

    out = torch.zeros(count + 3)
    machine.run(body, count + 3, out=out)
    assert out.tolist() == [1] * count + [0] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_check_fails_only_where_all_its_alternatives_do(host, layout):
    rows, columns = axes(layout, host.lanes)

    def body(x, hidden):
        row, column = dsl.iota(rows), dsl.iota(columns)
        dsl.check((x.load(column) >= 0) | (hidden.load(row, column) > 0), "negative and visible")

    x, hidden = torch.ones(columns.size), torch.zeros(rows.size, columns.size)
    x[2], hidden[:, 2] = -1, 1
    host.run(body, x=x, hidden=hidden)
    hidden[-1, 2] = 0
    with pytest.raises(InvalidInput, match="negative and visible"):
        host.run(body, x=x, hidden=hidden)
