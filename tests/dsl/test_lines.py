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
