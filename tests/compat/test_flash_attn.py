"""The drop-ins against FlashAttention-2's documented meaning, written densely."""

import inspect
import math

import pytest
import torch

import attnkit as ak
from attnkit.compat import flash_attn as flash
from attnkit.compat import flash_attn_interface as flash3
from attnkit.compat.flash_attn import bert_padding
from attnkit.components import Causal
from attnkit.testing import assert_accurate, assert_accurate_gradients


@pytest.fixture
def interpreted():
    torch.manual_seed(0)
    with ak.interpret():
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12, equal_nan=True)


def dense(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """The output and the LSE of [..., seq, heads, dim] tensors."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(q.shape[-3])[:, None] + k.shape[-3] - q.shape[-3] - torch.arange(k.shape[-3])
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * behind.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    weights = scores.exp() * ((behind <= left) & (-behind <= (0 if causal else right)))
    total = weights.sum(-1, keepdim=True)
    return torch.einsum("...hqk,...khd->...qhd", weights / total.where(total > 0, 1), v), total[..., 0].log()


def rotated(x, cos, sin, positions, interleaved):
    pairs, result = cos.shape[1], x.clone()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second, cos, sin = first + (1 if interleaved else pairs), cos[positions, None], sin[positions, None]
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def test_arguments_are_in_flash_attentions_order():
    common = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert {name: " ".join(inspect.signature(getattr(flash, name)).parameters) for name in flash.__all__} == {
        "flash_attn_func": f"q k v {common}",
        "flash_attn_kvpacked_func": f"q kv {common}",
        "flash_attn_qkvpacked_func": f"qkv {common}",
        "flash_attn_varlen_func": f"q k v {lengths} {common} block_table",
        "flash_attn_varlen_kvpacked_func": f"q kv {lengths} {common}",
        "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {common}",
        "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window_size": [2, 1], "softmax_scale": 0.2},
        {"window_size": (2, 3), "causal": True},
        {"window_size": (1, -1), "softcap": 1.5, "alibi_slopes": torch.arange(8.0).view(2, 4) / 8},
    ],
)
def test_options_align_to_the_last_key(interpreted, queries, keys, options):
    tensors = [randn(2, *shape, 8).requires_grad_() for shape in ((queries, 4), (keys, 2), (keys, 2))]
    out, lse, probabilities = flash.flash_attn_func(*tensors, **options, return_attn_probs=True)
    expected, seed = dense(*tensors, **options), randn(*out.shape)
    assert_same((out, lse), expected)
    assert_same(*(torch.autograd.grad(each, tensors, seed) for each in (out, expected[0])))
    assert out.is_contiguous() and not probabilities.numel()


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("packed", [False, True])
def test_the_probabilities_are_negative_where_the_output_dropped_them(interpreted, packed):
    q, k, v, slopes = randn(2, 7, 4, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8), torch.arange(8).view(2, 4) / 8
    options, lengths = {"causal": True, "alibi_slopes": slopes}, [(7, 9), (3, 5) if packed else (7, 9)]

    def call(**more):
        torch.manual_seed(1)
        if not packed:
            return flash.flash_attn_func(q, k, v, 0.25, **options, **more)
        rows = q.flatten(0, 1)[:10], k.flatten(0, 1)[:14], v.flatten(0, 1)[:14]
        return flash.flash_attn_varlen_func(*rows, int32(0, 7, 10), int32(0, 9, 14), 7, 9, 0.25, **options, **more)

    out, _, signed = call(return_attn_probs=True)
    assert torch.equal(out, call()) and signed.shape == (2, 4, 7, 9) and (signed < 0).any()
    found = torch.einsum("bhqk,bkhd->bqhd", signed.clamp(min=0) / 0.75, v.repeat_interleave(2, 2))
    assert_same(out, found.flatten(0, 1)[:10] if packed else found)
    for b, (queries, keys) in enumerate(lengths):
        identity = torch.eye(keys, 9).double()[:, None].expand(-1, 2, -1)
        weights = dense(q[b, :queries], k[b, :keys], identity, causal=True, alibi_slopes=slopes[b])[0]
        assert_same(signed[b].abs(), torch.nn.functional.pad(weights.transpose(0, 1), (0, 0, 0, 7 - queries)))


def test_stacked_tensors_are_split_without_a_copy_and_get_one_gradient(interpreted, monkeypatch):
    qkv, offsets, addresses = randn(1, 6, 3, 2, 8).requires_grad_(), int32(0, 6), set()
    forward = ak.Attention.forward

    def noting(self, *tensors, **options):
        addresses.update(x.untyped_storage().data_ptr() for x in tensors)
        return forward(self, *tensors, **options)

    monkeypatch.setattr(ak.Attention, "forward", noting)
    q, kv, options = qkv[:, :, 0], qkv[:, :, 1:], (0.0, 0.2, True)
    expected = dense(*qkv.unbind(2), 0.2, True)[0]
    gradient = torch.autograd.grad(expected.sum(), qkv)
    for out in (
        flash.flash_attn_qkvpacked_func(qkv, *options),
        flash.flash_attn_kvpacked_func(q, kv, *options),
        flash.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 6, *options)[None],
        flash.flash_attn_varlen_kvpacked_func(q[0], kv[0], offsets, offsets, 6, 6, *options)[None],
    ):
        assert_same(out, expected)
        assert_same(torch.autograd.grad(out.sum(), qkv), gradient)
    assert addresses == {qkv.data_ptr()}


@pytest.mark.parametrize("paged", [False, True])
def test_packed_sequences_attend_separately(interpreted, paged):
    q, (k, v), slopes = randn(8, 4, 8), randn(2, 10, 2, 8), randn(3, 4).abs()
    pieces = zip(q.split([0, 5, 3]), k.split([4, 0, 6]), v.split([4, 0, 6]), slopes, strict=True)
    outs, lses = zip(*(dense(a, b, c, causal=True, alibi_slopes=s) for a, b, c, s in pieces), strict=True)
    table = int32([4, 3, 0], [0, 0, 0], [2, 1, 0]) if paged else None
    k, v = (x.view(5, 2, 2, 8).flip(0) if paged else x for x in (k, v))
    lengths, options = (int32(0, 0, 5, 8), int32(0, 4, 4, 10), 5, torch.tensor(6)), {"alibi_slopes": slopes}
    result = flash.flash_attn_varlen_func(
        q, k, v, *lengths, 0, None, True, **options, return_attn_probs=True, block_table=table
    )
    assert_same(result[:2], (torch.cat(outs), torch.cat(lses, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "addressing", "interleaved", "options"),
    [
        (2, {}, True, {"causal": True}),
        (2, {"num_splits": 2}, False, {}),
        (3, {"cache_batch_idx": int32(2, 0)}, False, {"window_size": (3, 1)}),
        (1, {"cache_leftpad": int32(2, 5)}, True, {"alibi_slopes": torch.arange(4.0) / 4}),
        (6, {"cache_leftpad": int32(3, 1)}, True, {"causal": True}),
        (2, {"block_table": int32([3, 4, 5], [0, 1, 2])}, True, {"causal": True, "softcap": 2.0}),
    ],
)
def test_the_cache_call_rotates_appends_and_attends(interpreted, queries, addressing, interleaved, options):
    q, (k, v), caches, lengths = randn(2, queries, 4, 8), randn(2, 2, 2, 2, 8), randn(2, 3, 12, 2, 8), int32(3, 7)
    angles, padding = randn(16, 3), addressing.get("cache_leftpad", (0, 0))
    rows = (1, 0) if "block_table" in addressing else addressing.get("cache_batch_idx", (0, 1))
    for row, start, end in zip(rows, padding, lengths, strict=True):
        caches[:, row, :start] = caches[:, row, end:] = math.nan
    after, expected, tables = caches.clone(), [], (angles.cos(), angles.sin())
    for b, (row, start, end) in enumerate(zip(rows, padding, lengths, strict=True)):
        after[0, row, end : end + 2] = rotated(k[b], *tables, end + torch.arange(2), interleaved)
        after[1, row, end : end + 2] = v[b]
        positions = end + torch.arange(queries) * ("causal" in options or "window_size" in options)
        expected.append(
            dense(rotated(q[b], *tables, positions, interleaved), *after[:, row, start : end + 2], **options)
        )
    given = caches.view(2, 9, 4, 2, 8) if "block_table" in addressing else caches
    options = {**options, **addressing, "rotary_interleaved": interleaved, "return_softmax_lse": True}
    result = flash.flash_attn_with_kvcache(q, *given, k, v, *tables, lengths, **options)
    assert_same(result, [torch.stack(each) for each in zip(*expected, strict=True)])
    assert_same(caches, after)
    assert lengths.tolist() == [3, 7]


@pytest.mark.parametrize("length", [None, 5])
def test_cache_seqlens_may_be_a_number_or_absent(interpreted, length):
    q, (k, v) = randn(2, 1, 2, 8), randn(2, 2, 9, 2, 8)
    assert_same(flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=length), dense(q, k[:, :length], v[:, :length])[0])


def test_options_may_be_tensors(interpreted):
    tensors, options = randn(3, 1, 6, 2, 8), {"window_size": torch.tensor([2, 1]), "softmax_scale": torch.tensor(0.25)}
    assert_same(flash.flash_attn_func(*tensors, **options), dense(*tensors, 0.25, window_size=(2, 1))[0])


def test_pages_that_require_a_gradient_raise_only_in_backward(interpreted):
    q, k, v = randn(3, 1, 4, 2, 8).requires_grad_()
    lengths = int32(0, 4), int32(0, 4), 4, 4
    for out in (
        flash.flash_attn_with_kvcache(q, k, v),
        flash.flash_attn_varlen_func(q[0], k, v, *lengths, block_table=int32([0]))[None],
    ):
        assert_same(out, dense(q, k, v)[0])
        with pytest.raises(ak.Unavailable, match="no backward pass"):
            out.sum().backward()


@pytest.mark.slow
def test_a_cache_step_compiles_into_one_graph(interpreted):
    (q, k, v), (cos, sin), caches = randn(3, 2, 1, 2, 8), randn(2, 9, 2), randn(2, 2, 9, 2, 8)
    ours, theirs = (
        (call(q, *each, k, v, cos, sin, int32(3, 7)), each)
        for call, each in (
            (torch.compile(flash.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"), caches.clone()),
            (flash.flash_attn_with_kvcache, caches),
        )
    )
    assert_same(ours, theirs)


def test_padding_is_removed_and_put_back():
    x, used, unused = randn(2, 4, 3), int32([0, 1, 1, 0], [1, 0, 0, 0]), int32([0, 0, 0, 1], [0, 0, 0, 0])
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(x, used, unused)
    assert (indices.tolist(), offsets.tolist(), longest, lengths.tolist()) == ([1, 2, 3, 4], [0, 3, 4], 3, [2, 1])
    assert_same(bert_padding.pad_input(tokens, indices, 2, 4), x * (used + unused)[..., None])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, int32([1, 2, 0, 0], [4, 0, 0, 0])
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_version_3_takes_chunks_and_a_query_for_the_values(interpreted):
    (q, qv, k, v), call = randn(4, 1, 6, 2, 8), flash3.flash_attn_func
    chunks = zip(*(x.split(4, 1) for x in (torch.cat([q, qv], -1), torch.cat([k, v], -1), v)), strict=True)
    outs, lses = zip(*(dense(*each, causal=True) for each in chunks), strict=True)
    result = call(q, k, v, None, True, qv, attention_chunk=4, return_attn_probs=True)
    assert_same(result, (torch.cat(outs, 1), torch.cat(lses, 2)))
    stacked = flash3.flash_attn_qkvpacked_func(torch.cat([q, k[:, :, :1], v[:, :, :1]], 2), num_heads_q=2)
    assert_same(stacked, dense(q, k[:, :, :1], v[:, :, :1])[0])


def test_version_3_descales_eight_bit_floats(interpreted):
    q, (k, v) = randn(2, 5, 4, 16).to(torch.float8_e4m3fn), randn(2, 2, 7, 2, 16).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2, 2) + 0.5
    out = flash3.flash_attn_func(q, k, v, None, False, None, *scales)
    exact = (
        x.double() * each.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, each in zip((q, k, v), scales, strict=True)
    )
    torch.testing.assert_close(out, dense(*exact)[0].bfloat16(), rtol=2**-7, atol=2**-7)


def test_version_3_leaves_out_tokens_that_are_not_in_use(interpreted):
    q, (k, v) = randn(7, 2, 8), randn(2, 9, 2, 8)
    expected = torch.zeros_like(q)
    expected[:2], expected[3:] = (
        dense(q[:2], k[:4], v[:4], causal=True)[0],
        dense(q[3:], k[5:8], v[5:8], causal=True)[0],
    )
    k[4] = v[4] = k[8] = v[8] = math.nan
    lengths = int32(0, 3, 7), int32(0, 5, 9), 4, 5, int32(2, 4), int32(4, 3)
    assert_same(flash3.flash_attn_varlen_func(q, k, v, *lengths, causal=True), expected)


def test_version_3_appends_packed_tokens_and_combines(interpreted):
    (q, k, v), caches, offsets = randn(3, 3, 2, 8), randn(2, 2, 9, 2, 8), int32(0, 2, 3)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "causal": True, "page_table": int32([1], [0])}
    out = flash3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=int32(3, 6), **options)
    assert_same(torch.cat([caches[:, 1, 3:5], caches[:, 0, 6:7]], 1), torch.stack([k, v]))
    assert_same(out, torch.cat([dense(q[:2], *caches[:, 1, :5], causal=True)[0], dense(q[2:], *caches[:, 0, :7])[0]]))
    outs, lses = zip(*(dense(q[None], *part) for part in caches[:, :1].split(5, 2)), strict=True)
    assert_same(
        flash3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)[0], dense(q[None], *caches[:, :1])[0]
    )


def test_dropout_follows_the_seed(interpreted):
    q, outs = randn(1, 6, 2, 8), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(flash.flash_attn_func(q, q, q, 0.5))
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])


@pytest.mark.slow
def test_training_calls_compile_into_one_graph(interpreted):
    def model(qkv, offsets):
        hidden = flash.flash_attn_qkvpacked_func(qkv, window_size=(3, 0), softcap=7.0)[0]
        return flash.flash_attn_varlen_func(hidden, hidden, hidden, offsets, offsets, 4, 4, causal=True)

    arguments = randn(1, 6, 3, 2, 8), int32(0, 2, 6)
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(*arguments), model(*arguments))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("window_size", {"window_size": 4}),
        ("window_size", {"window_size": (None, None)}),
        ("softcap", {"softcap": -1.0}),
        ("dropout_p", {"dropout_p": [0.1]}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(3)}),
        ("return_attn_probs", {"dropout_p": 0.1, "return_attn_probs": True, "block_table": int32([0])}),
        ("max_seqlen_k", {"max_seqlen_k": 3}),
        ("cu_seqlens_q", {"cu_seqlens_q": torch.tensor([0.0, 4.0])}),
    ],
)
def test_a_bad_option_is_named(interpreted, name, changes):
    lengths = {"cu_seqlens_q": int32(0, 4), "cu_seqlens_k": int32(0, 4), "max_seqlen_q": 4, "max_seqlen_k": 4}
    with pytest.raises(ak.AttnkitError, match=name):
        flash.flash_attn_varlen_func(*randn(3, 4, 2, 8), **lengths | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cache_seqlens", {"cache_seqlens": None}),
        ("cache_seqlens", {"cache_seqlens": int32(1, 2)}),
        ("holds 0 to 4", {"cache_seqlens": 4}),
        ("v:", {"v": None}),
        ("rotary_sin", {"rotary_cos": torch.ones(4, 2)}),
        ("rotary_cos", {"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2), "k": None, "v": None}),
        ("cache_batch_idx", {"cache_batch_idx": int32(0), "block_table": int32([0])}),
        ("cache_leftpad", {"cache_leftpad": int32(0, 0)}),
    ],
)
def test_a_bad_cache_call_is_named_and_writes_nothing(interpreted, name, changes):
    (q, k, v), caches = torch.ones(3, 1, 1, 2, 8), torch.zeros(2, 1, 4, 2, 8)
    with pytest.raises(ak.InvalidInput, match=name):
        flash.flash_attn_with_kvcache(q, *caches, **{"k": k, "v": v, "cache_seqlens": 1} | changes)
    assert not caches.any()


@pytest.mark.gpu
def test_stacked_tensors_train_on_a_gpu():
    qkv = torch.randn(2, 200, 3, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    out = flash.flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True).transpose(1, 2)
    assert_accurate(out, ak.Attention(mask=Causal()), q, k, v)
    assert_accurate_gradients(out, ak.Attention(mask=Causal()), q, k, v)


@pytest.mark.gpu
def test_a_padded_cache_decodes_on_a_gpu():
    (q, k, v), caches = (torch.randn(each, device="cuda").bfloat16() for each in ((3, 1, 1, 4, 64), (2, 1, 300, 4, 64)))
    caches[:, :, :70] = caches[:, :, 250:] = math.nan
    # Quarter turns are exact, so the rotation adds no error of its own.
    cos, sin = torch.zeros(300, 16).to(q), torch.ones(300, 16).to(q)
    out = flash.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, 250, cache_leftpad=int32(70).cuda(), causal=True)
    q, k = (rotated(x[0], cos, sin, [250], True)[None] for x in (q, k))
    assert torch.equal(caches[:, :, 250:251], torch.stack([k, v]))
    assert_accurate(out.transpose(1, 2), ak.Attention(), q.transpose(1, 2), *caches[:, :, 70:251].transpose(2, 3))
