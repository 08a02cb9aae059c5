"""The examples in the manual's page on testing run."""

import re
from pathlib import Path

import pytest
import torch


@pytest.mark.slow
def test_the_examples_run_in_order():
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text(encoding="utf-8")
    torch.manual_seed(0)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["exact_out"].dtype is torch.float64
