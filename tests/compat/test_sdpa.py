"""The drop-in against PyTorch's own function."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnkit as ak
from attnkit.compat import scaled_dot_product_attention
from attnkit.components import Bias, Causal
from attnkit.testing import assert_accurate, assert_accurate_gradients


@pytest.fixture
def interpreted():
    torch.manual_seed(0)
    with ak.interpret():
        yield


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_as_in_torch(*arguments, **options):
    out, expected = (f(*arguments, **options) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention))
    sources, seed = [x for x in arguments if x.requires_grad], torch.randn_like(expected)
    found = [(each, *torch.autograd.grad(each, sources, seed)) for each in (out, expected)]
    torch.testing.assert_close(*found, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("q", "k", "v", "grouped"),
    [
        ((), (), (), False),
        ((3,), (3,), (), False),
        ((2, 2), (2, 1), (2, 1), False),
        ((1, 1), (2, 2), (1, 2), False),
        ((2, 1, 2), (1, 2, 2), (2,), False),
        ((1, 4), (1, 2), (1, 2), True),
        ((6,), (2,), (3,), True),
    ],
)
def test_leading_dimensions_broadcast(interpreted, q, k, v, grouped):
    assert_as_in_torch(*leaves((*q, 5, 8), (*k, 7, 8), (*v, 7, 4)), enable_gqa=grouped, scale=0.3)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 130)])
def test_is_causal_aligns_to_the_start(interpreted, queries, keys):
    assert_as_in_torch(*leaves((1, 2, queries, 8), (1, 2, keys, 8), (1, 2, keys, 4)), is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 2), (5, 7)),
        ((2, 2), (2, 1, 1, 7)),
        ((2,), (2, 5, 1)),
        ((2, 2, 1), (2, 1, 5, 7)),
        ((2, 2, 1), (2, 1, 1, 5, 7)),
        ((2, 2, 1), (1, 1, 1, 5, 7)),
    ],
)
def test_masks_broadcast_and_get_their_gradient(interpreted, leading, shape, boolean):
    *tensors, mask = leaves((*leading, 5, 8), (*leading, 7, 8), (*leading, 7, 4), shape)
    assert_as_in_torch(*tensors, mask > -0.5 if boolean else mask)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float64).min])
def test_a_row_that_an_additive_mask_hides_is_as_in_torch(interpreted, hidden):
    *tensors, mask = leaves((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 4), (5, 7))
    mask.detach()[3] = hidden
    assert_as_in_torch(*tensors, mask)


def test_a_mask_and_is_causal_both_apply(interpreted):
    q, k, v = leaves(*[(1, 2, 6, 8)] * 3)
    mask = torch.rand(6, 6) > 0.3
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, mask.tril()))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_a_causal_bias_is_its_triangle(interpreted, bias, diagonal):
    q, k, v = leaves((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 4))
    expected = F.scaled_dot_product_attention(q, k, v, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, v, bias(5, 7)), expected)


def test_dropout_zeroes_some_weights_and_boosts_the_rest(interpreted):
    q, v = torch.zeros(32, 32), torch.eye(32)
    weights = scaled_dot_product_attention(q, q, v, dropout_p=0.25) * 32
    assert 0.2 < (weights == 0).float().mean() < 0.3
    torch.testing.assert_close(weights[weights != 0].unique(), torch.tensor([1 / 0.75]))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_into_one_graph(interpreted, dynamic):
    def model(q, mask):
        hidden = scaled_dot_product_attention(q, q, q, is_causal=True)
        return scaled_dot_product_attention(hidden[0], q[0], q[0], mask, 1e-12)

    q, mask = torch.randn(1, 2, 5, 8), torch.randn(5, 5)
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=dynamic)
    torch.testing.assert_close(compiled(q, mask), model(q, mask))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("enable_gqa", {"key": torch.ones(1, 2, 5, 8), "value": torch.ones(1, 2, 5, 8)}),
        ("key, value", {"key": torch.ones(3, 5, 8), "enable_gqa": True}),
        ("query", {"query": torch.ones(8)}),
        ("value", {"value": None}),
        ("attn_mask", {"attn_mask": torch.ones(5, 5, dtype=torch.int64)}),
        ("attn_mask", {"attn_mask": torch.ones(5, 6)}),
        ("attn_mask", {"attn_mask": torch.ones(2, 1, 4, 5, 5)}),
        ("attn_mask", {"attn_mask": causal_upper_left(4, 5)}),
        ("dropout_p", {"dropout_p": 1.5}),
        ("scale", {"scale": math.nan}),
    ],
)
def test_a_bad_argument_is_named(interpreted, name, changes):
    arguments = dict.fromkeys(("query", "key", "value"), torch.ones(1, 4, 5, 8))
    with pytest.raises(ak.InvalidInput, match=name):
        scaled_dot_product_attention(**arguments | changes)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_each_sequence_of_a_nested_tensor_attends_alone(layout):
    torch.manual_seed(0)
    sizes = (((3, 9), 2), ((5, 4), 1), ((5, 4), 2))
    parts = [[torch.randn(n, heads, 8, requires_grad=True) for n in lengths] for lengths, heads in sizes]
    nested = [torch.nested.as_nested_tensor(each, layout=layout).transpose(1, 2) for each in parts]
    with ak.interpret():
        ours = scaled_dot_product_attention(*nested, is_causal=True)
        with pytest.raises(ak.InvalidInput, match="same lengths"):
            scaled_dot_product_attention(nested[0], nested[1], nested[0])
    alone = [[x.transpose(0, 1) for x in each] for each in zip(*parts, strict=True)]
    theirs = [torch.nn.functional.scaled_dot_product_attention(*each, is_causal=True) for each in alone]
    results = [
        [*each, *torch.autograd.grad(sum(x.square().sum() for x in each), [x for row in parts for x in row])]
        for each in (ours.unbind(), theirs)
    ]
    torch.testing.assert_close(*results)
    assert ours.layout is layout and (layout is torch.strided or ours.shape == nested[0].shape)


@pytest.mark.parametrize(("size", "value_size"), [(0, 8), (8, 0)])
def test_heads_of_size_zero_give_zeros(size, value_size):
    q, k, v = (torch.ones(2, heads, 3, n, requires_grad=True) for heads, n in ((4, size), (2, size), (2, value_size)))
    out = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert torch.equal(out, torch.zeros(2, 4, 3, value_size))
    assert not any(each.any() for each in torch.autograd.grad(out.sum(), (q, k, v)))


def test_the_output_s_dimensions_lie_in_the_order_of_the_query_s():
    for order in itertools.permutations(range(3)):
        q = torch.randn(2, 3, 5, 8).permute(*order, 3)
        with ak.interpret():
            out = scaled_dot_product_attention(q, q, q)
        torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))
        assert out.stride() == q.stride()


@pytest.mark.gpu
def test_a_learned_mask_trains_on_a_gpu():
    shapes = (2, 4, 150, 64), (2, 2, 200, 64), (2, 2, 200, 64), (4, 150, 200)
    q, k, v, bias = (torch.randn(each, device="cuda", dtype=torch.bfloat16, requires_grad=True) for each in shapes)
    out = scaled_dot_product_attention(q, k, v, bias, is_causal=True, enable_gqa=True)
    meaning = ak.Attention(score=Bias(), mask=Causal(align="start"))
    assert_accurate(out, meaning, q, k, v, inputs={"bias": bias})
    assert_accurate_gradients(out, meaning, q, k, v, inputs={"bias": bias})
