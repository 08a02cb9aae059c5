import json

import pytest

from attnkit import dsl
from attnkit.cli import static_report
from attnkit.layout import Axis, MemoryLayout, lane, register
from attnkit.targets import DType, get_target

pytestmark = pytest.mark.usefixtures("clang")


def test_check_counts_the_loop_in_comparable_units_at_head_size_128(attnkit):
    (kernel,) = json.loads(attnkit("check llama --target gfx942 --json").output)["targets"]["gfx942"]["kernels"]
    assert (kernel["loop"]["per"], kernel["loop"]["matrix"]) == ("32 queries x 64 keys", 64)
    assert kernel["occupancy"] >= 1 and kernel["registers"] > 64 and kernel["shared_bytes"] > 0


def test_check_prints_counts_for_any_head_size(attnkit):
    output = attnkit("check llama --target gfx942 --head-dim 16").output.partition("static counts of attnkit_forward")[
        2
    ]
    assert all(text in output for text in ("waves a SIMD", "matrix", "per iteration", "bank conflicts"))


@pytest.mark.parametrize(("padding", "text"), [(0, "32-way: 4-byte read of column, outside the loop"), (1, "none")])
def test_reading_down_a_column_conflicts_unless_rows_are_padded(padding, text):
    rows, columns = Axis("rows", [lane(64)]), Axis("columns", [register(1)])
    with dsl.kernel("example", get_target("gfx942"), 1) as kernel:
        memory = dsl.SharedBuffer(
            "column", DType.float32, MemoryLayout.rows(("rows", 64), ("columns", 1), 31 + padding)
        )
        result = dsl.Tensor("result", DType.float32, [64, 1], writable=True)
        result.store(memory[0].load(rows, columns), dsl.iota(rows), dsl.iota(columns))
    assert dict(static_report.static_rows(static_report._entry(kernel, False)))["bank conflicts"] == text
