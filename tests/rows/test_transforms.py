"""Forward mode, further derivatives and `torch.func`, for ordinary attention."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import attnkit as ak
from attnkit import components as c
from attnkit.compat import flex_attention
from attnkit.testing import reference
from tests.rows.formulas import assert_agrees, assert_near, attention, combine, products, softmax
from tests.serving.batches import offsets, on, rotary_tables

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
exact = on("interpret-cpu")
CAUSAL = ak.Attention(mask=c.Causal())


def small(backend, batch=2):
    return backend.tensors(5, 9, batch=batch, heads=2, kv_heads=1, head=4, dtype=torch.float64)


@on("interpret-cpu", "gpu")
def test_a_gradient_penalty_and_a_tangent(family):
    dtype = torch.bfloat16 if family.large else torch.float64
    tensors = family.tensors(200, 330, heads=4, kv_heads=2, head=128, dtype=dtype) if family.large else small(family)
    assert_agrees(CAUSAL, attention, *tensors, order=2)


@pytest.mark.slow
@on("cpu", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950")
def test_the_same_on_every_chip(family):
    dtype = torch.float32 if family.name == "cpu" else torch.bfloat16
    assert_agrees(CAUSAL, attention, *family.tensors(70, 150, kv_heads=1, dtype=dtype), order=2)


def _banded(score, b, h, q_idx, kv_idx, *, q_pos, table):
    return torch.nn.functional.softplus(score) * table[h, (q_pos - kv_idx).clamp(-2, 2)].sigmoid()


VARIANTS = {
    "table": ({"score": _banded, "mask": lambda b, h, i, j: (i + j + b) % 3 > 0}, {"table": (2, 5)}),
    "sinks": ({"state": c.Softmax(sinks=True), "score": c.Softcap(2.0), "mask": c.SlidingWindow(3)}, {"sinks": (2,)}),
    "bias": ({"score": c.Bias()}, {"bias": (1, 5, 9)}),
    "sigmoid": ({"state": c.Sigmoid()}, {}),
    "stick-breaking": ({"state": c.StickBreaking(), "mask": c.Causal()}, {}),
    "writer": (
        {"writer": lambda out, b, h, t, d, *, gain: (out * gain[d]).tanh(), "score": c.Softcap(2.0)},
        {"gain": (4,)},
    ),
    "reader": (
        {"key_reader": lambda load, b, h, t, d, *, gain: load(t, d) * gain[d] + load(t - 1, d).tanh()},
        {"gain": (4,)},
    ),
}


@pytest.mark.slow
@exact
@pytest.mark.parametrize("name", VARIANTS)
def test_any_variant_has_the_derivatives_of_its_finite_differences(family, name):
    fields, shapes = VARIANTS[name]
    attend = ak.Attention(**fields)

    def function(q, k, v, *inputs):
        return attend(q, k, v, inputs=dict(zip(shapes, inputs, strict=True)), return_lse=name in ("sinks", "writer"))

    leaves = [
        x.requires_grad_() for x in (*small(family), *(family.randn(*x, dtype=torch.float64) for x in shapes.values()))
    ]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.slow
@exact
@pytest.mark.parametrize("name", ["softpick", "rotary", "writer"])
def test_tangents_agree_with_the_dense_reference(family, name):
    fields = {
        "softpick": {"state": c.Softpick()},
        "rotary": {"query_reader": c.Rotary(4), "key_reader": c.Rotary(4)},
        "writer": {"writer": lambda value, b, h, token, column: value.tanh() * (1 + column)},
    }[name]
    attend, inputs = ak.Attention(**fields), rotary_tables(9, 2, "cpu") if name == "rotary" else None
    tensors, directions = tuple(small(family)), tuple(small(family))
    expected = torch.autograd.functional.jvp(lambda *x: reference(attend, *x, inputs=inputs)[0], tensors, directions)
    torch.testing.assert_close(torch.func.jvp(lambda *x: attend(*x, inputs=inputs), tensors, directions), expected)


def _loss(attend):
    return lambda *tensors: attend(*tensors).sin().sum()


COMPOSITIONS = {
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(_loss(f), (0, 1, 2)), (0, None, 0)),
    "hessian": lambda f: lambda q, k, v: torch.func.hessian(_loss(f))(q[0], k, v[0]),
    "jacfwd of jacfwd": lambda f: lambda q, k, v: torch.func.jacfwd(torch.func.jacfwd(_loss(f)))(q[0], k, v[0]),
    "jacrev of jacfwd": lambda f: lambda q, k, v: torch.func.jacrev(torch.func.jacfwd(_loss(f), 1))(q[0], k, v[0]),
    "grad of vmap": lambda f: torch.func.grad(_loss(torch.vmap(f, (0, None, 0))), 1),
    "third": lambda f: (
        lambda q, k, v: torch.func.grad(_loss(torch.func.grad(_loss(torch.func.grad(_loss(f), 1)), 2)))(q[0], k, v[0])
    ),
}


@pytest.mark.slow
@exact
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transforms_compose(family, name):
    q, k, v = small(family, batch=3)
    given = q[:, None, :, :2], k[:1], v[:, None]
    torch.testing.assert_close(COMPOSITIONS[name](CAUSAL)(*given), COMPOSITIONS[name](attention)(*given))


def _slope(f):
    return lambda q: torch.autograd.grad(_loss(f)(q), q, create_graph=True)[0]


_jacobian = functools.partial(torch.autograd.functional.jacobian, vectorize=True)
VECTORISED = {
    "jacobian": _jacobian,
    "forward": functools.partial(_jacobian, strategy="forward-mode"),
    "hessian": lambda f, q: torch.autograd.functional.hessian(_loss(f), q, vectorize=True),
    "nested": lambda f, q: _jacobian(lambda q: _jacobian(lambda q: f(q)[..., :1, 0], q, create_graph=True), q),
}


@pytest.mark.slow(most=1)
@exact
@pytest.mark.parametrize("name", VECTORISED)
@pytest.mark.parametrize("writes", [False, True])
def test_jacobians_can_be_vectorised(family, name, writes):
    q, k, v = family.tensors(2, 3, heads=1, head=2, dtype=torch.float64)
    attend = ak.Attention(mask=c.Causal(), writer=(lambda out, *_: out.sin()) if writes else None)
    functions = (lambda q: attend(q, k, v)), (lambda q: attention(q, k, v).sin() if writes else attention(q, k, v))
    torch.testing.assert_close(*(VECTORISED[name](each, q) for each in functions))


@pytest.mark.slow
@exact
def test_a_writer_has_a_third_derivative_of_a_tensor_that_is_used_twice(family):
    attend, x = ak.Attention(mask=c.Causal(), writer=lambda out, *_: out.sin()), small(family)[1].requires_grad_()
    functions = (lambda x: attend(x, x, x)), (lambda x: attention(x, x, x).sin())
    torch.testing.assert_close(*(_slope(_slope(_slope(each)))(x) for each in functions))


@exact
def test_under_vmap_a_hook_sees_its_own_sequence_and_is_credited_for_each_sample(family):
    class Tilted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.randn(2, dtype=torch.float64))

        def forward(self, score, b, h, q_idx, kv_idx):
            return score + self.slopes[b] * kv_idx

    def ours(slopes, *tensors):
        return torch.func.functional_call(attend, {"components.0.slopes": slopes}, tensors)

    def formula(slopes, q, k, v):
        return combine(softmax(products(q, k) + slopes[:, None, None, None] * torch.arange(9)), v)

    attend, slopes = ak.Attention(score=Tilted(), mask=c.Causal()), torch.tensor([0.3, -0.2], dtype=torch.float64)
    tensors = [each.unflatten(0, (3, 2)) for each in small(family, batch=6)]
    found, expected = (
        torch.vmap(torch.func.grad(_loss(f)), (None, 0, 0, 0))(slopes, *tensors) for f in (ours, formula)
    )
    torch.testing.assert_close(found, expected)


@exact
def test_dual_tensors_and_packed_sequences(family):
    (q, k, v), directions = small(family), small(family)
    sequences = ak.Packed(offsets([5, 5], "cpu"), offsets([9, 9], "cpu"))
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, each) for x, each in zip((q, k, v), directions, strict=True)]
        packed = CAUSAL(*(x.transpose(1, 2).flatten(0, 1) for x in duals), sequences=sequences)
        found, expected = (forward_ad.unpack_dual(x).tangent for x in (packed, attention(*duals)))
    assert_near(found, expected.transpose(1, 2).flatten(0, 1), torch.float64)


@pytest.mark.slow
@exact
def test_derivatives_drop_the_weights_that_the_call_did(family):
    attend = ak.Attention(dropout=0.4)

    def function(*tensors):
        torch.manual_seed(3)
        return attend(*tensors)

    leaves = [each.requires_grad_() for each in small(family)]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.slow
@exact
def test_the_flex_drop_in_has_them_too(family):
    (q, k, v), slopes = small(family), family.randn(2, dtype=torch.float64)

    def function(q):
        return flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score + slopes[h] * j, enable_gqa=True)

    assert torch.autograd.gradgradcheck(function, q.requires_grad_(), fast_mode=True)


@exact
def test_a_second_derivative_refuses_hooks_that_have_changed(family):
    factor = 2.0
    q, k, v = (each.requires_grad_() for each in small(family))
    out = ak.Attention(score=lambda score, b, h, i, j: score * factor)(q, k, v)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    factor = 3.0
    with pytest.raises(ak.Unavailable, match="has changed"):
        gradient.square().sum().backward()


@exact
def test_merged_parts_have_the_derivatives_of_the_whole(family):
    def merged(q, k, v):
        parts = [
            ak.attention(q, a, b, return_lse=True)
            for a, b in zip(k.split([4, 0, 5], 2), v.split([4, 0, 5], 2), strict=True)
        ]
        out, lse = ak.merge(*zip(*parts, strict=True))
        return out + lse[..., None]

    def whole(q, k, v):
        return combine(products(q, k).softmax(-1), v) + products(q, k).logsumexp(-1, keepdim=True)

    assert_agrees(merged, whole, *small(family), order=2)
    tensors = [each[:, None] for each in small(family)]
    torch.testing.assert_close(torch.vmap(merged)(*tensors), torch.vmap(whole)(*tensors))
