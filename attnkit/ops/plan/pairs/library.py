"""A program's launch as a registered operator, for graphs and for whatever else watches the dispatcher."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from attnkit.dsl.pairs import Program
from attnkit.ops.plan.pairs.launch import PairCall, Tensors, empty_result, run, shape_of
from attnkit.ops.watchers import Named, counts_flops


@attrs.frozen(eq=False)
class _Recorded:
    call: PairCall
    program: Program
    given: tuple[str, ...]
    """The tensors' names. Its numbers follow them, each in a tensor on the host, so that a new value needs no graph."""


_RECORDED: Named[_Recorded] = Named()


def run_in_view(call: PairCall, program: Program, tensors: Tensors) -> list[Tensor]:
    """`run`, through the dispatcher."""
    assert call.recorded is not None
    key: Any = program, tuple(tensors), tuple(call.numbers), call.arrangement.check, call.executor, call.reproducible
    if key not in call.recorded:
        recorded = _Recorded(attrs.evolve(call, numbers=dict.fromkeys(call.numbers)), program, tuple(tensors))
        call.recorded[key] = _RECORDED.add(recorded, "It runs as a program over its pairs."), recorded
    return _operator(call.recorded[key][0], [*tensors.values(), *map(_held, call.numbers.values())])


def _held(number: Any) -> Tensor:
    whole, truth = isinstance(number, int | torch.SymInt), isinstance(number, bool | torch.SymBool)
    return torch.ones((), dtype=torch.bool if truth else torch.int64 if whole else torch.float64, device="cpu") * number


def _named(name: str, operands: list[Tensor]) -> tuple[_Recorded, dict[str, Tensor]]:
    recorded = _RECORDED[name]
    return recorded, dict(zip(recorded.given, operands, strict=False))


def _run(name: str, operands: list[Tensor]) -> list[Tensor]:
    recorded, tensors = _named(name, operands)
    numbers = dict(zip(recorded.call.numbers, (each.item() for each in operands[len(tensors) :]), strict=True))
    return run(attrs.evolve(recorded.call, numbers=numbers), recorded.program, tensors)


def _results(name: str, operands: list[Tensor]) -> list[Tensor]:
    recorded, tensors = _named(name, operands)
    program = recorded.program
    dtypes = {name: each.dtype for name, each in program.outputs.items()}
    dtypes |= recorded.call.programs.kept(program, recorded.given)
    return [empty_result(program, name, tensors, getattr(torch, dtype.name)) for name, dtype in dtypes.items()]


_operator = torch.library.custom_op("attnkit::pairs", _run, mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
_operator.register_fake(_results)


@counts_flops(torch.ops.attnkit.pairs)
def _flops(name: str, operands: list[Tensor]) -> int:
    recorded, tensors = _named(name, operands)
    *rows, keys = shape_of(recorded.program, "weights", tensors)
    if "selected" in tensors:
        keys = tensors["selected"].shape[3] * max(recorded.call.arrangement.block, 1)
    return 2 * math.prod(rows) * keys * recorded.program.columns()
