"""Context parallelism: attention over a sequence that is sharded among the ranks of a process group."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.attention import Attention
from attnkit.ops.call.arrangement import DENSE
from attnkit.ops.call.call import CallOptions
from attnkit.ops.call.describe import describe_call
from attnkit.ops.call.inputs import as_inputs
from attnkit.ops.call.tensors import autocast, check_tensors, result_dtype
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan.autograd import refuse_transforms, wanted_operands
from attnkit.ops.plan.forward import Arguments, ForwardPlan
from attnkit.ops.plan.hook_trace import identify_in_call
from attnkit.ops.plan.mask_tables import digest
from attnkit.ops.plan.specialised import Specialised
from attnkit.ops.ring.hooks import Spans, is_ordered, over_tokens, placed, placed_writer
from attnkit.ops.ring.key_orders import LastToFirst, RoundRobin, Route
from attnkit.ops.ring.passes import RingCall, RingFunction, pair_inputs, place, wide
from attnkit.ops.ring.reach import reach
from attnkit.ops.ring.writer import Writing
from attnkit.runtime.torch_private import in_autocast
from attnkit.traits import DifferentiableState

_AGREED = (
    "the shapes or dtypes of q, k and v",
    "`balanced`",
    "the blueprint, or the kind of processor that runs it",
    "`scale` or `inputs`",
    "which tensors require a gradient",
)


class Ring:
    """The ranks that share each sequence: a process group, a mesh of one dimension, or by default all of them.

    If `balanced`, a rank holds an early chunk and a late one, so that all do the same work under a causal mask.
    Otherwise it holds one run of tokens. `positions` says which.
    """

    def __init__(self, group: dist.ProcessGroup | DeviceMesh | None = None, *, balanced: bool = True) -> None:
        if not dist.is_initialized():
            raise Unavailable("group: there is no process group yet. Call torch.distributed.init_process_group first.")
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise InvalidInput(f'group: the mesh has {group.ndim} dimensions. Choose one, as in mesh["context"].')
            group = group.get_group()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidInput(f"group: expected a DeviceMesh, or a process group that has this rank; got {group!r}.")
        self._route = Route(group, dist.get_rank(group), dist.get_world_size(group), bool(balanced))

    def positions(self, length: int) -> Tensor:
        """The positions of this rank's tokens in a sequence of this length, in the order in which it holds them."""
        route, count = self._route, self._route.count
        if length < 0 or length % count:
            raise InvalidInput(f"length: this ring needs a multiple of {count}; got {length}. Pad the sequence.")
        size = length // count
        return torch.cat([torch.arange(chunk * size, (chunk + 1) * size) for chunk in route.chunks(route.rank)])

    def attend(
        self,
        attention: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        inputs: Mapping[str, Any] | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        """This rank's rows of `attention(q, k, v)` over the whole sequence, given its own tokens of q, k and v.

        Every rank must call it, and then run its backward pass. Hooks see global positions, so inputs and captured
        tensors are whole on every rank, and their gradients are to be summed over the ranks.
        """
        if torch.compiler.is_dynamo_compiling():
            eager = torch.compiler.disable(Ring.attend)
            return eager(self, attention, q, k, v, inputs=inputs, scale=scale, return_lse=return_lse)
        device = q.device if isinstance(q, Tensor) else torch.device("cpu")
        try:
            prepared = _Prepared(self._route, attention, (q, k, v), inputs, scale, bool(return_lse))
        except Exception:
            self._exchange([0] * len(_AGREED), device)  # the others would otherwise wait for this rank forever
            raise
        ours = [int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7]) + 1 for fact in prepared.facts]
        for rank, theirs in enumerate(self._exchange(ours, device)):
            if not any(theirs):
                raise InvalidInput(f"rank {rank} of the ring could not make this call. Its own error says why.")
            for subject, own, other in zip(_AGREED, ours, theirs, strict=True):
                if own != other:
                    raise InvalidInput(f"ranks {self._route.rank} and {rank} of the ring disagree on {subject}.")
        output, lse = prepared.run()
        return (output, lse) if return_lse else output

    def _exchange(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        ours = torch.tensor(numbers, device=device)
        gathered = [torch.empty_like(ours) for _ in range(self._route.size)]
        dist.all_gather(gathered, ours, self._route.group)
        return torch.stack(gathered).tolist()


class _Prepared:
    """A call that is checked and compiled. No token has been sent yet, so a rank that fails here can tell the rest."""

    def __init__(
        self, route: Route, attention: Attention, tensors: tuple[Tensor, ...], inputs: Any, scale: Any, lse: bool
    ) -> None:
        q, k, v = _checked(route, attention, tensors)
        inputs, spans = _whole_inputs(route, attention.blueprint, (q, k, v), as_inputs(inputs), scale)
        blueprint = placed(attention.blueprint, spans, float16=torch.float16 in (q.dtype, k.dtype, v.dtype))
        writer = placed_writer(attention.blueprint, spans)
        self._writing = None
        if writer is not None:
            written, taken = {name: inputs[name] for name in inputs_of(writer) if name in inputs}, inputs_of(blueprint)
            self._writing = Writing(Hooks(writer), written)
            inputs = {name: each for name, each in inputs.items() if name in taken or name not in written}
        seen = Hooks(blueprint).snapshot()
        refuse_transforms((q, k, v), inputs, seen.tensors)
        chunks = [x.new_empty((*x.shape[:2], x.shape[2] // route.parts, x.shape[3])) for x in (q, k, v)]
        first = pair_inputs(route, inputs, chunks[0], chunks[1], 0, 0, None)
        seen = identify_in_call(blueprint, seen, chunks[0], chunks[1], chunks[2], first, DENSE)
        options = CallOptions(lse, True, attention.training and blueprint.dropout > 0)
        self._call = call = RingCall(route, blueprint, seen, inputs, scale, options)
        plan, given = call.plan(chunks[0], chunks[1], chunks[2], 0, 0, None)
        self._operands = [q, k, v, *given.operands[3:]]
        self._wanted = wanted_operands(plan, self._operands)
        if self._wanted:
            state = attention.blueprint.state
            if state is not None and not isinstance(state, DifferentiableState):
                raise Unavailable(f"state: {state!r} has no gradient methods. Add them, or use torch.no_grad().")
            call.backward(plan, self._wanted)
        order = LastToFirst if is_ordered(blueprint.state) else RoundRobin
        self._order = order(route, reach(plan, _scalars(plan, given), blueprint, seen.tensors, route.count))
        plans = [(plan, given._replace(operands=self._operands))]
        if self._writing is not None:
            rows = q.new_empty(plan.views["output"].shape, dtype=wide(q), requires_grad=bool(self._wanted))
            plans.append(self._writing.prepare(rows, self._place(0))[:2])
        self.facts = (
            [(tuple(each.shape), each.dtype) for each in (q, k, v)],
            route.balanced,
            (order.__name__, [_digests(each.specialised) for each, _ in plans]),
            [(sorted(_scalars(*each).items()), [(x.shape, x.dtype) for x in each[1].operands[3:]]) for each in plans],
            [sorted(wanted_operands(each, given.operands)) for each, given in plans],
        )
        """One for each of `_AGREED`."""

    def _place(self, chunk: int) -> dict[str, int]:
        queries, keys = (each.shape[2] // self._call.route.parts for each in self._operands[:2])
        return place(self._call.route, queries, keys, chunk, 0)

    def run(self) -> tuple[Tensor, Tensor | None]:
        """The output, and the LSE if it was asked for."""
        q, route, writing = self._operands[0], self._call.route, self._writing
        result = result_dtype(*self._operands[:3])
        dtype = result if writing is None else wide(q)
        output, lse = RingFunction.apply(self._call, self._order, self._wanted, dtype, *self._operands)
        if writing is None:
            return output, lse
        chunks = zip(output.tensor_split(route.parts, 2), route.chunks(route.rank), strict=True)
        return torch.cat([writing(rows, self._place(chunk)).to(result) for rows, chunk in chunks], 2), lse


def _scalars(plan: ForwardPlan, given: Arguments) -> dict[str, Any]:
    return {**plan.call.scalars, **dict(zip(plan.numbers, given.numbers, strict=True))}


@functools.lru_cache(maxsize=64)
def _digests(specialised: Specialised) -> list[bytes]:
    """Functions cannot be compared between processes, but what they trace to can."""
    return [digest(each.kernel.body) for each in specialised.passes]


def _checked(route: Route, attention: Attention, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """q, k and v, as autocast would have them."""
    if not isinstance(attention, Attention):
        raise InvalidInput(f"attention: expected an ak.Attention; got {type(attention).__name__}.")
    q, k, v = tensors
    if in_autocast():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check_tensors(q, k, v, DENSE)
    for name, tensor in {"q": q, "k": k}.items():
        if tensor.shape[2] % route.parts:
            raise InvalidInput(f"{name}: a balanced ring needs an even number of tokens; got {tensor.shape[2]}.")
    return q, k, v


def _whole_inputs(
    route: Route, blueprint: Blueprint, tensors: Sequence[Tensor], given: Mapping[str, Any], scale: Any
) -> tuple[dict[str, Any], Spans]:
    """The inputs, checked as on the whole sequence, with all their dimensions where those are declared over tokens."""
    q, k, v = (x.new_empty((*x.shape[:2], x.shape[2] * route.size, x.shape[3]), device="meta") for x in tensors)
    describe_call(
        blueprint, q, k, v, {name: x.to("meta") if isinstance(x, Tensor) else x for name, x in given.items()}, scale
    )
    inputs, spans = dict(given), []
    for name, wanted in inputs_of(blueprint).items():
        if name in inputs and wanted.dims is not None and over_tokens(wanted):
            inputs[name] = inputs[name][(None,) * (len(wanted.dims) - inputs[name].ndim)]
            spans.append((name, tuple(size != 1 for size in inputs[name].shape)))
    return inputs, tuple(spans)
