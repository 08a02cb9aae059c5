"""Context parallelism: attention over a sequence that is sharded among the ranks of a process group."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.arrangement import DENSE
from attnkit.ops.attention import Attention
from attnkit.ops.autograd import refuse_tangents
from attnkit.ops.block_tables import digest
from attnkit.ops.call import autocast, check_tensors
from attnkit.ops.captures import Hooks
from attnkit.ops.forward import Wishes
from attnkit.ops.ring_hooks import Spans, over_tokens, placed
from attnkit.ops.ring_passes import RingCall, RingFunction, Route
from attnkit.ops.specialised import Specialised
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
        count = self._route.size * self._route.parts
        if length < 0 or length % count:
            raise InvalidInput(f"length: this ring needs a multiple of {count}; got {length}. Pad the sequence.")
        size = length // count
        return torch.cat([torch.arange(chunk * size, (chunk + 1) * size) for chunk in self._route.chunks()])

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
            call, wanted, operands, facts = self._prepare(attention, (q, k, v), inputs, scale, bool(return_lse))
        except Exception:
            self._exchange([0] * len(_AGREED), device)  # the others would otherwise wait for this rank forever
            raise
        ours = [int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7]) + 1 for fact in facts]
        for rank, theirs in enumerate(self._exchange(ours, device)):
            if not any(theirs):
                raise InvalidInput(f"rank {rank} of the ring could not make this call. Its own error says why.")
            for subject, own, other in zip(_AGREED, ours, theirs, strict=True):
                if own != other:
                    raise InvalidInput(f"ranks {self._route.rank} and {rank} of the ring disagree on {subject}.")
        output, lse = RingFunction.apply(call, wanted, *operands)
        return (output, lse) if return_lse else output

    def _exchange(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        ours = torch.tensor(numbers, device=device)
        gathered = [torch.empty_like(ours) for _ in range(self._route.size)]
        dist.all_gather(gathered, ours, self._route.group)
        return torch.stack(gathered).tolist()

    def _prepare(
        self, attention: Attention, tensors: tuple[Tensor, ...], inputs: Any, scale: float | None, lse: bool
    ) -> tuple[RingCall, frozenset[str], list[Tensor], tuple[Any, ...]]:
        """Check and compile everything before a token is sent. The last result has a fact for each of `_AGREED`."""
        route = self._route
        _check_variant(attention)
        q, k, v = tensors
        if torch._C._is_any_autocast_enabled():
            q, k, v = autocast(q), autocast(k), autocast(v)
        check_tensors(q, k, v, DENSE)
        for name, tensor in {"q": q, "k": k}.items():
            if tensor.shape[2] % route.parts:
                raise InvalidInput(f"{name}: a balanced ring needs an even number of tokens; got {tensor.shape[2]}.")
        if inputs is not None and not isinstance(inputs, Mapping):
            raise InvalidInput(f"inputs: expected a mapping from names to tensors or numbers; got {inputs!r}.")
        sizes = {"batch": len(q), "heads": q.shape[1], "queries": q.shape[2] * route.size}
        inputs, spans = _whole_inputs(attention, inputs or {}, sizes | {"keys": k.shape[2] * route.size})
        blueprint = placed(attention.blueprint, spans)
        seen = Hooks(blueprint).snapshot()
        refuse_tangents((q, k, v, *inputs.values(), *seen.roots))
        call = RingCall(route, blueprint, seen, inputs, scale, Wishes(lse, True, attention._drops()))
        chunks = [x.new_empty((*x.shape[:2], x.shape[2] // route.parts, x.shape[3])) for x in (q, k, v)]
        plan, given = call.plan(chunks[0], chunks[1], chunks[2], 0, 0, None)
        operands = [q, k, v, *given[3:]]
        named = zip(plan.operands, operands, strict=True)
        wanted = frozenset(name for name, tensor in named if tensor.requires_grad and torch.is_grad_enabled())
        if wanted:
            state = attention.blueprint.state
            if state is not None and not isinstance(state, DifferentiableState):
                raise Unavailable(f"state: {state!r} has no gradient methods. Add them, or use torch.no_grad().")
            call.backward(plan, wanted)
        shapes = [(tuple(each.shape), each.dtype) for each in operands]
        numbers = sorted(plan.call.scalars.items())
        facts = shapes[:3], route.balanced, _digests(plan.specialised), (numbers, shapes[3:]), sorted(wanted)
        return call, wanted, operands, facts


@functools.lru_cache(maxsize=64)
def _digests(specialised: Specialised) -> list[bytes]:
    """Functions cannot be compared between processes, but what they trace to can."""
    return [digest(kernel) for kernel in specialised.kernels]


def _check_variant(attention: Attention) -> None:
    if not isinstance(attention, Attention):
        raise InvalidInput(f"attention: expected an ak.Attention; got {type(attention).__name__}.")
    state, writer = attention.blueprint.state, attention.blueprint.writer
    if state is not None and getattr(state, "ordered", True):
        raise Unavailable(
            f"state: a ring brings keys out of order, so it needs a state whose `ordered` is False; got {state!r}. "
            "Shard the heads instead."
        )
    if writer is not None and not getattr(writer, "verbatim", False):
        raise Unavailable(f"writer: a ring finishes its rows outside the kernel. Apply {writer!r} to the result.")


def _whole_inputs(
    attention: Attention, given: Mapping[str, Any], sizes: Mapping[str, int]
) -> tuple[dict[str, Any], Spans]:
    """The inputs, with all their dimensions where those are declared over queries or keys."""
    inputs, spans = dict(given), []
    for name, wanted in inputs_of(attention.blueprint).items():
        if name in inputs and wanted.dims is not None and over_tokens(wanted):
            tensor, whole = inputs[name], [sizes[dim] for dim in wanted.dims]
            shape = [1] * (len(whole) - tensor.ndim) + list(tensor.shape) if isinstance(tensor, Tensor) else []
            if len(shape) != len(whole) or any(own not in (1, size) for own, size in zip(shape, whole, strict=True)):
                raise InvalidInput(
                    f"inputs[{name!r}]: expected a tensor that broadcasts to the whole sequence's "
                    f"[{', '.join(wanted.dims)}] = {whole}; got {shape or tensor}."
                )
            inputs[name] = tensor.view(shape)
            spans.append((name, tuple(size != 1 for size in shape)))
    return inputs, tuple(spans)
