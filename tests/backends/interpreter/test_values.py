import numpy as np
import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput, LaunchError
from attnkit.layout import Axis, lane, plane, register
from attnkit.runtime.interpreter import executor
from attnkit.targets import DType, get_target
from tests.dsl.harness import TARGET, along, declare, run, traced

ROWS = Axis("row", [lane(4), register(2)])
COLUMNS = Axis("column", [register(2), lane(4, 4), plane(2), register(3)])


def test_the_executor_is_one_hashable_object_for_each_target():
    assert len({executor(get_target(name)) for name in ("gfx942", "sm_90", "gfx942")}) == 2
    assert executor(TARGET).processors() == 3


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_strided_tensors_are_copied_exactly_and_edges_are_left_alone(dtype):
    source = (torch.randn(40, 14) * 20).to(dtype)[:, ::2].t()
    target = torch.ones(8, 48, dtype=dtype)
    with dsl.kernel("copy", TARGET, 2) as kernel:
        at = dsl.iota(ROWS), dsl.iota(COLUMNS)
        declare("target", target, True).store(declare("source", source).load(*at, bounded=(0, 1)), *at, where=at[0] < 7)
    run(kernel, source=source, target=target)
    assert torch.equal(target[:7, :40], source)
    assert not target[:7, 40:].any() and target[7].all()


def test_operands_broadcast_by_axis_name():
    x, out = torch.randn(8, 48), torch.empty(8, 48)
    with dsl.kernel("broadcast", TARGET, 2) as kernel:
        i, j = dsl.iota(ROWS), dsl.iota(COLUMNS)
        declare("out", out, True).store(declare("x", x).load(i, j).broadcast(COLUMNS, ROWS) + i - 2 * j, i, j)
    run(kernel, x=x, out=out)
    assert torch.equal(out, x + torch.arange(8)[:, None] - 2 * torch.arange(48))


def test_reductions_follow_the_digits_of_their_axis():
    x = torch.randint(-99, 99, (8, 48), dtype=torch.int32)
    partial, whole = torch.empty(8, 8, dtype=torch.int32), torch.empty(2, 8, dtype=torch.int32)
    with dsl.kernel("reduce", TARGET, 2) as kernel:
        i = dsl.iota(ROWS)
        tile = declare("x", x).load(i, dsl.iota(COLUMNS))
        sums = dsl.reduce_sum(tile, COLUMNS, partial=True)
        declare("partial", partial, True).store(sums, i, dsl.iota(sums.axes[1]))
        declare("whole", whole, True).store(dsl.reduce_sum(sums, "column"), 0, i)
        declare("whole", whole, True).store(dsl.reduce_max(tile, COLUMNS), 1, i)
    run(kernel, x=x, partial=partial, whole=whole)
    assert partial.tolist() == x.view(8, 3, 8, 2).sum((1, 3)).tolist()
    assert whole.tolist() == [x.sum(1).tolist(), x.amax(1).tolist()]


def test_running_sums_are_exclusive():
    before, after = traced(
        lambda x: [dsl.running_sum(x, "i"), dsl.running_sum(x, "i", reverse=True)], torch.tensor([1.0, 2, 4, 8])
    )
    assert (before.tolist(), after.tolist()) == ([0, 1, 3, 7], [14, 12, 8, 0])


def test_loops_branches_and_cubes_run_as_traced():
    out = torch.zeros(3, dtype=torch.int32)
    with dsl.kernel("control", TARGET, 1) as kernel:
        total = dsl.Variable.of("total", dsl.cube_count() * 100)
        for step in dsl.loop(dsl.cube_index(), dsl.scalar("stop", DType.int32), 2):
            with dsl.when(step != 4):
                total.set(total.get() + step)
        declare("out", out, True).store(total.get(), dsl.cube_index())
    run(kernel, cubes=3, scalars={"stop": 7}, out=out)
    assert out.tolist() == [308, 309, 308]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomic_additions_to_one_place_all_count(dtype):
    out = torch.ones(3, dtype=dtype)
    with dsl.kernel("histogram", TARGET, 1) as kernel:
        declare("out", out, True).atomic_add(1.0, dsl.iota(along("i", 8)) % 3)
    run(kernel, cubes=2, out=out)
    assert out.tolist() == [7, 7, 5]


def test_products_keep_float64():
    a, b, out = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 5), (5, 4), (4, 3)))
    m, n, k = along("m", 3), along("n", 4), along("k", 5)
    with dsl.kernel("product", TARGET, 1) as kernel:
        total = dsl.Variable("total", DType.float64, n, m)
        operands = declare("a", a).load(dsl.iota(m), dsl.iota(k)), declare("b", b).load(dsl.iota(k), dsl.iota(n))
        dsl.product(total, *operands, over=k, accumulate=False)
        declare("out", out, True).store(dsl.product(total, *operands, over=k).wait(), dsl.iota(n), dsl.iota(m))
    run(kernel, a=a, b=b, out=out)
    np.testing.assert_allclose(out, 2 * (a @ b).t(), atol=1e-14)


def test_an_unset_variable_holds_nan():
    assert traced(lambda x: x + dsl.Variable("unset", DType.float32).get(), torch.ones(2)).isnan().all()


@pytest.mark.parametrize("shift", [-1, 1])
def test_an_access_out_of_range_names_its_line(shift):
    with pytest.raises(LaunchError, match=r"test_values.py:\d+, .*dimension 0 of 'table'"):
        traced(lambda i, table: table.load(i + shift), torch.arange(4), table=torch.ones(4))


def test_an_empty_tensor_is_never_touched():
    assert not traced(lambda i, table: table.load(i, bounded=[0]), torch.arange(4), table=torch.ones(0)).any()


def test_a_failed_check_is_the_callers_error():
    with pytest.raises(InvalidInput, match="too large"):
        traced(lambda x: dsl.check(x < 3, "too large") or x, torch.arange(4))


@pytest.mark.parametrize(
    ("promise", "tensor"),
    [
        ({"shape": [5]}, torch.ones(4)),
        ({"shape": [4], "unit_stride": True}, torch.ones(8)[::2]),
        ({"shape": [4], "alignment": 4}, torch.ones(5)[1:]),
    ],
)
def test_a_broken_promise_about_a_tensor_is_refused(promise, tensor):
    with dsl.kernel("promise", TARGET, 1) as kernel:
        dsl.Tensor("x", DType.float32, writable=True, **promise).store(0, 0)
    with pytest.raises(LaunchError, match="'x' is declared"):
        run(kernel, x=tensor)
