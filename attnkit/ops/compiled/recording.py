"""Turns a call into the operator's arguments. Its tensors may be fake, so lengths are checked only when it runs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnkit._errors import InvalidConfig, InvalidInput, Unavailable
from attnkit.blueprint import Blueprint, files
from attnkit.blueprint.blueprint import BLUEPRINT, inputs_of
from attnkit.ops.by_pairs import Graphs, Wishes, call_by_pairs, in_order
from attnkit.ops.call.arrangement import DENSE, Arrangement, refuse_destinations
from attnkit.ops.call.call import CallOptions
from attnkit.ops.call.tensors import autocast, check_tensors
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.compiled.graph_calls import GraphCall, ResultSpec
from attnkit.ops.compiled.hook_states import STATES, observe
from attnkit.ops.compiled.library import attention, attention_into
from attnkit.ops.modes import running_on
from attnkit.ops.plan.autograd import is_reproducible, is_wrapped
from attnkit.ops.plan.forward import draw_seed, require_lse, split_arguments
from attnkit.ops.plan.hook_trace import identify, setting_of
from attnkit.ops.plan.pairs.call import Operands
from attnkit.ops.watchers import show
from attnkit.runtime.torch_private import in_export, without_dispatch_modes

if TYPE_CHECKING:
    from attnkit.ops.compiled.dtensors import Sharding

_EXPORTED: set[Hooks] = set()
"""Those that exported programs name. A program outlives its model, and has no way to hold them itself."""


def watched_call(
    hooks: Hooks,
    tensors: Sequence[Tensor],
    inputs: Any,
    scale: Any,
    lse: bool,
    training: bool,
    arrangement: Arrangement,
) -> list[Tensor]:
    """An eager call, through the operator. It gives the output and, if it is wanted, the LSE."""
    state, _ = observe(hooks)
    setting = setting_of(hooks.blueprint, tensors, inputs, scale, training)
    captured = identify(hooks.blueprint, hooks.snapshot(), setting).tensors
    show(hooks, state)
    return attend(state.name, captured, tensors, inputs, scale, lse, training, *arrangement)


def attend(
    name: str,
    captured: Sequence[Tensor],
    tensors: Sequence[Tensor],
    inputs: Mapping[str, Any],
    scale: Any,
    lse: bool,
    training: bool,
    *fields: Any,
) -> list[Tensor]:
    """`fields` are those of an arrangement. Dynamo does not look inside; AOTAutograd runs it on fake tensors."""
    arrangement, sharding = Arrangement(*fields), None
    if is_wrapped([*tensors, *inputs.values(), *captured]):
        found = _by_pairs(
            name,
            captured,
            Operands(tensors[:1], tensors[1:2], tensors[2], inputs, scale, arrangement),
            Wishes(lse=lse),
            training,
        )
        return [found[name] for name in ("output", "lse")[: 1 + lse]]
    if any(map(_is_dtensor, tensors)):
        from attnkit.ops.compiled.dtensors import Sharding  # importing DTensor takes a second

        if arrangement.out is not None:
            raise Unavailable("out: a call on DTensors returns a new one. Leave it out.")
        check_tensors(tensors[0], tensors[1], tensors[2], arrangement)
        sharding = Sharding(tensors, arrangement)
        arrangement = sharding.arranged(arrangement)
    call, *rest = record(name, captured, tensors, inputs, scale, lse, training, arrangement, sharding)
    if arrangement.out is not None:
        return [arrangement.out, attention_into(call.name, *rest, arrangement.out)][: 1 + lse]
    results = attention(call.name, *rest)[: 1 + lse]
    return results if sharding is None else [*map(sharding.whole, results)]


def attend_by_pairs(
    name: str,
    captured: Sequence[Tensor],
    tensors: Sequence[Any],
    wished: Sequence[bool],
    training: bool,
    *fields: Any,
) -> list[Tensor]:
    """The same for a call that may be more than the usual kernels compute. `tensors` are the first fields of its
    `Operands`. The results come as the call returns them, but with its statistics one by one."""
    operands, wishes = Operands(*tensors, Arrangement(*fields)), Wishes(*wished)  # type: ignore[call-arg]
    found = _by_pairs(name, captured, operands, wishes, training)
    with without_dispatch_modes():
        statistics = STATES[name].holder().blueprint.statistics
    results = in_order(found, wishes, operands.arrangement, statistics)
    listed = results if isinstance(results, tuple) else [results]
    return [tensor for each in listed for tensor in (each.values() if isinstance(each, dict) else [each])]


def _by_pairs(
    name: str, captured: Sequence[Tensor], operands: Operands, wishes: Wishes, training: bool
) -> dict[str, Any]:
    state = STATES[name]

    def usual(quick: Hooks, given: Operands, lse: bool) -> list[Tensor]:
        with without_dispatch_modes():
            stand_ins = dict(zip(map(id, hooks.snapshot().tensors), captured, strict=True))
            own, reached = observe(quick)
        tensors = given.queries[0], given.keys[0], given.value
        return attend(own.name, [stand_ins[id(x)] for x in reached], tensors, *given[3:5], lse, training, *given[5])

    with running_on(state.executor):
        with without_dispatch_modes():
            hooks = state.holder()
        return call_by_pairs(hooks, training, operands, wishes, usual, Graphs(state, captured))


def _is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def record(
    name: str,
    captured: Sequence[Tensor],
    tensors: Sequence[Tensor],
    inputs: Mapping[str, Any],
    scale: Any,
    lse: bool,
    training: bool,
    arrangement: Arrangement = DENSE,
    sharding: Sharding | None = None,
) -> tuple[GraphCall, list[Tensor], list[Any] | None, Tensor | None]:
    """Record a call of hooks that are in the state of this name."""
    if any(not isinstance(each, Tensor) or each.ndim != 4 for each in tensors):
        check_tensors(tensors[0], tensors[1], tensors[2])
    tensors = tensors if sharding is None else sharding.tensors(tensors)
    q, k, v = (autocast(each if each.stride(3) == 1 else each.contiguous()) for each in tensors)
    state = STATES[name]
    with without_dispatch_modes(), running_on(state.executor):
        hooks = state.holder()
        setting = setting_of(hooks.blueprint, (q, k, v), inputs, scale, training)
        if setting not in state.recorded:
            state.recorded[setting] = ResultSpec(state, hooks, setting, len(captured))
    spec = state.recorded[setting]
    if lse:
        require_lse(spec)

    derived = spec.captures.tensors(captured)
    others = {**arrangement.indices, **{each: derived[each] for each in spec.captures.varying().values()}}
    if sharding is not None:
        declared = inputs_of(hooks.blueprint)
        inputs = {key: sharding.input(value, declared.get(key)) for key, value in inputs.items()}
        others = {key: sharding.local(each) for key, each in others.items()}
    given, numbers = split_arguments(inputs, scale, DENSE)
    named = {"query": q, "key": k, "value": v}
    named |= zip((f"input_{key}" for key in sorted(inputs) if isinstance(inputs[key], Tensor)), given, strict=True)
    named |= others
    if any(map(_is_dtensor, named.values())):
        raise InvalidInput("an input or a captured tensor is a DTensor, but q is not. Give q, k and v as DTensors.")
    required = frozenset(key for key, each in named.items() if each.requires_grad and torch.is_grad_enabled())
    if required:
        refuse_destinations(arrangement)
    if required and (spec, required) not in state.recorded:
        with without_dispatch_modes(), running_on(state.executor):
            real = state.narrow_to(hooks, setting, len(captured)).tensors
            state.recorded[spec, required] = required & spec.receiving(hooks, real, required)
    wanted = state.recorded[spec, required] if required else required
    # torch compiles a new graph for each value of a float, unless all that it does with it is arithmetic on tensors.
    floats = [key for key, each in numbers.items() if isinstance(each, torch.SymFloat)]
    held = [torch.ones((), dtype=torch.float64, device="cpu") * numbers.pop(key) for key in floats]
    call = GraphCall(
        state=state,
        spec=spec,
        names=tuple(named),
        numbers=(*numbers, *floats),
        arrangement=tuple(map(_fixed, arrangement[:7])),
        check=arrangement.check,
        wanted=tuple(key in wanted for key in (*named, *floats)),
        options=CallOptions(lse, bool(wanted), setting.signature.dropout),
        reproducible=is_reproducible(hooks.blueprint),
        required=required,
        shard=None if sharding is None else sharding.shard,
        unsaved=_why_unsaved(hooks.blueprint) if in_export() else None,
    )
    if call.unsaved:
        _EXPORTED.add(hooks)
    seed = draw_seed(q.device) if call.options.dropout else None
    if seed is not None and sharding is not None:
        seed = sharding.seed(seed)
    return state.recorded.setdefault(call, call), [*named.values(), *held], [*numbers.values()] or None, seed


def _fixed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_fixed, value))
    return int(value) if isinstance(value, torch.SymInt) else float(value) if type(value) is torch.SymFloat else value


def _why_unsaved(blueprint: Blueprint) -> str | None:
    try:
        files.text_of(BLUEPRINT, blueprint)
    except InvalidConfig as error:
        return str(error)
    return None
