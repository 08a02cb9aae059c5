"""A kernel is never stale, and never built twice."""

import subprocess
import sys

import pytest
import torch

from attnkit.compat.flash_attn import flash_attn_varlen_func
from attnkit.ops.plan import launches as plan

SCRIPT = """
import contextlib, torch, attnkit as ak

attend = ak.Attention(score=lambda score, b, h, q_idx, kv_idx: score * FACTOR)
q, k, v = torch.randn(3, 1, 2, 16, 16, generator=torch.Generator().manual_seed(0))
for mode in (contextlib.nullcontext(), ak.simulate("gfx942")):
    with mode:
        torch.testing.assert_close(attend(q, k, v), (q @ k.mT * FACTOR / 4).softmax(-1) @ v)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("clang")
def test_a_constant_that_differs_in_a_new_process_misses_the_disk_cache():
    exec(compile(SCRIPT, "<string>", "exec"), {"FACTOR": 3, "__name__": "__main__"})
    command = [sys.executable, "-c", f"FACTOR = 5{SCRIPT}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_new_longest_lengths_build_no_kernel(family, monkeypatch):
    def attend(length, longest):
        q, k, v = (each[0].transpose(0, 1) for each in family.tensors(length))
        offsets = torch.tensor([0, length], dtype=torch.int32, device=family.device)
        return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True)

    attend(99, 99)
    monkeypatch.setattr(plan.Runnable, "__init__", lambda *_: pytest.fail("a kernel was built"))
    for length in range(100, 120, 3):
        assert attend(length, torch.tensor(length) if length % 2 else length).isfinite().all()
