"""The kernels that walk whole rows: one finds their statistics, and one the gradient of their scores."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from attnkit import dsl
from attnkit.components.kernels.multi_token.maps import Columns, Map, MapFormat, column_axis, unravel
from attnkit.components.kernels.multi_token.normalisers import RowNormaliser, Statistics
from attnkit.dsl import Tile
from attnkit.layout import Axis, plane, register
from attnkit.targets import DType, Target
from attnkit.traits import Rows, Scores


@attrs.frozen(kw_only=True)
class RowTiling:
    """How rows are walked."""

    planes: int
    rows: int
    """Of each plane."""
    columns: int
    """Of each step."""


def rows_of(scores: Map, b: Tile, channel: Tile, row: Tile, columns: Axis) -> Rows:
    """A tile's rows, as a normaliser sees them."""
    wide, site = scores.format.wide, scores.site(b, channel, row)
    return Rows(axis=row.axes[0], keys=columns, dtype=wide, unit=dsl.full(1, wide), coarse=False, site=site)


def load_statistics(scores: Map, b: Tile, channel: Tile, row: Tile) -> Statistics:
    """Zero for rows outside the map."""
    tensor = dsl.Tensor("statistics", scores.format.wide, [None, None, 2, None], unit_stride=True)
    first, second = (tensor.load(b, channel, each, row, where=(row >= 0) & (row < scores.length)) for each in (0, 1))
    return first, second


class _Strip:
    """The rows of one cube."""

    def __init__(self, format: MapFormat, tiling: RowTiling) -> None:
        self.scores = scores = Map("scores", format)
        rows = Axis("row", [register(tiling.rows), plane(tiling.planes)])
        self._columns = column_axis(tiling.columns, format.alignment)
        strips = dsl.ceil_div(scores.length, rows.size)
        dsl.launch(scores.batches.to(DType.int64) * scores.channels * strips)
        b, channel, strip = unravel(dsl.cube_index(), scores.channels, strips)
        first, width = strip * rows.size, self._columns.size
        self.at = b, channel, first + dsl.iota(rows)
        self.rows = rows_of(scores, *self.at, self._columns)
        self.whole_steps, self.visible_steps = (first + 1) // width, dsl.ceil_div(first + rows.size, width)
        self.steps = dsl.ceil_div(scores.length, width)

    def columns(self, step: Tile) -> Columns:
        return Columns.starting(step * self._columns.size, self._columns)

    def sweep(self, *others: Map) -> Iterator[tuple[Columns, Scores, list[Tile]]]:
        """Tiles of the scores and of other maps. Only those that the diagonal crosses are masked."""
        for step in dsl.loop(self.whole_steps):
            columns = self.columns(step)
            loaded = (each.tensor.load(*self.at, columns.each, bounded=(2,)) for each in (self.scores, *others))
            values, *rest = map(self.scores.widened, loaded)
            yield columns, self._scores(values, dsl.as_tile(True)), rest
        for step in dsl.loop(self.whole_steps, self.visible_steps):
            columns = self.columns(step)
            values, visible = self.scores.load(*self.at, columns)
            yield columns, self._scores(values, visible), [each.load(*self.at, columns)[0] for each in others]

    def _scores(self, values: Tile, visible: Tile) -> Scores:
        return Scores(
            values=values,
            hide=lambda tile, fill: dsl.where(visible, tile, fill),
            total=lambda tile: dsl.reduce_sum(dsl.where(visible, tile, 0), self._columns, partial=True),
        )


def statistics_kernel(target: Target, format: MapFormat, normaliser: RowNormaliser, tiling: RowTiling) -> dsl.Kernel:
    """Writes `statistics`, of [batch, channels, 2, length]."""
    with dsl.kernel("multi_token_statistics", target, tiling.planes) as kernel:
        strip = _Strip(format, tiling)
        found = normaliser.summarise(strip.rows, lambda: (scores for _, scores, _ in strip.sweep()))
        tensor = dsl.Tensor("statistics", format.wide, [None, None, 2, None], unit_stride=True, writable=True)
        b, channel, row = strip.at
        for place, each in enumerate(found):
            tensor.store(each, b, channel, place, row, bounded=(3,))
    return kernel


def score_gradient_kernel(
    target: Target, format: MapFormat, normaliser: RowNormaliser, tiling: RowTiling
) -> dsl.Kernel:
    """Finds the gradient of the normalised map in the triangle of `d_scores`, and leaves the scores' in all of it."""
    with dsl.kernel("multi_token_score_gradient", target, tiling.planes) as kernel:
        strip, d_scores = _Strip(format, tiling), Map("d_scores", format, writable=True)
        gradient = normaliser.gradient(
            strip.rows,
            load_statistics(strip.scores, *strip.at),
            lambda: ((scores, d_weights) for _, scores, (d_weights,) in strip.sweep(d_scores)),
        )
        for columns, scores, (d_weights,) in strip.sweep(d_scores):
            d_scores.store(scores.hide(gradient(scores.values, d_weights), 0), *strip.at, columns)
        for step in dsl.loop(strip.visible_steps, strip.steps):
            d_scores.store(0, *strip.at, strip.columns(step))
    return kernel
