"""Moves values between a tile and its lines, by exchanges between lanes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.indices import Counter, Index, UnitPart
from attnkit.backends.gpu.lanes import from_lane, other_lane
from attnkit.backends.gpu.values import Values
from attnkit.dsl.ir import Node
from attnkit.dsl.lines import Lines, lane_bits
from attnkit.layout import Axis, Owner
from attnkit.targets import DType

_ZERO = "0.0f"


def _by_line(lines: Lines) -> dict[int, list[Index]]:
    """A tile's registers, by the line that they lie on in the first lane."""
    rows, columns, found = lines.rows, lines.columns, defaultdict[int, list[Index]](list)
    for row, column in itertools.product(range(rows.registers), range(columns.registers)):
        number = lines.number(rows.coordinate(row), columns.coordinate(column))
        found[number].append({rows.name: Counter(row), columns.name: Counter(column)})
    return found


def _lane_part(values: Values, axis: Axis) -> tuple[str, int]:
    """What the lane adds to a coordinate, and the most that it does."""
    part = UnitPart.of(axis, [Owner.LANE])
    return part.text(values.code, axis.name), int(part.value(np.arange(values.kernel.target.plane_size), 0).max())


def _named(values: Values, stem: str, text: str, dtype: DType = DType.float32) -> str:
    name = values.code.fresh(stem)
    values.code.line(f"const {C_TYPES[dtype]} {name} = {text};")
    return name


def expand(values: Values, node: Node) -> None:
    """One exchange for each line that a unit meets. No two lanes ask one lane for different registers."""
    lines, line, size = node.attrs["lines"], node.args[0], values.kernel.target.plane_size
    storage, (across, most) = values.allocate(node), _lane_part(values, lines.columns)
    values.code.line(storage.declaration())
    if node.dtype is DType.bool and not lines.diagonal and size == 32:
        return _expand_bits(values, node, across)
    unit, least = across, 0
    if lines.diagonal:
        down, lowest = _lane_part(values, lines.rows)
        unit, least, most = f"{down} - {across} + {size}", -most, lowest
    base = values.code.fresh("from")  # or each lane's number would be kept in a register throughout the loop
    values.code.line(f"int {base} = {unit}; {values.dialect.pin(base)}")
    for number, indices in _by_line(lines).items():
        if min(index[lines.columns.name].offset for index in indices) not in values.code.registers(lines.columns):
            continue
        first, last = (
            values.element(line, {lines.rows.name: Counter(), "line": Counter((number + end) // size)})
            for end in (least, most)
        )
        given = first if first == last else f"(lane >= {(number + least) % size} ? {first} : {last})"
        fetched = _named(values, "term", from_lane(values, node.dtype, given, f"{base} + {number % size}"), node.dtype)
        values.code.line(" ".join(dict.fromkeys(f"{storage.entry(index)} = {fetched};" for index in indices)))


def _expand_bits(values: Values, node: Node, across: str) -> None:
    """A vote gives every lane the conditions of a plane's worth of columns."""
    lines, storage, words = node.attrs["lines"], values.storage[node], dict[int, str]()
    for number, indices in _by_line(lines).items():
        if indices[0][lines.columns.name].offset in values.code.registers(lines.columns):
            if (word := number // 32) not in words:
                votes = values.dialect.ballot(values.element(node.args[0], {"line": Counter(word)}))
                words[word] = _named(values, "bits", f"{votes} >> ({across})", DType.uint32)
            values.code.line(f"{storage.entry(indices[0])} = {values.dialect.has_bit(words[word], number % 32)};")


def line_sums(values: Values, node: Node) -> None:
    """Fold each unit's registers, turn diagonals into columns, and then halve the sums at each exchange."""
    lines, line = node.attrs["lines"], node.axes[-1]
    folded = {
        number: _named(values, "part", " + ".join(values.element(node.args[0], index) for index in indices))
        for number, indices in _by_line(lines).items()
    }
    parts = _turned(values, lines, folded) if lines.diagonal else list(folded.values())
    for bit in lane_bits((lines.columns if lines.diagonal else lines.rows).digits):
        if bit in lane_bits(line.digits):
            pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=_ZERO)
            halves = [(f"(lane & {bit} ? {b} : {a})", f"(lane & {bit} ? {a} : {b})") for a, b in pairs]
        else:
            halves = [(each, each) for each in parts]
        parts = [_named(values, "part", f"{own} + {other_lane(values, node.dtype, sent, bit)}") for own, sent in halves]
    storage = values.allocate(node)
    values.code.line(f"{storage.declaration().removesuffix(';')} = {{{', '.join(parts)}}};")


def _turned(values: Values, lines: Lines, folded: dict[int, str]) -> Sequence[str]:
    """Rotate among the lanes of a column, until the lane of row r has the diagonals r, r + size, and so on."""
    digit = lines.rows.digits[0]
    size, (down, _), (across, most) = digit.size, _lane_part(values, lines.rows), _lane_part(values, lines.columns)
    terms: list[list[str]] = [[] for _ in range(-(-lines.count // size))]
    for rest in sorted({number % size for number in folded}):
        ahead = _named(values, "ahead", f"{down} - {across} + {rest}", DType.int32)
        source = f"lane + ((({down} + {across} - {rest}) & {size - 1}) - {down}) * {digit.step}"
        source = _named(values, "source", source, DType.int32)
        carries = range((rest - most) // size, (rest + size - 1) // size + 1)
        for run, found in enumerate(terms):
            given, *others = choices = [folded.get((run - carry) * size + rest, _ZERO) for carry in carries]
            for carry, other in zip(carries[1:], others, strict=True):
                given = f"({ahead} >= {carry * size} ? {other} : {given})"
            if set(choices) != {_ZERO}:
                found.append(from_lane(values, DType.float32, given, source))
    return [_named(values, "part", " + ".join(each)) if each else _ZERO for each in terms]
