"""The stage for values that are the first columns of the keys, as in multi-head latent attention."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from attnkit.blueprint import register
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.layouts import extent
from attnkit.dsl import Pending
from attnkit.traits import PartitionConfig, Phase, Request, StageConfig, StageWork, Step, Stream, TileConfig, Tiling


@register("stage", "latent")
@attrs.frozen(kw_only=True)
class LatentStage(PartitionedStage):
    """Read the shared columns once, for both products, and only the rest of each key beside them.

    They are laid out for the first product, so a chip with no transposing read gathers the second's operand by
    elements. Where the tensors are separate, it is a `PartitionedStage`.
    """

    def expand_config(
        self, request: Request, tile: TileConfig, partitions: PartitionConfig, tiling: Tiling, verbatim: frozenset[str]
    ) -> StageConfig:
        config, signature = super().expand_config(request, tile, partitions, tiling, verbatim), request.signature
        value, step = config.value_memory, tile.size.head_dim or 1
        whole = value.columns[1] == signature.value_dim and signature.value_dim % step == 0
        if not (signature.shared_values and whole and value.dtype is request.dtype("key")):
            return config
        rest = tile.depth("head", -(-max(signature.head_dim - signature.value_dim, 1) // step) * step)

        def stream(name: str, tokens: tuple[str, int], columns: tuple[str, int]) -> Stream:
            layout, role = tile.project_memory(tokens, columns, value.dtype), name.partition("_")[0]
            plain = role in verbatim and value.dtype is signature.dtype
            return Stream(
                name=name,
                dtype=value.dtype,
                tokens=tokens,
                columns=columns,
                layout=layout,
                held=role == "query",
                verbatim=plain,
            )

        return attrs.evolve(
            config,
            head=rest,
            value_memory=attrs.evolve(value, layout=tile.project_memory(value.tokens, value.columns, value.dtype)),
            query_memory=stream("query", extent(config.queries), value.columns),
            key_memory=stream("key_rest", value.tokens, extent(rest)),
            further_memory=(stream("query_rest", extent(config.queries), extent(rest)),),
        )

    def execute(self, config: StageConfig, work: StageWork) -> Sequence[Phase]:
        phases = super().execute(config, work)
        if not config.further_memory:
            return phases

        def project_shared(step: Step) -> Pending:
            depth = config.tile.depth(*config.value_memory.columns)
            return config.tile.project(self.init_scores(config), step.tiles["query"], step.tiles["value"], depth)

        def project_rest(step: Step) -> Pending:
            tiles = step.tiles["query_rest"], step.tiles["key_rest"]
            return config.tile.project(self.init_scores(config), *tiles, config.head)

        return [
            Phase("shared", project_shared, reads=("query", "value")),
            Phase("rest", project_rest, reads=("query_rest", "key_rest")),
            Phase("project", lambda step: step.results["shared"] + step.results["rest"], needs=("shared", "rest")),
            *(attrs.evolve(phase, deferrable=False) for phase in phases[1:]),
        ]
