"""Quantised queries, whose products run on 8-bit matrix instructions."""

import math
import re

import pytest
import torch

import attnkit as ak
from attnkit.components import (
    BulkCopy,
    Causal,
    Dequantise,
    MatrixTile,
    RegisterTile,
    Sigmoid,
    SlidingWindow,
    Softcap,
    Softmax,
)
from attnkit.targets import DType
from attnkit.testing import assert_accurate, reference
from attnkit.traits import Precision
from tests.serving.batches import Pages, on, pack, unpack

E4M3, E5M2, FNUZ, E5M2_FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
NATIVE = on("interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu")
GROUPINGS = {
    "tensor": {},
    "head": {"per": "head"},
    "block": {"per": "token", "token_group": 128},
    "token": {"per": "token"},
    "channel": {"per": "sequence", "column_group": 1},
}


def native(backend, wide=False):
    fnuz = backend.target.multiplies(DType.float8_e4m3fnuz)
    return (E5M2_FNUZ if fnuz else E5M2) if wide else FNUZ if fnuz else E4M3


def coded(backend, formats, groupings, queries=150, keys=330, **shape):
    """Random codes and unequal scales, and the readers for them."""
    tensors = backend.tensors(queries, keys, dtype=torch.float32, **shape)
    fields, inputs = {}, {}
    for place, role in enumerate(("query", "key", "value")):
        x, dtype, grouping = tensors[place], formats[place], groupings[place]
        tensors[place] = (x * (25 if dtype is torch.int8 else 32) if grouping else x).clamp(-127, 127).to(dtype)
        if grouping:
            batch, heads, tokens, columns = x.shape
            sizes = {"tensor": [], "head": [heads], "block": [batch, heads, -(-tokens // 128)]}
            sizes |= {"token": [batch, heads, tokens], "channel": [batch, heads, columns]}
            inputs[role] = (torch.rand(sizes[grouping]) + 0.5).to(backend.device) / 32
            fields[f"{role}_reader"] = Dequantise(role, **GROUPINGS[grouping])
    return tensors, {"inputs": inputs, **fields}


def emitted(target, tensors, inputs=None, **fields):
    q, k, v = tensors
    dtypes = {"q_dtype": q.dtype, "kv_dtype": k.dtype, "value_dtype": v.dtype}
    return ak.Attention(**fields).emit(target, head_dim=q.shape[3], dtype=torch.bfloat16, inputs=inputs or {}, **dtypes)


def products(target, tensors, **fields):
    request = emitted(target, tensors, **fields).config.request
    return tuple(getattr(torch, request.dtype(role).name) for role in ("key", "value"))


def check(backend, tensors, **fields):
    """The rule bounds each weight's rounding. Those mostly cancel, so on the whole the error is far smaller."""
    out, _ = backend.check(*tensors, **fields)
    inputs = fields.pop("inputs", None)
    exact, _ = reference(ak.Attention(**fields), *tensors, inputs=inputs)
    kind = DType.of(tensors[2].dtype).float8
    assert (out - exact).norm() < exact.norm() * (2.0 ** -(kind.mantissa + 2) if kind else 2.0**-7)


@pytest.mark.slow
@NATIVE
def test_all_fp8_with_a_scale_for_each_tensor_or_head(family):
    tensors, fields = coded(family, [native(family)] * 3, ["tensor", "head", "head"], heads=4, kv_heads=2, head=128)
    if family.target.multiplies(DType.of(native(family))):
        assert products(family.target, tensors, **fields) == (native(family),) * 2
    check(family, tensors, mask=Causal(), **fields)


@pytest.mark.slow
@on("cpu", "interpret-sm_90", "simulate-gfx942", "gpu")
def test_all_fp8_with_a_scale_for_each_block(family):
    tensors, fields = coded(family, [native(family, wide=True)] * 3, ["block"] * 3, head=80)
    check(family, tensors, **fields)


@on("interpret-sm_90", "interpret-gfx950", "gpu")
@pytest.mark.parametrize("grouping", ["block", "token"])
def test_scales_follow_their_tokens_under_a_window(family, grouping):
    tensors, fields = coded(family, [native(family)] * 3, [grouping] * 3)
    for x in tensors[1:]:
        x[:, :, :128] = math.nan
    for name in ("key", "value"):
        fields["inputs"][name][:, :, : 128 if grouping == "token" else 1] = math.nan
    check(family, tensors, mask=SlidingWindow(50), score=Softcap(20.0), state=Softmax(), **fields)


@pytest.mark.slow
@on("interpret-sm_80", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu", "gpu-sm_80")
def test_int8_keys_beside_16_bit_values(family):
    tensors, fields = coded(family, [torch.int8, torch.int8, torch.bfloat16], ["block", "block", None], head=128)
    if family.name == "gpu-sm_80":
        fields["tile"] = MatrixTile("16x8x32")
    assert products(family.target, tensors, **fields) == (torch.int8, torch.bfloat16)
    check(family, tensors, mask=Causal(), **fields)


def test_int8_keys_beside_fp8_values_scaled_by_channel(quick):
    tensors, fields = coded(quick, [torch.int8, torch.int8, native(quick)], ["token", "block", "channel"], value=96)
    check(quick, tensors, **fields)


@pytest.mark.slow
@on("cpu", "interpret-gfx942", "interpret-gfx950", "interpret-sm_90", "gpu")
@pytest.mark.parametrize("dtype", [E4M3, FNUZ], ids=str)
def test_ocp_and_fnuz_are_never_mistaken_for_each_other(family, dtype):
    values = torch.tensor([1, 240, 0, -0.0, 2.0**-9, torch.finfo(dtype).max] * 2).to(family.device, dtype)
    q, k = (x.to(dtype) for x in family.tensors(8, 1, heads=1, head=12, dtype=torch.float32)[:2])
    assert torch.equal(ak.attention(q, k, values.expand(1, 1, 1, -1)).float(), values.float().expand(1, 1, 8, -1))
    multiplied = dtype if family.target.multiplies(DType.of(dtype)) else torch.bfloat16
    assert family.name == "cpu" or products(family.target, (q, k, k)) == (multiplied, multiplied)


@pytest.mark.slow
def test_long_sums_lose_nothing_to_hopper_s_coarse_accumulator(quick):
    q, k, v = (
        torch.full((1, 1, n, 64), x, device=quick.device).to(native(quick))
        for n, x in ((8, 0), (2**15, 1), (2**15, 1.875))
    )
    assert (ak.attention(q, k, v).float() - 1.875).abs().max() <= 2.0**-7


@pytest.mark.parametrize("relays", [1, 2])
@pytest.mark.parametrize("columns", [48, 128])
def test_relays_bring_every_byte_of_the_values_to_its_place(quick, relays, columns):
    """Each query picks one key, whose weight is then a power of two."""
    picks = torch.randperm(300, device=quick.device)
    bits = (torch.arange(300, device=quick.device)[:, None] >> torch.arange(32, device=quick.device) & 1) * 2.0 - 1
    v = quick.randn(1, 1, 300, columns).to(native(quick))
    q, k = (x[None, None].to(native(quick)) for x in (bits[picks], bits))
    out = ak.Attention(memory=BulkCopy(relays=relays))(q, k, v, scale=4096.0)
    assert torch.equal(out, v.to(out.dtype)[:, :, picks])


def test_a_long_tail_beside_a_sink_keeps_its_weight(quick):
    """Unlifted, weights of 2⁻¹² would all round to zero, and the tail holds half of the mass."""
    q, k, v = torch.zeros(3, 1, 1, 4097, 64, device=quick.device)
    q[..., 0], k[..., -1, 0], v[..., :-1, :] = 1, 12, 1
    out = ak.attention(*(x.to(native(quick)) for x in (q[:, :, :8], k, v)), scale=math.log(2))
    assert (out.float() - 0.5).abs().max() <= 2.0**-8


@pytest.mark.parametrize("gain", [0.0, -0.03, 1e-15, 3e4, 1e20])
@pytest.mark.parametrize("grouping", ["tensor", "block"])
def test_any_scale_is_honoured(quick, gain, grouping):
    tensors, fields = coded(quick, [torch.int8, torch.int8, native(quick)], [grouping] * 3, 20, 200)
    fields["inputs"]["query"].fill_(gain)
    attend, inputs = ak.Attention(**{name: x for name, x in fields.items() if name != "inputs"}), fields["inputs"]
    out = attend(*tensors, inputs=inputs)
    assert_accurate(out, attend, *tensors, inputs=inputs)


@on("gpu")
@pytest.mark.parametrize("mask", [None, Causal(), lambda b, h, q_idx, kv_idx: kv_idx // 256 % 3 != 1])
def test_int8_keys_on_a_full_chip_are_right_and_repeat_exactly(family, mask):
    length, formats = 2100 if family.large else 300, [torch.int8, torch.int8, torch.bfloat16]
    tensors, fields = coded(family, formats, ["token", "block", None], length, length, heads=24, kv_heads=12, head=128)
    fields["inputs"]["key"][..., 0] *= 8  # the last step then rescales
    check(family, tensors, mask=mask, **fields)
    inputs = fields.pop("inputs")
    first, *others = (ak.Attention(mask=mask, **fields)(*tensors, inputs=inputs) for _ in range(10))
    assert all(torch.equal(first, each) for each in others)


def test_a_nan_in_a_query_shows_in_its_row_alone(quick):
    tensors, _ = coded(quick, [native(quick)] * 3, [None] * 3, 20, 200)
    tensors[0][0, 0, 3] = math.nan
    assert ak.attention(*tensors).isnan().any(3).nonzero().tolist() == [[0, 0, 3]]


def test_misaligned_codes_and_a_float16_output(quick):
    tensors, _ = coded(quick, [native(quick)] * 3, [None] * 3, 70, 70, head=67)
    out = ak.Attention()(*tensors, out=torch.empty(tensors[0].shape, dtype=torch.float16, device=quick.device))
    assert out.dtype is torch.float16
    assert_accurate(out, ak.Attention(), *tensors)


def test_packed_queries_over_a_paged_cache(quick):
    lengths, new, dtype = [200, 37], [90, 37], native(quick)
    sequences = [
        [x.to(dtype) for x in quick.tensors(q, k, dtype=torch.float32)] for q, k in zip(new, lengths, strict=True)
    ]
    pages, attend = Pages(lengths, 16, quick.device), ak.Attention(mask=Causal())
    caches = [pages.cache([each[place] for each in sequences]) for place in (1, 2)]
    out = attend(pack([each[0] for each in sequences]), *caches, sequences=pages.paged(new))
    for part, tensors in zip(unpack(out, new), sequences, strict=True):
        assert_accurate(part, attend, *tensors)


def test_a_compiled_graph_knows_the_output_s_dtype():
    tensors, attend = [x.to(E4M3) for x in torch.randn(3, 1, 2, 9, 16)], ak.Attention()
    with ak.interpret():
        compiled = torch.compile(lambda *codes: attend(*codes) * 2, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*tensors), attend(*tensors) * 2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"state": Sigmoid()}, (E4M3, torch.bfloat16)),
        ({"precision": Precision(value="bfloat16")}, (E4M3, torch.bfloat16)),
        ({"key_reader": lambda load, b, h, token, column: load(token, column) + 1}, (torch.bfloat16, E4M3)),
        ({"tile": RegisterTile()}, (torch.bfloat16, torch.bfloat16)),
    ],
    ids=["unbounded weights", "forced values", "a reader that adds", "FMA"],
)
def test_what_cannot_be_multiplied_in_8_bits_is_widened(fields, expected):
    tensors = [x.to(E4M3) for x in torch.randn(3, 1, 1, 20, 64)]
    assert products("sm_90", tensors, **fields) == expected
    with ak.interpret("sm_90"):
        assert_accurate(ak.Attention(**fields)(*tensors), ak.Attention(**fields), *tensors)


@pytest.mark.parametrize(
    ("target", "fields", "error", "message"),
    [
        ("gfx942", {}, ak.Unavailable, "gfx942 has no matrix instruction for float8_e4m3fn"),
        ("gfx950", {"precision": Precision(key="float8_e5m2")}, ak.InvalidConfig, "stored as float8_e4m3fn, not"),
        ("gfx950", {"state": Sigmoid()}, ak.InvalidConfig, "does not keep its weights within"),
        ("gfx950", {"tile": RegisterTile()}, ak.InvalidConfig, "only MatrixTile multiplies in 8 bits"),
    ],
)
def test_a_forced_8_bit_role_is_honoured_or_refused(target, fields, error, message):
    with pytest.raises(error, match=message):
        emitted(
            target,
            [torch.empty(1, 1, 8, 64, dtype=E4M3)] * 3,
            **{"precision": Precision(key=E4M3, value=E4M3)} | fields,
        )


@pytest.mark.parametrize(
    ("grouping", "shape", "message"),
    [("block", (1, 2, 200), "tokens: 2"), ("head", (3,), "heads: 2"), ("tensor", (2,), "one number")],
)
def test_scales_of_the_wrong_shape_are_refused(grouping, shape, message):
    q, k, v = torch.zeros(3, 1, 2, 200, 8, dtype=E4M3)
    with pytest.raises(ak.InvalidInput, match=rf"inputs\['scale'\]: for this key.*{message}"):
        ak.Attention(key_reader=Dequantise(**GROUPINGS[grouping]))(q, k, v, inputs={"scale": torch.ones(shape)})


def test_quantised_queries_do_not_train():
    q, k, v = torch.zeros(3, 1, 1, 8, 8)
    with ak.interpret(), pytest.raises(ak.Unavailable, match="quantised tensors"):
        ak.attention(q.to(E4M3), k, v.requires_grad_()).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "formats", "instructions"),
    [
        ("gfx942", [FNUZ] * 3, {"v_mfma_f32_32x32x16_fp8_fp8"}),
        ("gfx942", [torch.int8, torch.int8, torch.bfloat16], {"v_mfma_i32_32x32x16_i8", "v_mfma_f32_32x32x8_bf16"}),
        ("gfx950", [E4M3] * 3, {"v_mfma_scale_f32_32x32x64_f8f6f4"}),
        ("gfx950", [torch.int8, torch.int8, E4M3], {"v_mfma_i32_32x32x32_i8", "v_mfma_scale_f32_32x32x64_f8f6f4"}),
        ("sm_90", [E4M3] * 3, {"f32.e4m3.e4m3"}),
        ("sm_90", [torch.int8, torch.int8, torch.bfloat16], {"s32.s8.s8", "f32.bf16.bf16"}),
    ],
)
def test_machine_code_uses_the_8_bit_instructions_and_does_not_spill(target, formats, instructions, clang):
    grouping = "block" if formats[0] is torch.int8 else "head"
    scales = torch.ones([1] * (3 if grouping == "block" else 1))
    readers = {f"{role}_reader": Dequantise(**GROUPINGS[grouping]) for role in ("query", "key")}
    tensors = [torch.empty(1, 1, 8, 128, dtype=each) for each in formats]
    compiled = emitted(target, tensors, {"scale": scales}, mask=Causal(), **readers).compile()
    assert set(re.findall(r"v_mfma\w+|(?<=k\d\d\.)[sf]32\.\w+\.\w+", compiled.assembly)) == instructions
    # For fp8 values Hopper runs a third group of planes, which leaves 160 registers and spills a few words.
    assert compiled.resources.spills <= (8 if (target, formats[2]) == ("sm_90", E4M3) else 0)
