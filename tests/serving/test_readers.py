"""Readers that decode, rotate and stack, against caches that were decoded beforehand."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Dequantise, Rotary
from attnkit.testing import assert_accurate, reference

from .batches import Batch, indices, on, rotary_tables, rotated

CAUSAL = ak.Blueprint(mask=Causal())
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
DECODE, PREFILL = ([1, 1, 2], [70, 1, 33]), ([40, 1, 0], [70, 1, 33])


def scaled(**options):
    readers = {"key_reader": Dequantise("k_scale", **options), "value_reader": Dequantise("v_scale", **options)}
    return ak.Attention(CAUSAL, **readers)


def powers_of_two(*shape, device):
    """Scales that leave the decoded values exact in every dtype."""
    return (2.0 ** torch.randint(-7, -4, shape)).to(device)


def quantise(batch, dtype):
    batch.k, batch.v = ([(x.float() * 30).clamp(-127, 127).to(dtype) for x in each] for each in (batch.k, batch.v))


def verify_decoded(batch, out, k_scales, v_scales):
    for name, scales in (("k", k_scales), ("v", v_scales)):
        pairs = zip(getattr(batch, name), scales, strict=True)
        setattr(batch, name, [(codes.float() * scale).to(out.dtype) for codes, scale in pairs])
    batch.verify(CAUSAL, out)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_an_fp8_cache_is_read_with_one_scale_for_each_tensor(family, lengths):
    batch = Batch(family, *lengths)
    quantise(batch, torch.float8_e4m3fn)
    out = scaled()(**batch.paged(), inputs={"k_scale": 2.0**-5, "v_scale": torch.tensor(0.25, device=family.device)})
    verify_decoded(batch, out, [2.0**-5] * 3, [0.25] * 3)


@pytest.mark.slow
@on("interpret-sm_90", "interpret-cpu", "interpret-gfx942")
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_each_fp8_format_gives_its_own_exact_values(family, dtype):
    values = [1.0, 240.0, 0.0, -0.0, torch.finfo(dtype).max, -(2.0**-9)]
    v = torch.tensor(values + [0.0] * 10).to(dtype).view(1, 1, 1, 16)
    out = ak.attention(torch.ones(1, 1, 1, 16, dtype=torch.bfloat16), torch.zeros(1, 1, 1, 16).to(dtype), v)
    assert torch.equal(out.float(), v.float())


@on("interpret-sm_90")
def test_each_head_has_its_own_scale_and_zero_gives_zeros(family):
    batch, scales = Batch(family, *DECODE), torch.tensor([[2.0**-5, 2.0**-6], [0.5, 0.0]])
    quantise(batch, torch.int8)
    out = scaled(per="head")(**batch.paged(), inputs={"k_scale": scales[0], "v_scale": scales[1]})
    assert not out[:, 2:].any()
    verify_decoded(batch, out, *([each[:, None, None]] * 3 for each in scales))


@on("cpu", "interpret-sm_90", "gpu")
def test_scales_for_each_slot_are_paged_with_their_int8_cache(family):
    batch = Batch(family, *DECODE)
    quantise(batch, torch.int8)
    pages = batch.pages(8, layout="HND")
    scales = [[powers_of_two(1, 2, length, 1, device=family.device) for length in DECODE[1]] for _ in "kv"]
    inputs = {name: pages.flat(each)[..., 0] for name, each in zip(("k_scale", "v_scale"), scales, strict=True)}
    verify_decoded(batch, scaled(per="slot")(**batch.paged(pages), inputs=inputs), *scales)


def low_bit_cache(backend, bits, lengths, group=16):
    """The gallery's variant: keys grouped along tokens and rotated on load, values grouped along columns."""
    batch, device, longest = Batch(backend, *lengths), backend.device, max(lengths[1])
    shapes = {"k": (3, 2, -(-longest // group), 64), "v": (3, 2, longest, 64 // group)}
    inputs, decoded = rotary_tables(longest, 32, device), {"k": [], "v": []}
    for name, dim in (("k", 2), ("v", 3)):
        scale = inputs[f"{name}_scale"] = (torch.rand(shapes[name], device=device) + 2) / 2**bits
        zero = inputs[f"{name}_zero"] = -1 - torch.rand_like(scale) / 4
        for b, length in enumerate(lengths[1]):
            codes = torch.randint(0, 2**bits, (1, 2, length, 64), device=device)
            a, z = (each.double().repeat_interleave(group, dim)[b, :, :length] for each in (scale, zero))
            decoded[name].append(codes * a + z)
            shifted = codes.unflatten(3, (-1, 8 // bits)) << torch.arange(0, 8, bits, device=device)
            getattr(batch, name)[b] = shifted.sum(-1).to(torch.uint8)
    attend = ak.Attention(
        CAUSAL,
        key_reader=[
            Dequantise("k_scale", offset="k_zero", per="token", token_group=group, column_group=1, bits=bits),
            Rotary(64, interleaved=True),
        ],
        value_reader=Dequantise("v_scale", offset="v_zero", per="token", column_group=group, bits=bits),
    )
    keys = [rotated(each, inputs["cos"], inputs["sin"], interleaved=True) for each in decoded["k"]]
    return batch, attend, inputs, keys, decoded["v"]


def of_sequence(inputs):
    return lambda b: {name: x[b : b + 1] if x.ndim == 4 else x for name, x in inputs.items()}


@on("interpret-cpu")
@pytest.mark.parametrize("bits", [2, 4])
def test_the_reference_decodes_a_low_bit_cache_as_its_formula_does(family, bits):
    batch, attend, inputs, keys, values = low_bit_cache(family, bits, PREFILL)
    out, _ = reference(attend, batch.q[0], batch.k[0], batch.v[0], inputs=of_sequence(inputs)(0))
    torch.testing.assert_close(out, reference(CAUSAL, batch.q[0].double(), keys[0], values[0])[0], rtol=0, atol=1e-12)


@pytest.mark.slow(most=0)
@pytest.mark.parametrize(("bits", "lengths"), [(4, DECODE), (2, PREFILL)], ids=["4-bit decode", "2-bit prefill"])
def test_a_paged_low_bit_cache_is_decoded_and_rotated_on_load(family, bits, lengths):
    batch, attend, inputs, _, _ = low_bit_cache(family, bits, lengths)
    batch.verify(attend, attend(**batch.paged(), inputs=inputs), inputs=of_sequence(inputs))


@pytest.mark.slow
@on("interpret-cpu", "interpret-sm_90")
@pytest.mark.parametrize(("columns", "interleaved"), [(64, False), (24, False), (10, True)])
def test_queries_are_rotated_by_their_place_among_the_keys(family, columns, interleaved):
    q, k, v = family.tensors(3, 37, dtype=torch.float32)
    tables, rotary = rotary_tables(37, columns // 2, family.device), Rotary(columns, interleaved=interleaved)
    out = ak.Attention(CAUSAL, query_reader=rotary, key_reader=rotary)(q, k, v, inputs=tables)
    q, k = (rotated(x, **tables, interleaved=interleaved, first=first).float() for x, first in ((q, 34), (k, 0)))
    assert_accurate(out, CAUSAL, q, k, v)


def smeared(load, b, h, token, column, *, share):
    return load(token, column) + share * load(token - 1, column)


@on("interpret-cpu")
def test_a_reader_sees_the_one_before_at_any_token_and_gradients_flow_through_both(family):
    q, k, v = family.tensors(20, 37, head=16, dtype=torch.float32)
    inputs = {**rotary_tables(37, 8, family.device), "share": 0.5}
    out, _ = family.train(q, k, v, inputs=inputs, mask=Causal(), key_reader=[Rotary(16), smeared])
    turned = rotated(k, inputs["cos"], inputs["sin"])
    assert_accurate(out, CAUSAL, q, (turned + 0.5 * torch.nn.functional.pad(turned, (0, 0, 1, -1))).float(), v)


def test_a_stack_is_a_list_in_a_file(tmp_path):
    blueprint = ak.Blueprint(key_reader=[Dequantise("k_scale", per="slot", bits=4), Rotary(32)], value_reader=Rotary(8))
    blueprint.save(tmp_path / "stack.toml")
    assert (tmp_path / "stack.toml").read_text().count("[[key_reader]]") == 2
    assert ak.Blueprint.load(tmp_path / "stack.toml") == blueprint


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rotary(7), "even"),
        (lambda: Dequantise(bits=3), "bits must be"),
        (lambda: Dequantise(token_group=4), "token_group needs"),
        (lambda: ak.Blueprint(key_reader=[Rotary(8), Dequantise]), r"Write Dequantise\(\)"),
        (lambda: ak.Blueprint(key_reader=[Rotary(8), 3]), "key_reader: expected a component"),
    ],
)
def test_bad_readers_are_refused(build, message):
    with pytest.raises(ak.InvalidConfig, match=message):
        build()


def test_scales_of_the_wrong_rank_are_refused():
    q, cache = torch.zeros(1, 2, 1, 16), torch.zeros(1, 4, 2, 16, dtype=torch.int8)
    inputs, paged = {"k_scale": torch.ones(2), "v_scale": torch.ones(2)}, ak.Paged(None, indices([3], "cpu"))
    with ak.interpret(), pytest.raises(ak.AttnkitError, match=r"takes \[slots: 4, heads: 2\]; got the shape \[2\]"):
        scaled(per="slot")(q, cache, cache, sequences=paged, inputs=inputs)
