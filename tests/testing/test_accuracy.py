"""The accuracy rule passes what is right, and fails what is wrong."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit as ak
from attnkit.components import Alibi, Causal, SlidingWindow
from attnkit.testing import assert_accurate, assert_accurate_gradients, reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
CAUSAL = ak.Blueprint(mask=Causal())


def tensors(dtype, length=200):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 2, length, 64, generator=generator).to(dtype).requires_grad_() for _ in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pytorchs_fused_attention_obeys_the_rule(dtype):
    q, k, v = tensors(dtype)
    out = scaled_dot_product_attention(q, k, v, is_causal=True)
    error, allowed = assert_accurate(out, CAUSAL, q, k, v)
    assert 0 < error <= allowed < max(50 * torch.finfo(dtype).eps, 1e-10 * (dtype is torch.float64))
    assert assert_accurate_gradients(out, CAUSAL, q, k, v).keys() == {"q", "k", "v"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_window_that_is_one_key_short_fails(dtype):
    q, k, v = tensors(dtype)
    out, _ = reference(ak.Blueprint(mask=SlidingWindow(127)), q, k, v, dtype=dtype)
    for check in (assert_accurate, assert_accurate_gradients):
        with pytest.raises(AssertionError, match="break the rule"):
            check(out, ak.Blueprint(mask=SlidingWindow(128)), q, k, v)


@pytest.mark.parametrize(("dtype", "coarser"), [(torch.float32, torch.float16), (torch.float64, torch.float32)])
def test_a_result_of_lower_precision_fails(dtype, coarser):
    q, k, v = tensors(dtype)
    with pytest.raises(AssertionError, match="break the rule"):
        assert_accurate(reference(CAUSAL, q, k, v)[0].to(coarser).to(dtype), CAUSAL, q, k, v)


def test_nan_must_be_where_the_reference_has_it():
    q, k, v = (each.detach() for each in tensors(torch.float32, 16))
    clean, _ = reference(CAUSAL, q, k, v, dtype=torch.float32)
    spoilt = clean.clone()
    spoilt[0, 1, 3] = math.nan
    with pytest.raises(AssertionError, match=r"out at \[0, 1, 3, 0\] is nan"):
        assert_accurate(spoilt, CAUSAL, q, k, v)
    q[0, 1, 3, 0] = math.nan
    assert_accurate(spoilt, CAUSAL, q, k, v)
    with pytest.raises(AssertionError, match="but nan in float64"):
        assert_accurate(clean, CAUSAL, q, k, v)


def test_nan_on_both_sides_fails_when_the_inputs_are_finite():
    q, k, v = tensors(torch.float32, 16)
    blueprint = ak.Blueprint(score=lambda score, b, h, q_idx, kv_idx: score.log())
    with pytest.raises(AssertionError, match="from finite inputs"):
        assert_accurate(torch.full_like(q, math.nan), blueprint, q, k, v)


def test_a_wrong_lse_or_shape_fails():
    q, k, v = tensors(torch.bfloat16)
    out, lse = reference(CAUSAL, q, k, v, dtype=torch.bfloat16)
    assert_accurate(out, CAUSAL, q, k, v, lse=lse)
    with pytest.raises(AssertionError, match="lse at"):
        assert_accurate(out, CAUSAL, q, k, v, lse=lse + 0.05)
    with pytest.raises(AssertionError, match="shape"):
        assert_accurate(out[:, :1], CAUSAL, q, k, v)


@pytest.mark.parametrize("share", [0.0, 0.8])
def test_a_missing_or_short_gradient_of_an_input_fails(share):
    q, k, v = tensors(torch.bfloat16)
    blueprint, slopes = ak.Blueprint(score=Alibi(), mask=Causal()), torch.tensor([0.01, 0.1], requires_grad=True)
    leaking = slopes * share + slopes.detach() * (1 - share)
    out, _ = reference(blueprint, q, k, v, inputs={"slopes": leaking}, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match=r"gradient of inputs\['slopes'\]"):
        assert_accurate_gradients(out, blueprint, q, k, v, inputs={"slopes": slopes})
