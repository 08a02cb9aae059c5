"""Layouts of shared memory that AMD's matrix operands are read from without bank conflicts. Sizes are in bytes."""

import math

from attnkit.layout import Digit, MemoryDigit, MemoryLayout

Extent = tuple[str, int]
_LINE, _WAVE_LOAD = 128, 1024


def skewed_rows(rows: Extent, within: tuple[MemoryDigit, ...], stride: int, item: int) -> MemoryLayout:
    """Rows `stride` elements apart, with every other eight of them half a line further on."""
    name, count = rows
    eights = MemoryDigit(name, count // 8, 8 * stride + _LINE // 2 // item, unit=8)
    return MemoryLayout((*within, MemoryDigit(name, 8, stride), eights))


def transposed(tokens: Extent, width: Extent, order: tuple[Digit, ...], item: int, step: int) -> MemoryLayout:
    """Tokens in the `order` in which lanes hold their weights, so that each reads 16 bytes at once."""
    run, lanes = order[0].size, order[1].size
    runs = math.gcd(max(16 // item // run, 1), tokens[1] // (run * lanes))
    group = run * lanes * runs
    digits, stride = [], 1
    for size, unit in ((run, 1), (runs, run * lanes), (lanes, run), (tokens[1] // group, group)):
        digits += [MemoryDigit(tokens[0], size, stride, unit)] * (size > 1)
        stride *= size
    if _is_cramped(tokens, width):
        return MemoryLayout((*digits, MemoryDigit(*width, stride=stride + 16 // item)))
    # A transposing store writes half a line in each of two rows that are eight apart.
    return skewed_rows(width, tuple(digits), _padded(stride, item, step), item)


def stepped_rows(tokens: Extent, columns: Extent, item: int, step: int) -> MemoryLayout:
    """Each row starts an odd multiple of `step` bytes after the last."""
    if _is_cramped(tokens, columns):
        return MemoryLayout.rows(tokens, columns, padding=16 // item)
    return MemoryLayout.rows(tokens, columns, padding=_padded(columns[1], item, step) - columns[1])


def stepped_blocks(tokens: Extent, columns: Extent, item: int, step: int) -> MemoryLayout:
    """The banks of `stepped_rows`, with padding only between the blocks that one wave's direct load fills.

    A block holds one line from each of eight rows, and consecutive rows lie in consecutive blocks.
    """
    (name, count), line, block = tokens, _LINE // item, (_WAVE_LOAD + step) // item
    if count % 64 or columns[1] % line:
        return stepped_rows(tokens, columns, item, step)
    # Eight steps of 16 bytes cover one line, and the next eight rows take the other half of the 64 banks.
    units = (8, 16, 32) if step == 16 else (16, 8, 32)
    digits = (
        MemoryDigit(columns[0], line, 1),
        *(MemoryDigit(name, 2, line << place, unit) for place, unit in enumerate(units)),
        MemoryDigit(name, 8, block),
        MemoryDigit(columns[0], columns[1] // line, 8 * block, unit=line),
        MemoryDigit(name, count // 64, 8 * block * (columns[1] // line), unit=64),
    )
    return MemoryLayout(tuple(digit for digit in digits if digit.size > 1))


def _is_cramped(tokens: Extent, columns: Extent) -> bool:
    """The widest heads fit in shared memory only with the fewest tokens and the least padding."""
    return tokens[1] < 32 and columns[1] > 256


def _padded(elements: int, item: int, step: int) -> int:
    return elements + (step - elements * item) % (2 * step) // item
