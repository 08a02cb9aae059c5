import json
from types import SimpleNamespace

import pytest

from attnkit import dsl
from attnkit.cli import static_report
from attnkit.components.kernels.common.passes import KernelPass, Product, Role
from attnkit.dsl import ir
from attnkit.layout import Axis, MemoryLayout, lane, plane, register
from attnkit.targets import DType, get_target
from attnkit.traits import Signature

pytestmark = pytest.mark.usefixtures("clang")


@pytest.mark.slow
def test_check_models_each_kernel_and_pass(attnkit):
    report = json.loads(attnkit("check llama --target gfx942 --json").output)["targets"]["gfx942"]
    (kernel,), step = report["kernels"], report["stage"]
    model = kernel["model"]
    assert kernel["loop"]["matrix"] * model["waves"] * 32 * 32 * 8 == step["queries"] * step["keys"] * 256
    assert (model["global_bytes"], model["atomic_bytes"]) == (step["keys"] * 256 * 2, 0)
    assert model["useful"] > 0.6 and [model["busy"], report["useful"]["forward"]] == pytest.approx(
        [model["useful"]] * 2
    )
    assert kernel["occupancy"] >= 1 and kernel["registers"] > 64 and kernel["shared_bytes"] > 0


@pytest.mark.slow
def test_check_prints_the_model_for_any_head_size_and_no_rate(attnkit):
    output = attnkit("check llama --target gfx1100 --head-dim 16").output.partition("counts of attnkit_forward")[2]
    assert all(text in output for text in ("waves a SIMD", "% useful", "limited by", "atomic bytes", "bank conflicts"))
    assert "FLOP" not in output


def test_a_product_that_an_earlier_kernel_formed_is_of_no_use(monkeypatch):
    monkeypatch.setattr(static_report, "kernel_report", lambda busy: {"model": {"useful": busy}})
    again = Product("scores", "query", "key"), Product("d_weights", "gradient", "value")
    keys = Product("d_key", "d_scores", "query"), Product("d_value", "weights", "gradient")
    passes = [
        KernelPass(Role.ATTEND, 0.4, products=(*again, *keys)),
        KernelPass(Role.ATTEND, 0.6, products=(*again, Product("d_query", "d_scores", "key"))),
    ]
    report = static_report.PassReport.of(passes, Signature(dtype=DType.bfloat16, head_dim=64, value_dim=64))
    assert [each["model"]["useful"] for each in report.kernels] == pytest.approx([0.4, 0.2])
    assert report.useful == pytest.approx(5 / (4 / 0.4 + 3 / 0.6))


@pytest.mark.parametrize(
    ("instruction", "owners", "share"), [("32x32x16", 4, 1), ("32x32x16", 1, 1 / 4), ("32x32x8", 2, 1 / 4)]
)
def test_products_that_waves_repeat_or_form_slowly_are_partly_of_no_use(instruction, owners, share):
    target = get_target("gfx950")
    chosen = next(each for each in target.instructions if each.name == instruction)
    m, n, k = Axis("m", chosen.c_m), Axis("n", [*chosen.c_n, plane(owners)]), Axis("k", chosen.k)
    node = SimpleNamespace(op="product", attrs={"product": ir.Product(m, n, k, (None, None), chosen, True)}, body=[])
    assert static_report._economy(SimpleNamespace(target=target, planes=4, body=[node])) == share


@pytest.mark.parametrize(("padding", "text"), [(0, "32-way: 4-byte read of column, outside the loop"), (1, "none")])
def test_reading_down_a_column_conflicts_unless_rows_are_padded(padding, text):
    rows, columns = Axis("rows", [lane(64)]), Axis("columns", [register(1)])
    with dsl.kernel("example", get_target("gfx942"), 1) as kernel:
        memory = dsl.SharedBuffer(
            "column", DType.float32, MemoryLayout.rows(("rows", 64), ("columns", 1), 31 + padding)
        )
        result = dsl.Tensor("result", DType.float32, [64, 1], writable=True)
        result.store(memory[0].load(rows, columns), dsl.iota(rows), dsl.iota(columns))
    assert dict(static_report.static_rows(static_report.kernel_report(kernel)))["bank conflicts"] == text
