"""Each of Transformers' model types trains and generates as with eager attention. `make test-transformers` runs it."""

import warnings

import pytest
import torch

import attnkit as ak
from attnkit.compat.transformers import register
from tests.compat.tiny_models import KINDS, TOKENS, build, tiny


def results(output, batch):
    """Its floating tensors, without the rows of padding."""
    values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    found = [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point() and each.numel()]
    kept = batch.get("attention_mask")
    return [each[kept.bool()] if kept is not None and each.shape[:2] == (2, TOKENS) else each for each in found]


def infer(model, batch):
    with torch.no_grad():
        return results(model(**batch), batch)


def train(model, batch):
    outputs = [each[each.isfinite()] for each in results(model(**batch), batch)]
    sum((each * torch.randn(each.shape)).sum() for each in outputs).backward()
    return [torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])]


def weigh(model, batch):
    with torch.no_grad():
        output = model(**batch, output_attentions=True)
    found = [each for name in output if name.endswith("attentions") for each in output[name]]
    return [each[:, :, : TOKENS - 3] for each in found if isinstance(each, torch.Tensor) and each.ndim == 4]


def generate(model, batch, **options):
    """Prompts are padded on the left, where eager attention averages values, and a recurrent layer may pass that on."""
    if model.config._attn_implementation == "eager" and model.config.model_type == "recurrent_gemma":
        model = build(type(model), model.config, "sdpa")
    prompts = {name: each.flip(1) if name == "attention_mask" else each for name, each in batch.items()}
    prompts.pop("decoder_input_ids", None)
    options |= {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return list(model.generate(**prompts, **options).logits)


def generate_from_a_static_cache(model, batch):
    return generate(model, batch, cache_implementation="static")


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_agrees_with_eager_attention(kind, monkeypatch, record_property):
    register()
    if isinstance(found := tiny(kind), str):
        pytest.skip(f"no tiny model runs with eager attention. {found}")
    (eager, config, batch), calls, forward = found, [], ak.Attention.forward
    monkeypatch.setattr(ak.Attention, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ours = build(type(eager), config, "attnkit")
    ours.load_state_dict(eager.state_dict())
    if any(each.isnan().all() for each in infer(eager, batch)):  # its eager attention is broken
        eager = build(type(eager), config, "sdpa")
    for task in (infer, train, weigh, generate, generate_from_a_static_cache):
        if task is weigh and eager.config._attn_implementation == "sdpa":
            continue
        try:
            torch.manual_seed(0)
            expected = task(eager, batch)
        except Exception:  # not every model can do everything
            continue
        torch.manual_seed(0)
        for got, wanted in zip(task(ours, batch), expected, strict=True):
            largest = wanted.nan_to_num(0, 0, 0).abs().max().item()
            message = f"{task.__name__}: {{}}".format
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * largest, equal_nan=True, msg=message)
        record_property("compared", task.__name__)
    record_property("calls", len(calls))
    assert calls or any("would never call" in str(each.message) for each in warned), "it silently ignored the name"
