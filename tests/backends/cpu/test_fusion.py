import random

import pytest
import torch

from attnkit import dsl
from attnkit.backends.cpu import print_kernel
from attnkit.backends.cpu.plan import Plan
from attnkit.backends.cpu.rewrite import rewrite
from attnkit.backends.cpu.schedule import schedule
from attnkit.layout import Axis, MemoryLayout, lane, register
from attnkit.targets import DType


def random_program(seed, lanes):
    """Reads, writes, reductions, loops and branches in any order. Small integers keep the arithmetic exact."""

    def body(x, out):
        chance = random.Random(seed)
        rows = Axis("row", chance.choice([[lane(lanes), register(2)], [lane(lanes)], [register(3)]]))
        columns, inner = Axis("column", [register(chance.choice([5, 16]))]), Axis("inner", [register(2)])
        row, column = dsl.iota(rows), dsl.iota(columns)
        shapes = [(rows, columns), (rows, columns), (rows,), (columns,), ()]
        variables = [dsl.Variable.of("v", x.load(*map(dsl.iota, s), *[0] * (2 - len(s)))) for s in shapes]

        def fitted(tile, axes):
            for axis in [axis for axis in tile.axes if axis not in axes]:
                tile = chance.choice([dsl.reduce_sum, dsl.reduce_max])(tile, axis)
            return tile & 63

        def block(values, length, depth):
            for _ in range(length):
                a, b, variable = chance.choice(values[-4:]), chance.choice(values), chance.choice(variables)
                match chance.randrange(11 if depth < 2 else 9):
                    case 0 | 1:
                        values.append(variable.get())
                    case 2 | 3:
                        values.append(chance.choice([a + b, a - b, a ^ b, dsl.where(a < b, a, b + 1)]))
                    case 4 | 5:
                        variable.set(fitted(a, variable.axes))
                    case 6:
                        dsl.barrier()
                        out.store(a, 5, row, column)
                        dsl.barrier()
                    case 7:
                        values.append(out.load(5, row, columns.size - 1 - column))
                    case 8:
                        left = (fitted(a, (rows,)) + dsl.iota(inner)).broadcast(rows, inner)
                        right = x.load(column, dsl.iota(inner))
                        values.append(dsl.product(variables[0], left, right, over=inner).wait())
                    case 9:
                        for index in dsl.loop(2):
                            block([*values, index], 6, depth + 1)
                    case 10:
                        with dsl.when(dsl.any_in_plane(a > b)):
                            block(list(values), 6, depth + 1)

        block([row, column, *(variable.get() for variable in variables)], 30, 0)
        for place, variable in enumerate(variables):
            out.store(variable.get(), place, row, column)

    return body


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_reordering_keeps_the_meaning_of_random_programs(host, seed):
    x, out = torch.randint(0, 64, (32, 16)).int(), torch.zeros(6, 32, 16, dtype=torch.int32)
    host.agrees(random_program(seed, host.lanes), x=x, out=out)


def test_a_softmax_update_takes_two_passes_and_copies_no_variable(host):
    rows, columns = Axis("row", [lane(host.lanes), register(4)]), Axis("column", [register(64)])

    def body(x, out):
        scores = dsl.Variable("scores", DType.float32, rows, columns).get()
        weights = dsl.exp2(scores * x.load(dsl.iota(columns)) - dsl.reduce_max(scores, columns))
        out.store(weights, dsl.iota(columns), dsl.iota(rows))
        out.store(dsl.reduce_sum(weights, columns), 0, dsl.iota(rows))

    nodes = rewrite(host.trace(body, x=torch.zeros(64), out=torch.zeros(64, 64)), host.processor)
    steps = schedule(nodes, Plan(nodes, host.lanes))
    passes = [[node.op for node in step.nodes] for step in steps if step.space == {rows, columns}]
    assert passes == [["reduce"], ["fma", "exp2", "store", "reduce"]]


@pytest.mark.parametrize(("mirrored", "nests"), [(False, 1), (True, 2)])
def test_a_store_shares_the_loop_of_a_load_only_from_the_same_place(host, mirrored, nests):
    rows, columns = Axis("row", [register(6)]), Axis("column", [lane(host.lanes), register(2)])

    def body(out):
        row, column = dsl.iota(rows), dsl.iota(columns)
        out.store(out.load(5 - row if mirrored else row, column) * 2 + 1, row, column)

    out = torch.randn(6, columns.size)
    nodes = rewrite(host.trace(body, out=out), host.processor)
    steps = schedule(nodes, Plan(nodes, host.lanes))
    assert sum(step.space == {rows, columns} for step in steps) == nests
    host.agrees(body, out=out)


def test_variables_that_start_as_copies_stay_independent(host):
    rows = Axis("row", [lane(host.lanes), register(2)])

    def body(x, out):
        carried = dsl.Variable.of("carried", x.load(dsl.iota(rows)))
        for turn in dsl.loop(2):
            copied = dsl.Variable.of("copied", carried.get())
            copied.set(copied.get() + 1)
            before = copied.get()
            first, second = dsl.Variable.of("first", before), dsl.Variable.of("second", before)
            first.set(first.get() * 2)
            second.set(second.get() * 3)
            last = dsl.Variable.of("last", second.get())
            last.set(-last.get())
            for place, tile in enumerate([before, first.get(), second.get(), last.get()]):
                out.store(tile, turn, place, dsl.iota(rows))

    host.agrees(body, x=torch.randn(32), out=torch.zeros(2, 4, 32))


def test_a_buffer_that_changes_no_layout_takes_no_memory(host):
    rows, keys = Axis("row", [register(2)]), Axis("key", [register(256)])
    depth = Axis("depth", [lane(host.lanes), register(4)])

    def body(x, out):
        buffer = dsl.SharedBuffer("keys", DType.float32, MemoryLayout.rows(("key", 256), ("depth", depth.size)))[0]
        buffer.store(x.load(dsl.iota(keys), dsl.iota(depth)))
        dsl.barrier()
        scores, query = dsl.Variable("scores", DType.float32, rows, keys), x.load(dsl.iota(rows), dsl.iota(depth))
        out.store(dsl.product(scores, query, buffer, over=depth, accumulate=False).wait(), *map(dsl.iota, scores.axes))

    tensors = {"x": torch.randint(0, 9, (256, depth.size)).float(), "out": torch.zeros(2, 256)}
    assert print_kernel(host.trace(body, **tensors)).shared_bytes < tensors["x"].nbytes / 2
    host.agrees(body, **tensors)


@pytest.mark.parametrize("summed", ["row", "column"])
@pytest.mark.parametrize("apart", [128, 2048])
def test_a_product_reads_scalars_from_their_pages_and_zeros_past_the_end(host, summed, apart):
    rows, columns = Axis("row", [register(96)]), Axis("column", [register(128)])
    (kept, over), held = (rows, columns)[:: 1 if summed == "column" else -1], Axis("held", [lane(host.lanes)])

    def body(x, table, y, out):
        buffer = dsl.SharedBuffer("x", DType.float32, MemoryLayout.rows(("row", 96), ("column", 128)))[0]
        row, column = dsl.iota(rows), dsl.iota(Axis("column", [lane(host.lanes), register(128 // host.lanes)]))
        for turn in dsl.loop(2):
            buffer.store(x.load(table.load(turn, row // 16), row % 16, column, where=row < 90))
            dsl.barrier()
            total, other = dsl.Variable("total", DType.float32, held, kept), y.load(dsl.iota(held), dsl.iota(over))
            result = dsl.product(total, other, buffer, over=over, accumulate=False).wait()
            place = turn, dsl.iota(kept), dsl.iota(held)
            out.store(out.load(*place) + result, *place)
            dsl.barrier()

    x, y, out = (torch.randint(0, 9, shape).float() for shape in ((12, 16, apart), (16, 128), (2, 128, 16)))
    tensors = {"x": x, "table": torch.randperm(12).int().view(2, 6), "y": y, "out": out}
    assert "inttoptr" in host.text(body, **tensors)
    host.agrees(body, **tensors)
