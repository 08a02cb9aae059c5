"""Values that go into an fp8 cache through `append_kv`, and come back through `Dequantise`."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Dequantise
from attnkit.testing import assert_accurate
from tests.serving.batches import on

SCALED = ak.Attention(key_reader=Dequantise("k_scale"), value_reader=Dequantise("v_scale"))


def through_a_cache(q, k, v, dtype=torch.float8_e4m3fn, k_scale=1.0, v_scale=1.0):
    """The output, and the keys and values that the cache holds."""
    caches = [torch.empty(each.shape, dtype=dtype, device=q.device) for each in (k, v)]
    paged = ak.Paged(None, torch.tensor([k.shape[2]], dtype=torch.int32, device=q.device), layout="HND")
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    ak.append_kv(k, v, *caches, paged, **scales)
    held = [(cache.float() * scale).to(q.dtype) for cache, scale in zip(caches, scales.values(), strict=True)]
    return SCALED(q, *caches, sequences=paged, inputs=scales), *held


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_formats_that_differ_in_their_bias_are_not_confused(family, dtype):
    q, k, v = family.tensors(1)
    v[..., :6] = torch.tensor([1, 240, 0, -0.0, torch.finfo(dtype).max, -(2.0**-9)])
    v[..., 6:] = 0
    assert torch.equal(through_a_cache(q, k, v, dtype)[0], v)


@pytest.mark.slow
def test_a_channel_of_zeros_stays_zero_and_so_does_a_tensor_whose_scale_is_zero(family):
    q, k, v = family.tensors(1, 64)
    v[..., 3] = 0
    out, *held = through_a_cache(q, k, v, v_scale=2.0**-6)
    assert_accurate(out, ak.Blueprint(), q, *held)
    assert not out[..., 3].any()
    assert not through_a_cache(q, k, torch.zeros_like(v), v_scale=0.0)[0].any()


def test_one_key_that_stands_out_in_each_tile_does_not_hide_the_rest(family):
    q, k, v = family.tensors(1, 257)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[:, :, ::128, 0] = 4, 4
    out, *held = through_a_cache(q, k, v, k_scale=2.0**-5, v_scale=2.0**-6)
    assert_accurate(out, ak.Blueprint(), q, *held)


@on("cpu", "simulate-gfx942", "gpu")
def test_the_mean_of_131072_ones_is_one(family):
    ones = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device=family.device)
    keys = ones.expand(1, 1, 2**17, 64).to(torch.float8_e4m3fn)
    paged = ak.Paged(None, torch.tensor([2**17], dtype=torch.int32, device=family.device), layout="HND")
    out = SCALED(ones * 0, keys, keys, sequences=paged, inputs={"k_scale": 1.0, "v_scale": 1.0}, num_splits=1)
    assert torch.equal(out, ones)


@on("interpret-cpu", "interpret-sm_80")
def test_a_head_within_one_group_of_columns_keeps_its_scale(family):
    q, k, v = family.tensors(9, head=5, dtype=torch.float32)
    readers = {f"{role}_reader": Dequantise(per="head", column_group=64) for role in ("key", "value")}
    codes = (each.to(torch.float8_e4m3fn) for each in (k, v))
    family.check(q, *codes, inputs={"scale": torch.tensor([[0.25], [3.0]])}, **readers)


@on("interpret-cpu")
def test_a_stacked_reader_sees_zeros_beside_the_head(family):
    def shifted(load, b, h, token, column):
        return load(token, column + 1)

    q, k, v = family.tensors(1, head=16, dtype=torch.float32)
    inputs = {"scale": torch.ones(2), "zero": torch.ones(2)}
    stack = [Dequantise(offset="zero", column_group=8), shifted]
    out, _ = family.check(q, k, torch.ones_like(v, dtype=torch.int8), inputs=inputs, value_reader=stack)
    assert out[0, 0, 0].tolist() == [2] * 15 + [0]
