"""The kernels that convolve: forward, back to the normalised map, and back to the filter."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import attrs

from attnkit import dsl
from attnkit.components.kernels.multi_token.maps import Map, MapFormat, unravel
from attnkit.components.kernels.multi_token.normalisers import RowNormaliser
from attnkit.components.kernels.multi_token.rows import load_statistics, rows_of
from attnkit.components.kernels.multi_token.windows import Taps, Windows, WindowTiling
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import DType, Target


@attrs.frozen(kw_only=True)
class Convolution:
    """All that these kernels know of a call. The batch, the length and the number of groups are not here."""

    scores: MapFormat
    output: MapFormat
    """Or its gradient's."""
    weight: DType
    inputs: int
    """Channels in a group."""
    outputs: int
    taps: tuple[Taps, Taps]
    tiling: WindowTiling

    @property
    def filter_size(self) -> int:
        """The weights of one output channel."""
        return self.inputs * self.taps[0].count * self.taps[1].count

    def place(self, source: Tile, u: Tile, v: Tile) -> Tile:
        """Among those, of a tap on one of the group's inputs."""
        return (source * self.taps[0].count + u) * self.taps[1].count + v


def forward_kernel(target: Target, job: Convolution, normaliser: RowNormaliser) -> dsl.Kernel:
    """Scores are normalised on their way into shared memory. A `bias` of no elements is none."""
    with dsl.kernel("multi_token_forward", target, job.tiling.planes) as kernel:
        scores, output = Map("scores", job.scores), Map("output", job.output, writable=True)
        windows = Windows(job.taps, scores, job.output, job.outputs, job.tiling)
        bias = dsl.Tensor("bias", job.weight, [None])
        share = _Share(output, windows, job.outputs, job.tiling.walks)
        b = share.b
        for left in share.visible_tiles():
            sums = share.convolve(
                left,
                job.inputs,
                [bias.load(channel, bounded=(0,)).to(job.scores.wide) for channel in share.channels],
                lambda own, other, u, v: _weight(job, share.group * job.outputs + own, other, u, v),
                functools.partial(_normalised, normaliser, scores, b),
            )
            row, columns, owned = windows.outputs(share.top, left)
            for channel, total in zip(share.channels, sums, strict=True):
                masked = dsl.where(output.visible(b, channel, row, columns.each), total, 0)
                output.store(masked, b, channel, row, columns, owned)
        for left in share.hidden_tiles():
            for channel in share.channels:
                output.store(0, b, channel, *windows.outputs(share.top, left))
    return kernel


def map_gradient_kernel(target: Target, job: Convolution) -> dsl.Kernel:
    """Writes the gradient of the normalised map into the triangle of `d_scores`."""
    with dsl.kernel("multi_token_map_gradient", target, job.tiling.planes) as kernel:
        d_output, d_scores = Map("d_output", job.output), Map("d_scores", job.scores, writable=True)
        down, across = (each.transposed() for each in job.taps)
        windows = Windows((down, across), d_output, job.scores, job.inputs, job.tiling)
        share = _Share(d_scores, windows, job.inputs, job.tiling.walks)

        def coefficient(own: Tile, other: Tile, u: Tile, v: Tile) -> Tile:
            return _weight(job, share.group * job.outputs + other, own, down.count - 1 - u, across.count - 1 - v)

        for left in share.visible_tiles():
            sums = share.convolve(left, job.outputs, [dsl.full(0, job.scores.wide)] * windows.channels, coefficient)
            for channel, total in zip(share.channels, sums, strict=True):
                d_scores.store(total, share.b, channel, *windows.outputs(share.top, left))
    return kernel


def filter_gradient_kernels(target: Target, job: Convolution, normaliser: RowNormaliser) -> list[dsl.Kernel]:
    """Each plane walks a strip of rows and leaves its share of the sums, which a second kernel adds in a fixed order.

    A channel's sums are those of its filter, flattened, and then its bias's.
    """
    wide, planes, size = job.scores.wide, job.tiling.planes, job.filter_size
    with dsl.kernel("multi_token_filter_gradient", target, planes) as kernel:
        scores, d_output = Map("scores", job.scores), Map("d_output", job.output)
        windows = Windows(job.taps, scores, job.output, job.outputs, job.tiling)
        strips, blocks = dsl.ceil_div(d_output.length, windows.rows.size), job.outputs // windows.channels
        shares = dsl.Tensor.workspace("shares", wide, [d_output.channels, size + 1, scores.batches * strips * planes])
        dsl.launch(scores.batches.to(DType.int64) * scores.channels * strips * blocks * windows.parts)
        b, group, strip, other, block, part = unravel(
            dsl.cube_index(), scores.channels // job.inputs, strips, job.inputs, blocks, windows.parts
        )
        top, source = (strips - 1 - strip) * windows.rows.size, group * job.inputs + other  # the longest go first
        channels = [group * job.outputs + block * windows.channels + each for each in range(windows.channels)]
        taps, zero = windows.taps(part), _of_each_unit(dsl.full(0, wide, windows.rows, windows.columns))
        sums = [[dsl.Variable.of("sum", zero) for _ in range(len(taps) + 1)] for _ in channels]

        for step in dsl.loop(dsl.ceil_div(dsl.minimum(top + windows.rows.size, d_output.length), windows.width)):
            left = step * windows.width
            loaded = [d_output.load(b, channel, *windows.outputs(top, left)) for channel in channels]
            decode = functools.partial(_normalised, normaliser, scores, b, source)
            windows.stage(b, source, (top, left), part, decode, reused=True)
            upstream = [dsl.where(visible, values, 0) for values, visible in loaded]
            for place, window in enumerate(itertools.chain(windows.read(), [dsl.full(1, wide)])):
                for own, gradient in zip(sums, upstream, strict=True):
                    own[place].set(own[place].get() + _of_each_unit(gradient * window))

        share = (b * strips + strip) * planes + (dsl.iota(Axis("row", [plane(planes)])) if planes > 1 else 0)
        for channel, own in zip(channels, sums, strict=True):
            *of_taps, of_bias = (dsl.reduce_sum(each.get(), "column") for each in own)
            for (u, v), total in zip(taps, of_taps, strict=True):
                shares.store(total, channel, job.place(other, u, v), share)
            shares.store(of_bias, channel, size, share, where=(other == 0) & (part == 0))
    return [kernel, _totals_kernel(target, job)]


def _totals_kernel(target: Target, job: Convolution) -> dsl.Kernel:
    wide, size, terms = job.scores.wide, job.filter_size, Axis("share", [lane(target.plane_size), register(8)])
    with dsl.kernel("multi_token_filter_totals", target, 1) as kernel:
        shares = dsl.Tensor("shares", wide, [None, size + 1, None], unit_stride=True)
        dsl.launch(shares.size(0).to(DType.int64) * (size + 1))
        channel, place = unravel(dsl.cube_index(), size + 1)
        sums = dsl.Variable.of("sums", dsl.full(0, wide, terms))
        for first in dsl.loop(0, shares.size(2), terms.size):
            sums.set(sums.get() + shares.load(channel, place, first + dsl.iota(terms), bounded=(2,)))
        total = dsl.reduce_sum(sums.get(), terms)
        dsl.Tensor("d_weight", job.weight, [None, size], writable=True).store(total, channel, place, bounded=(1,))
        dsl.Tensor("d_bias", job.weight, [None], writable=True).store(total, channel, where=place == size)
    return kernel


def _of_each_unit(terms: Tile) -> Tile:
    return dsl.reduce_sum(dsl.reduce_sum(terms, "column", partial=True), "row", partial=True)


def _weight(job: Convolution, channel: Tile, source: Tile, u: Tile, v: Tile) -> Tile:
    """Each channel's filter is flat, so that its taps lie at constant offsets."""
    return dsl.Tensor("weight", job.weight, [None, job.filter_size], unit_stride=True).load(
        channel, job.place(source, u, v)
    )


def _normalised(normaliser: RowNormaliser, scores: Map, b: Tile, channel: Tile, row: Tile, values: Tile) -> Tile:
    rows = rows_of(scores, b, channel, row, values.axes[-1])
    return normaliser.weights(rows, load_statistics(scores, b, channel, row), values)


class _Share:
    """A cube's part of a convolution's result: a tile or a row of tiles, for a few channels of one group."""

    def __init__(self, result: Map, windows: Windows, group_size: int, walks: bool) -> None:
        self._windows, self._walks = windows, walks
        height, blocks = windows.rows.size, group_size // windows.channels
        down, across = dsl.ceil_div(result.length, height), dsl.ceil_div(result.length, windows.width)
        groups, cubes_across = result.channels // group_size, 1 if walks else across
        dsl.launch(result.batches.to(DType.int64) * groups * down * cubes_across * blocks)
        self.b, self.group, strip, self._first, block = unravel(dsl.cube_index(), groups, down, cubes_across, blocks)
        self.top, self._end = strip * height, across if walks else self._first + 1
        self._diagonal = dsl.ceil_div(self.top + height, windows.width)
        self._members = [block * windows.channels + each for each in range(windows.channels)]
        self.channels = [self.group * group_size + each for each in self._members]

    def visible_tiles(self) -> Iterator[Tile]:
        """The first column of each tile that reaches into the triangle."""
        return self._tiles(self._first, dsl.minimum(self._end, self._diagonal))

    def hidden_tiles(self) -> Iterator[Tile]:
        return self._tiles(dsl.maximum(self._first, self._diagonal), self._end)

    def _tiles(self, start: Tile, stop: Tile) -> Iterator[Tile]:
        if self._walks:
            yield from (step * self._windows.width for step in dsl.loop(start, stop))
        else:
            with dsl.when(start < stop):
                yield start * self._windows.width

    def convolve(
        self,
        left: Tile,
        sources: int,
        starts: list[Tile],
        coefficient: Callable[[Tile, Tile, Tile, Tile], Tile],
        decode: Callable[[Tile, Tile, Tile], Tile] | None = None,
    ) -> list[Tile]:
        """For each channel, its start plus the sum over the group's `sources` channels and over the taps.

        `coefficient` takes both channels' places in the group, and the tap. `decode` takes the source's channel first.
        """
        windows, turns = self._windows, sources * self._windows.parts
        sums = [dsl.Variable.of("sum", start.broadcast(windows.rows, windows.columns)) for start in starts]
        for turn in dsl.loop(turns) if turns > 1 else [dsl.full(0, DType.int32)]:
            other, part = unravel(turn, windows.parts)
            source = self.group * sources + other
            factors = [[coefficient(own, other, *tap) for own in self._members] for tap in windows.taps(part)]
            of_source, reused = decode and functools.partial(decode, source), self._walks or turns > 1
            windows.stage(self.b, source, (self.top, left), part, of_source, reused=reused)
            totals = [each.get() for each in sums]
            for window, of_tap in zip(windows.read(), factors, strict=True):
                totals = [total + window * each.to(total.dtype) for total, each in zip(totals, of_tap, strict=True)]
            for variable, total in zip(sums, totals, strict=True):
                variable.set(total)
        return [each.get() for each in sums]
