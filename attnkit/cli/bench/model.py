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
_STEPS = 8
"""Of one turn, on a GPU."""


def model(settings: Settings) -> Iterator[Row]:
    """Prefill on the CPU, and a training step on a GPU, where one sequence leaves the device waiting for the host."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("this suite needs the transformers package.")
    from attnkit.compat.transformers import register

    register(OURS)
    length = 128 if settings.tiny else 4096
    for batch in (1, 4) if settings.gpu and not settings.tiny else (1,):
        row = Row(f"SmolLM2-135M b{batch} s{length} {'training step' if settings.gpu else 'prefill'}")
        network, generator = _network(_PEER, settings), torch.Generator().manual_seed(0)
        tokens = torch.randint(network.config.vocab_size, (batch, length), generator=generator).to(settings.device)
        with row.attempt(OURS):
            _check(network, tokens[:1, :_CHECKED_TOKENS], settings)
        step = _training(network, tokens, settings) if settings.gpu else functools.partial(_last, network, tokens)
        calls: dict[str, Call] = {}
        for name in (each for each in (OURS, _PEER) if each not in row.problems):
            with row.attempt(name, ours=name == OURS):
                _under(name, network, step)
                calls[name] = functools.partial(_under, name, network, step)
        seconds = median_host_seconds(calls, settings, count=_STEPS if settings.gpu else 1)
        row.figures = {name: tokens.numel() / each for name, each in seconds.items()}
        yield row.compared()


def _network(implementation: str, settings: Settings) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**(_SMOLLM2 | _TINY if settings.tiny else _SMOLLM2))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=settings.dtype)
    return network.to(settings.device).eval()


def _under(implementation: str, network: Any, call: Call) -> Any:
    """Both sides share one network: the steps of two that are alike differ by more than their attention does."""
    network.config._attn_implementation = implementation
    return call()


@torch.no_grad()
def _last(network: Any, tokens: Tensor, count: int = 1) -> Tensor:
    return network(tokens, logits_to_keep=count).logits


def _check(network: Any, tokens: Tensor, settings: Settings) -> None:
    exact = _last(_network("eager", settings).double(), tokens, tokens.shape[1])
    logits = functools.partial(_last, network, tokens, tokens.shape[1])
    error, usual = ((_under(name, network, logits) - exact).abs().max().item() for name in (OURS, _PEER))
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
