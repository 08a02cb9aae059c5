"""Expands a blueprint into a config, for one target and one signature."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from attnkit._errors import AttnkitError, InvalidConfig, Unavailable
from attnkit.blueprint.block_fit import fitted, mask_blocks
from attnkit.blueprint.blueprint import READERS, Blueprint, Implementation, forced_for, overlay, running_state_of
from attnkit.blueprint.config import Config
from attnkit.blueprint.cpu_operands import unwidened_precisions
from attnkit.blueprint.eight_bit import check_eight_bit, eight_bit_precision
from attnkit.blueprint.registry import kinds
from attnkit.blueprint.routine import Proposal, Routine
from attnkit.blueprint.selection import select
from attnkit.blueprint.subnormals import unflushed_precisions
from attnkit.targets import DType, Feature, Target
from attnkit.traits import (
    HookMembers,
    PartitionConfig,
    Precision,
    Request,
    Signature,
    Sizes,
    StageAttention,
    Stream,
    TileConfig,
    Tiling,
)
from attnkit.traits.hooks import stacked

P = TypeVar("P")
T = TypeVar("T")
LARGEST_HEAD = 1024
LONGEST_STAGE = 4096


def expand(blueprint: Blueprint, target: Target, signature: Signature) -> Config:
    """The config, or an error that says where in the blueprint the trouble lies."""
    try:
        forced = forced_for(blueprint, target.name)
        precision = forced.precision or Precision()
        both = eight_bit_precision(blueprint, target, signature, precision)
        narrowest = [both, Precision(query=both.query, key=both.key), Precision()]
        # Forced components, or a wide head, may leave no 8-bit instruction to use. Widened codes are exact.
        choices = [*unflushed_precisions(target, signature, precision), *narrowest]
        tuned = [overlay(forced, each.choices) for each in blueprint.tuned if each.serves(target.name, signature)]
        attempts = [
            (chosen, make_request(target, signature, overlay(precision, each)))
            for chosen in [*tuned[:1], forced]
            for each in dict.fromkeys([*unwidened_precisions(target, signature, chosen), *choices])
        ]
        _check_readers(blueprint, signature)
        return first_valid(attempts, lambda attempt: _expand_request(blueprint, attempt[1], attempt[0]))
    except AttnkitError as error:
        field = str(error).partition(":")[0].partition(".")[0]
        specific = getattr(dict(blueprint.target).get(target.name), field, None) is not None
        place = (f"{blueprint._source}: " if blueprint._source else "") + (f"target.{target}." if specific else "")
        raise type(error)(place + str(error)) from None


def expand_beside(config: Config) -> Config | None:
    """The config of a mixed batch's other tile shape. There is none if what is forced allows only the first."""
    signature = config.request.signature
    if signature.mixed:
        other = attrs.evolve(signature, few_queries=not signature.few_queries, group_rows=0)
        with contextlib.suppress(InvalidConfig, Unavailable):
            return expand(config.blueprint, config.request.target, other)
    return None


def _check_readers(blueprint: Blueprint, signature: Signature) -> None:
    """`load` gives zeros beside the head, so a reader that is too wide for it would go unnoticed."""
    for name, size in zip(READERS, (signature.head_dim, signature.head_dim, signature.value_dim), strict=True):
        for reader in stacked(getattr(blueprint, name)):
            if (least := HookMembers.of(reader).least_columns) > size:
                raise InvalidConfig(
                    f"{name}: {reader!r} needs {least} columns, but the head size is {size}. Make it that narrow."
                )


def _expand_request(blueprint: Blueprint, request: Request, forced: Implementation) -> Config:
    check_eight_bit(blueprint, request)
    routine = select(request, forced, blueprint, operator="top_k" if request.signature.ranked_heads else "attention")
    proposals = list(routine.propose(request, forced, blueprint))
    build = functools.partial(_expand, blueprint, request, routine, forced)
    config, blocks = first_valid(proposals, build), mask_blocks(blueprint)
    if request.signature.few_queries:  # the rows of a tile are heads
        blocks = [(config.stage_config.queries.size, keys) for _, keys in blocks]
    smaller = fitted(proposals, (config.stage_config.queries.size, config.stage_config.keys.size), blocks)
    return first_valid([*smaller, *proposals], build) if smaller else config


def first_valid(proposals: Sequence[P], build: Callable[[P], T]) -> T:
    """Build the first proposal that works. The last is the most frugal, so its error is the one that matters."""
    for proposal in proposals[:-1]:
        try:
            return build(proposal)
        except (InvalidConfig, Unavailable):
            continue
    return build(proposals[-1])


def make_request(target: Target, signature: Signature, forced: Precision | None) -> Request:
    """Settle the precision: operands as the tensors are, or widened on the CPU; sums in 32 bits or more."""
    for name, size in (("head_dim", signature.head_dim), ("value_dim", signature.value_dim)):
        if not 1 <= size <= LARGEST_HEAD:
            raise Unavailable(f"{name}: head sizes run from 1 to {LARGEST_HEAD}; got {size}.")
    wide = DType.float64 if signature.dtype is DType.float64 else DType.float32
    operand = wide if target.vendor == "cpu" else signature.dtype
    forced = forced or Precision()
    first, second = forced.query or forced.key or operand, forced.weights or forced.value or operand
    usual = Precision(query=first, key=first, value=second, weights=second, scores=wide, accumulator=wide)
    request = Request(target=target, signature=signature, precision=overlay(forced, usual))
    for role in ("scores", "accumulator"):
        if request.dtype(role).bytes < 4:
            raise InvalidConfig(f"precision.{role}: sums need float32 or float64; got {request.dtype(role)}.")
    if DType.float64 in (signature.dtype, *attrs.astuple(request.precision)) and Feature.FLOAT64 not in target.features:
        raise Unavailable(f"dtype: {target} kernels do not compute in float64. Use float32, or the CPU.")
    return request


def settle_tiling(
    request: Request, chosen: Implementation, proposal: Proposal, widths: tuple[int, int]
) -> tuple[TileConfig, PartitionConfig, Tiling]:
    """Complete the three levels, so that they cover the head and value sizes in `widths`."""
    assert chosen.tile is not None and chosen.partitioner is not None
    wish = chosen.tiling or Tiling()
    if attrs.evolve(wish.stage, seq_q=None) != Sizes():
        raise InvalidConfig(
            "tiling.stage: a stage has several partitions only along seq_q. Set the others in partition."
        )
    tile = chosen.tile.expand_config(request, wish.tile, chosen.partitioner.lanes(request.target))
    partitions = chosen.partitioner.expand_config(request, tile, wish.stage.seq_q, proposal.planes)
    if partitions.planes > request.target.max_planes:
        raise Unavailable(
            f"partitioner: a cube of {request.target} has at most {request.target.max_planes} planes; "
            f"this stage needs {partitions.planes}. Use fewer partitions."
        )
    counts = {}
    for name, elements in zip(
        attrs.fields_dict(Sizes), (proposal.rows, widths[0], proposal.columns, widths[1]), strict=True
    ):
        size, given = getattr(tile.size, name), getattr(wish.partition, name)
        counts[name] = given or -(-elements // size)
        if name.endswith("_dim") and counts[name] * size < elements:
            raise InvalidConfig(
                f"tiling.partition.{name}: {given} tiles of {size} do not cover a head of {elements}. "
                f"Use {-(-elements // size)}, or leave it out."
            )
    held = counts["seq_q"] * (tile.size.seq_q or 1) * (counts["seq_kv"] * (tile.size.seq_kv or 1) + widths[1])
    registers = held // (chosen.partitioner.lanes(request.target) * tile.planes)
    if registers > 4 * request.target.unit_registers:
        raise Unavailable(
            f"tiling: the scores and output of a partition need {registers} registers a unit; {request.target} has "
            f"{request.target.unit_registers}. Reduce partition.seq_q or partition.seq_kv."
        )
    stage = Sizes(seq_q=math.prod(digit.size for digit in partitions.owners))
    rows = (tile.size.seq_q or 1) * counts["seq_q"] * (stage.seq_q or 1)
    if max(rows, counts["seq_kv"] * (tile.size.seq_kv or 1)) > LONGEST_STAGE:
        raise InvalidConfig(f"tiling: a stage holds at most {LONGEST_STAGE} queries and as many keys. Use fewer tiles.")
    return tile, partitions, Tiling(tile=tile.size, partition=Sizes(**counts), stage=stage)


def check_shared(request: Request, needed: int, streams: Sequence[Stream], buffers: int) -> None:
    """Refuse a kernel whose stages do not fit."""
    if needed > request.target.shared_bytes:
        names = [stream.name for stream in streams]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        step = next(stream.tokens[1] for stream in streams if not stream.held)
        raise Unavailable(
            f"tiling: the {listed} stages need {needed} bytes of shared memory; "
            f"{request.target} has {request.target.shared_bytes}.\n"
            f"Halve seq_kv to {max(step // 2, 1)} elements{', or use fewer buffers' if buffers > 1 else ''}."
        )


def verbatim_tensors(blueprint: Blueprint, request: Request) -> frozenset[str]:
    """The tensors that are read or written as they are."""
    hooks = {role: blueprint.reader(role, request.signature) for role in ("query", "key", "value")}
    hooks["output"] = blueprint.writer
    plain = (name for name, hook in hooks.items() if HookMembers.of(hook).verbatim)
    same = [*(name for name in plain if not request.signature.stored(name)), *filter(request.coded, hooks)]
    return frozenset(name for name in same if not request.rounded(name))


def _expand(
    blueprint: Blueprint, request: Request, routine: Routine, forced: Implementation, proposal: Proposal
) -> Config:
    chosen, signature = overlay(forced, proposal.components), request.signature
    if not isinstance(chosen.stage, StageAttention):
        raise InvalidConfig(f"stage: {chosen.stage!r} serves the backward pass. Set it under `backward`.")
    assert chosen.memory and chosen.schedule and chosen.batch
    value_dim = signature.value_dim + -signature.value_dim % proposal.width_multiple
    tile, partitions, tiling = settle_tiling(request, chosen, proposal, (signature.head_dim, value_dim))
    stage = chosen.stage.expand_config(request, tile, partitions, tiling, verbatim_tensors(blueprint, request))
    schedule = chosen.schedule.expand_config(request, chosen.memory, stage.planes)
    output = [stage.output_memory] if stage.output_memory else []
    needed = chosen.memory.expand_config(request, stage.streams) + sum(stream.bytes for stream in output)
    needed += stage.own_bytes
    check_shared(request, needed, [*stage.streams, *output], chosen.memory.buffers)
    fitting = request.target.shared_bytes // max(needed, 1)
    return Config(
        blueprint=blueprint,
        request=request,
        routine=routine.name,
        implementation=attrs.evolve(chosen, tiling=tiling, precision=request.precision),
        state=running_state_of(blueprint) or kinds("state")["softmax"](),
        stage=chosen.stage,
        stage_config=stage,
        memory=chosen.memory,
        schedule=chosen.schedule,
        schedule_config=attrs.evolve(schedule, resident_cubes=min(schedule.resident_cubes, fitting)),
        batch=chosen.batch,
        shared_bytes=needed,
    )
