"""Rows that see nothing, or nothing but extreme scores, in the backward pass too."""

import math

import pytest
import torch

from attnkit.components import Bias, Causal, Softcap, Softmax, TensorMask


def gradients_of(out, *tensors):
    return torch.autograd.grad(out, tensors, torch.ones_like(out))


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True], ids=["rows hidden", "causal with padded keys"])
def test_a_fully_masked_row_has_no_output_and_no_gradient(family, padded):
    (q, k, v), index = family.tensors(8), torch.arange(8, device=family.device)
    mask = (index <= index[:, None]) & (index >= 3) if padded else (index[:, None] < 4).expand(8, 8)
    out, lse = family.train(q, k, v, mask=TensorMask(), inputs={"mask": mask})
    gradients, empty = gradients_of(out, q, k, v), ~mask.any(1)
    assert empty.sum() == (3 if padded else 4) and lse[:, :, empty].isneginf().all()
    assert not out[:, :, empty].any() and not gradients[0][:, :, empty].any()
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.slow
def test_scores_that_a_bias_swallows_or_a_cap_saturates_still_train(family):
    q, k, v = family.tensors(65)
    q[:, :, :3], k[:, :, ::2], k[:, :, 1::2] = 32, 32, -32
    bias = q.new_zeros(65, 65)
    bias[3], bias[7] = torch.finfo(q.dtype).min, -math.inf
    out, _ = family.train(q, k, v, score=[Softcap(50.0), Bias()], inputs={"bias": bias})
    torch.testing.assert_close(out[:, :, 3], v.double().mean(2).to(v.dtype))
    assert all(each.isfinite().all() for each in gradients_of(out, q, k, v, bias))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 1}, {"keys": 0}], ids=str)
def test_a_dimension_of_size_zero_gives_zero_gradients(family, sizes):
    tensors = family.tensors(9, **sizes)
    out, _ = family.train(*tensors, mask=Causal())
    for tensor, gradient in zip(tensors, gradients_of(out, *tensors), strict=True):
        assert gradient.shape == tensor.shape and not gradient.any()


def test_huge_scores_of_a_single_query_give_finite_gradients(quick):
    q, k, v = quick.tensors(1, 150, heads=16)
    tensors = [each.requires_grad_() for each in (q * 1e15, k * 1e15, v)]
    out = quick.attention(mask=Causal())(*tensors)
    assert all(each.isfinite().all() for each in (out, *gradients_of(out, *tensors)))


def test_the_lse_of_an_empty_row_trains_the_sink_of_a_derived_state(quick):
    class Derived(Softmax):
        """The reference has no formula for it, and runs its methods."""

    tensors, inputs = quick.tensors(12, 5), {"sinks": quick.randn(2)}
    quick.train(*tensors, mask=Causal(), state=Derived(sinks=True), inputs=inputs)
