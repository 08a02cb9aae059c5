"""Tile attention on matrix instructions."""

from __future__ import annotations

import math

import attrs

from attnkit import dsl
from attnkit.blueprint import register as register_component
from attnkit.components._validators import flag, text
from attnkit.components.tile import banked
from attnkit.dsl import Pending, Shared, Tile, Variable
from attnkit.layout import Axis, Digit, MemoryDigit, MemoryLayout, Owner, Swizzle, lane, register
from attnkit.targets import DType, Feature, MatrixInstruction
from attnkit.traits import InvalidConfig, Request, Sizes, Unavailable


@register_component("tile", "matrix")
@attrs.frozen
class MatrixTile:
    """Multiply with the target's matrix instruction: MFMA, WMMA, mma.sync, wgmma, AMX or vdpbf16ps."""

    instruction: str | None = attrs.field(default=None, validator=text)
    """Its shape, such as "32x32x8"; the target's preferred one if None."""
    swizzled: bool = attrs.field(default=False, validator=flag, kw_only=True)
    """Where a 32-wide MFMA's 16-bit stages would be padded, swizzle them instead. That takes a few more registers."""
    split: bool = attrs.field(default=False, validator=flag, kw_only=True)
    """Multiply float32 as three terms of bfloat16, in six mma.sync or wgmma. The result is as precise as FMA's."""

    def matrix_instruction(self, request: Request) -> MatrixInstruction:
        return self._find(request, "value") and self._find(request)

    def _find(self, request: Request, role: str = "key") -> MatrixInstruction:
        """The instruction that multiplies this role's dtype. In 8 bits, the values' may have any depth."""
        target, dtype = request.target, request.dtype(role)
        usable = [each for each in target.instructions if each.dtype is dtype]
        if self.split:
            if dtype is not DType.float32 or target.vendor != "nvidia":
                raise Unavailable(f"tile: only float32 is split, and only on NVIDIA's chips; got {dtype} on {target}.")
            usable = [attrs.evolve(each, dtype=dtype) for each in target.instructions if each.dtype is DType.bfloat16]
        if role == "value" and 1 in (dtype.bytes, request.dtype("key").bytes):
            first = self._find(request)
            for each in usable:
                if (each.c_m, each.c_n) == (first.c_m, first.c_n):
                    return each
        for each in usable:
            if self.instruction in (None, each.name):
                return each
        others = "".join(f'instruction "{each.name}", ' for each in usable)
        wanted = f"{self.instruction} " if self.instruction else ""
        raise Unavailable(
            f"tile: {target} has no {wanted}matrix instruction for {dtype}. "
            f"Use {others}{'or ' * bool(others)}RegisterTile."
        )

    def expand_config(self, request: Request, size: Sizes, lanes: int) -> MatrixTileConfig:
        first, second = (_in_runs(self._find(request, role)) for role in ("key", "value"))
        if lanes != request.target.plane_size:
            raise InvalidConfig(
                "partitioner: a matrix instruction takes a whole plane. "
                "Use PlanePartitioner with MatrixTile, or RegisterTile with UnitPartitioner."
            )
        for a, b in (("query", "key"), ("weights", "value"), ("scores", "accumulator")):
            if request.dtype(a) is not request.dtype(b):
                raise InvalidConfig(
                    f"precision: a matrix tile needs {a} and {b} alike; got {request.dtype(a)} and {request.dtype(b)}."
                )
        kind = _VectorTileConfig if request.target.vendor == "cpu" else MatrixTileConfig
        config = kind(first, second, Feature.TRANSPOSING_READ in request.target.features, self.swizzled)
        for name, fixed in attrs.asdict(config.size).items():
            if getattr(size, name) not in (None, fixed):
                raise InvalidConfig(
                    f"tiling.tile.{name}: the instruction {first.name} fixes it at {fixed}; got {getattr(size, name)}. "
                    "Leave it out, and size the partition instead."
                )
        return config


@attrs.frozen
class MatrixTileConfig:
    """See `TileConfig`. The first product leaves the weights in the lanes from which the second reads them."""

    first: MatrixInstruction
    second: MatrixInstruction
    _transposing_reads: bool
    _swizzled: bool

    def _swizzles(self, tokens: tuple[str, int], columns: tuple[str, int], dtype: DType) -> bool:
        suited = self.first.shape[0] == 32 and dtype.bytes == 2 and not self._transposing_reads
        return self._swizzled and suited and tokens[1] % 32 == 0 and columns[1] % 64 == 0

    @property
    def _swapped(self) -> bool:
        """Whether a result can be fed back only as B, so that the streamed operand must be A: K·Qᵀ, then Vᵀ·Pᵀ."""
        return self.first.c_m != self.first.a_m

    @property
    def _splits_both(self) -> bool:
        """Whether both operands reach the registers as float32, to be split there."""
        return self.first.family == "mma" and self.first.dtype is DType.float32

    @property
    def size(self) -> Sizes:
        rows, columns = (Axis("", digits).size for digits in (self.rows, self._columns))
        depth, keys, width = Axis("", self._depth).size, max(columns, self.second.shape[2]), max(columns, 16)
        if self.first.asynchronous:  # the narrowest useful swizzle takes 64 bytes
            depth, keys, width = max(64 // self.first.dtype.bytes, 32), 64 if self.second.dtype.bytes == 1 else keys, 32
        return Sizes(seq_q=rows, head_dim=depth, seq_kv=keys, val_dim=width)

    @property
    def planes(self) -> int:
        return self.first.planes

    @property
    def rows(self) -> tuple[Digit, ...]:
        return self.first.c_n if self._swapped else self.first.c_m

    @property
    def _columns(self) -> tuple[Digit, ...]:
        return self.first.c_m if self._swapped else self.first.c_n

    @property
    def _depth(self) -> tuple[Digit, ...]:
        if self._splits_both:  # the terms of one instruction are adjacent, as a warpgroup's are
            return register(4), lane(4), register(2)
        if self.first.asynchronous or not (self._swapped or self.first.dtype.bytes == 1):
            return self.first.k
        # A sum may be taken in any order, so each lane takes 16 adjacent bytes.
        k = Axis("", self.first.k)
        return register(max(16 // self.first.dtype.bytes, k.registers)), *k.owned_by(Owner.LANE)

    def columns(self, name: str, size: int) -> Axis:
        return _repeated(name, self._columns, size)

    def depth(self, name: str, size: int) -> Axis:
        return _repeated(name, self._depth, size)

    def width(self, name: str, size: int) -> Axis:
        if self.first.asynchronous and size > 256:
            raise Unavailable(f"tile: one {self.first.family} covers at most 256 columns; the values have {size}.")
        return _repeated(name, self._columns, size)

    def project_memory(self, tokens: tuple[str, int], depth: tuple[str, int], dtype: DType) -> MemoryLayout:
        chunk = 16 // dtype.bytes
        if self.first.asynchronous:
            if tokens[1] > 256:
                raise Unavailable(f"tiling: a {self.first.family} stage holds at most 256 tokens; got {tokens[1]}.")
            if dtype is DType.float32:
                return attrs.evolve(self.project_memory(tokens, depth, DType.bfloat16), split=True)
            return MemoryLayout.panels(tokens, depth, math.gcd(depth[1], 8 * chunk), chunk)
        if not self._swapped and dtype.bytes == 1:  # the lanes that are served together read 64 bytes of two rows
            return banked.stepped_rows(tokens, depth, 1, 64)
        if self._splits_both:  # `project` reads half of the banks in each of two rows, and `combine` every other row
            pair = (
                MemoryDigit(tokens[0], 2, depth[1] + 16),
                MemoryDigit(tokens[0], tokens[1] // 2, 2 * depth[1] + 24, 2),
            )
            return MemoryLayout((MemoryDigit(*depth, stride=1), *pair))
        if not self._swapped:
            return MemoryLayout.rows(tokens, depth, padding=chunk)  # an odd count of chunks spreads rows over the banks
        if len(self.first.a_m) > 1:  # neighbouring lanes read rows that are eight apart
            return banked.skewed_rows(tokens, (MemoryDigit(*depth, stride=1),), depth[1] + chunk, dtype.bytes)
        if self._swizzles(tokens, depth, dtype):
            return MemoryLayout.panels(tokens, depth, 8 * chunk, chunk)
        place = banked.stepped_blocks if self._transposing_reads else banked.stepped_rows
        return place(tokens, depth, dtype.bytes, self._row_step)

    def combine_memory(self, tokens: tuple[str, int], width: tuple[str, int], dtype: DType) -> MemoryLayout:
        if self.second.asynchronous and dtype.bytes == 1:
            return _in_summing_order(tokens, width)
        # A second, transposed copy of wide float32 rows would crowd the backward pass out of the matrix units. It would
        # then round its scores unlike the forward pass.
        if not self._swapped or (dtype.bytes == 4 and tokens[1] < 32 and width[1] > 160):
            return self.project_memory(tokens, width, dtype)
        if self._transposing_reads and dtype.bytes == 2:
            # Half a wave reads one tile's width from each of several rows.
            return banked.stepped_blocks(tokens, width, dtype.bytes, self.second.shape[0] * dtype.bytes)
        layout = banked.transposed(tokens, width, self._columns, dtype.bytes, self._row_step)
        return _in_panels(layout, tokens, width) if self._swizzles(tokens, width, dtype) else layout

    @property
    def _row_step(self) -> int:
        """Bytes of bank between rows. Lanes that are served together read two chunks of a 16-row MFMA operand."""
        return 32 if self.first.family == "mfma" and self.first.shape[0] == 16 else 16

    def project(
        self, into: Variable, held: Tile | Shared, streamed: Shared, depth: Axis, *, accumulate: bool = False
    ) -> Pending:
        a, b = (streamed, held) if self._swapped else (held, streamed)
        return dsl.product(into, a, b, over=depth, accumulate=accumulate, instruction=self.first)

    def combine(
        self, into: Variable, weights: Tile | Shared, streamed: Shared, columns: Axis, *, accumulate: bool = True
    ) -> Pending:
        a, b = (streamed, weights) if self._swapped else (weights, streamed)
        return dsl.product(into, a, b, over=columns, accumulate=accumulate, instruction=self.second)


@attrs.frozen
class _VectorTileConfig(MatrixTileConfig):
    """A CPU's instructions read A from rows in memory, and have the lanes of their result along B."""

    @property
    def _swapped(self) -> bool:
        return True

    @property
    def size(self) -> Sizes:
        _, rows, depth = self.first.shape
        return Sizes(seq_q=rows, head_dim=depth, seq_kv=32, val_dim=16)

    @property
    def _depth(self) -> tuple[Digit, ...]:
        return self.first.k

    def project_memory(self, tokens: tuple[str, int], depth: tuple[str, int], dtype: DType) -> MemoryLayout:
        line = 64 // dtype.bytes  # an odd count of cache lines spreads a tile's rows over the sets
        return MemoryLayout.rows(tokens, depth, padding=(line - depth[1]) % (2 * line))

    def combine_memory(self, tokens: tuple[str, int], width: tuple[str, int], dtype: DType) -> MemoryLayout:
        return self.project_memory(width, tokens, dtype)


def _in_runs(instruction: MatrixInstruction) -> MatrixInstruction:
    """Renumber A's rows where the result's rows alternate between lanes, so that each lane gets adjacent ones."""
    if instruction.family != "wmma" or instruction.c_m[0].owner is Owner.REGISTER:
        return instruction
    pair, run = instruction.c_m
    return attrs.evolve(instruction, a_m=(lane(run.size, pair.size), lane(pair.size)), c_m=(run, pair))


def _in_summing_order(tokens: tuple[str, int], width: tuple[str, int]) -> MemoryLayout:
    """Transposed panels of bytes. A lane holds the weights of tokens 0, 1, 8 and 9, and the instruction reads four
    adjacent values for them, so that is how every 16 are stored."""
    name, panel = tokens[0], math.gcd(tokens[1], 128)
    plain = MemoryLayout.panels(width, tokens, panel, 16)
    places = (2, 1, 1), (2, 2, 8), (4, 4, 2), (panel // 16, 16, 16)
    return attrs.evolve(plain, digits=(*(MemoryDigit(name, *each) for each in places), *plain.digits[1:]))


def _in_panels(padded: MemoryLayout, tokens: tuple[str, int], width: tuple[str, int]) -> MemoryLayout:
    """Transposed panels of 32 tokens in 16 bits. A line holds the two rows, eight apart, that one store fills."""
    within = [digit for digit in padded.digits if digit.axis == tokens[0] and digit.unit < 16]
    places = (tokens[0], 2, 16, 16), (width[0], 2, 32, 8), (width[0], 8, 64, 1), (width[0], width[1] // 16, 512, 16)
    panels = MemoryDigit(tokens[0], tokens[1] // 32, 32 * width[1], 32)
    return MemoryLayout((*within, *(MemoryDigit(*each) for each in places), panels), Swizzle(3, 3, 3))


def _repeated(name: str, digits: tuple[Digit, ...], size: int) -> Axis:
    return Axis(name, [*digits, register(size // Axis(name, digits).size)])
