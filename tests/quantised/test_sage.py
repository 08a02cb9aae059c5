"""The quantisers, and Sage attention against the dense formula on what they give."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import BlockSparse, Causal
from attnkit.ops import Quantised, quantise, sage_attention
from attnkit.ops.quantisation.sage import MODES, prepare
from attnkit.testing import assert_accurate, reference
from tests.serving.batches import on, same_bits


def values(x):
    return x.dequantise() if isinstance(x, Quantised) else x.float()


def relative(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


@pytest.mark.slow
@on("cpu", "simulate-gfx942", "gpu")
@pytest.mark.parametrize(("format", "per"), [(torch.int8, "block"), (torch.float8_e4m3fnuz, "channel")], ids=str)
def test_codes_are_the_nearest_to_the_scaled_values(family, format, per):
    x = (family.randn(2, 150, 3, 48, dtype=torch.bfloat16) + 3).transpose(1, 2)
    found = quantise(x, format, per=per, block=100, smooth=True)
    centred, top = x.float() - x.float().mean(2, keepdim=True), 127 if format is torch.int8 else 240
    if per == "block":
        scales = torch.stack([part.abs().amax((2, 3)) for part in centred.split(100, 2)], 2) / top
        spread = found.scales.repeat_interleave(100, 2)[:, :, :150, None]
    else:
        scales, spread = centred.abs().amax(2) / top, found.scales[:, :, None]
    torch.testing.assert_close(found.scales, scales)
    scaled = (x.float() - found.mean[:, :, None]) * (1 / spread)
    assert same_bits(found.codes, (scaled.round() if format is torch.int8 else scaled.clamp(-top, top)).to(format))
    assert relative(found.dequantise(), x.float()) < 0.01 and found.dtype is torch.bfloat16


@pytest.mark.slow(most=2)
@on("cpu", "interpret-sm_90", "simulate-gfx950", "gpu")
@pytest.mark.parametrize(("tokens", "columns"), [(3, 5), (2100, 128), (300, 576)])
@pytest.mark.parametrize(("per", "block"), [("block", 1), ("block", 128), ("block", 200), ("head", 1), ("channel", 1)])
def test_means_and_scales_are_those_of_all_the_tokens(family, tokens, columns, per, block):
    x = family.randn(1, 2, tokens, columns, dtype=torch.float16) + 8 * family.randn(columns, dtype=torch.float16)
    x = x[:, :, :40] if block == 1 and per == "block" else x
    found = quantise(x, per=per, block=block, smooth=True)
    torch.testing.assert_close(found.mean, x.double().mean(2).float())
    sizes = (x - found.mean[:, :, None]).abs()
    by_blocks = torch.stack([part.amax((2, 3)) for part in sizes.split(block, 2)], 2)
    largest = {"block": by_blocks, "head": sizes.amax((2, 3)), "channel": sizes.amax(2)}[per]
    torch.testing.assert_close(found.scales, largest / 127)
    assert (found.dequantise() - x).abs().max() <= 0.501 * found.scales.max()


@pytest.mark.parametrize("per", ["block", "head", "channel"])
@pytest.mark.parametrize("format", [torch.int8, torch.float8_e4m3fn, "codebook8", "codebook4"], ids=str)
def test_zeros_stay_zeros_and_nan_shows(quick, format, per):
    x = quick.randn(1, 3, 70, 6)
    x[:, 0], x[:, 1, :32], x[:, 1, :, 3], x[:, 2, 5, 1] = 0, 0, 0, math.nan
    back = quantise(x, format, per=per, block=32).dequantise()
    assert not back[x == 0].any() and back[:, :2].isfinite().all() and back[0, 2, 5, 1].isnan()
    assert relative(back[:, 1], x[:, 1]) < (0.15 if format == "codebook4" else 0.04)
    assert quantise(x[:, :, :0], format, per=per, smooth=True).dequantise().shape == (1, 3, 0, 6)


@pytest.mark.slow(most=2)
@on("cpu", "interpret-sm_90", "gpu")
@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_the_channel_that_shares_its_scale(family, smooth, bad):
    x = family.randn(1, 1, 40, 8, dtype=torch.bfloat16)
    x[0, 0, 5, 1] = bad
    spoilt = quantise(x, per="channel", smooth=smooth).dequantise().isnan()
    assert spoilt[..., 1].all() and spoilt.sum() == 40


def test_a_fitted_codebook_beats_even_steps_and_a_given_one_may_be_in_any_order():
    x = torch.randn(1, 2, 256, 64, generator=torch.Generator().manual_seed(0))
    even = torch.arange(-8.0, 8)
    errors = [relative(quantise(x, "codebook4", codebook=each).dequantise(), x) for each in (None, even, even.flip(0))]
    assert errors[0] < 0.75 * errors[1] and errors[1] == pytest.approx(errors[2], rel=1e-3)


@pytest.mark.slow
@on("cpu", "interpret-gfx942", "interpret-sm_90", "gpu")
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_attention_over_its_quantised_tensors(family, mode):
    q, k, v = family.tensors(140, 200, heads=4, kv_heads=2, dtype=torch.float16)
    k += 4 * family.randn(1, 2, 1, 64, dtype=torch.float16)
    out, lse = sage_attention(q, k, v, mode=mode, causal=True, return_lse=True)
    attend, given = ak.Attention(mask=Causal()), prepare(q, k, v, mode, 128)
    exact, exact_lse = reference(attend, *map(values, given))
    if MODES[mode].get("q") == (torch.int8, "token"):  # K's mean is put back by the queries as they were given
        exact_lse += ((q - values(given[0])) * given[1].mean.repeat_interleave(2, 1)[:, :, None]).sum(3) / 8
    assert out.dtype is torch.float16 and relative(out, exact) < (2**-5 if "fp8" in mode[3:] else 2**-9)
    torch.testing.assert_close(lse.double(), exact_lse, atol=2**-7, rtol=0)
    assert relative(out, reference(attend, q, k, v)[0]) < {"int4": 0.2, "_fp8": 0.07}.get(mode[-4:], 0.02)


@on("simulate-gfx942", "gpu")
def test_stored_codes_scales_and_codebooks_mean_what_the_formula_says(family):
    q, device = family.randn(1, 2, 40, 32, dtype=torch.bfloat16), family.device
    nibbles, bytes_ = torch.randint(-8, 8, (1, 2, 70, 32)), torch.randint(-128, 128, (1, 2, 70, 32))
    tables, q_scale, k_scale = (torch.randn(16), torch.randn(256)), torch.rand(1, 2) + 0.5, torch.rand(1, 2, 5) + 0.5
    packed = (nibbles[..., ::2] % 16 + 16 * (nibbles[..., 1::2] % 16)).to(device, torch.uint8)
    out = sage_attention(
        Quantised(q, q_scale.to(device), per="head"),
        Quantised(packed, k_scale.to(device), block=16, codebook=tables[0].to(device)),
        Quantised(
            bytes_.to(device, torch.int8), torch.ones(1, 2, device=device), per="head", codebook=tables[1].to(device)
        ),
    )
    keys = tables[0][nibbles + 8] * k_scale.repeat_interleave(16, 2)[:, :, :70, None]
    dense = (q.cpu() * q_scale[..., None, None]).to(device), keys.to(device), tables[1][bytes_ + 128].to(device)
    assert_accurate(out, ak.Attention(precision=ak.traits.Precision(key="bfloat16", value="bfloat16")), *dense)


def test_subtracting_the_keys_mean_is_what_saves_int8(quick):
    q, k, v = quick.tensors(64, 64)
    k += 30 * quick.randn(1, 2, 1, 64, dtype=torch.bfloat16)
    exact, _ = reference(ak.Attention(), q, k, v)
    assert 10 * relative(sage_attention(q, k, v), exact) < relative(sage_attention(q, quantise(k), v), exact)


def test_any_mask_combines_with_it_and_zero_tensors_give_zeros(quick):
    q, k, v = quick.tensors(128, 128)
    inputs = {"blocks": torch.tensor([[0, 0], [1, 1]], device=quick.device)}
    out = sage_attention(q, k, v, causal=True, mask=BlockSparse(64), inputs=inputs)
    exact, _ = reference(ak.Attention(mask=Causal() & BlockSparse(64)), q, k, v, inputs=inputs)
    assert relative(out, exact) < 0.02 and not out[:, :, :64].any()
    assert not sage_attention(q * 0, k * 0, v * 0, mode="qk_int8_pv_fp8").any()


X = torch.zeros(1, 2, 200, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sage_attention(X, X, X, mode="int3"), "mode: expected one of qk_int8"),
        (lambda: sage_attention(X, X[0], X), "k: expected floats of"),
        (lambda: sage_attention(X, X.half(), X), "k: its dtype is torch.float16, but q's"),
        (lambda: sage_attention(X, X, X, block=0), "block: expected a whole number"),
        (lambda: sage_attention(X, X, Quantised(X, torch.ones(1, 2, 2), mean=X[:, :, 0])), "v: only the keys' mean"),
        (lambda: Quantised(X, torch.ones(1, 2, 200)), r"scales: .* takes floats of shape \[1, 2, 2\]"),
        (lambda: Quantised(X.char(), torch.ones(1, 2, 2), codebook=torch.ones(17)), "codebook: expected 16 or 256"),
        (lambda: quantise(X, torch.int16), "format: expected one of"),
        (lambda: quantise(X, per="row"), "per: expected"),
        (lambda: quantise(X[..., :7], "codebook4"), "dim must be even"),
        (lambda: quantise(X, codebook=torch.ones(256)), "codebook: torch.int8 has none"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ak.InvalidInput, match=message):
        call()


def test_a_gradient_is_refused():
    with pytest.raises(ak.Unavailable, match="sage_attention has no backward pass"):
        sage_attention(X, X, X.clone().requires_grad_())
