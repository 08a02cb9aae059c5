"""The work on either side of the backward pass, which looks at one row at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.common.blocks import ROW_ALIGNMENT
from attnkit.components.kernels.common.pairs import by_rows
from attnkit.components.kernels.common.totals import BINS, Total, scatter
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.sequences import side_of
from attnkit.dsl import Tile
from attnkit.layout import Axis, spread
from attnkit.targets import DType
from attnkit.traits import DifferentiableState, HookMembers, InvalidConfig, Pullback, Request, Site, Work

_ROWS = 32


@attrs.frozen(eq=False)
class Strip:
    """Some whole rows of one head."""

    variant: Variant
    site: Site
    first: Tile
    tokens: Axis
    columns: Axis
    length: Tile

    @classmethod
    def of(cls, variant: Variant, role: str, work: Work, tokens: Axis, columns: Axis) -> Strip:
        """A tile of a tensor's rows. `work.h` counts that tensor's own heads."""
        side = side_of(role)
        b, index = variant.sequences.locate(side, work.b, work.tile, tokens.size)
        site = variant.site(b, work.h)
        return cls(variant, site, index * tokens.size, tokens, columns, site.kv_len if side == "key" else site.q_len)

    @property
    def at(self) -> tuple[Tile, Tile, Tile, Tile]:
        return self.site.b, self.site.h, self.first + dsl.iota(self.tokens), dsl.iota(self.columns)

    def load(self, name: str) -> Tile:
        return self.variant.sequences.load(name, *self.at).to(self.variant.dtype)


@contextlib.contextmanager
def _strips(
    name: str, config: Config, request: Request, role: str, scatters: bool = False
) -> Iterator[tuple[dsl.Kernel, Strip]]:
    """Trace a kernel over the rows of a tensor. Where it `scatters`, a plane's atomics must be adjacent to be quick."""
    target, on_cpu = request.target, request.target.vendor == "cpu"
    planes, vector = (1, 1) if on_cpu else (4, 2 if scatters else 16 // request.signature.dtype.bytes)
    with dsl.kernel(name, target, planes) as kernel:
        side = side_of(role)
        variant, cube = Variant(config.blueprint, request, side), dsl.cube_index()
        step = target.plane_size if on_cpu else 32 if variant.columns(role) <= 32 else max(8 * vector, 32)
        size = -(-variant.columns(role) // step) * step
        rows = _ROWS if on_cpu or scatters else _ROWS * max(16 * vector // size, 1)  # enough loads in flight
        axes = spread(("token", rows), ("column", size), planes=planes, lanes=target.plane_size, vector=vector)
        (outer, down), heads = variant.sequences.tiles(side, rows), variant.sequences.shape(side)[1]
        dsl.launch(outer.to(DType.int64) * heads * down)
        yield kernel, Strip.of(variant, role, Work(cube // down // heads, cube // down % heads, cube % down), *axes)


def row_fields(variant: Variant, count: int, name: str = "rows") -> dsl.Tensor:
    """The workspace of what the state prepares for each row: [outer, heads, fields, queries]."""
    sequences = variant.sequences
    outer, heads, tokens = sequences.shape("query")
    tokens += ROW_ALIGNMENT * (sequences.batches + 1) if sequences.packed("query") else 0
    shape: list[dsl.Value] = [outer, heads, count, dsl.ceil_div(tokens, _ROWS) * _ROWS]
    return dsl.Tensor.workspace(name, variant.dtype, shape, alignment=16 // variant.dtype.bytes)


def field_place(variant: Variant, b: Tile, token: Tile) -> tuple[dsl.Value, Tile]:
    """A query's outer index and place in that workspace, where packed sequences start aligned."""
    outer, start = variant.sequences.place("query", b, dsl.full(0, DType.int32))
    return outer, (start // ROW_ALIGNMENT + b) * ROW_ALIGNMENT + token if variant.sequences.packed("query") else token


def measured_delta(variant: Variant) -> dsl.Tensor:
    """The workspace in which the delta pass leaves each row's delta."""
    return dsl.Tensor.workspace("delta", variant.dtype, variant.sequences.shape("query"))


def deferred_scale(variant: Variant) -> Tile | None:
    """What is left out of dS, for dQ and dK to be multiplied by at the end, if that is not the scores' unit.

    That saves a product for each score. And under a cap of 50, the scale would leave dS some 500 times smaller, and
    float16 would lose it.
    """
    if variant.request.signature.positive_scale:
        return variant.scale if variant.blueprint.score else None
    if variant.request.dtype("weights") is not DType.float16:
        return None
    return dsl.minimum(dsl.maximum(abs(variant.scale), 2.0**-40), 2.0**40)


def _through_writer(strip: Strip, attended: Tile, gradient: Tile, wanted: Collection[str]) -> Tile:
    """The gradient of what the writer was given. The inputs that it reads are credited on the way."""
    variant, (_, _, token, column) = strip.variant, strip.at
    counted = (token < strip.length) & (column < variant.columns("output"))
    counted = counted & variant.sequences.exists(strip.site.b)
    with by_rows(variant.request, token, column):
        written = variant.written(strip.site, attended, token, column).broadcast(*attended.axes)
    scatter(Pullback([written], [gradient], [attended]), wanted, variant.request, lambda g: dsl.where(counted, g, 0))
    (through,) = dsl.vjp([written], [gradient], [attended])
    return dsl.where(counted, 0.0 if through is None else through, 0).to(variant.request.signature.dtype)


def writer_kernel(config: Config) -> dsl.Kernel:
    """The writer alone, for rows that were finished elsewhere and are given as the values."""
    with _strips("write_rows", config, config.request, "output") as (kernel, strip):
        written = strip.variant.written(strip.site, strip.load("value"), *strip.at[2:])
        strip.variant.sequences.store("output", written, *strip.at)
    return kernel


def writer_gradient_kernel(config: Config, request: Request, wanted: Collection[str]) -> dsl.Kernel:
    """Its backward pass."""
    with _strips("write_rows_backward", config, request, "output") as (kernel, strip):
        attended, gradient = strip.load("value"), strip.load("output_gradient")
        through = _through_writer(strip, dsl.watch(attended), gradient, wanted)
        strip.variant.sequences.store("value_gradient", through, *strip.at)
    return kernel


def prepare_kernel(
    config: Config,
    request: Request,
    saved: Sequence[str],
    wanted: Collection[str],
    *,
    measured: bool = False,
    clears: bool = False,
) -> tuple[dsl.Kernel, list[str]]:
    """The kernel that prepares every row, and the fields' names. If it `clears`, it also zeroes dQ's workspace."""
    scatters = not HookMembers.of(config.blueprint.writer).verbatim and bool({*wanted} - {"query", "key", "value"})
    with _strips("prepare_rows", config, request, "output", scatters) as (kernel, strip):
        fields = prepare(strip, config, saved, wanted, measured)
        if clears:
            clear_sum(strip)
    return kernel, fields


def prepare(
    strip: Strip, config: Config, saved: Sequence[str], wanted: Collection[str], measured: bool = False
) -> list[str]:
    """Take dO back through the writer, and have the state prepare each row. The result names the fields."""
    assert isinstance(config.state, DifferentiableState)
    variant, (b, h, token, _) = strip.variant, strip.at
    sequences, inside = variant.sequences, token < strip.length

    def of_row(name: str) -> Tile:
        return sequences.read(dsl.Tensor(name, variant.dtype, [None] * 3), "query", b, h, token)

    output, gradient = strip.load("attended" if variant.has_writer else "output"), strip.load("output_gradient")
    statistics, of_lse = {name: of_row(f"saved_{name}") for name in saved}, of_row("lse_gradient")
    if variant.has_writer:
        output = dsl.watch(output)
        gradient = _through_writer(strip, output, gradient, wanted)
    if variant.has_writer or variant.request.signature.realigned:
        sequences.declare_workspace("attended_gradient")
        sequences.store("attended_gradient", gradient, *strip.at)
    delta = dsl.reduce_sum((output * gradient).broadcast(strip.tokens, strip.columns), strip.columns)
    if measured:
        delta = sequences.read(measured_delta(variant), "query", b, h, token)
    rows = variant.rows(strip.site.at(q_idx=token), strip.tokens, Axis("key", ()))
    counted = inside & sequences.exists(b)
    with dsl.valid_where(lambda: counted):
        fields, pullback = config.state.prepare_gradient(rows, statistics, delta, of_lse)
    fields = {**fields, **{name: rows.full(0) for name in config.foreseen if name not in fields}}
    if unknown := sorted(set(config.foreseen.values()) - set(fields)):
        raise InvalidConfig(f"state: `foreseen` names {unknown}, which `prepare_gradient` does not return.")
    scatter(pullback, wanted, variant.request, lambda g: dsl.where(counted, g, 0))
    (outer, row), own = field_place(variant, b, token), sequences.holds("query", b, token)
    for index, value in enumerate(fields.values()):
        workspace = row_fields(variant, len(fields))
        workspace.store(dsl.where(inside, value, 0), outer, h, index, row, where=own, bounded=(3,))
    return list(fields)


def summed(variant: Variant, role: str, zeroed: bool = True, padding: tuple[int, int] = (0, 0)) -> dsl.Tensor:
    """The workspace of a gradient that cubes add to.

    It must start as zeros: by the launcher if `zeroed`, or else by `clear_sum`. `padding` is as in `StreamedGradient`.
    """
    request, (outer, heads, tokens) = variant.request, variant.sequences.shape(side_of(role))
    shape: list[dsl.Value] = [outer, heads, tokens + padding[0], padding[1] or -(-variant.columns(role) // 4) * 4]
    if request.deterministic:
        return dsl.Tensor.workspace(f"summed_{role}", DType.int64, [*shape, BINS], zeroed=True)
    return dsl.Tensor.workspace(
        f"summed_{role}", variant.dtype, shape, zeroed=zeroed, alignment=16 // variant.dtype.bytes
    )


def clear_sum(strip: Strip) -> None:
    """Zero these rows of dQ's workspace."""
    variant = strip.variant
    variant.sequences.write(summed(variant, "query", zeroed=False), "query", 0, *strip.at)


def deliver_kernel(
    config: Config, request: Request, role: str, padding: tuple[int, int], zeroed: bool = True
) -> dsl.Kernel:
    """The kernel that delivers every row of a gradient."""
    with _strips(f"deliver_{role}", config, request, role) as (kernel, strip):
        deliver(strip, role, zeroed, padding)
    return kernel


def deliver(strip: Strip, role: str, zeroed: bool = True, padding: tuple[int, int] = (0, 0)) -> None:
    """Scale and round a gradient, from its workspace."""
    variant, (b, h, token, column) = strip.variant, strip.at
    outer, row = variant.sequences.place(side_of(role), b, token)
    total = Total(summed(variant, role, zeroed, padding))
    gradient = total.read((outer, h, row, column), variant.dtype, bounded=(2, 3))
    if role != "value":
        scale = deferred_scale(variant)
        gradient = gradient * (variant.unit(strip.site) if scale is None else scale)
    variant.sequences.store(f"{role}_gradient", gradient, *strip.at)
