import pytest
import torch

from attnkit import dsl
from attnkit.backends.cpu.products import block_shape
from attnkit.layout import Axis, MemoryLayout, lane, register
from attnkit.targets import DType

LAYOUTS = {
    "lanes-along-m": lambda lanes: ([lane(lanes), register(5)], [register(13)], [register(7)]),
    "lanes-along-n": lambda lanes: ([register(3)], [lane(lanes), register(2)], [register(8)]),
    "lanes-along-k": lambda lanes: ([register(3)], [register(21)], [lane(lanes), register(2)]),
    "one-row": lambda lanes: ([], [register(16)], [lane(lanes)]),
    "lanes-along-m-and-k": lambda lanes: ([lane(2), register(3)], [register(5)], [lane(lanes // 2, 2), register(3)]),
    "no-lanes": lambda lanes: ([register(3)], [register(5)], [register(6)]),
}


def multiplies(machine, layout, dtype, shared):
    m, n, k = (Axis(name, digits) for name, digits in zip("mnk", LAYOUTS[layout](machine.lanes), strict=True))
    wide = DType.float64 if dtype is torch.float64 else DType.float32

    def body(a, b, out):
        left, right = a.load(dsl.iota(m), dsl.iota(k)), b.load(dsl.iota(n), dsl.iota(k), bounded=[0, 1])
        if shared:
            buffer = dsl.SharedBuffer("b", right.dtype, MemoryLayout.rows(("n", n.size), ("k", k.size)), slots=2)[1]
            buffer.store(right)
            dsl.barrier()
            right = buffer
        total = dsl.Variable("total", wide, m, n)
        dsl.product(total, left, right, over=k, accumulate=False).wait()
        result = dsl.product(total, a.load(dsl.iota(m) + 1, dsl.iota(k)), right, over=k).wait()
        out.store(result, dsl.iota(m), dsl.iota(n))

    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((m.size + 1, k.size), (n.size - 1, k.size - 1)))
    machine.agrees(body, a=a, b=b, out=torch.zeros(m.size, n.size))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True], ids=["tile", "shared"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_hold_in_any_layout(machine, layout, shared):
    multiplies(machine, layout, torch.float32, shared)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["lanes-along-m", "lanes-along-k"])
def test_products_accumulate_in_the_type_of_the_result(host, layout, dtype):
    multiplies(host, layout, dtype, shared=layout == "lanes-along-m")


@pytest.mark.parametrize(("registers", "accumulators"), [(16, 12), (32, 24)])
def test_blocks_fill_the_registers_without_spilling(registers, accumulators):
    rows, columns = block_shape(64, 4, registers, whole_vectors=False)
    assert rows * columns >= accumulators
    assert rows * columns + min(rows, columns) + 1 <= registers
