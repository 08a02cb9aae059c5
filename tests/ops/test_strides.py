"""Any tensor gives what its contiguous copy gives."""

import pytest
import torch

from attnkit.components import Causal
from attnkit.ops.call.tensors import with_contiguous_rows

from .strategies import ALIGNED, in_a_cache, misaligned, one_token_repeated, packed, tokens_first


@pytest.mark.parametrize("layout", [*ALIGNED[1:], one_token_repeated], ids=lambda layout: layout.__name__)
def test_a_view_gives_the_bits_of_its_copy(backend, layout):
    views = [layout(x) for x in backend.tensors(17, 70, batch=2)]
    out, _ = backend.check(*views, mask=Causal())
    assert torch.equal(out, backend.attention(mask=Causal())(*(x.contiguous() for x in views)))


@pytest.mark.slow
@pytest.mark.parametrize("by", [1, 2, 3])
def test_a_pointer_may_be_misaligned(backend, by):
    tensors = backend.tensors(64)
    backend.check(*tensors)
    tensors[by - 1] = misaligned(tensors[by - 1], by)
    backend.check(*tensors)


def test_a_stride_may_be_misaligned(backend):
    backend.check(*(x[..., :64] for x in backend.tensors(70, head=67)))


def test_dimensions_of_size_one_may_have_any_stride(backend):
    q, k, v = (x.as_strided(x.shape, (3, 5, 64, 1)) for x in backend.tensors(70, heads=1))
    backend.check(q, k, v)


@pytest.mark.parametrize("layout", [tokens_first, packed, in_a_cache, misaligned], ids=lambda layout: layout.__name__)
def test_tensors_with_contiguous_rows_are_not_copied(layout):
    views = [layout(x) for x in torch.zeros(3, 2, 2, 8, 16)]
    assert all(used is given for used, given in zip(with_contiguous_rows(*views), views, strict=True))


def test_the_output_is_ordered_as_the_queries_are(backend):
    q, k, v = backend.tensors(9, batch=2)
    assert backend.check(q, k, v)[0].is_contiguous()
    assert backend.check(packed(q), k, v)[0].transpose(1, 2).is_contiguous()


def test_the_inputs_are_left_as_they_were(backend):
    tensors = backend.tensors(70)
    copies = [x.clone() for x in tensors]
    backend.check(*tensors, mask=Causal())
    assert all(map(torch.equal, tensors, copies))
