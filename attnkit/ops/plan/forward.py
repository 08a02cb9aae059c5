"""The forward call: from tensors to a cached plan, and its launch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.selection import selection_key
from attnkit.components.kernels.masks.listers import FORWARD_ROWS
from attnkit.ops.call.arrangement import DENSE, Arrangement
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.describe import describe_call, scale_kind
from attnkit.ops.call.flops import count_flops
from attnkit.ops.call.inputs import number_kind
from attnkit.ops.call.overlap import check_apart
from attnkit.ops.call.storage import check_storage
from attnkit.ops.call.views import View
from attnkit.ops.captures.derived import DerivedTensor
from attnkit.ops.captures.hooks import Snapshot
from attnkit.ops.modes import choose_executor, override
from attnkit.ops.plan.alignment import warn_of_unequal_lengths
from attnkit.ops.plan.alike import address_of
from attnkit.ops.plan.launches import Plan
from attnkit.ops.plan.selections import Inversion, sorted_lists
from attnkit.ops.plan.specialised import Specialised, Traced, specialise
from attnkit.ops.recent import Recent
from attnkit.runtime.torch_private import allocator

_PLANS: Recent[ForwardPlan] = Recent(1024)
_WITH_ROWS = frozenset({"query", "key", "value", "output", "attended"})


def forward_views(traced: Traced, call: Call, captured: Mapping[str, torch.Tensor]) -> dict[str, View]:
    """Every tensor of the forward kernels: the operands, the output, what is kept, and the LSE.

    One that is not wanted has no rows, so the same kernel serves inference and training.
    """
    views, options = {name: view for name, view in call.views.items() if name != "output"}, call.options
    views |= {name: View.of(tensor) for name, tensor in captured.items()}
    views["output"] = output = call.views["output"]
    batch, heads, tokens, columns = output.shape
    for name in traced.saved:
        rows = View.contiguous(batch, heads, tokens * options.gradients)
        views[name] = View((*rows.shape, columns), output.strides) if name == "attended" else rows
    if options.dropout:
        views["seed"] = View.contiguous(1)
    return views | {"lse": View.contiguous(batch * (1 + traced.tallies), heads, tokens * options.lse)}


def draw_seed(device: torch.device) -> torch.Tensor:
    """A call's dropout seed, from the device's generator. Inductor needs the size of the range to fit in int64."""
    return torch.randint(0, 2**63 - 1, (1,), device=device)


def require_lse(traced: Traced) -> None:
    """Refuse to return what the state does not have."""
    if not traced.has_lse:
        raise InvalidInput("return_lse: this attention's state has no LSE. Leave it out, or use Softmax.")


class Arguments(NamedTuple):
    """What a plan's kernels read."""

    operands: Sequence[torch.Tensor]
    """The query, key and value, the tensor inputs, the indices, and the captured tensors."""
    numbers: Sequence[Any] = ()


class ForwardPlan:
    """All that one shape of call needs. `numbers` names the scalars that may differ from call to call."""

    def __init__(
        self, specialised: Specialised, call: Call, captured: Mapping[str, torch.Tensor], numbers: Sequence[str]
    ) -> None:
        self.specialised, self.call, self.device, self.numbers = specialised, call, specialised.captures.device, numbers
        if call.options.lse:
            require_lse(specialised)
        tokens = {call.views[name].shape[2] for name in ("query", "key")}
        if specialised.unaligned is not None and (len(tokens) > 1 or call.signature.keys in ("paged", "cached")):
            hook, specialised.unaligned = specialised.unaligned, None
            warn_of_unequal_lengths(hook)
        for tensor in captured.values():
            if tensor.device != self.device:
                raise InvalidInput(f"a hook computes a tensor on {tensor.device}, but q is on {self.device}. Move it.")
        self.captured_layout = layout_of(captured)
        self.views = forward_views(specialised, call, captured)
        self.saved_order = list(self.views)[:-1]
        self.operands = self.saved_order[: self.saved_order.index("output")]
        """The names of `Arguments.operands`."""
        self._to_sort: int | None = None
        """The place among them of a selection whose order matters to the state, or whose repeats must go."""
        if call.signature.selected and (specialised.ordered or call.signature.selection.as_sets):
            self._to_sort = self.operands.index("selected")
            self.views["selected"] = View.contiguous(*self.views["selected"].shape)
        self.backward_passes: Recent[Any] = Recent(16)
        """What autograd keeps for each choice of reproducibility and of operands that require a gradient."""
        self.backward_plans: Recent[Any] = Recent(8)
        flops = functools.partial(count_flops, call.signature, False)
        self._inversion = Inversion(call, FORWARD_ROWS) if call.signature.selection.by_blocks else None
        views = self.views | (self._inversion.views if self._inversion else {})
        self._plan = Plan(specialised.forward, views, call.scalars, self.device, numbers, flops)
        self.workspace_bytes = self._plan.workspace_bytes
        self._dtype, self._wide = (
            getattr(torch, x.name) for x in (call.signature.dtype, specialised.request.dtype("scores"))
        )
        self._dtype = torch.int32 if call.signature.ranked_heads else self._dtype
        saved = [*specialised.saved] if call.options.gradients else []
        made = ((self.views[name], name in _WITH_ROWS) for name in ("output", "lse", *saved))
        self._output, self._lse, *self._kept = (
            (tuple(view.shape), view.strides, self._dtype if has_rows else self._wide) for view, has_rows in made
        )
        """The shape, strides and dtype of each."""
        self._strides = [self.views[name].strides for name in self.saved_order]
        self._absent = [None] * (len(specialised.saved) - len(saved))

    def run(
        self,
        arguments: tuple[Sequence[torch.Tensor], Sequence[Any]],
        seed: torch.Tensor | None = None,
        output: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None, list[torch.Tensor]]:
        """The output, the LSE or None, and what the backward pass needs besides."""
        (operands, numbers), options, empty = arguments, self.call.options, allocator(self.device)
        if output is not None or workspace is not None:
            self._check_destinations(operands, output, workspace)
        if self._to_sort is not None:
            operands = self.with_sorted_lists(operands)
        if output is None:
            output = empty(*self._output)
        kept = [*itertools.starmap(empty, self._kept)]
        if options.dropout:
            kept.append(draw_seed(self.device) if seed is None else seed)
        lse = empty(*self._lse) if options.lse else None
        if self._output[0][1]:  # kernels take each head of k to have at least one of q
            listers = self._inversion(self.named(operands)).values() if self._inversion else ()
            self._plan.run([*operands, output, *self._absent, *kept, lse, *listers], numbers, workspace)
        return output, lse, kept

    def by_token(self, numbers: Sequence[Any]) -> Callable[[list[int]], list[torch.Tensor]] | None:
        """A quicker `run` on the operands' addresses, if this plan has one. It gives the output, and what is kept.

        The output is contiguous, as [batch, seq, heads, dim].
        """
        options, ((batch, heads, tokens, columns), strides, dtype) = self.call.options, self._output
        output = View.contiguous(batch, tokens, heads, columns)
        lies_so = _steps(output) == _steps(View(output.shape, (strides[0], strides[2], strides[1], strides[3])))
        further = options.dropout or options.lse or self.call.signature.selected
        if further or not (lies_so and self._plan.takes_addresses):
            return None
        allocations, absent = [(*output, dtype), *self._kept], [0] * (len(self._absent) + 1)
        device, launch_at = self.device, self._plan.launch_at

        def run(addresses: list[int]) -> list[torch.Tensor]:
            made = [*itertools.starmap(allocator(device), allocations)]
            launch_at([*addresses, *map(address_of, made), *absent], numbers)
            return made

        return run

    def named(self, operands: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The operands, by their names in kernels."""
        return dict(zip(self.operands, operands, strict=True))

    def with_sorted_lists(self, operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The same operands, with any selection as the kernels expect it."""
        if (place := self._to_sort) is None:
            return operands
        given, call = operands[place], self.call
        given = given if given.ndim == 4 else given.as_strided(*call.views["selected"])  # a warm call takes no views
        return [*operands[:place], sorted_lists(given, call.signature.selection.as_sets), *operands[place + 1 :]]

    def _check_destinations(self, operands: Sequence[torch.Tensor], out: Any, workspace: Any) -> None:
        in_use = [*zip(self.operands, operands, strict=True)]
        if out is not None:
            check_apart("out", out, in_use)
            in_use.append(("output", out))
        if isinstance(workspace, torch.Tensor):
            check_apart("workspace", workspace, in_use)

    def restored(self, saved: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """`restore` for all the tensors of `saved_order`, which usually are as they were."""
        misplaced = math.gcd(16, *map(address_of, saved)) != 16
        if not misplaced and [*map(torch.Tensor.stride, saved)] == self._strides:
            return saved
        return [self.restore(name, tensor) for name, tensor in zip(self.saved_order, saved, strict=True)]

    def restore(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor laid out as the kernels were told that it is."""
        shape, strides = self.views[name]
        aligned = self.call.signature.alignment == 1 or name not in _WITH_ROWS or tensor.data_ptr() % 16 == 0
        if aligned and (
            tensor.stride() == strides or _steps(View.of(tensor.expand(shape))) == _steps(self.views[name])
        ):
            return tensor
        strides = strides[len(strides) - tensor.ndim :]
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
        copy[distinct].copy_(tensor[distinct])
        return copy


def _steps(view: View) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(*view, strict=True)]


def layout_of(values: Mapping[Any, Any]) -> tuple[Any, ...]:
    """What a plan depends on, of some tensors and numbers."""
    return tuple(
        [
            (name, x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else (name, number_kind(x))
            for name, x in values.items()
        ]
    )


def call_key(q: Any, k: Any, v: Any, inputs: Mapping[str, Any], scale: Any, arrangement: Arrangement) -> Hashable:
    """All that a plan depends on, of a call's arguments."""
    q_address, k_address, v_address = q.data_ptr(), k.data_ptr(), v.data_ptr()
    # fmt: off
    return (
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q_address | k_address | v_address) % 16 == 0, k_address == v_address,
        scale is None or scale_kind(scale), (inputs and layout_of(inputs)) or None, torch.get_num_threads(),
        arrangement is DENSE or arrangement.key(),
    )
    # fmt: on


def split_arguments(
    inputs: Mapping[str, Any], scale: Any, arrangement: Arrangement
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """The tensors that follow q, k and v, and the numbers by their names in kernels."""
    tensors, numbers = [], {} if scale is None else {"scale": scale}
    for name in sorted(inputs):
        if isinstance(given := inputs[name], torch.Tensor):
            tensors.append(given)
        else:
            numbers[f"input_{name}"] = given
    if arrangement.out_scale is not None:
        numbers["out_scale"] = arrangement.out_scale
    tensors += arrangement.indices.values()
    return tensors, numbers


def _aliases_suit(specialised: Specialised, call: Call, captured: Mapping[str, torch.Tensor]) -> bool:
    """Whether the tensors that its kernels read in tiles lie so that they can be."""
    views = {**call.views, **{name: View.of(tensor) for name, tensor in captured.items()}}
    queries, keys = (views[name].shape[2] for name in ("query", "key"))
    return all(each.suits(views[each.source], queries, keys) for each in specialised.forward.sizing.aliases.values())


def find_plan(
    blueprint: Blueprint,
    seen: Snapshot,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    inputs: Mapping[str, Any],
    scale: float | None,
    options: CallOptions,
    arrangement: Arrangement = DENSE,
    derived: Mapping[DerivedTensor, torch.Tensor] | None = None,
    kind: type[Specialised] = Specialised,
    meanwhile: Callable[[Specialised, Call, Mapping[str, torch.Tensor]], object] | None = None,
) -> tuple[ForwardPlan, Arguments]:
    """The plan of a call whose tensors have contiguous rows, and whose hooks have been identified.

    `derived` has what the hooks compute from their tensors, if the caller has computed it already.
    `meanwhile` is given a new plan's operands, while its kernels may still be compiling.
    """
    key: tuple[Any, ...] = (
        seen.key,
        override.get(),
        selection_key(),
        options,
        kind,
        call_key(q, k, v, inputs, scale, arrangement),
    )
    plan = _PLANS.get(key)
    if plan is None:
        executor = choose_executor(q.device)
        call = describe_call(
            blueprint, q, k, v, inputs, scale, options, arrangement, executor.target, executor.processors()
        )
        specialised = specialise(blueprint, seen, call, q.device, kind)
    else:
        call, specialised = plan.call, plan.specialised
    given, numbers = split_arguments(inputs, scale, arrangement)
    captured = specialised.captures.tensors(seen.tensors, derived)
    if plan is not None and captured and (layout := layout_of(captured)) != plan.captured_layout:
        plan = _PLANS.get(key := (*key, layout))
    if plan is None and not _aliases_suit(specialised, call, captured):
        call = attrs.evolve(call, signature=call.signature.for_any_strides)
        specialised = specialise(blueprint, seen, call, q.device, kind)
    operands = [q, k, v, *given, *captured.values()]
    if plan is None:
        if meanwhile:
            names = [*(name for name in call.views if name != "output"), *captured]
            meanwhile(specialised, call, dict(zip(names, operands, strict=True)))
        plan = _PLANS.keep(key, ForwardPlan(specialised, call, captured, [*numbers]))
    if any(map(torch.Tensor.is_neg, operands)):
        check_storage(zip(plan.operands, operands, strict=True))
    return plan, Arguments(operands, [*numbers.values()])
