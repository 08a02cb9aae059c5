"""Tells hooks apart by what they trace to, which takes a small part of the time that a kernel's trace does.

A changed value that they never read then keeps its kernels, and one that cannot be watched is simply read again.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from attnkit import dsl
from attnkit._errors import TraceError
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import forced_for, hooks_of, running_state_of
from attnkit.blueprint.expansion import make_request
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.sweep.trace import Asked, TracedPairs
from attnkit.dsl.ir import walk
from attnkit.dsl.tile import node_of
from attnkit.layout import Axis, lane, register
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.call.call import CallOptions
from attnkit.ops.call.describe import describe_call
from attnkit.ops.call.inputs import input_kinds
from attnkit.ops.captures.hooks import Hooks, Snapshot
from attnkit.ops.captures.mode_queries import refusing_mode_queries
from attnkit.ops.captures.tensors import Captures, Facts, hold
from attnkit.ops.modes import choose_executor, override
from attnkit.ops.plan.mask_tables import digest
from attnkit.ops.recent import Recent
from attnkit.runtime.torch_private import without_dispatch_modes, without_transforms
from attnkit.targets import DType, Target, get_target
from attnkit.traits import DifferentiableState, Request, Rows, Scores, Signature, Site
from attnkit.traits.defaults import HookMembers

_SHAPES_KEPT = 16
_KNOWN: Recent[list[tuple[Facts, Hashable]]] = Recent(1024)
_REPEATABLE: Recent[bool] = Recent(1024)


class Setting(NamedTuple):
    """All that a trace of the hooks depends on, besides what they capture."""

    signature: Signature
    target: Target
    device: torch.device
    asked: Asked | None = None
    """What is wanted of a call that is traced into programs over its pairs."""

    def request(self, blueprint: Blueprint) -> Request:
        return make_request(self.target, self.signature.in_place, forced_for(blueprint, self.target.name).precision)


def identify(blueprint: Blueprint, seen: Snapshot, setting: Setting) -> Snapshot:
    """The same snapshot, with a key that is equal just where the hooks trace alike in this setting."""
    return seen if seen.fixed is None else _identify(blueprint, seen, setting, lambda: setting)


def _identify(blueprint: Blueprint, seen: Snapshot, kind: object, setting: Callable[[], Setting]) -> Snapshot:
    known = _KNOWN.get((seen.key, kind), [])
    for facts, key in known:
        if not facts or hold(facts, seen.tensors):
            return Snapshot(key, seen.tensors)
    where, before = setting(), None
    for _ in range(3):  # a hook may fill a cache of its own at first
        tensors = list(seen.tensors)
        with refusing_mode_queries() if seen.opaque and before else contextlib.nullcontext():  # slow, so only once
            traced, facts = _trace(blueprint, tensors, where)
        if traced == before or traced in _REPEATABLE:
            _REPEATABLE.keep(traced, True)
            key = seen.fixed, traced
            if not seen.opaque and len(tensors) == len(seen.tensors):
                _KNOWN.keep((seen.key, kind), [(facts, key), *known[:_SHAPES_KEPT]])
            return Snapshot(key, tensors)
        before = traced
    raise TraceError(
        "a hook gives other results each time that it is traced, as it does if it reads a clock, a counter of its own "
        "or Python's random numbers. Its passes would disagree. Compute the value outside, and pass it in `inputs`."
    )


def identify_in_call(
    blueprint: Blueprint, seen: Snapshot, q: Any, k: Any, v: Any, inputs: Mapping[str, Any], arrangement: Arrangement
) -> Snapshot:
    """The same for a call whose tensors have four dimensions, which is described only if the hooks must be traced."""
    if seen.fixed is None:
        return seen

    def setting() -> Setting:
        call = describe_call(blueprint, q, k, v, inputs, None, arrangement=arrangement)
        return Setting(call.signature, choose_executor(q.device).target, q.device)

    rows = q.dtype, k.dtype, v.dtype, q.shape[3], k.shape[3], v.shape[3]
    kind = *rows, q.device, override.get(), *arrangement[:2], *input_kinds(inputs)
    return _identify(blueprint, seen, kind, setting)


def _trace(blueprint: Blueprint, tensors: list[torch.Tensor], setting: Setting) -> tuple[bytes, Facts]:
    """A digest of the hooks, and the sizes that they read. Tensors that only a trace can find are added to the list."""
    request, captures = setting.request(blueprint), Captures(setting.device, finds_tensors=True)
    with captures.tracing(tensors), dsl.kernel("hooks", setting.target, 1) as kernel:
        if setting.asked is None:
            with dsl.valid_where(lambda: False):
                results = [node_of(x) for x in _results(Variant(blueprint, request)) if x is not None]
            body = kernel.body
        else:
            body, results = TracedPairs(blueprint, request, setting.asked).code()
        code = digest(body, results), [node.origin for node in walk(body)]
    members = [attrs.evolve(HookMembers.of(hook), input_shapes=None) for hook in hooks_of(blueprint)]
    return hashlib.sha256(repr((code, members, captures.summary())).encode()).digest(), captures.facts


def _results(variant: Variant) -> Iterator[Any]:
    blueprint = variant.blueprint
    queries, keys = Axis("query", [lane(variant.request.target.plane_size)]), Axis("key", [register(2)])
    site = variant.site(*(dsl.scalar(name, DType.int32, low=0) for name in "bh"))
    row, token = (dsl.nonnegative(dsl.Variable(axis.name, DType.int32, axis).get()) for axis in (queries, keys))
    site, values = site.at(q_idx=row, kv_idx=token), dsl.Variable("values", variant.dtype, queries, keys).get()
    yield variant.mask(site)
    yield variant.score(site, values)
    readers = {"query": blueprint.query_reader, "key": blueprint.key_reader, "value": blueprint.value_reader}
    for role, reader in readers.items():
        if reader is not None:
            yield variant.read_at(role, site, row, token)
    if blueprint.writer is not None:
        yield variant.written(site, values, row, token)
    if Hooks(blueprint.state).snapshot().fixed is not None:
        rows = variant.rows(site.at(kv_idx=None), queries, keys, variant.scale)
        yield from _state_results(running_state_of(blueprint), rows, values, site)


def _state_results(state: Any, rows: Rows, values: dsl.Tile, site: Site) -> Iterator[Any]:
    visible = site.q_idx < site.kv_idx
    scores = Scores(
        values=values,
        site=site,
        hide=lambda tile, fill: dsl.where(visible, tile, fill),
        total=lambda tile: dsl.reduce_sum(dsl.where(visible, tile, 0), rows.keys, partial=True),
    )

    def carried(fields: Mapping[str, dsl.Tile]) -> dict[str, dsl.Tile]:
        """As in a loop, where nothing is known of them."""
        return {name: dsl.Variable.of(name, field).get() for name, field in fields.items()}

    fields = carried(state.init(rows))
    for hopeful in (True, False):
        seen = state.observe(rows, fields, attrs.evolve(scores, hopeful=hopeful))
        after, weights = state.weights(rows, seen.state, seen.scores)
        yield from (weights, seen.correction, seen.changed, seen.doubt and seen.doubt(weights))
    merged, *factors = state.merge(rows, fields, carried(after))
    summary = state.finish(rows, carried(merged))
    yield from (*factors, summary.factor, summary.lse, *summary.tallies, state.has_lse)
    if isinstance(state, DifferentiableState):
        upstream = carried({"delta": rows.full(0), "d_lse": rows.full(0)})
        prepared, pullback = state.prepare_gradient(rows, carried(summary.saved), *upstream.values())
        weights, differentiate = state.recompute(rows, carried(prepared), scores)
        gradient = differentiate(dsl.Variable.of("d_weights", values).get())
        yield from (weights, gradient.scores, *gradient.fields.values(), state.ordered)
        yield from (*pullback.outputs, *pullback.cotangents, *gradient.inputs.outputs, *gradient.inputs.cotangents)


def setting_of(
    blueprint: Blueprint, tensors: Sequence[Tensor], inputs: Mapping[str, Any], scale: Any, training: bool
) -> Setting:
    """That of a dense call like this one, whatever its lengths."""
    rows, device = [(int(each.shape[3]), each.dtype) for each in tensors], tensors[0].device
    with without_dispatch_modes(), without_transforms():
        q, k, v = (torch.empty(1, 1, 1, size, dtype=dtype, device="meta") for size, dtype in rows)
        stand_ins = {key: _stand_in(value) for key, value in inputs.items()}
        options = CallOptions(dropout=training and blueprint.dropout > 0)
        call = describe_call(blueprint, q, k, v, stand_ins, _stand_in(scale), options, only_ranks=True)
    target = get_target("cpu") if device.type == "meta" else choose_executor(device).target
    return Setting(attrs.evolve(call.signature, few_queries=False, splits=False), target, device)


def _stand_in(value: Any) -> Any:
    """A value of the same kind, with nothing symbolic about it."""
    if isinstance(value, Tensor):
        return torch.empty([1] * value.ndim, dtype=value.dtype, device="meta")
    kinds: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return kinds.get(type(value), value)
