"""Ring attention's two passes: a rank keeps its queries, and the keys and values of every rank come by in turn."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from attnkit.blueprint import Blueprint
from attnkit.ops.autograd import final, is_reproducible
from attnkit.ops.backward import run_backward
from attnkit.ops.captures import Snapshot
from attnkit.ops.forward import ForwardPlan, Wishes, draw_seed, find_plan
from attnkit.ops.plan import Runnable
from attnkit.ops.ring_hooks import PLACE

_FIELDS = "input_ring_fields"


@attrs.frozen(eq=False)
class Route:
    """A rank's neighbours, and the chunks of the sequence that each rank holds."""

    group: Any
    rank: int
    size: int
    balanced: bool

    @property
    def parts(self) -> int:
        """How many chunks a rank holds."""
        return 2 if self.balanced else 1

    def chunks(self, step: int = 0) -> tuple[int, ...]:
        """The chunks that are here after this many steps. An early one with a late one evens out causal work."""
        owner = (self.rank - step) % self.size
        return (owner, 2 * self.size - 1 - owner)[: self.parts]

    def split(self, tensor: Tensor) -> Tensor:
        """A contiguous copy with a first dimension of chunks, so that every pair of chunks runs the same kernels."""
        parted = tensor.unflatten(2, (self.parts, tensor.shape[2] // self.parts)).movedim(2, 0)
        return torch.empty(parted.shape, dtype=tensor.dtype, device=tensor.device).copy_(parted)

    def pass_on(self, tensors: Sequence[Tensor], tag: int) -> Callable[[], Sequence[Tensor]]:
        """Start sending to the next rank. The result waits for what the one before has sent."""
        if self.size == 1 or not tensors:
            return lambda: tensors
        received = [torch.empty_like(each) for each in tensors]
        after, before = (dist.get_global_rank(self.group, (self.rank + way) % self.size) for way in (1, -1))
        operations = []
        for number, (ours, theirs) in enumerate(zip(tensors, received, strict=True), tag):
            operations += [
                dist.P2POp(dist.isend, ours, after, self.group, number),
                dist.P2POp(dist.irecv, theirs, before, self.group, number),
            ]
        requests = dist.batch_isend_irecv(operations)

        def wait() -> Sequence[Tensor]:
            while requests:
                requests.pop().wait()
            operations.clear()
            return received

        return wait

    def visitors(self, k: Tensor, v: Tensor) -> Iterator[Sequence[Tensor]]:
        """Each step's keys and values. The next are on their way while these are in use."""
        held: Sequence[Tensor] = self.split(k), self.split(v)
        for _ in range(self.size - 1):
            arriving = self.pass_on(held, tag=0)
            yield held
            held = arriving()
        yield held


@attrs.frozen(eq=False)
class RingCall:
    """What all the pairs of chunks of one call share."""

    route: Route
    blueprint: Blueprint
    seen: Snapshot
    inputs: Mapping[str, Any]
    scale: float | None
    wishes: Wishes

    def plan(
        self, q: Tensor, k: Tensor, v: Tensor, q_chunk: int, kv_chunk: int, fields: Sequence[Tensor] | None
    ) -> tuple[ForwardPlan, list[Tensor]]:
        """The plan and the operands of one pair. `fields` are what the pair before left for these queries."""
        count, queries, keys = self.route.size * self.route.parts, q.shape[2], k.shape[2]
        place = q_chunk * queries, kv_chunk * keys, count * queries, count * keys
        carried = torch.stack(list(fields)) if fields else q.new_zeros((1, *q.shape[:3]), dtype=_wide(q))
        inputs = {**self.inputs, **dict(zip(PLACE, place, strict=True))}
        inputs |= {"ring_first": int(fields is None), "ring_fields": carried}
        return find_plan(self.blueprint, self.seen, q, k, v, inputs, self.scale, self.wishes)

    def backward(self, plan: ForwardPlan, wanted: frozenset[str]) -> Runnable:
        return plan.specialised.backward(self.blueprint, self.seen.roots, wanted, is_reproducible(self.blueprint))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class _Pair(NamedTuple):
    plan: ForwardPlan
    backward: Runnable
    seed: list[Tensor]
    """Empty without dropout."""


class RingFunction(torch.autograd.Function):
    """`operands` are this rank's q, k and v, and then the rest of any pair's."""

    @staticmethod
    def forward(ctx: Any, call: RingCall, wanted: frozenset[str], *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        (q, k, v), route = operands[:3], call.route
        queries, pairs = route.split(q), {}
        sums: dict[int, Tensor] = {}
        lses: dict[int, Any] = {}
        rows: dict[int, dict[str, Tensor]] = {}
        for step, (keys, values) in enumerate(route.visitors(k, v)):
            for (i, q_chunk), (j, kv_chunk) in itertools.product(*map(enumerate, (route.chunks(), route.chunks(step)))):
                fields = [x for name, x in rows[i].items() if "_ring_field_" in name] if i in rows else None
                plan, given = call.plan(queries[i], keys[j], values[j], q_chunk, kv_chunk, fields)
                # Ranks are usually seeded alike, and their chunks must not drop alike.
                seed = [draw_seed(q.device) ^ route.rank] if call.wishes.dropout else []
                output, lses[i], kept = plan.run(given, seed[0] if seed else None)
                rows[i] = row = dict(zip(plan.specialised.saved, kept, strict=False))
                keep, unit = row["saved_ring_keep"][..., None], row["saved_ring_unit"][..., None]
                sums[i] = output / unit if fields is None else sums[i].mul_(keep).addcdiv_(output, unit)
                if wanted:
                    pairs[step, i, j] = _Pair(plan, call.backward(plan, wanted), seed)
        output = torch.cat(
            [sums[i].mul_(row["saved_ring_factor"][..., None]).to(q.dtype) for i, row in rows.items()], 2
        )
        ctx.route, ctx.pairs, ctx.wanted = route, pairs, wanted
        ctx.save_for_backward(*operands, output, *(each for row in rows.values() for each in row.values()))
        ctx.set_materialize_grads(False)
        return output, torch.cat(list(lses.values()), 2) if call.wishes.lse else None

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, names = ctx.saved_tensors, ctx.pairs[0, 0, 0].plan.operands
        with torch.no_grad():
            found = _gradients(ctx.route, ctx.pairs, ctx.wanted, saved, d_output, d_lse)
            gradients = [
                found[name].to(x.dtype) if name in found else None for name, x in zip(names, saved, strict=False)
            ]
        return None, None, *final(gradients, (*saved[: len(names)], d_output, d_lse))


def _gradients(
    route: Route,
    pairs: Mapping[tuple[int, int, int], _Pair],
    wanted: frozenset[str],
    saved: Sequence[Tensor],
    d_output: Tensor | None,
    d_lse: Tensor | None,
) -> dict[str, Tensor]:
    """Given the whole rows' output and state, a pair's backward pass finds exactly that pair's share."""
    first = pairs[0, 0, 0].plan
    names, each_row = first.operands, len(first.specialised.saved)
    (q, k, v, *others), (output, *kept) = saved[: len(names)], saved[len(names) :]
    others = [x if name == _FIELDS else first.restore(name, x) for name, x in zip(names[3:], others, strict=True)]
    queries, outputs = route.split(q), route.split(output)
    d_outputs, d_lses = ([None] * route.parts if x is None else route.split(x) for x in (d_output, d_lse))
    kept = [each.contiguous() for each in kept]
    travelling = [name for name in ("key", "value") if name in wanted]
    totals: dict[str, Tensor] = {}
    arriving = None
    for step, (keys, values) in enumerate(route.visitors(k, v)):
        for name, like in {"query": queries, "key": keys, "value": values}.items():
            if name in wanted and name not in totals:
                totals[name] = torch.zeros_like(like, dtype=_wide(like))
        for i, j in itertools.product(range(route.parts), repeat=2):
            plan, backward, seed = pairs[step, i, j]
            given = [queries[i], keys[j], values[j], *others]
            results = [outputs[i], *kept[i * each_row : (i + 1) * each_row], *seed]
            shares = run_backward(plan, backward, given, results, d_outputs[i], d_lses[i])
            for name, share in zip(names, shares, strict=True):
                if share is None or name not in wanted:
                    continue
                if name in names[:3]:
                    totals[name][i if name == "query" else j].add_(share)
                else:
                    totals[name] = totals[name].add_(share) if name in totals else share.to(_wide(share))
        # The gradients of keys and values follow them a step behind, and the last step brings them home.
        leaving = [totals.pop(name) for name in travelling]
        if arriving is not None:
            leaving = [ours.add_(theirs) for ours, theirs in zip(leaving, arriving(), strict=True)]
        arriving = route.pass_on(leaving, tag=2)
    assert arriving is not None
    totals |= dict(zip(travelling, arriving(), strict=True))
    return {name: x.movedim(0, 2).flatten(2, 3) if name in names[:3] else x for name, x in totals.items()}
