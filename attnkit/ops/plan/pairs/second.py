"""The derivative of the gradients that the usual backward kernels have found."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.sweep.trace import Asked
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.captures.hooks import Hooks, Snapshot
from attnkit.ops.plan.forward import ForwardPlan
from attnkit.ops.plan.hook_trace import identify, identify_in_call
from attnkit.ops.plan.pairs.call import Operands, pair_call, results_of
from attnkit.ops.plan.pairs.function import pull_back
from attnkit.ops.plan.pairs.launch import PairCall, Tensors
from attnkit.ops.plan.pairs.loaded import programs_of

_INDICES = ("cu_seqlens_k", "cu_seqlens_q", "selected")


class FirstPass(NamedTuple):
    """What is known of the call whose gradients these are."""

    plan: ForwardPlan
    blueprint: Blueprint
    reproducible: bool
    numbers: Mapping[str, Any]
    ambient: contextvars.Context
    """It says where kernels ran, and hooks may read it too."""


def differentiable_again(
    first: FirstPass, saved: Sequence[Tensor], upstream: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The same gradients, under `create_graph`. Nothing is traced unless they are in fact differentiated."""
    plan = first.plan
    tensors = {name: x for name, x in zip(plan.saved_order, saved, strict=True) if name in (*plan.operands, "seed")}
    tensors |= {f"d0_{name}": each for name, each in zip(("output", "lse"), upstream, strict=True) if each is not None}
    found = {name: each for name, each in zip(plan.operands, gradients, strict=True) if each is not None}
    how = first, tuple(tensors), found
    attached = dict(zip(found, _Gradients.apply(how, *tensors.values()), strict=True)) if found else {}
    return [attached.get(name) for name in plan.operands]


def _as_pairs(first: FirstPass, saved: Mapping[str, Tensor]) -> tuple[PairCall, Snapshot]:
    """The same call, as a program over its pairs."""
    (plan, blueprint, reproducible, numbers, _), signature = first, first.plan.call.signature
    named = {**saved, **numbers}
    inputs = {name.removeprefix("input_"): each for name, each in named.items() if name.startswith("input_")}
    indices = {name: saved[name] for name in _INDICES if name in saved}
    block = signature.selection.block * signature.selection.as_sets
    arrangement = Arrangement(signature.queries, signature.keys, block=block, indices=indices)
    q, k, v = saved["query"], saved["key"], saved["value"]
    operands, seen = (
        Operands([q], [k], v, inputs, numbers.get("scale"), arrangement).checked(),
        Hooks(blueprint).snapshot(),
    )
    if identify_in_call(blueprint, seen, q, k, v, inputs, arrangement).key != plan.specialised.hooks_key:
        raise Unavailable(
            "a second derivative needs the hooks as the forward pass saw them, but a value that they capture has "
            "changed. Pass it in `inputs`."
        )
    setting = operands.setting(blueprint, signature.dropout, Asked(output=True, lse="d0_lse" in saved))
    seen = identify(blueprint, seen, setting)
    programs = programs_of(blueprint, seen, setting)
    return pair_call(programs, lambda: blueprint, operands, reproducible), seen


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.how = *how[:-1], tuple(how[-1])
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in how[-1].values())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        first, names, found = ctx.how
        saved, plan = dict(zip(names, ctx.saved_tensors, strict=True)), first.plan
        call, seen = first.ambient.copy().run(_as_pairs, first, saved)
        programs = call.programs
        # The two traces may number the tensors that hooks capture differently.
        before, now = plan.specialised.captures.varying(), programs.captures.varying()
        renamed = {name: name for name in names if not name.startswith("captured_")}
        renamed |= {name: now[each] for each, name in before.items() if each in now}
        tensors = {new: saved[old] for old, new in renamed.items()}
        tensors |= programs.captures.tensors(seen.tensors, {each: saved[name] for each, name in before.items()})
        program, needed = programs.traced.program, dict(zip(names, ctx.needs_input_grad[1:], strict=True))
        given = frozenset(name for name in ("output", "lse") if program.gradient_of(name) in saved)
        of_found = {renamed[name]: each for name, each in zip(found, upstream, strict=True) if each is not None}
        again, wanted = {program.gradient_of(x): each for x, each in of_found.items()}, [needed[x] for x in renamed]
        if programs.traced.writer is None:
            results = pull_back(call, program.pullback(given, frozenset(of_found)), tensors, again, wanted)
        else:
            results = _through_writer(call, tensors, given, of_found, wanted)
        return None, *map(dict(zip(renamed, results, strict=True)).get, names)


def _through_writer(
    call: PairCall, tensors: Tensors, given: frozenset[str], upstream: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A writer is a program of its own, so autograd joins the two. Views tell apart the uses of one tensor."""
    further = torch.is_grad_enabled()

    def gradients(results: Mapping[str, Any], of_results: Tensors, names: Iterable[str], graph: bool) -> dict[str, Any]:
        live = [name for name in sorted(of_results) if getattr(results.get(name), "requires_grad", False)]
        sources = {name: own[name] for name in names}
        pair = [results[name] for name in live], [*sources.values()], [of_results[name] for name in live]
        found = torch.autograd.grad(*pair, create_graph=graph, allow_unused=True) if live and sources else ()
        return dict(zip(sources, found, strict=False))

    with torch.enable_grad():
        own = {name: each.view_as(each) for name, each in tensors.items()}
        first = gradients(results_of(call, own), {name: own[f"d0_{name}"] for name in given}, upstream, True)
    second = gradients(first, upstream, itertools.compress(tensors, wanted), further)
    return [second.get(name) for name in tensors]
