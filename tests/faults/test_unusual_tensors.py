"""Tensors whose address does not tell their elements, and arguments that share memory."""

import pytest
import torch

import attnkit as ak
from attnkit.compat.flash_attn import flash_attn_with_kvcache
from attnkit.components import Bias, Causal


def negated(x):
    """The same values, in a view whose memory holds their negatives."""
    return torch.complex(x, -x).conj().imag


def freed(x):
    """As a sharded parameter is between its uses."""
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.slow
def test_an_upstream_gradient_may_be_zeros_with_no_memory(family):
    tensors = [each.requires_grad_() for each in family.tensors(9)]
    signs = family.attention(mask=Causal())(*tensors).sgn()
    assert not any(each.any() for each in torch.autograd.grad(signs, tensors, torch.ones_like(signs)))


def test_an_upstream_gradient_may_be_lazily_negated(quick):
    q, k, v = (each.requires_grad_() for each in quick.tensors(9))
    _, lse = ak.attention(q, k, v, causal=True, return_lse=True)
    found = [torch.autograd.grad(lse, q, x, retain_graph=True)[0] for x in (lse.detach(), negated(lse.detach()))]
    assert torch.equal(*found)


@pytest.mark.parametrize(("spoil", "message"), [(negated, "resolve_neg"), (freed, "no memory of its own")])
def test_a_tensor_that_kernels_cannot_read_is_refused_even_by_a_warm_call(spoil, message):
    q, bias, attend = torch.ones(1, 1, 8, 8), torch.ones(8, 8), ak.Attention(score=Bias())
    with ak.interpret():
        attend(q, q, q, inputs={"bias": torch.empty_strided((8, 8), spoil(bias).stride()).fill_(1)})
        with pytest.raises(ak.InvalidInput, match=f"bias: .*{message}"):
            attend(q, q, q, inputs={"bias": spoil(bias)})
        with pytest.raises(ak.InvalidInput, match=rf"lses\[0\]: .*{message}"):
            ak.merge([q], [spoil(q[..., 0])])


def test_a_gemm_refuses_batched_upstream_gradients():
    a = torch.ones(8, 8, dtype=torch.float16, requires_grad=True)
    with ak.interpret(), pytest.raises(ak.Unavailable, match="upstream gradient"):
        torch.autograd.grad(ak.ops.gemm(a, a), a, a.new_ones(2, 8, 8), is_grads_batched=True)


@pytest.mark.parametrize("destination", ["out", "workspace"])
@pytest.mark.parametrize("source", [1, 2], ids=["k", "v"])
def test_writing_over_the_keys_or_values_is_refused(destination, source):
    tensors = torch.ones(3, 1, 1, 8, 8)
    with pytest.raises(ak.InvalidInput, match=f"{destination}: it shares memory with k or v"):
        ak.Attention()(*tensors, **{destination: tensors[source]})
    assert tensors.eq(1).all()


@pytest.mark.parametrize("scale", [1e39, -1e39, 10**400], ids=["large", "negative", "no float"])
def test_a_scale_that_the_scores_cannot_hold_is_refused(scale):
    with pytest.raises(ak.InvalidInput, match=r"scale: .* up to 3\.4e\+38"):
        ak.attention(*torch.ones(3, 1, 1, 8, 8), scale=scale)


@pytest.mark.parametrize("changes", [{"cache_seqlens": 2**31}, {"block_table": [[0]]}], ids=str)
def test_a_cache_call_names_a_length_or_a_table_of_the_wrong_kind(changes):
    with pytest.raises(ak.InvalidInput, match=f"{next(iter(changes))}: expected"):
        flash_attn_with_kvcache(*torch.ones(3, 1, 4, 1, 8), **changes)
