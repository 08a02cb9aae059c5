"""A program as a node of autograd, and under `torch.func`. Its derivatives are programs, and so such nodes in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit.dsl.pairs import Program
from attnkit.ops.plan.pairs.launch import PairCall, Tensors, empty_result, run
from attnkit.ops.plan.samples import for_each_sample
from attnkit.runtime.torch_private import beneath_jvp, in_forward_ad, in_transform

_OF_SEQUENCES = ("query", "key", "value", "output", "attended", "lse", "known_", "weights", "row_", "selected")
"""How the names begin of the tensors whose first dimension is the batch."""


class Shortcut(NamedTuple):
    """A quicker way to a program's outputs."""

    run: Callable[[Tensors], Mapping[str, Tensor]]
    leaves: tuple[str, ...] = ()
    """What else it gives, for the program's derivatives."""
    back: Callable[[Program, frozenset[str]], Shortcut | None] | None = None
    """Gives one for the program's pullback from these outputs."""


class _Step(NamedTuple):
    call: PairCall
    program: Program
    given: tuple[str, ...]
    shortcut: Shortcut | None

    @property
    def leaves(self) -> Sequence[str]:
        return self.shortcut.leaves if self.shortcut else [*self.call.programs.kept(self.program, self.given)]


class _Opaque:
    """`torch.func` would look inside a tuple."""

    def __init__(self, step: _Step) -> None:
        self.step = step


def evaluate(call: PairCall, program: Program, tensors: Tensors, shortcut: Shortcut | None = None) -> dict[str, Tensor]:
    """A program's outputs, differentiable to any order."""
    if not program.outputs:
        return {}

    def apply(*given: Tensor) -> Sequence[Tensor]:
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        method = _Evaluate.apply if tracked or in_transform() or _has_tangent(given) else _Evaluate.forward
        return method(_Opaque(_Step(call, program, tuple(tensors), shortcut)), *given)

    return dict(zip(program.outputs, for_each_sample(apply, *tensors.values()), strict=False))


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    return in_forward_ad() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)


def pull_back(
    call: PairCall,
    program: Program,
    tensors: Tensors,
    upstream: Mapping[str, Tensor | None],
    wanted: Sequence[bool],
    shortcut: Shortcut | None = None,
) -> list[Tensor | None]:
    """The gradients of the first few tensors, where they are `wanted`, from those of some outputs."""
    given = {name: each for name, each in upstream.items() if each is not None and name in program.outputs}
    names = [name if needed else None for name, needed in zip(tensors, wanted, strict=False)]
    pullback = program.pullback(frozenset(given), frozenset(filter(None, names)))
    quick = shortcut and shortcut.back and shortcut.back(pullback, frozenset(given))
    found = evaluate(call, pullback, {**tensors, **{program.gradient_of(x): g for x, g in given.items()}}, quick)
    return [found.get(program.gradient_of(name)) if name else None for name in names]


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(opaque: _Opaque, *given: Tensor) -> tuple[Tensor, ...]:
        call, program, names, shortcut = opaque.step
        tensors = dict(zip(names, given, strict=True))
        if shortcut:
            found = shortcut.run(tensors)
            return tuple(found[name] for name in (*program.outputs, *shortcut.leaves))
        if call.recorded is None:
            return tuple(run(call, program, tensors))
        from attnkit.ops.plan.pairs.library import run_in_view  # registering an operator takes time

        return tuple(run_in_view(call, program, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        ctx.step, given = inputs[0].step, inputs[1:]
        leaves = results[len(ctx.step.program.outputs) :]
        ctx.mark_non_differentiable(*leaves)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given, *leaves)
        ctx.save_for_forward(
            *given,
            *leaves,
            *(x for name, x in zip(ctx.step.program.outputs, results, strict=False) if name == "output"),
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call, program, _, shortcut = ctx.step
        of_outputs = dict(zip(program.outputs, upstream, strict=False))
        return None, *pull_back(call, program, _saved(ctx), of_outputs, ctx.needs_input_grad[1:], shortcut)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, program, names, _), tensors = ctx.step, _saved(ctx)
        given = {name: each for name, each in zip(names, tangents, strict=True) if each is not None}
        moved = {program.tangent_of(name): each.to(tensors[name].dtype) for name, each in given.items()}
        found = beneath_jvp(functools.partial(evaluate, call, program.tangent(frozenset(given))), tensors | moved)

        def tangent(name: str) -> Tensor:
            if program.tangent_of(name) in found:
                return found[program.tangent_of(name)]
            return empty_result(program, name, tensors, getattr(torch, program.outputs[name].dtype.name)).zero_()

        return *map(tangent, program.outputs), *(None for _ in ctx.step.leaves)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], opaque: _Opaque, *given: Tensor) -> tuple[Any, ...]:
        """The mapped dimension joins the batch, unless that would change what a hook sees or is credited with."""
        (call, program, names, _), count, dims = opaque.step, info.batch_size, dims[1:]

        def of_sequences(name: str) -> bool:
            return program.graph.origins.get(name, name).startswith(_OF_SEQUENCES)

        mapped = [
            x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(given, dims, strict=True)
        ]
        moving = [*program.outputs, *(name for name, dim in zip(names, dims, strict=True) if dim is not None)]
        if call.programs.traced.ignores_sequence and all(map(of_sequences, [*moving, *call.arrangement.indices])):
            triples = zip(names, given, mapped, strict=True)
            joined = _Evaluate.apply(
                opaque, *(x.flatten(0, 1) if of_sequences(name) else own for name, own, x in triples)
            )
            results = [each.unflatten(0, (count, mapped[0].shape[1])) for each in joined]
        else:
            some = [x if count else x.new_zeros((1, *x.shape[1:])) for x in mapped]
            samples = [_Evaluate.apply(opaque, *sample) for sample in zip(*(x.unbind() for x in some), strict=True)]
            results = [torch.stack(each)[:count] for each in zip(*samples, strict=True)]
        return tuple(results), (0,) * len(results)


def _saved(ctx: Any) -> dict[str, Tensor]:
    """A tangent is also given the output. Like the leaves, it only saves work, and is not differentiated."""
    saved = dict(zip((*ctx.step.given, *ctx.step.leaves, "known_output"), ctx.saved_tensors, strict=False))
    return {name: each.detach() if name == "known_output" else each for name, each in saved.items()}
