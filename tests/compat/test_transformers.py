"""Transformers' models give with attnkit what they give with eager attention."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attnkit as ak
from attnkit.components import Alibi, Sigmoid
from attnkit.ops.recent import Recent
from tests.compat.model_keywords import using

transformers = pytest.importorskip("transformers")

from attnkit.compat.transformers import register  # noqa: E402

_DECODER = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_FIELDS = {
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": 5},
    "gemma2": {**_DECODER, "sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3},
    "gpt_oss": {**_DECODER, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**_DECODER, "attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": []},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
    "modernbert": {**_DECODER, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}


@pytest.fixture(autouse=True)
def registered(set_threads):
    register()
    torch.manual_seed(0)
    set_threads(1)


@pytest.fixture
def interpreted():
    with ak.interpret():
        yield


def twins(kind, name="attnkit", auto="AutoModelForCausalLM", **fields):
    """A tiny random model with our attention, and the same with eager attention."""
    config = transformers.AutoConfig.for_model(kind, **{**_FIELDS[kind], **fields})
    ours, eager = (
        getattr(transformers, auto).from_config(copy.deepcopy(config), attn_implementation=each).eval()
        for each in (name, "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def padded(length=11, side="left"):
    mask = torch.arange(length) >= torch.tensor([[0], [3]])
    return {"input_ids": torch.randint(3, 50, (2, length)), "attention_mask": mask.flip([1] * (side == "right")).long()}


def assert_same(ours, theirs):
    """Two float32 passes through a whole model agree to four digits of their largest value."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def assert_train_alike(models, batch, kept):
    results = [model(**batch)[0][kept] for model in models]
    assert_same(*results)
    upstream = torch.randn_like(results[0])
    for result in results:
        result.backward(upstream)
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        if ours.grad is not None or theirs.grad is not None:
            assert_same(ours.grad, theirs.grad)


def assert_generate_alike(ours, eager, batch, **options):
    common = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    results = ours.generate(**batch, **common, **options), eager.generate(**batch, **common)
    assert_same(*(torch.stack(each.logits) for each in results))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "side"), [("mistral", "right"), ("gemma2", "left"), ("gpt_oss", "left"), ("llama4_text", "left")]
)
def test_padded_batches_train_as_with_eager_attention(interpreted, kind, side):
    batch = padded(side=side)
    assert_train_alike(twins(kind), batch, batch["attention_mask"].bool())


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(("change", "long_ways"), [(None, [1, 0, 1]), ("scale", [2, 0, 2]), ("checkpoints", [8, 8, 8])])
def test_a_layer_repeats_the_call_before_it_only_if_that_is_the_same(interpreted, monkeypatch, change, long_ways):
    calls, forward = [], ak.Attention.forward
    monkeypatch.setattr(ak.Attention, "forward", lambda *args, **named: calls.append(1) or forward(*args, **named))
    monkeypatch.setattr("attnkit.compat.transformers._repeaters", Recent(64))
    models = twins("llama", num_hidden_layers=4)
    for model in models:
        if change == "scale":
            model.model.layers[1].self_attn.scaling = 0.1
        elif change == "checkpoints":
            for layer in model.model.layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    for tokens, expected in zip((9, 9, 10), long_ways, strict=True):
        calls.clear()
        assert_train_alike(models, {"input_ids": torch.randint(50, (2, tokens)), "use_cache": False}, ...)
        assert len(calls) == expected


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "prompt"), [("mistral", 7), ("gemma2", 4), ("gpt_oss", 7), ("llama4_text", 6)])
def test_generation_follows_eager_attention_past_the_window(interpreted, kind, prompt, cache):
    assert_generate_alike(*twins(kind), padded(prompt), cache_implementation=cache)


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [False, True])
def test_a_static_cache_fills_in_chunks(interpreted, gradients):
    (ours, eager), tokens = twins("llama"), torch.randint(50, (2, 9))
    cache = transformers.StaticCache(ours.config, max_cache_len=16)
    with torch.set_grad_enabled(gradients):
        chunks = [ours(chunk, **using(cache)).logits for chunk in tokens.split(3, 1)]
    assert_same(torch.cat(chunks, 1), eager(tokens).logits)


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["no cache", "default cache", "cu_seq_lens", "seq_idx"])
def test_packed_sequences_do_not_see_each_other(interpreted, marks):
    (ours, eager), tokens, lengths = twins("mistral"), torch.randint(50, (1, 12)), [3, 8, 1]
    positions = {"position_ids": torch.cat([torch.arange(each) for each in lengths])[None]}
    offsets = torch.tensor([0, 3, 11, 12])
    options = {
        "no cache": {**positions, "use_cache": False},
        "default cache": positions,
        "cu_seq_lens": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8, "max_length_k": 8},
        "seq_idx": {"seq_idx": torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]},
    }
    apart = torch.cat([eager(each).logits for each in tokens.split(lengths, 1)], 1)
    assert_same(ours(tokens, **options[marks]).logits, apart)


@pytest.mark.slow
def test_cross_attention_and_position_bias_train_and_generate(interpreted):
    models, batch = twins("t5", auto="AutoModelForSeq2SeqLM", decoder_start_token_id=0), padded(side="right")
    assert_train_alike(models, {**batch, "decoder_input_ids": torch.randint(50, (2, 6))}, ...)
    assert_generate_alike(*models, batch, cache_implementation="static")


@pytest.mark.slow
def test_an_encoder_window_looks_both_ways(interpreted):
    batch = padded(side="right")
    assert_train_alike(twins("modernbert", auto="AutoModel"), batch, batch["attention_mask"].bool())


@pytest.mark.slow
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_dimensions_is_the_whole_mask(interpreted, additive):
    (ours, eager), tokens = twins("llama"), torch.randint(50, (2, 9))
    visible = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    bias = torch.where(visible, 0, torch.finfo(torch.float32).min)
    assert_same(ours(tokens, bias if additive else visible).logits, eager(tokens, bias).logits)


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["attention_mask", "position_ids"])
def test_no_tensor_is_length_by_length(marks):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, batch = twins("mistral")[0], {**padded(256), "position_ids": torch.arange(256)[None] % 100}
    with torch.no_grad(), Sizes() as sizes:
        model(batch["input_ids"], **{marks: batch[marks]}, use_cache=False)
    assert 0 < sizes.largest < 256 * 256


def test_checkpointed_layers_see_the_same_mask_again(interpreted):
    models, batch = twins("mistral"), {**padded(), "use_cache": False}
    (getattr(models[0].train(), "activation_checkpointing_enable", None) or models[0].gradient_checkpointing_enable)()
    assert_train_alike(models, batch, batch["attention_mask"].bool())


def test_dropout_applies_only_in_training(interpreted):
    (ours, eager), tokens = twins("llama", attention_dropout=0.5), torch.randint(50, (1, 9))
    with torch.no_grad():
        assert_same(ours(tokens).logits, eager(tokens).logits)
        assert not torch.allclose(ours.train()(tokens).logits, eager(tokens).logits, atol=0.01)


@pytest.mark.slow
def test_a_registered_blueprint_adds_to_the_model_under_any_cache(interpreted):
    register("alibi", ak.Blueprint(score=Alibi()))
    (ours, eager), tokens, slopes = twins("llama", "alibi"), torch.randint(3, 50, (1, 9)), torch.rand(4)
    distance = torch.arange(9)[:, None] - torch.arange(9)
    expected = eager(tokens, torch.where(distance >= 0, -slopes[:, None, None] * distance, -torch.inf)[None]).logits
    with pytest.raises(ak.InvalidInput, match="slopes"):
        ours(tokens)
    with torch.no_grad():
        assert_same(ours(tokens, slopes=slopes).logits, expected)
        for layer in ours.model.layers:
            layer.self_attn.slopes = slopes
        cache = transformers.StaticCache(ours.config, max_cache_len=30)
        assert_same(torch.cat([ours(each, **using(cache)).logits for each in tokens.split(8, 1)], 1), expected)


@pytest.mark.slow
def test_a_padded_model_compiles_into_one_graph(interpreted):
    (ours, eager), batch = twins("llama", num_hidden_layers=1), padded()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    kept = batch["attention_mask"].bool()
    with torch.no_grad():
        assert_same(compiled(**batch).logits[kept], eager(**batch).logits[kept])


@pytest.mark.slow
def test_decoding_from_a_static_cache_compiles_into_one_graph(interpreted):
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    assert_generate_alike(*twins("gemma2"), padded(4), cache_implementation="static", compile_config=config)


@pytest.mark.parametrize(
    "options",
    [
        {"cu_seq_lens_q": torch.tensor([0, 22])},
        {"cu_seq_lens_q": torch.tensor([0, 22]), "cu_seq_lens_k": torch.tensor([0, 22])},
    ],
)
def test_what_is_not_honoured_is_named(options):
    with pytest.raises(ak.AttnkitError, match=next(iter(options))):
        twins("llama")[0](**padded(), **options)


def test_sinks_need_a_softmax():
    register("sigmoid", ak.Blueprint(state=Sigmoid()))
    with pytest.raises(ak.Unavailable, match="s_aux"):
        twins("gpt_oss", "sigmoid")[0](**padded())


@pytest.mark.parametrize("name", ["my_flash", "eager", "sdpa", "user/kernel"])
def test_names_that_transformers_interprets_are_refused(name):
    with pytest.raises(ak.InvalidConfig, match="name"):
        register(name)


def pretrained(auto, name):
    try:
        return [
            auto.from_pretrained(name, attn_implementation=each, dtype=torch.float32) for each in ("attnkit", "eager")
        ]
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cache"), [("openai-community/gpt2", "static"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "dynamic")]
)
def test_real_decoders_generate_as_with_eager_attention(name, cache):
    assert_generate_alike(*pretrained(transformers.AutoModelForCausalLM, name), padded(), cache_implementation=cache)


@pytest.mark.slow
def test_real_bert_encodes_as_with_eager_attention():
    batch = padded(side="right")
    with torch.no_grad():
        assert_same(*(each(**batch)[0] for each in pretrained(transformers.AutoModel, "google-bert/bert-base-uncased")))
