"""The suite on a whole model: SmolLM2-135M's configuration, with seeded random weights."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import Unavailable
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.timing import Call, median_host_seconds

_SMOLLM2: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "initializer_range": 1 / 24,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    "tie_word_embeddings": True,
}
_TINY = {"vocab_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
_CHECKED_TOKENS = 256
_PEER = "sdpa"


def model(settings: Settings) -> Iterator[Row]:
    """Prefill on the CPU, and a training step on a GPU, where one sequence leaves the device waiting for the host."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("this suite needs the transformers package.")
    from attnkit.compat.transformers import register

    register(OURS)
    length = 128 if settings.tiny else 4096
    for batch in (1, 4) if settings.gpu and not settings.tiny else (1,):
        row = Row(f"SmolLM2-135M b{batch} s{length} {'training step' if settings.gpu else 'prefill'}")
        models = {name: _network(name, settings) for name in (OURS, _PEER)}
        shape, generator = (batch, length), torch.Generator().manual_seed(0)
        tokens = torch.randint(models[OURS].config.vocab_size, shape, generator=generator).to(settings.device)
        calls: dict[str, Call] = {}
        for name, network in models.items():
            with row.attempt(name, ours=name == OURS):
                if name == OURS:
                    _check(network, models[_PEER], tokens[:1, :_CHECKED_TOKENS], settings)
                call = (
                    _training(network, tokens, settings) if settings.gpu else functools.partial(_last, network, tokens)
                )
                call()
                calls[name] = call
        seconds = median_host_seconds(calls, settings, count=3 if settings.gpu else 1)
        row.figures = {name: tokens.numel() / each for name, each in seconds.items()}
        yield row.compared()


def _network(implementation: str, settings: Settings) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**(_SMOLLM2 | _TINY if settings.tiny else _SMOLLM2))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=settings.dtype)
    return network.to(settings.device).eval()


@torch.no_grad()
def _last(network: Any, tokens: Tensor, count: int = 1) -> Tensor:
    return network(tokens, logits_to_keep=count).logits


def _check(ours: Any, peer: Any, tokens: Tensor, settings: Settings) -> None:
    exact = _last(_network("eager", settings).double(), tokens, tokens.shape[1])
    error, usual = ((_last(each, tokens, tokens.shape[1]) - exact).abs().max().item() for each in (ours, peer))
    if not error <= 2 * usual + 4 * torch.finfo(settings.dtype).eps * exact.abs().max().item():
        raise WrongResult(f"the logits are {error:.3g} from float64, and {_PEER}'s {usual:.3g}")


def _training(network: Any, tokens: Tensor, settings: Settings) -> Call:
    optimiser = torch.optim.AdamW(network.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        network(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        settings.synchronize()

    return step
