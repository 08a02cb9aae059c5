"""Huge scores, unusual scales, and NaN inside and outside the problem."""

import math

import pytest
import torch

from attnkit.components import Bias, Causal, SlidingWindow, Softcap, Softmax


def assert_mean_of_values(out, v):
    torch.testing.assert_close(out, v.double().mean(2, keepdim=True).to(v.dtype).expand_as(out))


@pytest.mark.slow
@pytest.mark.parametrize("size", [32.0, 1e5, 1e18])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [17, 300])
def test_equal_scores_of_any_size_give_the_mean(backend, size, sign, keys):
    q, k, v = backend.tensors(9, keys)
    out, lse = backend.check(q.fill_(size), k.fill_(sign * size), v)
    assert_mean_of_values(out, v)
    assert lse.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_scores_may_climb_through_every_magnitude(family, dtype, direction):
    q, k, v = family.tensors(9, 400, dtype=dtype)
    # Whole numbers times powers of two multiply exactly, so that only softmax is tested.
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0] = torch.tensor([2.0**power for power in (-6, -3, 0, 3, 6, 12)] + [-1, -64, -4096])
    k[..., 0] = (torch.arange(400) // 2 - 50) * direction
    family.check(q, k, v, scale=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_row_biased_by_the_lowest_number_is_not_empty(family, dtype):
    q, k, v = family.tensors(65, dtype=dtype)
    bias = q.new_zeros(65, 65)
    bias[3], bias[5, 1:], bias[7] = torch.finfo(dtype).min, torch.finfo(dtype).min, -math.inf
    out, lse = family.check(q, k, v, score=Bias(), inputs={"bias": bias})
    assert out.isfinite().all() and lse[:, :, 3].isfinite().all()
    assert torch.equal(out[:, :, 5], v[:, :, 0]) and not out[:, :, 7].any()
    if dtype is not torch.float16:
        assert_mean_of_values(out[:, :, 3:4], v)


def test_softcap_saturates(family):
    q, k, v = family.tensors(8)
    k[:, :, ::2], k[:, :, 1::2] = 32, -32
    out, lse = family.check(q.fill_(32), k, v, score=Softcap(50.0))
    assert_mean_of_values(out, v[:, :, ::2])
    torch.testing.assert_close(lse, torch.full_like(lse, 50 + math.log(4)))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [-0.2, 0.0, 1e-30, 2.0**-20, 3.0, 1e7])
def test_any_finite_scale_works(backend, scale):
    q, k, v = backend.tensors(70, 60)
    backend.check(q.round(), k.round(), v, scale=scale, mask=Causal())


def test_the_scale_of_a_call_overrides_the_blueprints(backend):
    q, k, v = backend.tensors(9)
    fixed, plain = backend.attention(scale=0.5), backend.attention()
    assert torch.equal(fixed(q, k, v), plain(q, k, v, scale=0.5))
    assert torch.equal(fixed(q, k, v, scale=0.125), plain(q, k, v))


@pytest.mark.slow
def test_a_sink_counts_once_and_alone_fills_an_empty_row(family):
    q, k, v = family.tensors(300, 290, heads=4)
    sinks = torch.tensor([0.5, -1e30, 1e30, -math.inf], device=family.device)
    out, lse = family.check(q, k, v, mask=Causal(), state=Softmax(sinks=True), inputs={"sinks": sinks})
    assert not out[:, :, :10].any() and not out[:, 2].any()
    assert torch.equal(lse[0, :, 0], sinks)


def test_a_nan_query_spoils_its_own_row_alone(backend):
    q, k, v = backend.tensors(16)
    q[0, 1, 5, 3] = math.nan
    out, _ = backend.check(q, k, v)
    assert out[0, 1, 5].isnan().all() and out.isnan().sum() == 64


@pytest.mark.parametrize("key", [0, 100, 199])
def test_a_nan_key_or_value_shows(backend, key):
    q, k, v = backend.tensors(16, 200)
    k[0, 0, key, 3] = v[0, 1, key, 7] = math.nan
    out, _ = backend.check(q, k, v)
    assert out[0, 0].isnan().all() and out[0, 1, :, 7].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(1, 17), (1, 48), (3, 301), (70, 301)])
def test_keys_before_every_window_may_be_nan(backend, queries, keys):
    q, k, v = backend.tensors(queries, keys)
    clean = backend.attention(mask=SlidingWindow(8))(q, k, v)
    k[:, :, : keys - queries - 7] = v[:, :, : keys - queries - 7] = math.nan
    assert torch.equal(backend.check(q, k, v, mask=SlidingWindow(8))[0], clean)
