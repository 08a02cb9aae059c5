"""Backward attention: the kernels of a training step's second half, in launch order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import Config, PassConfig
from attnkit.components.kernels.backward.fused_rows import FusedRowsConfig
from attnkit.components.kernels.backward.job import BackwardJob
from attnkit.components.kernels.backward.rows import deliver_kernel, prepare_kernel
from attnkit.components.kernels.backward.splits import KeySplits, merge_kernel
from attnkit.components.kernels.backward.trace import PassTrace
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.pairs import packing_kernels
from attnkit.components.kernels.common.passes import KernelPass, Product, Role, kernels_of
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.listers import walk_extent
from attnkit.components.kernels.masks.table import table_kernels
from attnkit.components.kernels.prepare.readers import reader_gradient_kernel, reader_kernels
from attnkit.traits import GradientConfig, Job, Work

_GRADIENT_PRODUCTS = {
    "query": Product("d_query", "d_scores", "key"),
    "key": Product("d_key", "d_scores", "query"),
    "value": Product("d_value", "weights", "gradient"),
}


def backward_passes(
    config: Config,
    saved: Sequence[str],
    wanted: frozenset[str],
    deterministic: bool,
    expand: Callable[[int], Sequence[PassConfig]],
) -> list[KernelPass]:
    """Passes for the gradients of the `wanted` tensors. `expand` lays them out for a number of row fields."""
    request = attrs.evolve(config.request, deterministic=deterministic)
    prepare, fields = prepare_kernel(config, request, saved, wanted)
    passes = [KernelPass(Role.PREPARE, kernel) for kernel in reader_kernels(config.blueprint, request)]
    delivered, tables = [], set[Blocks]()
    for index, each in enumerate(expand(len(fields))):
        stage = each.stage_config
        packed = request.signature.selected and not stage.work.keys_held
        blocks = Blocks(stage.held.size, stage.streamed.size, stage.work.keys_held, heads_packed=packed)
        if blocks not in tables:
            tables.add(blocks)
            passes += [KernelPass(Role.PLAN, kernel) for kernel in table_kernels(config.blueprint, request, blocks)]
        fused_rows, cleared = None, True
        if index == 0 and FusedRowsConfig.suits(config, each):  # an earlier pass would need every row
            fused_rows = FusedRowsConfig(config, request, blocks, stage.planes, saved, wanted)
            prepare = fused_rows.first_kernel()
        elif cleared := index == 0 and _is_cleared_with_rows(stage):
            prepare = prepare_kernel(config, request, saved, wanted, clears=True)[0]
        kernel = _pass_kernel(config, each, blocks, fields, wanted, fused_rows, cleared)
        passes.append(_declared(kernel, stage, blocks))
        if stage.work.delta_pass and not config.foreseen:  # rows are prepared twice, and inputs must be credited once
            prepare = prepare_kernel(config, request, saved, ())[0]
            passes.append(KernelPass(Role.PREPARE, prepare_kernel(config, request, saved, wanted, measured=True)[0]))
        if KeySplits.suits(stage):
            delivered.append(merge_kernel(config, stage, blocks))
        for role in sorted(stage.work.kept | stage.work.added):
            added = role in stage.work.added
            if added and fused_rows:
                delivered.append(fused_rows.last_kernel())
            elif added:
                padding = stage.streamed_gradients[role].padding
                delivered.append(deliver_kernel(config, request, role, padding, zeroed=not cleared))
            elif request.signature.selected and stage.work.keys_held:
                delivered.append(deliver_kernel(config, request, role, (0, 0)))
            if role in request.signature.read_ahead:
                delivered.append(reader_gradient_kernel(config.blueprint, request, role, wanted))
    first = [prepare, *packing_kernels(config.blueprint, request, kernels_of(passes))]
    return [*(KernelPass(Role.PREPARE, x) for x in first), *passes, *(KernelPass(Role.FINISH, x) for x in delivered)]


def _is_cleared_with_rows(stage: GradientConfig) -> bool:
    """Whether the kernel that prepares rows has the layout of dQ's sum, and can save the launch that zeroes it."""
    signature, added = stage.request.signature, stage.streamed_gradients.get("query")
    alike = signature.head_dim == signature.value_dim and not stage.request.deterministic
    return alike and added is not None and added.add_buffer is not None and not any(added.padding)


def _declared(kernel: dsl.Kernel, stage: GradientConfig, blocks: Blocks) -> KernelPass:
    work, streams = stage.work, tuple(each.name for each in stage.streams)
    products = [Product("scores", "query", "key"), Product("d_weights", "gradient", "value")]
    products = products[: 1 + work.needs_score_gradient] + [
        _GRADIENT_PRODUCTS[x] for x in sorted(work.kept | work.added)
    ]
    role, kept = Role.DELTA if work.delta_pass else Role.ATTEND, tuple(f"d_{name}" for name in sorted(work.kept))
    return KernelPass(role, kernel, blocks.side, streams, tuple(products), kept)


def _pass_kernel(
    config: Config,
    each: PassConfig,
    blocks: Blocks,
    fields: Sequence[str],
    wanted: frozenset[str],
    fused_rows: FusedRowsConfig | None,
    cleared: bool,
) -> dsl.Kernel:
    stage, request, work = each.stage_config, each.request, each.stage_config.work
    found = "_".join(sorted(work.kept | work.added)) or ("survey" if work.delta_pass else "inputs")
    with each.kernel(
        f"backward_{found}",
        half_precision=request.dtype("weights").bytes == 2,
        flushes=True,  # a bias that decays leaves a band of weights whose gradients are subnormal
    ) as kernel:
        variant = Variant(config.blueprint, request, blocks.side)
        trace = PassTrace(variant, config, each, blocks, fields, wanted, fused_rows, cleared)
        splits = KeySplits(variant, blocks, stage) if KeySplits.suits(stage) else None
        extent = splits.extent if splits else walk_extent(variant, blocks)
        each.launch(extent)

        def jobs(piece: Work) -> Iterator[Job]:
            for own, split in splits.of(piece) if splits else [(piece, None)]:
                yield BackwardJob(trace, own, split)

        each.run(extent, stage.streams, stage.planes, jobs)
    return kernel
