"""The Python blocks of these pages run, in order."""

import re
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize(
    ("page", "defines"),
    [
        ("README.md", "program"),
        ("docs/components.md", "stage"),
        ("docs/gemm.md", "y"),
        ("docs/multi-token-attention.md", "weights"),
        ("docs/tutorial.md", "program"),
        ("docs/variants.md", "Retention"),
    ],
)
def test_a_page_runs(page, defines, clang, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "manual"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert defines in names
