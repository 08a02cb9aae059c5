"""Where each drop-in puts the diagonal and the window. With q = 0 and one-hot values, the output is the weights."""

import pytest
import torch

from attnkit.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from attnkit.compat.sdpa import scaled_dot_product_attention

LENGTHS = pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 130)])


def revealing(backend, queries, keys):
    """[batch, seq, heads, dim]. Key j has column j % 64."""
    q, k, v = backend.tensors(queries, keys)
    v[:] = torch.eye(64)[torch.arange(keys) % 64]
    return [each.transpose(1, 2) for each in (torch.zeros_like(q), k, v)]


def assert_uniform_over(visible, out, v):
    expected = (visible / visible.sum(-1, keepdim=True).clamp(min=1)) @ v[0, :, 0].float().cpu()
    assert torch.equal(out[0, :, 1].cpu(), expected.bfloat16())


@pytest.mark.slow
@LENGTHS
def test_flash_attentions_causal_mask_ends_at_the_last_key(family, queries, keys):
    q, k, v = revealing(family, queries, keys)
    assert_uniform_over(torch.ones(queries, keys).tril(keys - queries), flash_attn_func(q, k, v, causal=True), v)


@pytest.mark.slow
@LENGTHS
def test_sdpas_causal_mask_starts_at_the_first_key(family, queries, keys):
    q, k, v = revealing(family, queries, keys)
    out = scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
    assert_uniform_over(torch.ones(queries, keys).tril(), out.transpose(1, 2), v)


@pytest.mark.slow
def test_a_window_of_four_to_the_left_holds_five_keys_in_prefill_and_decoding(family):
    (q, k, v), visible = revealing(family, 20, 20), torch.ones(20, 20).tril().triu(-4)
    assert_uniform_over(visible, flash_attn_func(q, k, v, window_size=(4, 0)), v)
    assert_uniform_over(visible[-1:], flash_attn_with_kvcache(q[:, -1:], k, v, window_size=(4, 0)), v)
