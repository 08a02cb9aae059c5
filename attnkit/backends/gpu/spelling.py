"""How constants, sums and the types of memory accesses are spelt in C."""

import math
import struct
from collections.abc import Sequence

from attnkit.backends.gpu.dialect import C_TYPES, WORD_TYPES
from attnkit.targets import DType


def literal(value: float, dtype: DType) -> str:
    if dtype is DType.bool:
        return "true" if value else "false"
    if dtype.is_integer:
        text = f"{value}{'ll' if dtype is DType.int64 else 'u' if dtype is DType.uint32 else ''}"
        return f"({value + 1} - 1)" if value in (-(2**31), -(2**63)) else f"({text})" if value < 0 else text
    if not math.isfinite(value):
        return f"ak_float({struct.unpack('I', struct.pack('f', value))[0]:#x})"
    digits = f"{value:.9g}"
    digits += "f" if "." in digits or "e" in digits else ".0f"
    return f"({digits})" if digits[0] == "-" else digits


def joined_bytes(elements: Sequence[str]) -> str:
    """Up to four bytes as one word, the first lowest."""
    if len(elements) == 1:
        return elements[0]
    return f"({' | '.join(f'(u32)(u8){each} << {8 * place}' for place, each in enumerate(elements))})"


def total(terms: Sequence[str]) -> str:
    """The sum of signed terms."""
    return f"({' '.join(terms).removeprefix('+ ')})" if terms else "0"


def memory_type(dtype: DType, count: int) -> str:
    """The type through which `count` adjacent elements move."""
    return C_TYPES[dtype] if dtype.bytes == 8 else WORD_TYPES[count * dtype.bytes]


def widest_run(dtype: DType) -> int:
    """The most elements that move at once."""
    return 16 // dtype.bytes if dtype not in (DType.bool, DType.int16) and dtype.bytes <= 4 else 1
