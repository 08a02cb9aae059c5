"""The manual's recipes, against their formulas in float64."""

import math

import pytest
import torch

from tests.test_manual import blocks, run


def dense(q, k, v, visible):
    weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -1e9).softmax(-1) * visible
    return weights @ v, weights


def formula(q, k, v, gates):
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    k_blocks, v_blocks = (torch.stack([part.mean(2) for part in x.split(64, 2)], 2) for x in (k, v))
    block = j[: k_blocks.shape[2]]
    coarse, weights = dense(q, k_blocks, v_blocks, (block + 1) * 64 <= i + 1)
    forced = (block == 0) | (block == i // 64) | (block == i // 64 - 1)
    importance = weights.sum(1, keepdim=True).masked_fill(forced, math.inf).masked_fill(block > i // 64, -math.inf)
    chosen = torch.zeros_like(importance, dtype=torch.bool).scatter(-1, importance.topk(16).indices, True)
    fine, near = (dense(q, k, v, (j <= i) & each)[0] for each in (chosen[..., j // 64], i - j < 512))
    return gates[0] * coarse + gates[1] * fine + gates[2] * near


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*compares q_idx")
def test_the_page_runs_and_native_sparse_attention_matches_its_formula():
    (source,) = (each for each in blocks("selection.md") if "def native_" in each)
    assert sum(map(bool, source.splitlines())) <= 15
    recipe = run("selection.md")["native_sparse_attention"]
    compiled = torch.compile(recipe, fullgraph=True, backend="aot_eager")
    shapes, generator = [(1, 4, 1400, 16), (1, 1, 1400, 16), (1, 1, 1400, 16), (3, 1, 4, 1400, 1)], torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]
    outs = [each(*tensors) for each in (formula, recipe, compiled)]
    exact, *results = [(out, *torch.autograd.grad(out.square().sum(), tensors)) for out in outs]
    torch.testing.assert_close(results, [exact, exact], rtol=1e-9, atol=1e-9)
