"""The division of a copy that follows shared memory, for hardware that puts a plane's bytes side by side."""

from math import gcd

from attnkit.layout import Axis, Digit, Owner
from attnkit.traits import Stream, Unavailable


def in_memory_order(stream: Stream, planes: int, lanes: int) -> tuple[Axis, Axis]:
    """Token and column axes in which each lane takes 16 bytes, and a plane's lanes take consecutive ones."""
    wanted = {Owner.REGISTER: 16 // stream.dtype.bytes, Owner.LANE: lanes, Owner.PLANE: planes}
    dealt = dict.fromkeys(wanted, 1)
    pieces: list[tuple[str, int, Digit]] = []
    adjacent = stream.layout.swizzle is None and stream.layout.digits[0].axis == stream.columns[0]
    for digit in stream.layout.digits:
        taken = 1
        for owner, count in wanted.items():
            size = gcd(digit.size // taken, count // dealt[owner])
            if size > 1 and owner is not Owner.PLANE:
                adjacent &= digit.stride * taken == dealt[Owner.REGISTER] * dealt[Owner.LANE]
                adjacent &= owner is Owner.LANE or digit.axis == stream.columns[0]
            step = 1 if owner is Owner.REGISTER else dealt[owner]
            pieces.append((digit.axis, digit.unit * taken, Digit(owner, size, step)))
            taken, dealt[owner] = taken * size, dealt[owner] * size
        pieces.append((digit.axis, digit.unit * taken, Digit(Owner.REGISTER, digit.size // taken)))
    if not adjacent or dealt[Owner.LANE] < lanes or dealt[Owner.REGISTER] < wanted[Owner.REGISTER]:
        raise Unavailable(
            f"memory: AsyncCopy fills {16 * lanes} adjacent bytes at a time here, and the {stream.name} stage of "
            f"{stream.tokens[1]} by {stream.columns[1]} {stream.dtype} is not made of such blocks. "
            "Use RegisterStaged, or 16-bit stages whose sides are multiples of 64."
        )
    pieces.sort(key=lambda piece: piece[1])
    tokens, columns = (
        Axis(name, [digit for axis, _, digit in pieces if axis == name]) for name, _ in (stream.tokens, stream.columns)
    )
    return tokens, columns
