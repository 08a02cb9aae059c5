"""An eager call. It looks up a plan and launches it, unless something watches PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from attnkit._errors import Unavailable
from attnkit.ops.by_pairs import Graphs, Wishes, call_by_pairs, in_order, operands_of
from attnkit.ops.call.arrangement import (
    DENSE,
    Arrangement,
    arrange,
    check_destinations,
    check_values,
    looks_at_values,
    refuse_destinations,
    repacked,
)
from attnkit.ops.call.call import CallOptions
from attnkit.ops.call.inputs import as_inputs
from attnkit.ops.call.tensors import autocast, with_contiguous_rows
from attnkit.ops.captures.hooks import Hooks, Snapshot
from attnkit.ops.plan.autograd import differentiable_call, is_wrapped, start_backward
from attnkit.ops.plan.forward import find_plan
from attnkit.ops.plan.hook_trace import identify_in_call
from attnkit.ops.plan.pairs.call import Operands
from attnkit.ops.plan.samples import Underived
from attnkit.ops.warm import Arrival, arrival, remember, repeat
from attnkit.ops.watchers import needs_operator, show
from attnkit.runtime.torch_private import in_autocast, is_transformed, profiled


def eager_call(
    hooks: Hooks, training: bool, q: Any, k: Any, v: Any, inputs: Any, scale: Any, lse: bool, options: Any = None
) -> Any:
    """The output, or with `lse` both results. `options` are the further arguments of `arrange`, if any is given."""
    seen, lse = hooks.snapshot(), bool(lse)
    call = arrival(seen, training, q, k, v, inputs, scale, lse, options)
    results = None if call is None else repeat(call, hooks.blueprint, seen.tensors)
    if results is None:
        arrangement = DENSE
        if options is not None:
            q, k, v, arrangement = arrange((q, k, v), *options)
        results = _checked_call(hooks, seen, training, (q, k, v), inputs, scale, lse, arrangement, call)
        if arrangement.queries == "packed":
            results = repacked(results[0]), None if results[1] is None else repacked(results[1])
    if options is not None and (out := options[4]) is not None:
        torch.autograd.graph.increment_version(out)
        results = out, results[1]
    return results if lse else results[0]


def eager_call_by_pairs(
    hooks: Hooks, training: bool, q: Any, k: Any, v: Any, inputs: Any, scale: Any, wishes: Wishes, options: Any
) -> Any:
    """The same, for a call that may be more than the usual kernels compute."""
    operands = operands_of(q, k, v, inputs, scale, options)
    found = _by_pairs(hooks, training, operands, wishes)
    if options[4] is not None:
        torch.autograd.graph.increment_version(options[4])
    return in_order(found, wishes, operands.arrangement, hooks.blueprint.statistics)


def _by_pairs(hooks: Hooks, training: bool, operands: Operands, wishes: Wishes) -> dict[str, Any]:
    def usual(quick: Hooks, given: Operands, lse: bool) -> Sequence[Any]:
        tensors = given.queries[0], given.keys[0], given.value
        return _checked_call(quick, quick.snapshot(), training, tensors, *given[3:5], lse, given.arrangement, None)

    graphs = None
    if needs_operator(operands.queries[0], *operands.named()[0].values(), *hooks.snapshot().tensors):
        from attnkit.ops.compiled.hook_states import observe
        from attnkit.ops.plan.pairs import library  # noqa: F401  it has the formula for counters

        graphs = Graphs(*observe(hooks))
        show(hooks, graphs.state)
    return call_by_pairs(hooks, training, operands, wishes, usual, graphs)


def _lists_in_transform(hooks: Hooks, seen: Snapshot, operands: Operands) -> torch.Tensor:
    if any(map(is_transformed, seen.tensors)):
        raise Unavailable("top_k: a hook captures a tensor that torch.func has wrapped. Pass it in `inputs`.")
    named = operands.named()[0]

    def lists(*plain: torch.Tensor) -> torch.Tensor:
        own = operands.with_tensors(dict(zip(named, plain, strict=True)))
        tensors = own.queries[0], own.keys[0], own.value
        return _checked_call(hooks, seen, False, tensors, own.inputs, own.scale, False, own.arrangement, None)[0]

    return Underived.apply(lists, *named.values())


def _checked_call(
    hooks: Hooks,
    seen: Snapshot,
    training: bool,
    tensors: tuple[Any, Any, Any],
    inputs: Any,
    scale: Any,
    lse: bool,
    arrangement: Arrangement,
    call: Arrival | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v = with_contiguous_rows(*tensors, arrangement)
    if in_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    inputs = as_inputs(inputs)
    if is_wrapped((q, k, v, *inputs.values(), *seen.tensors)):
        if arrangement.ranking:
            return _lists_in_transform(hooks, seen, Operands([q], [k], v, inputs, scale, arrangement)), None
        found = _by_pairs(hooks, training, Operands([q], [k], v, inputs, scale, arrangement), Wishes(lse=lse))
        return found["output"], found.get("lse") if lse else None
    destinations = arrangement.out, arrangement.workspace
    if needs_operator(q, k, v, *inputs.values(), *seen.tensors, *arrangement.indices.values(), *destinations):
        from attnkit.ops.compiled.recording import watched_call  # registering the operators takes time

        output, *rest = watched_call(hooks, (q, k, v), inputs, scale, lse, training, arrangement)
        return output, rest[0] if lse else None

    blueprint, reachable = hooks.blueprint, len(seen.tensors)
    check_destinations(arrangement)
    seen = identify_in_call(blueprint, seen, q, k, v, inputs, arrangement)
    gradients = torch.is_grad_enabled() and any(
        getattr(each, "requires_grad", False) for each in (q, k, v, *inputs.values(), *seen.tensors)
    )
    if gradients:
        refuse_destinations(arrangement)
    options = CallOptions(lse, gradients, training and blueprint.dropout > 0)
    meanwhile = functools.partial(start_backward, blueprint, seen.tensors) if gradients else None
    plan, arguments = find_plan(blueprint, seen, q, k, v, inputs, scale, options, arrangement, meanwhile=meanwhile)
    check_values(arrangement, q, k)
    with profiled("attnkit::attention"):
        if gradients:
            results = differentiable_call(plan, blueprint, seen.tensors, arguments)
        else:
            results = plan.run(arguments, None, arrangement.out, arrangement.workspace)[:2]
    if call is not None and len(seen.tensors) == reachable and not looks_at_values(arrangement, q):
        remember(call, plan, arguments.operands)
    return results
