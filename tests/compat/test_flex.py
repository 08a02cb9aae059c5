"""The drop-in against torch's own block masks, and FlexAttention's meaning written densely."""

import gc
import inspect
import math
import weakref

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, or_masks

import attnkit as ak
from attnkit import dsl
from attnkit.compat import create_block_mask, flex_attention
from attnkit.ops.plan.specialised import Traced
from attnkit.testing import assert_accurate, assert_accurate_gradients


@pytest.fixture
def tensors():
    """q, k and v, for a test that runs through the interpreter."""
    torch.manual_seed(0)
    with ak.interpret():
        yield [torch.randn(2, 2, 12, 8, dtype=torch.float64) for _ in range(3)]


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def dense(q, k, v, score_mod=None, mask_mod=torch_flex.noop_mask):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices) if score_mod else scores
    weights = scores.exp() * mask_mod(*indices)
    total = weights.sum(-1, keepdim=True)
    return weights / total.where(total > 0, 1) @ v


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("ours", [flex_attention, create_block_mask])
def test_arguments_are_in_torchs_order(ours):
    expected = list(inspect.signature(getattr(torch_flex, ours.__name__)).parameters)
    assert list(inspect.signature(ours).parameters)[: len(expected)] == expected


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("create", [create_block_mask, torch_flex.create_block_mask])
def test_combined_masks_and_a_learned_bias_train(tensors, create):
    documents, bias = torch.tensor([[0] * 5 + [1] * 7, [0] * 9 + [1] * 3]), torch.randn(2, 12, dtype=torch.float64)
    sources = [x.requires_grad_() for x in (*tensors, bias)]

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + bias[h, (q_idx - kv_idx).abs()]

    mask_mod = and_masks(
        or_masks(causal, lambda b, h, i, j: j < h), lambda b, h, i, j: documents[b, i] == documents[b, j]
    )
    out = flex_attention(*tensors, score_mod, create(mask_mod, 2, 2, 12, 12, "cpu", (4, 2)))
    expected = dense(*tensors, score_mod, mask_mod)
    assert_same(*((each, *torch.autograd.grad(each.square().sum(), sources)) for each in (out, expected)))


def test_new_closures_reuse_kernels_and_are_not_kept(tensors, monkeypatch):
    def step(requires_grad):
        bias = torch.randn(12, dtype=torch.float64, requires_grad=requires_grad)
        out = flex_attention(*tensors, score_mod := lambda score, b, h, i, j: score - bias[j])
        results = out, dense(*tensors, score_mod)
        assert_same(*(torch.autograd.grad(each.sum(), bias) if requires_grad else each for each in results))
        return weakref.ref(bias)

    biases = [step(False), step(True)]
    monkeypatch.delattr(Traced, "backward_passes")
    monkeypatch.delattr(Traced, "__init__")
    biases += [step(False), step(True)]
    gc.collect()
    assert [each() for each in biases] == [None] * 4


def test_a_call_sees_the_current_captured_values(tensors):
    factor, reach = 1.0, torch.tensor(1)
    score_mod, mask_mod = lambda score, b, h, i, j: score * factor, lambda b, h, i, j: (i - j).abs() <= reach
    mask = create_block_mask(mask_mod, None, None, 12, 12, BLOCK_SIZE=2)
    assert_same(flex_attention(*tensors, score_mod, mask), dense(*tensors, score_mod, mask_mod))
    assert mask.sparsity() > 50
    factor, _ = 2.0, reach.fill_(6)
    assert_same(flex_attention(*tensors, score_mod, mask), dense(*tensors, score_mod, mask_mod))


@pytest.mark.parametrize("inference", [False, True])
def test_handmade_lists_hide_and_show_whole_blocks(tensors, inference):
    with torch.inference_mode(inference):
        counts, partial, full = torch.tensor([[1, 1, 0], [0, 1, 1], [2, 2, 1]], dtype=torch.int32).view(3, 1, 1, 3)
        partial, full = (x[..., None].repeat(1, 1, 1, 3) for x in (partial, full))
        mask = BlockMask.from_kv_blocks(counts, partial, counts.clone(), full, BLOCK_SIZE=4, mask_mod=causal)
        for shown in (2, 0):
            full[0, 0, 1, 0] = shown

            def meaning(b, h, i, j, shown=shown):
                return (i < 8) & (((i // 4 == j // 4) & (i >= j)) | (j // 4 == torch.where(i < 4, 2, shown)))

            assert_same(flex_attention(*tensors, block_mask=mask), dense(*tensors, mask_mod=meaning))


def test_a_block_mask_takes_no_memory_until_its_lists_are_read():
    mask = create_block_mask(causal, None, 3, 2**24, 2**24).to("cpu")
    assert isinstance(mask, BlockMask) and mask.shape == (1, 3, 2**24, 2**24)
    ours, theirs = (f(causal, 2, None, 300, 200, "cpu") for f in (create_block_mask, torch_flex.create_block_mask))
    assert str(ours) == str(theirs)
    assert_same(ours._adjust(100, 100).to_dense(), theirs._adjust(100, 100).to_dense())


def test_edits_to_the_lists_are_obeyed(tensors):
    mask = create_block_mask(causal, None, None, 12, 12, "cpu", 4)
    mask.full_kv_num_blocks.zero_()
    expected = dense(*tensors, mask_mod=lambda b, h, i, j: (i >= j) & (i // 4 == j // 4))
    assert_same(flex_attention(*tensors, block_mask=mask), expected)


def test_a_slice_decodes_once_it_has_a_function(tensors):
    q, k, v = tensors
    row = create_block_mask(causal, None, None, 12, 12, "cpu", 4)[:, :, 1]
    row.seq_lengths = 1, 12
    with pytest.raises(ak.InvalidInput, match="block_mask: a slice"):
        flex_attention(q[:, :, 6:7], k, v, block_mask=row)
    row.mask_mod = lambda b, h, i, j: i + 6 >= j
    assert_same(flex_attention(q[:, :, 6:7], k, v, block_mask=row), dense(q, k, v, mask_mod=causal)[:, :, 6:7])


def test_keys_are_shared_and_the_lse_is_natural(tensors):
    q, k, v = tensors[0], tensors[1][:1, :1], tensors[2][:1, :1]
    expected = (q @ k.mT / 2).softmax(-1) @ v, (q @ k.mT / 2).logsumexp(-1)
    assert_same(flex_attention(q, k, v, None, None, 0.5, True, True), expected)
    out, aux = flex_attention(q, k, v, scale=0.5, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert_same((out, aux.lse), expected)
    assert flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest())[1] == (None, None)


def test_hints_a_tensor_scale_and_a_narrower_cache_are_taken(tensors):
    q, k, v = tensors[0], tensors[1].half(), tensors[2].float()
    out = flex_attention(q, k, v, scale=torch.tensor(0.5), kernel_options={"BLOCK_M": 64})
    assert_same(out, (q @ k.double().mT / 2).softmax(-1) @ v.double())


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 150])
def test_max_scores_are_those_of_the_visible_keys(family, queries):
    q, k, v = family.tensors(queries, 200, dtype=torch.bfloat16)
    mask = create_block_mask(lambda b, h, i, j: (j % 3 == 0) & (j < 150 - i * h * 2), 1, 2, queries, 200)
    _, aux = flex_attention(q, k, v, lambda s, b, h, i, j: s - 9, mask, return_aux=AuxRequest(max_scores=True))
    visible = mask.mask_mod(*torch.meshgrid(*map(torch.arange, (1, 2, queries, 200)), indexing="ij"))
    scores = (q.double() @ k.double().mT).cpu() / 8 - 9
    torch.testing.assert_close(aux.max_scores.cpu(), scores.masked_fill(~visible, -math.inf).amax(-1).float())


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def assert_trains_alike(out, expected, sources):
    assert_same(*((each, *torch.autograd.grad(each.square().sum(), sources)) for each in (out, expected)))


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("dynamic", [None, True])
def test_closures_that_a_compiled_function_makes_train_in_one_graph(tensors, dynamic):
    gain, table = 0.5, torch.nn.Embedding(5, 3).double()

    def model(attend, q, k, v):
        bias, length = q[0, :, :, 0] * 2, q.shape[2]

        def score_mod(score, b, h, i, j):
            score += bias.cumsum(1)[h][j] * gain
            return score + table((i - j) % 5).sum(-1)

        return attend(q, k, v, score_mod, lambda b, h, i, j: (i >= j) | (j == length - 1))

    def fused(q, k, v, score_mod, mask_mod):
        return flex_attention(q, k, v, score_mod, create_block_mask(mask_mod, 1, 1, q.shape[2], k.shape[2]))

    call = compiled(lambda *given: model(fused, *given), dynamic=dynamic)
    for length, gain in ((12, 0.5), (9, 0.5), (7, -2.0)):  # noqa: B007
        given = [x[:, :, :length].clone().requires_grad_() for x in tensors]
        assert_trains_alike(call(*given), model(fused, *given), [*given, table.weight])


@pytest.mark.slow
@pytest.mark.parametrize("create", [create_block_mask, torch_flex.create_block_mask])
def test_the_compiled_function_itself_follows_its_arguments(tensors, create):
    call = compiled(flex_attention)
    for reach in (torch.tensor(1), torch.tensor(6)):
        mask = create(lambda b, h, i, j, reach=reach: (i - j).abs() <= reach, None, None, 12, 12, "cpu", 4)
        out, aux = call(*tensors, block_mask=mask, return_aux=AuxRequest(lse=True, max_scores=True))
        assert_same(out, dense(*tensors, mask_mod=mask.mask_mod))
        assert_same(aux, flex_attention(*tensors, block_mask=mask, return_aux=AuxRequest(True, True))[1])


def test_a_compiled_function_stops_gradients_where_its_hook_does(tensors):
    def score_mod(score, b, h, i, j):
        with torch.no_grad():
            size = score.abs()
        return score * size

    given = [x.requires_grad_() for x in tensors]
    assert_trains_alike(compiled(flex_attention)(*given, score_mod), dense(*given, score_mod), given)


@pytest.mark.slow
def test_a_mask_whose_lists_have_been_read_compiles_in_one_graph(tensors):
    mask = create_block_mask(causal, None, None, 12, 12, BLOCK_SIZE=4)
    assert mask.sparsity() > 0
    assert_same(compiled(flex_attention)(*tensors, block_mask=mask), flex_attention(*tensors, block_mask=mask))


@pytest.mark.slow
def test_a_hook_that_dynamo_cannot_trace_breaks_the_graph(tensors):
    def score_mod(score, b, h, i, j):
        return dsl.tanh(score)

    out = compiled(flex_attention, fullgraph=False)(*tensors, score_mod)
    assert_same(out, dense(*tensors, lambda s, *_: s.tanh()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scale", {"scale": torch.ones((), requires_grad=True)}),
        ("return_lse", {"return_aux": AuxRequest(), "return_lse": True}),
        ("score_mod", {"score_mod": 1.0}),
        ("block_mask", {"block_mask": causal}),
        ("block_mask", {"block_mask": create_block_mask(causal, None, None, 12, 13)}),
        ("block_mask", {"block_mask": create_block_mask(causal, None, 3, 12, 12)}),
        ("enable_gqa", {"query": torch.ones(2, 4, 12, 8)}),
    ],
)
def test_an_argument_that_is_not_honoured_is_named(tensors, name, options):
    with pytest.raises(ak.AttnkitError, match=name):
        flex_attention(**dict(zip(("query", "key", "value"), tensors, strict=True)) | options)


@pytest.mark.parametrize(
    "change",
    [{"mask_mod": lambda s, b, h, i, j: s}, {"Q_LEN": -1}, {"BLOCK_SIZE": 0}, {"compute_dq_write_order": True}],
)
def test_a_bad_block_mask_argument_is_named(change):
    with pytest.raises(ak.AttnkitError, match=next(iter(change))):
        create_block_mask(**{"mask_mod": causal, "B": 1, "H": 1, "Q_LEN": 4, "KV_LEN": 4} | change)


@pytest.mark.gpu
def test_torchs_block_mask_trains_on_a_gpu():
    q, k, v = (torch.randn(1, 2, 300, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    out = flex_attention(q, k, v, block_mask=torch_flex.create_block_mask(causal, None, None, 300, 300, "cuda"))
    assert_accurate(out, ak.Attention(mask=causal), q, k, v)
    assert_accurate_gradients(out, ak.Attention(mask=causal), q, k, v)


def test_torch_s_default_block_mask_fits_any_size(tensors):
    assert_same(flex_attention(*tensors, block_mask=torch_flex._create_empty_block_mask(*tensors[:2])), dense(*tensors))
