"""Queries that the attention kernel rounds for itself, against those that were quantised beforehand."""

import math
import re

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Dequantise, MatrixTile, Quantise, Rotary, Softcap
from attnkit.ops import Quantised, quantise, sage_attention
from attnkit.testing import assert_accurate, reference
from tests.quantised.test_eight_bit_products import native
from tests.serving.batches import Pages, on, pack, unpack

BY_BLOCK = Dequantise("k", per="token", token_group=128)


def check(backend, q, k, v, format=torch.int8, read=None, before=(), inputs=None, **fields):
    """The accuracy rule, on the codes that the quantiser gives each query. `read` is q after the readers `before`."""
    if backend.name == "gpu-sm_80":
        fields["tile"] = MatrixTile("16x8x32")
    if not backend.target.multiplies(ak.targets.DType.of(format)):
        pytest.skip(f"{backend.target} does not multiply {format}")
    queries, keys = quantise(q if read is None else read, format, block=1), quantise(k, format)
    rounding = ak.Attention(query_reader=[*before, Quantise(str(format)[6:])], key_reader=BY_BLOCK, **fields)
    out, lse = rounding(q, keys.codes, v, inputs={"k": keys.scales, **(inputs or {})}, return_lse=True)
    given = ak.Attention(query_reader=Dequantise("q", per="token"), key_reader=BY_BLOCK, **fields)
    scales = {"q": queries.scales, "k": keys.scales}
    assert_accurate(out, given, queries.codes, keys.codes, v, inputs=scales, lse=lse)
    exact = reference(given, queries.codes, keys.codes, v, inputs=scales)[1]
    torch.testing.assert_close(lse.double(), exact, atol=2**-8, rtol=2**-12)  # unrounded queries would miss this


@pytest.mark.slow(most=2)
@on("interpret-sm_80", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu", "gpu-sm_80")
@pytest.mark.parametrize("head", [64, 72, 128, 256])
def test_each_query_is_rounded_as_the_quantiser_would(family, head):
    queries, heads = (2100, 32) if family.large else (210, 2)  # cubes take several jobs
    q, k, v = family.tensors(queries, queries + 120, heads=heads, kv_heads=heads // 2, head=head)
    q *= 2.0 ** (torch.arange(queries, device=q.device) % 8 - 6)[:, None]
    q[:, :, 5] = 0
    check(family, q, k, v, mask=Causal())


@pytest.mark.slow(most=1)
@on("interpret-sm_90", "simulate-gfx942", "gpu")
def test_fp8_queries_under_a_score(family):
    check(family, *family.tensors(70, 200), format=native(family), score=Softcap(20.0))


def test_it_rounds_what_the_readers_below_it_give(quick):
    q, k, v = quick.tensors(70, 70)
    quarter_turn = {"cos": torch.zeros(70, 32, device=q.device), "sin": torch.ones(70, 32, device=q.device)}
    turned = torch.cat([-q[..., 32:], q[..., :32]], 3)
    check(quick, q, k, v, read=turned, before=[Rotary(64)], inputs=quarter_turn)


@pytest.mark.slow(most=1)
@on("interpret-sm_90", "simulate-gfx942", "gpu")
@pytest.mark.parametrize("mode", ["qk_int8", "qk_int8_pv_fp8"])
def test_sage_gives_what_it_gives_from_codes_and_a_bad_query_spoils_its_own_row(family, mode):
    q, k, v = family.tensors(210, 140, head=128)
    q[0, 0, 3, 7], q[0, 1, 200, 0], q[0, 0, 9], q[0, 0, 10] = math.nan, -math.inf, 1e-30, 1e20
    out = sage_attention(q, k, v, mode=mode)
    assert out.isnan().any(3).nonzero().tolist() == [[0, 0, 3], [0, 1, 200]]
    torch.testing.assert_close(out, sage_attention(quantise(q, block=1), k, v, mode=mode), equal_nan=True)


@pytest.mark.slow(most=1)
@on("interpret-sm_90", "interpret-gfx950", "gpu")
def test_packed_queries_over_a_paged_cache(family):
    lengths, new = [200, 137], [90, 137]
    sequences = [family.tensors(q, k) for q, k in zip(new, lengths, strict=True)]
    sequences = [(q, (k * 25).to(torch.int8), v) for q, k, v in sequences]
    pages, fields = Pages(lengths, 16, family.device), {"mask": Causal(), "key_reader": Dequantise()}
    caches = [pages.cache([each[place] for each in sequences]) for place in (1, 2)]
    inputs, queries = {"scale": torch.tensor(0.04, device=family.device)}, pack([each[0] for each in sequences])
    out = ak.Attention(query_reader=Quantise(), **fields)(queries, *caches, inputs=inputs, sequences=pages.paged(new))
    given = ak.Attention(query_reader=Dequantise("q", per="token"), **fields)
    for part, (q, k, v) in zip(unpack(out, new), sequences, strict=True):
        codes = quantise(q, block=1)
        assert_accurate(part, given, codes.codes, k, v, inputs={"q": codes.scales, **inputs})


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("sm_90", {}),
        ("sm_90", {"kv_dtype": torch.float8_e4m3fn, "q_len": 1}),
        ("gfx942", {"kv_dtype": torch.float8_e4m3fn}),
    ],
    ids=["16-bit keys", "decoding", "no instruction"],
)
def test_where_no_codes_are_multiplied_it_changes_nothing(target, problem):
    attend = ak.Attention(query_reader=Quantise("float8_e4m3fn"))
    config = attend.emit(target, head_dim=64, dtype=torch.bfloat16, **problem).config
    assert config.request.dtype("query").name == "bfloat16"


def test_sage_takes_16_bit_codes_of_another_dtype_than_the_queries():
    q, k, v = torch.randn(3, 1, 1, 20, 16)
    with ak.interpret():
        out = sage_attention(q, k, Quantised(v.bfloat16(), torch.ones(1, 1), per="head"))
    assert (out - reference(ak.Attention(), q, k, v)[0]).norm() < 0.03 * out.norm()


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx950"])
@pytest.mark.parametrize("head", [64, 128])
def test_one_kernel_multiplies_int8_and_does_not_spill(target, head, clang):
    attend = ak.Attention(mask=Causal(), query_reader=Quantise(), key_reader=BY_BLOCK)
    problem = {"kv_dtype": torch.int8, "value_dtype": torch.bfloat16, "inputs": {"k": torch.ones(1, 1, 1)}}
    program = attend.emit(target, head_dim=head, dtype=torch.bfloat16, **problem)
    compiled = program.compile()
    assert len(program.kernels) == 1 and re.search(r"s32\.s8\.s8|v_mfma_i32", compiled.assembly)
    assert compiled.resources.spills == 0 and "serialized" not in compiled.log
