"""Repeats a call that has been checked and planned, for arguments that differ only in addresses and numbers.

Reading each tensor's layout from Python, and taking views of it, would cost more than all the rest of such a call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from attnkit.blueprint import Blueprint
from attnkit.blueprint.selection import selection_key
from attnkit.ops.call.arrangement import indices_of, repacked, unpacked
from attnkit.ops.call.describe import scale_kind
from attnkit.ops.call.inputs import number_kind
from attnkit.ops.captures.hooks import Snapshot
from attnkit.ops.modes import override
from attnkit.ops.plan.alike import alike
from attnkit.ops.plan.autograd import backward_pass, differentiable_call, record
from attnkit.ops.plan.forward import Arguments, ForwardPlan, layout_of
from attnkit.ops.recent import Recent
from attnkit.ops.sequences import Selected
from attnkit.runtime.torch_private import guard_of, is_plain_mode, is_unobserved, saved_tensor_hooks


class Arrival(NamedTuple):
    """A call's arguments, before any has been checked."""

    key: Hashable
    """All that matters of them, but for what guards check."""
    given: list[torch.Tensor]
    """The plan's operands before the captured ones, though not in four dimensions."""
    numbers: list[Any]
    out: torch.Tensor | None
    workspace: torch.Tensor | None
    guarded: list[torch.Tensor]


class _Checked(NamedTuple):
    plan: ForwardPlan
    guards: list[Callable[[Any], bool]]
    addresses: tuple[bool, ...]


Repeater = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor | None]
"""Gives the output for other q, k and v, contiguous as [batch, seq, heads, dim]; or None if they or any mode differ."""

_CHECKED: Recent[_Checked] = Recent(1024)
_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python


def arrival(
    seen: Snapshot, training: bool, q: Any, k: Any, v: Any, inputs: Any, scale: Any, lse: bool, options: Any
) -> Arrival | None:
    """None for a call that has to go the whole way. `options` are those of `arrange`, or None."""
    if seen.opaque or not is_plain_mode() or (inputs is not None and type(inputs) is not dict):
        return None
    given, numbers, kinds = [q, k, v], [], list[Any]()
    guarded, out, workspace = given, None, None
    try:
        if scale is not None:
            numbers.append(scale)
            kinds.append(scale_kind(scale))
        for name, value in sorted(inputs.items()) if inputs else ():
            is_tensor = isinstance(value, torch.Tensor)
            (given if is_tensor else numbers).append(value)
            kinds += (name, is_tensor or number_kind(value))
        if options is not None:
            sequences, selected, num_splits, batch_invariant, out, out_scale, workspace, *ranking = options
            indices = indices_of(sequences, selected)
            given += indices.values()
            numbers += [out_scale] * (out_scale is not None)
            guarded = given + [each for each in (out, workspace) if each is not None]
            kinds += (
                *indices,
                isinstance(selected, Selected) and selected.block,
                *ranking,
                type(num_splits),
                num_splits,
                batch_invariant,
                out_scale,
                out is None,
                workspace is None,
            )
            kinds += () if sequences is None else (getattr(sequences, "layout", None), sequences.check)
        ambient = training, torch.is_grad_enabled(), torch.get_num_threads(), override.get(), selection_key()
        key = (seen.key, q.shape, k.shape, lse, *ambient, *kinds)
    except (AttributeError, RuntimeError, TypeError):  # the whole way says what is wrong
        return None
    return _new_tuple(
        Arrival, (key, given, numbers, out, workspace, guarded + seen.tensors if seen.tensors else guarded)
    )


def repeat(
    call: Arrival, blueprint: Blueprint, captured: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """The output and the LSE, or None unless just such a call has been made."""
    key, operands, numbers, out, workspace, guarded = call
    checked = _CHECKED.get(key)
    if checked is None or not all(map(operator.call, checked.guards, guarded)) or checked.addresses != _addresses(call):
        return None
    plan = checked.plan
    if plan.captured_layout:
        derived: Mapping[str, torch.Tensor] = plan.specialised.captures.tensors(captured)
        if layout_of(derived) != plan.captured_layout:
            return None
        operands = [*operands, *derived.values()]
    if plan.call.options.gradients:
        if plan.call.signature.keys == "packed":
            operands = [*map(unpacked, "qkv", operands), *operands[3:]]
        output, lse = differentiable_call(plan, blueprint, captured, _new_tuple(Arguments, (operands, numbers)))
    else:
        output, lse, _ = plan.run((operands, numbers), None, out, workspace)
    if plan.call.signature.queries == "packed":
        return repacked(output) if out is None else out, None if lse is None else repacked(lse)
    return output, lse


def repeater(
    blueprint: Blueprint, seen: Snapshot, training: bool, q: Any, k: Any, v: Any, scale: Any
) -> Repeater | None:
    """For a caller that has just made this call, with nothing else given, and that knows when it makes the same again.

    None if there is no quicker way than `repeat`.
    """
    # A checkpoint must find the same shapes saved when it runs a layer again, whichever way that goes.
    if seen.fixed is not None or not is_unobserved() or saved_tensor_hooks() is not None:
        return None
    call = arrival(seen, training, q, k, v, None, scale, False, None)
    checked = None if call is None else _CHECKED.get(call.key)
    if call is None or checked is None or not all(map(operator.call, checked.guards, call.guarded)):
        return None
    plan = checked.plan
    if checked.addresses != (True, False, True) or len(plan.operands) > 3 or not (run := plan.by_token(call.numbers)):
        return None
    addresses_of = alike(call.given, saved_tensor_hooks, torch.get_num_threads, override.get, selection_key)
    backward = backward_pass(plan, blueprint, (), call.given, by_token=True) if plan.call.options.gradients else None
    recorded = backward and (plan, backward, call.numbers, blueprint)

    def again(*operands: torch.Tensor) -> torch.Tensor | None:
        if addresses := addresses_of(operands):
            return record((recorded, run(addresses)), *operands) if recorded else run(addresses)[0]
        return None

    return again


def remember(call: Arrival, plan: ForwardPlan, operands: Sequence[torch.Tensor]) -> None:
    """Note a call that has run on these operands, unless some were copies, or its hooks read a tensor's size."""
    own = all(x.data_ptr() == y.data_ptr() for x, y in zip(call.given, operands, strict=False))
    if plan.call.options.gradients:  # autograd must record every view, and `repeat` takes only those of packed tensors
        first = 3 * (plan.call.signature.keys == "packed")
        own = own and all(map(operator.is_, call.given[first:], operands[first:]))
    if own and not plan.specialised.captures.facts:
        _CHECKED.keep(call.key, _Checked(plan, [*map(guard_of, call.guarded)], _addresses(call)))


def _addresses(call: Arrival) -> tuple[bool, ...]:
    """What a plan depends on, of where tensors lie."""
    q, k, v = call.given[0].data_ptr(), call.given[1].data_ptr(), call.given[2].data_ptr()
    return (q | k | v) % 16 == 0, k == v, call.out is None or call.out.data_ptr() % 16 == 0
