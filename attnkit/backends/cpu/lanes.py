"""Moving data between the lanes of vectors."""

from collections.abc import Callable, Iterable, Sequence

from attnkit.backends.cpu.code import Index, Type, Value
from attnkit.layout import Digit


def any_lane(mask: Value) -> Value:
    """Whether a condition holds in some lane."""
    if mask.type.lanes == 1:
        return mask
    whole = Type(f"i{mask.type.lanes}")
    return mask.code.emit(whole, f"bitcast {mask} to {whole}").differs(0)


def every_lane(mask: Value) -> Value:
    """Whether a condition holds in all lanes."""
    return ~any_lane(~mask)


def exchange(x: Value, digits: Iterable[Digit], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes that differ only in these digits, leaving the result in all of them."""
    for digit in digits:
        for bit in reversed(range(digit.size.bit_length() - 1)):
            x = combine(x.shuffle([lane ^ digit.step << bit for lane in range(x.type.lanes)]), x)
    return x


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    while len(vectors) > 1:
        vectors = [a.shuffle(range(2 * a.type.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def pack(even: Value, odd: Value) -> Value:
    """Two vectors of 16-bit elements, as one whose every lane has an element of each."""
    lanes = even.type.lanes
    return even.shuffle([each // 2 + each % 2 * lanes for each in range(2 * lanes)], odd).viewed(Type("i32", lanes))


def unpack(pairs: Value, half: Index) -> Value:
    """The first or the second of those two."""
    shift = 16 * (half if isinstance(half, int) else half.convert("trunc", "i32"))
    return (pairs >> shift).convert("trunc", "i16")


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix. Each round swaps one bit of the row number with that bit of the lane."""
    size, result = len(rows), list(rows)
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        low, high = _swaps(size, distance)
        for row in range(size):
            if not row & distance:
                a, b = result[row], result[row + distance]
                result[row], result[row + distance] = a.shuffle(low, b), a.shuffle(high, b)
    return result


def sum_each(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of vector i. The vectors share the shuffles."""
    size, sums = vectors[0].type.lanes, list(vectors)
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        low, high = _swaps(size, distance)
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return sums[0]


def _swaps(size: int, distance: int) -> tuple[list[int], list[int]]:
    low = [lane + size - distance if lane & distance else lane for lane in range(size)]
    return low, [lane + distance for lane in low]
