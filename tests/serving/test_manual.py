"""The code in the manual's page on serving runs, and so do the benchmarks that it names."""

import re
from pathlib import Path

import pytest
import torch

from attnkit.cli.bench import serving
from attnkit.cli.bench.report import OURS
from attnkit.cli.bench.settings import Settings
from attnkit.testing import assert_accurate

from .batches import on, unpack


@on("interpret-cpu")
def test_the_manual_appends_and_attends(family):
    page, names = Path(__file__).parents[2] / "docs" / "serving.md", {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    for out, *tensors in zip(*(unpack(names[name], [20, 3]) for name in ("out", "q", "k", "v")), strict=True):
        assert_accurate(out, names["attend"], *tensors)


@pytest.mark.slow
@on("interpret-cpu")
@pytest.mark.parametrize(("suite", "count"), [(serving.decode, 4), (serving.prefill, 2)], ids=["decode", "prefill"])
def test_each_benchmark_row_is_checked_and_has_a_peer(family, suite, count):
    rows = list(suite(Settings(torch.device("cpu"), tiny=True)))
    assert [row.problems for row in rows] == [{}] * count
    assert all(OURS in row.figures and row.ratios for row in rows)
