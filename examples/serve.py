"""Serve prompts of different lengths from SmolLM2, with a paged cache, chunked prefill and greedy decoding.

    python examples/serve.py                          # downloads the model, 270 MB
    python examples/serve.py "Why is the sky blue?" --tokens 60

Each step packs the next tokens of every unfinished request into one batch: a chunk of a prompt, or the one token that
was just chosen. Transformers supplies the weights and the layers around attention.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

import attnkit as ak
from attnkit.components import Causal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "I have three apples and buy five more. Then I give two to my sister, who is on her way to school and has had no "
    "breakfast, and eat one myself. How many are left? Explain each step.",
)
PAGE_SIZE = 16
CHUNK = 48


@dataclasses.dataclass
class Request:
    """A prompt, followed by what has been generated."""

    tokens: list[int]
    limit: int
    """The length at which it stops."""
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


class Server:
    """A Llama-like model, and the pages that its requests share."""

    def __init__(self, model: Any, pages: int) -> None:
        config = model.config
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.model, self.attend, self.free = model, ak.Attention(mask=Causal()), list(range(pages))
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        positions = torch.arange(config.max_position_embeddings, device=model.device)[None]
        self.cos, self.sin = (table[0] for table in model.model.rotary_emb(positions.float(), positions))

    def generate(self, prompts: Sequence[Sequence[int]], tokens: int, stop: int | None) -> list[list[int]]:
        """The continuation of each prompt."""
        requests = active = [Request(list(prompt), len(prompt) + tokens) for prompt in prompts]
        while active:
            unfinished = []
            for request, token in zip(active, self.step(active), strict=True):
                prompt_is_read = request.cached == len(request.tokens)
                if prompt_is_read:
                    request.tokens.append(token)
                if prompt_is_read and (token == stop or len(request.tokens) >= request.limit):
                    self.free += request.pages
                else:
                    unfinished.append(request)
            active = unfinished
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]

    @torch.no_grad()
    def step(self, requests: Sequence[Request]) -> list[int]:
        """Run each request's next tokens through the model, and return the likeliest token to follow them."""
        chunks = [request.tokens[request.cached :][:CHUNK] for request in requests]
        positions: list[int] = []
        for request, chunk in zip(requests, chunks, strict=True):
            positions += range(request.cached, request.cached + len(chunk))
            request.cached += len(chunk)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free.pop())
        width, ends = max(len(each.pages) for each in requests), list(itertools.accumulate(map(len, chunks)))
        paged = ak.Paged(
            block_table=self.indices([each.pages + [0] * (width - len(each.pages)) for each in requests]),
            kv_lens=self.indices([each.cached for each in requests]),
            cu_seqlens_q=self.indices([0, *ends]),
        )
        body = self.model.model
        hidden = body.embed_tokens(self.indices([token for chunk in chunks for token in chunk]))
        for layer, caches in zip(body.layers, self.caches, strict=True):
            hidden = hidden + self.attention(layer.self_attn, layer.input_layernorm(hidden), caches, paged, positions)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.model.lm_head(body.norm(hidden[[end - 1 for end in ends]])).argmax(-1).tolist()

    def attention(
        self, weights: Any, hidden: torch.Tensor, caches: torch.Tensor, paged: ak.Paged, positions: list[int]
    ) -> torch.Tensor:
        """One layer's attention, over packed tokens."""
        projections, half = (weights.q_proj, weights.k_proj, weights.v_proj), weights.head_dim // 2
        q, k, v = (project(hidden).unflatten(-1, (-1, weights.head_dim)) for project in projections)
        k_cache, v_cache = caches
        ak.append_kv(k, v, k_cache, v_cache, paged, cos=self.cos[:, :half], sin=self.sin[:, :half])
        turned = torch.cat([-q[..., half:], q[..., :half]], -1)
        q = (q * self.cos[positions, None] + turned * self.sin[positions, None]).to(q.dtype)
        return weights.o_proj(self.attend(q, k_cache, v_cache, sequences=paged).flatten(1))

    def indices(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


def load(device: str) -> tuple[Any, Any]:
    """The model, in float32 on the CPU and bfloat16 on a GPU, and its tokeniser."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    return model.to(device), AutoTokenizer.from_pretrained(MODEL)


def encode(tokeniser: Any, prompt: str) -> list[int]:
    """A user's message, ready to be answered."""
    chat = tokeniser.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    return chat["input_ids"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate for each prompt")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens must be at least 1; got {options.tokens}.")
    try:
        model, tokeniser = load("cuda" if torch.cuda.is_available() else "cpu")
    except OSError as error:
        raise SystemExit(f"{MODEL} is not available: {error}") from None
    prompts = [encode(tokeniser, prompt) for prompt in options.prompts]
    server = Server(model, pages=sum((len(prompt) + options.tokens) // PAGE_SIZE + 1 for prompt in prompts))
    answers = server.generate(prompts, options.tokens, tokeniser.eos_token_id)
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokeniser.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
