"""The example that serves a real model."""

import runpy
from pathlib import Path

import pytest
import torch

from .batches import on

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))


@pytest.mark.slow
@on("cpu")
def test_paged_serving_yields_the_greedy_tokens_of_transformers(family):
    pytest.importorskip("transformers")
    try:
        model, tokeniser = EXAMPLE["load"]("cpu")
    except OSError as error:
        pytest.skip(f"{EXAMPLE['MODEL']} cannot be downloaded: {error}")
    prompts = [EXAMPLE["encode"](tokeniser, prompt) for prompt in EXAMPLE["PROMPTS"]]
    assert min(map(len, prompts)) < EXAMPLE["CHUNK"] < max(map(len, prompts))
    server = EXAMPLE["Server"](model, pages=16)
    server.caches.fill_(torch.nan)
    answers = server.generate(prompts, 8, tokeniser.eos_token_id)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        assert answer == expected[0, len(prompt) :].tolist()
    assert sorted(server.free) == list(range(16))
