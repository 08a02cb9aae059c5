"""A tile's columns and diagonals, on simulated lanes."""

import pytest
import torch

from attnkit import dsl
from attnkit.dsl.lines import Lines
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import get_target
from attnkit.testing.launcher import Launcher, declared

# NVIDIA's layout runs on the simulated chip that has as many lanes.
LAYOUTS = {
    "wgmma": ("gfx1201", [lane(8, 4), register(2), plane(2)], [register(2), lane(4), register(6)]),
    "rows apart": ("gfx1201", [lane(8, 4), plane(2), register(2)], [register(2), lane(4), register(8)]),
    "16-wide MFMA": ("gfx942", [lane(16), register(3), plane(2)], [register(4), lane(4, 16), register(2)]),
    "32-wide MFMA": ("gfx942", [lane(32), plane(2)], [register(4), lane(2, 32), register(4)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_line_is_expanded_and_summed(clang, layout, diagonal):
    name, *digits = LAYOUTS[layout]
    launcher, (rows, columns) = Launcher.of(get_target(name), compiled=True), map(Axis, ("row", "column"), digits)
    lines, shape = Lines(rows, columns, diagonal), (rows.size, columns.size)
    table, terms = torch.randn(rows.size + columns.size), torch.randint(9, shape).float()
    tensors = {"table": table, "terms": terms, "tile": torch.zeros(shape), "sums": torch.zeros_like(table)}
    with dsl.kernel("lines", launcher.target, 2) as kernel:
        given = {name: declared(name, tensor, writable=name in ("tile", "sums")) for name, tensor in tensors.items()}
        at = dsl.iota(rows), dsl.iota(columns)
        with dsl.hoisting(rows, columns):
            tile = given["table"].load(dsl.maximum(lines.number(*at), dsl.cube_index()))
        given["tile"].store(tile, *at)
        sums, line = lines.sums(given["terms"].load(*at))
        element = lines.element(line)
        given["sums"].atomic_add(sums, lines.number(element.get(rows), element[columns]))
    assert any(node.op == "expand" for node in kernel.body)
    launcher.run([kernel], tensors)
    numbers = lines.number(torch.arange(rows.size)[:, None], torch.arange(columns.size)).expand(shape)
    assert torch.equal(tensors["tile"], table[numbers])
    assert torch.equal(tensors["sums"], torch.zeros_like(table).index_add(0, numbers.flatten(), terms.flatten()))


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("width", [16, 32])
def test_each_square_has_diagonals_of_its_own(clang, width):
    launcher = Launcher.of(get_target("gfx1201"), compiled=True)
    rows, columns = Axis("row", LAYOUTS["wgmma"][1]), Axis("column", [register(2), lane(4), register(8)])
    table, terms = torch.randn(256), torch.randint(9, (32, 64)).float()
    tensors = {"table": table, "terms": terms, "tile": torch.zeros(32, 64), "sums": torch.zeros_like(table)}

    def offset(row, column):
        return (row // width - column // width + 3) * 2 * width + row % width - column % width + width

    with dsl.kernel("lines", launcher.target, 2) as kernel:
        given = {name: declared(name, tensor, writable=name in ("tile", "sums")) for name, tensor in tensors.items()}
        at = dsl.iota(rows), dsl.iota(columns)
        with dsl.hoisting(rows, columns):
            tile = given["table"].load(offset(*at) % 256)
        given["tile"].store(tile, *at)
        lines = Lines(rows, columns, True, width)
        sums, line = lines.sums(given["terms"].load(*at))
        element = lines.element(line)
        given["sums"].atomic_add(sums, offset(element[rows], element[columns]) % 256)
    assert [node.attrs["lines"] for node in kernel.body if node.op == "expand"] == [lines]
    launcher.run([kernel], tensors)
    numbers = offset(torch.arange(32)[:, None], torch.arange(64)) % 256
    assert torch.equal(tensors["tile"], table[numbers])
    assert torch.equal(tensors["sums"], torch.zeros_like(table).index_add(0, numbers.flatten(), terms.flatten()))


@pytest.mark.slow
def test_a_columns_condition_is_expanded_by_a_vote(clang):
    launcher, (_, *digits) = Launcher.of(get_target("gfx1201"), compiled=True), LAYOUTS["wgmma"]
    rows, columns = map(Axis, ("row", "column"), digits)
    signs, terms = torch.randn(columns.size), torch.randint(9, (rows.size, columns.size)).float()
    tensors = {"signs": signs, "terms": terms, "sums": torch.zeros(rows.size)}
    with dsl.kernel("lines", launcher.target, 2) as kernel:
        given = {name: declared(name, tensor, writable=name == "sums") for name, tensor in tensors.items()}
        at = dsl.iota(rows), dsl.iota(columns)
        with dsl.hoisting(rows, columns):
            kept = dsl.where(given["signs"].load(at[1]) > 0, given["terms"].load(*at), -0.0)
        given["sums"].store(dsl.reduce_sum(kept, columns), at[0])
    assert [node.dtype.name for node in kernel.body if node.op == "expand"] == ["bool"]
    launcher.run([kernel], tensors)
    assert torch.equal(tensors["sums"], terms @ (signs > 0).float())
