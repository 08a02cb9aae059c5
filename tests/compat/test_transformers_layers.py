"""Layers that compute with their masks, select keys, or go around the attention interface, and continuous batching."""

import pytest
import torch

import attnkit as ak
from attnkit.components import SlidingWindow

transformers = pytest.importorskip("transformers", minversion="5.27")

from attnkit.compat._model_masks import describe_mask  # noqa: E402
from attnkit.compat.transformers import register  # noqa: E402
from tests.compat.test_transformers import assert_same, assert_train_alike, padded, twins  # noqa: E402
from tests.compat.tiny_models import build, tiny  # noqa: E402


@pytest.fixture(autouse=True)
def registered(set_threads):
    register()
    torch.manual_seed(0)
    set_threads(1)


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of attention."""
    found, forward = [], ak.Attention.forward
    monkeypatch.setattr(ak.Attention, "forward", lambda *args, **named: found.append(named) or forward(*args, **named))
    with ak.interpret():
        yield found


SIZES = {
    "batch_size": 2,
    "q_length": 3,
    "kv_length": 5,
    "q_offset": 2,
    "attention_mask": padded(5)["attention_mask"] > 0,
}
USES = {
    "reflected": lambda mask: torch.ones(5) + mask,
    "compared": lambda mask: mask < -1,
    "method": lambda mask: mask.bool().sum(-1),
    "listed": lambda mask: torch.cat([mask, mask], -1),
    "keyword": lambda mask: torch.add(torch.ones(()), other=mask),
    "converted": lambda mask: mask.to(torch.float64),
    "indexed": lambda mask: mask[:, 0, 1],
    "sliced": lambda mask: mask.to("cpu")[:, :, -2:, :] * 1,
    "written": lambda mask: (mask.__setitem__((..., 0), 7), mask[:, :, 1:, :] * 1)[1],
}


@pytest.mark.parametrize("use", USES)
def test_a_mask_that_is_computed_with_is_eager_attention_s(use):
    assert torch.equal(USES[use](describe_mask(**SIZES)), USES[use](transformers.masking_utils.eager_mask(**SIZES)))


def test_a_mask_that_is_only_measured_moved_or_cut_to_its_last_queries_is_not_built():
    mask = describe_mask(**SIZES)
    last = mask.to("cpu", torch.float32)[:, :, -1:, :]
    assert (last.size(), last.dim(), last.dtype) == ((2, 1, 1, 5), 4, torch.float32)
    assert mask.tensor is last.tensor is None


def test_attention_sees_what_a_model_writes_to_its_mask(calls):
    def hide_the_second_key(module, args, kwargs):
        kwargs["attention_mask"][..., 1] = -1e30

    models, tokens = twins("llama"), torch.randint(50, (1, 6))
    for model in models:
        model.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    with torch.no_grad():
        assert_same(*(model(tokens).logits for model in models))


def test_stray_keys_of_a_batch_are_ignored_and_a_layer_s_own_are_not(calls):
    (ours, eager), tokens = twins("llama"), torch.randint(50, (1, 6))
    with torch.no_grad():
        assert_same(ours(tokens, indices=torch.zeros(1), sinks=3, source="web").logits, eager(tokens).logits)
    with pytest.raises(ak.Unavailable, match="temperature"):
        transformers.AttentionInterface()["attnkit"](torch.nn.Module(), *torch.ones(3, 1, 1, 2, 8), temperature=2.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["falcon", "bridgetower", "diffusion_gemma", "minimax_m3_vl_text", "inkling2_text", "data2vec-vision"]
)
def test_unusual_layers_agree_with_eager_attention(calls, kind):
    eager, config, batch = tiny(kind)
    with torch.no_grad():
        assert_same(*(model(**batch)[0][:, :9] for model in (build(type(eager), config, "attnkit"), eager)))
    assert calls


@pytest.mark.slow
def test_a_model_that_negates_its_mask_gets_a_boolean_one(calls):
    eager, config, batch = tiny("nemotron_asr_streaming_encoder")
    with torch.no_grad():
        assert_same(*(build(type(eager), config, each)(**batch)[0] for each in ("attnkit", "sdpa")))


@pytest.mark.slow
def test_sparse_indices_are_gathered(calls):
    eager, config, batch = tiny("deepseek_v32")
    ours, kept = build(type(eager), config, "attnkit"), batch["attention_mask"].bool()
    with torch.no_grad():
        assert_same(ours(**batch).logits[kept], eager(**batch).logits[kept])
    assert_train_alike((ours, eager), batch, kept)
    assert {each["selected"].blocks.shape for each in calls} == {(2, 1, 12, 8)}


@pytest.mark.parametrize("queries", [5, 70])
@pytest.mark.parametrize("masked", [False, True])
def test_indices_that_repeat_or_are_out_of_range_mean_what_their_mask_does(calls, queries, masked):
    (q, k, v), indices = torch.randn(3, 1, 2, queries, 8), torch.randint(-2, queries + 2, (1, queries, 4))
    visible = transformers.masking_utils.build_selection_mask(indices, queries)[:, None]
    attend = transformers.AttentionInterface()["attnkit"]
    output, _ = attend(torch.nn.Module(), q, k, v, visible if masked else None, indices=indices)
    assert_same(output.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, visible))
    assert ("selected" in calls[0]) == (queries == 5 or not masked)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(
    "kind", ["gemma2", "gpt_oss", "t5", "deepseek_v32", "inkling2_text", "falcon", "granite_swa", "data2vec-vision"]
)
def test_attentions_are_eager_attention_s(calls, kind):
    eager, config, batch = tiny(kind)
    with torch.no_grad():
        results = [each(**batch, output_attentions=True) for each in (build(type(eager), config, "attnkit"), eager)]
    names = [name for name in results[1] if name.endswith("attentions")]
    assert names
    for name in names:
        assert_same(*(torch.stack(each[name])[..., :9, :] for each in results))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["static", "static with gradients", "packed"])
def test_attentions_have_a_column_for_each_key_of_their_row(calls, layout):
    models, tokens, offsets = twins("llama"), torch.randint(50, (2, 6)), torch.tensor([0, 6, 12])
    results = []
    for model in models:
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        options = options if layout == "packed" else {"cache": transformers.StaticCache(model.config, 9)}
        with torch.set_grad_enabled(layout != "static"):
            results.append(torch.stack(model(tokens, output_attentions=True, **options).attentions))
    assert_same(*results)


@pytest.mark.slow
def test_a_blueprint_reaches_a_layer_that_calls_sdpa_itself(calls):
    register("narrow", ak.Blueprint(mask=SlidingWindow(2)))
    eager, config, batch = tiny("data2vec-vision")
    with torch.no_grad():
        ours = build(type(eager), config, "narrow")(**batch)[0]
        with ak.compat.patch(ak.Blueprint(mask=SlidingWindow(2))):
            assert_same(ours, build(type(eager), config, "sdpa")(**batch)[0])


@pytest.mark.slow
def test_continuous_batching_gives_the_tokens_of_generate():
    register("placed", ak.Blueprint(score=lambda score, b, h, q_idx, kv_idx: score + 3 * (kv_idx % 3)))
    prompts = [torch.randint(3, 50, (length,)).tolist() for length in (21, 3, 9)]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    for model in twins("gpt_oss")[0], twins("mistral", "placed")[0]:
        batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
        results = model.generate_batch(prompts, config, continuous_batching_config=batching, progress_bar=False)
        alone = [model.generate(torch.tensor([x]), max_new_tokens=6)[0, len(x) :].tolist() for x in prompts]
        assert [each.generated_tokens for each in results.values()] == alone
