"""Expands the backward pass: one config for each of its kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import attrs

from attnkit._errors import AttnkitError, InvalidConfig, Unavailable
from attnkit.blueprint.block_fit import fitted, mask_blocks
from attnkit.blueprint.blueprint import Blueprint, Implementation, forced_for, overlay
from attnkit.blueprint.config import Config, PassConfig
from attnkit.blueprint.expansion import check_shared, first_valid, make_request, select, settle_tiling, verbatim_tensors
from attnkit.blueprint.routine import Proposal, routines
from attnkit.traits import (
    DifferentiableState,
    GradientAttention,
    Partitioner,
    PartitionerMembers,
    Pass,
    Request,
    Signature,
    Sizes,
)

_FORWARD_ONLY: dict[str, Any] = dict.fromkeys(("mixed", "splits", "shared_values"), False)


@runtime_checkable
class BackwardRoutine(Protocol):
    """A routine that also serves the backward pass."""

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterable[Proposal]:
        """Implementations of one kernel, best first. With no `work`, only the first one's stage is looked at."""


def refuse_inference_tensors(signature: Signature) -> None:
    """Refuse to train a call on a cache, or on quantised tensors."""
    if signature.keys in ("paged", "cached") or any(map(signature.stored, ("query", "key", "value", "output"))):
        raise Unavailable(
            "a gradient is required, but caches and quantised tensors are for inference. "
            "Train on dense or packed tensors, or call under torch.no_grad()."
        )


def differentiable(config: Config) -> DifferentiableState:
    """The state, if the call can be trained."""
    refuse_inference_tensors(config.request.signature)
    if not isinstance(config.state, DifferentiableState):
        raise Unavailable(
            f"state: a gradient is required, and {config.state!r} has none. Derive it from Normaliser, give it "
            "`ordered`, `prepare_gradient` and `recompute`, or call under torch.no_grad()."
        )
    return config.state


def expand_backward(config: Config, wanted: frozenset[str], deterministic: bool, fields: int) -> list[PassConfig]:
    """The passes that find the gradients of these tensors, for a state with `fields` values in each row."""
    target, signature = config.request.target, config.request.signature
    # What is forced for this pass alone may not suit operands that the forward pass chose to widen.
    usual = make_request(target, signature, forced_for(config.blueprint, target.name).precision)
    configs = [attrs.evolve(config, request=each) for each in dict.fromkeys([config.request, usual])]
    try:
        return first_valid(configs, lambda each: _expand(each, wanted, deterministic, fields))
    except AttnkitError as error:
        source = config.blueprint._source
        raise type(error)(f"{f'{source}: ' if source else ''}backward.{error}") from None


def without_planes(partitioner: Partitioner | None) -> Partitioner | None:
    """The same kind of partitioner, left to count its planes anew if it can."""
    anew = PartitionerMembers.of(partitioner).without_planes
    return anew() if anew else partitioner


def _inherited(ahead: Implementation) -> Implementation:
    """What the forward pass's choices say about the backward. A count of planes does not carry over."""
    partitioner = without_planes(ahead.partitioner)
    serves = any(each.name == ahead.routine and isinstance(each, BackwardRoutine) for each in routines())
    return Implementation(tile=ahead.tile, partitioner=partitioner, routine=ahead.routine if serves else None)


def backward_proposer(
    blueprint: Blueprint, request: Request
) -> tuple[Request, Implementation, Callable[[Pass | None], Iterable[Proposal]]]:
    """The request as the backward pass sees it, what is forced on that pass, and what gives its proposals."""
    signature = attrs.evolve(request.signature, **_FORWARD_ONLY, few_queries=request.signature.selected)
    request = attrs.evolve(request, signature=signature)
    ahead = forced_for(blueprint, request.target.name)
    forced = overlay(ahead.backward or Implementation(), _inherited(ahead))
    if forced.precision is not None:
        request = attrs.evolve(request, precision=overlay(forced.precision, request.precision))
    if len({request.dtype(role) for role in ("query", "key", "value", "weights")}) > 1:
        raise InvalidConfig("precision: gradients need query, key, value and weights in one dtype. Set them alike.")
    routine = select(request, forced, blueprint, BackwardRoutine)
    assert isinstance(routine, BackwardRoutine)
    return request, forced, functools.partial(routine.propose_backward, request, forced, blueprint)


def _expand(config: Config, wanted: frozenset[str], deterministic: bool, fields: int) -> list[PassConfig]:
    blueprint, request = config.blueprint, attrs.evolve(config.request, deterministic=deterministic)
    request, forced, propose = backward_proposer(blueprint, request)
    stage = forced.stage or next(iter(propose(None))).components.stage
    if not isinstance(stage, GradientAttention):
        raise InvalidConfig(f"stage: {stage!r} serves the forward pass. Use GradientStage.")
    roles, verbatim = frozenset({"query", "key", "value"}), verbatim_tensors(blueprint, request)
    inputs = bool(wanted - roles)
    # An input that a reader uses gets its gradient by way of what the reader gives.
    gradients = wanted & roles | frozenset(request.signature.read_ahead if inputs else ())
    passes = stage.passes(request, gradients, inputs, differentiable(config).ordered)

    def expand_pass(work: Pass) -> PassConfig:
        if work.delta_pass and config.foreseen:  # it must round as the last pass does
            last = expand_pass(passes[-1]).implementation
            return _expand_pass(request, work, last, verbatim, fields, next(iter(propose(passes[-1]))))
        proposals, build = list(propose(work)), functools.partial(_expand_pass, request, work, forced, verbatim, fields)
        usual, blocks = first_valid(proposals, build), [] if request.signature.selected else mask_blocks(blueprint)
        tile = usual.stage_config.held.size, usual.stage_config.streamed.size
        smaller = fitted(proposals, tile, [(keys, queries) for queries, keys in blocks] if work.keys_held else blocks)
        return first_valid([*smaller, *proposals], build) if smaller else usual

    return list(map(expand_pass, passes))


def head_multiple(request: Request, chosen: Implementation) -> int:
    """Each head is both summed over and produced, so it is padded to whole tiles of either kind."""
    assert chosen.tile and chosen.partitioner
    wish = chosen.tiling.tile if chosen.tiling else Sizes()
    size = chosen.tile.expand_config(request, wish, chosen.partitioner.lanes(request.target)).size
    return math.lcm(size.head_dim or 1, size.val_dim or 1)


def _expand_pass(
    request: Request, work: Pass, forced: Implementation, verbatim: frozenset[str], fields: int, proposal: Proposal
) -> PassConfig:
    chosen, signature = overlay(forced, proposal.components), request.signature
    assert isinstance(chosen.stage, GradientAttention) and chosen.memory and chosen.schedule and chosen.batch
    step = math.lcm(head_multiple(request, chosen), proposal.width_multiple)
    head, value = (-(-columns // step) * step for columns in (signature.head_dim, signature.value_dim))
    tile, partitions, tiling = settle_tiling(request, chosen, proposal, (head, value))
    stage = chosen.stage.expand_config(request, work, tile, partitions, tiling, verbatim, fields)
    launch = chosen.schedule.expand_config(request, chosen.memory, stage.planes)
    needed = chosen.memory.expand_config(request, stage.streams) + stage.own_bytes
    check_shared(request, needed, stage.streams, chosen.memory.buffers)
    return PassConfig(
        request=request,
        implementation=attrs.evolve(chosen, tiling=tiling, precision=request.precision),
        stage_config=stage,
        memory=chosen.memory,
        schedule=chosen.schedule,
        schedule_config=launch,
        batch=chosen.batch,
        shared_bytes=needed,
    )
