"""Documents are found only where positions restart, and no model ignores the implementation that it was given."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, SlidingWindow
from tests.compat.model_keywords import using

transformers = pytest.importorskip("transformers")

from attnkit.compat._model_documents import _starts  # noqa: E402
from attnkit.compat.transformers import register  # noqa: E402

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def registered():
    register()
    register("narrow", ak.Blueprint(mask=SlidingWindow(2)))
    torch.manual_seed(0)
    with ak.interpret(), torch.no_grad():
        yield


def config(kind, **fields):
    return transformers.AutoConfig.for_model(kind, **SMALL, initializer_range=0.3, **fields)


def decoder(kind="llama", **fields):
    return transformers.AutoModelForCausalLM.from_config(config(kind, **fields), attn_implementation="eager").eval()


def assert_like_eager(model, run, reference=None):
    expected = (reference or run)()
    model.set_attn_implementation("attnkit")
    torch.testing.assert_close(run(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("positions", "starts"),
    [
        ([0, 1, 20, 21], []),
        ([0, 1, 1, 2], []),
        ([0, 0, 1, 1], []),
        ([5, 5, 6, 7], []),
        ([0, 0, 1, 2], [1]),
        ([7, 8, 0, 1], [2]),
        ([2, 3, 2, 2, 3], [2, 3]),
        ([0, 1, 1, 5, 0, 2], [4]),
    ],
)
def test_documents_start_where_positions_restart(positions, starts):
    assert (_starts(torch.tensor([positions]))[0].nonzero().flatten() + 1).tolist() == starts


def test_positions_that_skip_or_repeat_are_one_document():
    model, tokens = decoder(), torch.randint(50, (2, 6))
    positions = torch.tensor([[0, 1, 2, 20, 21, 22], [0, 1, 1, 1, 2, 3]])
    assert_like_eager(model, lambda: model(tokens, position_ids=positions).logits)


@pytest.mark.parametrize("positions", [[0, 1, 1, 9, 10], [0, 1, 2, 0, 1]])
def test_generate_continues_one_sequence(positions):
    model, tokens = decoder(), torch.randint(3, 50, (1, 5))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert_like_eager(model, lambda: model.generate(tokens, position_ids=torch.tensor([positions]), **options).logits)


def test_documents_stay_apart_in_a_static_cache():
    model, tokens, positions = decoder(), torch.randint(50, (2, 5)), torch.tensor([[0, 1, 2, 0, 1]])
    assert_like_eager(
        model,
        lambda: model(tokens, position_ids=positions, **using(transformers.StaticCache(model.config, 9))).logits,
        lambda: torch.cat([model(each).logits for each in tokens.split(3, 1)], 1),
    )


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_remembers_its_documents(static):
    model = decoder("mistral", num_key_value_heads=2, sliding_window=4)
    tokens, positions = torch.randint(50, (1, 9)), torch.tensor([[0, 1, 2, 0, 1, 2, 0, 1, 2]])

    def in_steps():
        cache = transformers.StaticCache(model.config, 12) if static else transformers.DynamicCache(config=model.config)
        steps = zip(tokens.split([5, 1, 2, 1], 1), positions.split([5, 1, 2, 1], 1), strict=True)
        return torch.cat([model(each, position_ids=places, **using(cache)).logits for each, places in steps], 1)

    assert_like_eager(model, in_steps, lambda: torch.cat([model(each).logits for each in tokens.split(3, 1)], 1))


def test_hooks_count_the_keys_that_a_sliding_cache_dropped():
    def by_place(load, b, h, token, column):
        return load(token, column) * (1 + token % 3)

    def thirds(b, h, q_idx, kv_idx, *, q_pos):
        return (kv_idx % 3 != 1) | (q_pos % 4 == 0)

    register("placed", ak.Blueprint(mask=thirds, score=Alibi(), value_reader=by_place))
    model, tokens = decoder("mistral", num_key_value_heads=2, sliding_window=4), torch.randint(50, (1, 9))
    model.set_attn_implementation("placed")
    slopes = torch.rand(2)
    for cache in (transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 12)):
        steps = [model(each, slopes=slopes, **using(cache)).logits for each in tokens.split([5, 1, 2, 1], 1)]
        torch.testing.assert_close(torch.cat(steps, 1), model(tokens, slopes=slopes).logits, rtol=0, atol=1e-4)


def test_documents_under_a_chunked_mask_need_no_cache():
    model = decoder("llama4_text", num_key_value_heads=2, head_dim=8, attention_chunk_size=2, moe_layers=[])
    tokens, positions = torch.randint(50, (1, 5)), torch.tensor([[0, 1, 2, 0, 1]])
    assert_like_eager(model, lambda: model(tokens, position_ids=positions, use_cache=False).logits)
    with pytest.raises(ak.Unavailable, match="use_cache=False"):
        model(tokens, position_ids=positions)


@pytest.mark.parametrize("name", ["attnkit", "narrow"])
def test_a_model_with_attention_of_its_own_warns_or_refuses_a_blueprint(name, tmp_path):
    model = transformers.AutoModel.from_config(config("mpnet"))
    model.save_pretrained(tmp_path)
    for attempt in (
        lambda: transformers.AutoModel.from_config(config("mpnet"), attn_implementation=name),
        lambda: transformers.AutoModelForMaskedLM.from_pretrained(tmp_path, attn_implementation=name),
        lambda: transformers.MPNetModel(config("mpnet", attn_implementation=name)),
        lambda: model.set_attn_implementation(name),
    ):
        expect, kind = (pytest.warns, UserWarning) if name == "attnkit" else (pytest.raises, ak.Unavailable)
        with expect(kind, match=f"would never call '{name}'"):
            attempt()
    assert model.config._attn_implementation == "eager"


def test_no_part_of_a_composite_model_ignores_a_blueprint():
    def build(name):
        both = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config("mpnet"), config("bert"))
        return transformers.AutoModelForSeq2SeqLM.from_config(both, attn_implementation=name)

    model = build("attnkit")
    for attempt in (build, model.set_attn_implementation):
        with pytest.raises(ak.Unavailable, match=r"MPNetModel.*encoder, decoder"):
            attempt("narrow")
        with pytest.raises(ak.Unavailable, match="never call"):
            attempt({"encoder": "narrow"})
    assert model.decoder.config._attn_implementation == "attnkit"
    model.set_attn_implementation({"decoder": "narrow"})
    for each in (model, build({"decoder": "narrow"})):
        assert each.decoder.config._attn_implementation == "narrow"
