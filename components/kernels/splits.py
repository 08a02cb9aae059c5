"""Split-KV: with few queries, several cubes share a row's keys, and a second kernel merges their states."""

from __future__ import annotations

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.blocks import Blocks
from attnkit.components.kernels.epilogue import close_rows, store_output
from attnkit.components.kernels.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner, lane, register
from attnkit.targets import DType
from attnkit.traits import Fields, Site

_MOST_SPLITS = 128
_LEAST_STEPS = 2
_AT_ONCE = 8
"""Splits whose loads are in flight together, while merging."""


class Splits:
    """How many splits there are, and the workspaces of their partial results."""

    def __init__(self, config: Config, variant: Variant, blocks: Blocks) -> None:
        self._variant, self._lanes = variant, config.stage_config.keys.without(Owner.REGISTER).size
        # As many as fill the chip once: a second round would start only as the first drains.
        room = dsl.processors() * config.schedule_config.resident_cubes // dsl.maximum(blocks.extent(variant).total, 1)
        useful = dsl.minimum(variant.longest_walk // (_LEAST_STEPS * blocks.columns), _MOST_SPLITS)
        forced = dsl.scalar("num_splits", DType.int32, low=0)
        self.count = dsl.maximum(dsl.where(forced > 0, forced, dsl.minimum(room, useful)), 1)

    def share(self, steps: Tile, split: Tile) -> tuple[Tile, Tile]:
        """The first step of a split, and how many it has."""
        each, extra = steps // self.count, steps % self.count
        return dsl.nonnegative(split * each + dsl.minimum(split, extra)), each + (split < extra).to(DType.int32)

    def _workspace(self, name: str, dtype: DType, columns: int, alignment: int = 1) -> dsl.Tensor:
        shape: list[dsl.Value] = [
            *self._variant.sequences.shape("query"),
            dsl.where(self.count > 1, self.count, 0),
            columns,
        ]
        return dsl.Tensor.workspace(f"partial_{name}", dtype, shape, alignment=alignment)

    def output(self) -> dsl.Tensor:
        """Each split's unnormalised output: [outer, heads, tokens, splits, columns]."""
        dtype = self._variant.request.dtype("accumulator")
        return self._workspace("output", dtype, -(-self._variant.columns("value") // 4) * 4, 16 // dtype.bytes)

    def field(self, name: str, example: Tile) -> dsl.Tensor:
        """Each split's field of the state. A partial one stays partial, with a column for each lane."""
        return self._workspace(f"field_{name}", example.dtype, self._lanes if _key_axis(example) else 1)

    def store(self, site: Site, split: Tile, fields: Fields, output: Tile, columns: Axis) -> None:
        """Leave one split's result."""
        sequences, at = self._variant.sequences, (site.b, site.h, site.q_idx, split)
        for name, value in fields.items():
            keys = _key_axis(value)
            sequences.write(self.field(name, value), "query", value, *at, dsl.iota(keys) if keys else 0)
        sequences.write(self.output(), "query", output, *at, dsl.iota(columns))


def _key_axis(field: Tile) -> Axis | None:
    return next((axis for axis in field.axes if axis.name == "key"), None)


def merge_kernel(config: Config, blocks: Blocks) -> dsl.Kernel:
    """One plane merges the splits of one row, nearest keys first, with the state's own `merge`."""
    request, state = config.request, config.state
    with dsl.kernel("merge_splits", request.target, 1) as kernel:
        variant = Variant(config.blueprint, request)
        sequences, splits, cube = variant.sequences, Splits(config, variant, blocks), dsl.cube_index()
        outer, tiles = sequences.tiles("query", 1)
        dsl.launch(dsl.where(splits.count > 1, outer.to(DType.int64) * sequences.heads * tiles, 0))
        b, token = sequences.locate("query", cube // tiles // sequences.heads, cube % tiles, 1)
        queries = Axis("query", ())
        keys = Axis("key", [register(config.stage_config.keys.without(Owner.REGISTER).size)])
        lanes, vector = request.target.plane_size, 1 if request.target.vendor == "cpu" else 4
        columns = Axis(
            "value", [register(vector), lane(lanes), register(-(-variant.columns("value") // (vector * lanes)))]
        )
        site = variant.site(b, cube // tiles % sequences.heads).at(q_idx=token + dsl.iota(queries))
        rows = variant.rows(site, queries, keys)
        examples = state.init(rows)

        def load(split: dsl.Value) -> tuple[Fields, Tile]:
            at = site.b, site.h, site.q_idx, split
            fields = {
                name: sequences.read(splits.field(name, each), "query", *at, dsl.iota(keys) if _key_axis(each) else 0)
                for name, each in examples.items()
            }
            return fields, sequences.read(splits.output(), "query", *at, dsl.iota(columns))

        with dsl.when(token < site.q_len):
            nearest, first_output = load(0)
            merged = {name: dsl.Variable.of(name, value) for name, value in nearest.items()}
            output = dsl.Variable.of("output", first_output)
            for first in dsl.loop(1, splits.count, _AT_ONCE):
                for number, (far, part) in enumerate([load(first + number) for number in range(_AT_ONCE)]):
                    near, exists = {name: field.get() for name, field in merged.items()}, first + number < splits.count
                    both, of_near, of_far = state.merge(rows, near, far)
                    for name, field in merged.items():
                        field.set(dsl.where(exists, both[name], near[name]))
                    output.set(output.get() * dsl.where(exists, of_near, 1) + part * dsl.where(exists, of_far, 0))
            factor = close_rows(variant, state, rows, {name: field.get() for name, field in merged.items()})
            store_output(variant, site, output.get() * (1 if factor is None else factor), dsl.iota(columns))
    return kernel
