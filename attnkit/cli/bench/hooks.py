"""Each kind of hook and state beside our own causal softmax, which does less work."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

import attnkit as ak
from attnkit import components
from attnkit.cli.bench import throughput
from attnkit.cli.bench.contest import DIRECTIONS, Contender, contest
from attnkit.cli.bench.reference import Formula, beside_a_sink, causal
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape


def hooks(settings: Settings) -> Iterator[Row]:
    """Both passes of each."""
    shape, plain = settings.shapes.dense[0], throughput.ours(causal=True, name="plain")
    flops = Formula(mask=causal).flops(shape, settings.device)
    for name, ours in _cases(shape, settings).items():
        for direction, backward in DIRECTIONS:
            row = Row(f"{shape} {name} {direction}", direction)
            yield contest(row, [ours, plain], settings.tensors(shape, row.case, backward), flops, backward, settings)


def _cases(shape: Shape, settings: Settings) -> dict[str, Contender]:
    device, half = settings.device, shape.head_dim // 2
    angles = torch.arange(shape.length, device=device)[:, None] * 1e4 ** -torch.linspace(0, 1, half, device=device)
    cos, sin, rotary = angles.cos(), angles.sin(), components.Rotary(shape.head_dim)
    gate = settings.tensors(shape, "gate", training=True).q
    sinks = torch.zeros(shape.heads, device=device, requires_grad=True)

    def rotated(x: Tensor, token: Tensor) -> Tensor:
        (first, second), c, s = x.chunk(2, -1), cos[token], sin[token]
        return torch.cat([first * c - second * s, second * c + first * s], -1)

    def case(formula: Formula, inputs: dict[str, Tensor] | None = None, **fields: Any) -> Contender:
        attend = ak.Attention(**{"mask": components.Causal(), **fields})
        return Contender(OURS, partial(attend, inputs=inputs), attrs.evolve(formula, mask=formula.mask or causal))

    return {
        "rotary readers": case(
            Formula(readers=(rotated, rotated, None)), {"cos": cos, "sin": sin}, query_reader=rotary, key_reader=rotary
        ),
        "a value reader": case(
            Formula(readers=(None, None, lambda x, token: x.tanh())),
            value_reader=lambda load, b, h, token, column: torch.tanh(load(token, column)),
        ),
        "a gated writer": case(
            Formula(writer=lambda x, b, h, token: x * gate.detach()[b, h, token].double().sigmoid()),
            writer=lambda x, b, h, token, column: x * torch.sigmoid(gate[b, h, token, column]),
        ),
        "sinks": case(Formula(weights=beside_a_sink), {"sinks": sinks}, state=components.Softmax(sinks=True)),
        "softpick": case(Formula(weights=throughput.softpick), state=components.Softpick()),
        "stick-breaking": case(
            Formula(mask=_before, weights=_broken_sticks), state=components.StickBreaking(), mask=_before
        ),
    }


def _before(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx > kv_idx


def _broken_sticks(scores: Tensor) -> Tensor:
    spent = torch.nn.functional.softplus(scores)
    return scores.sigmoid() * (spent - spent.flip(-1).cumsum(-1).flip(-1)).exp()
