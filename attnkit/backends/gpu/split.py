"""float32 as the exact sum of three bfloat16 terms, which NVIDIA's matrix units can multiply."""

from __future__ import annotations

from collections.abc import Sequence

from attnkit.backends.gpu.indices import Index
from attnkit.backends.gpu.spelling import memory_type
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.layout import Axis, register
from attnkit.targets import DType

_SPLIT = """\
// An infinity goes to the last term, which meets only the other operand's first, and so no zero that is not its own.
AK_DEVICE void ak_terms(u32* terms, int stride, float x, float y) {
  AK_UNROLL for (int i = 0; i < 2; i++) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(terms[i * stride]) : "f"(x), "f"(y));
    x -= ak_float(terms[i * stride] << 16), y -= ak_float(terms[i * stride] & 0xffff0000);
  }
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(terms[2 * stride]) : "f"(x), "f"(y));
}"""


def terms(values: Values, source: Storage, run: Sequence[Index]) -> Storage:
    """Split these elements: a row of words for each term, the largest first."""
    axes = Axis("term", [register(3)]), Axis("element", [register(len(run))])
    found, function = values.array("terms", DType.bfloat16, axes), values.code.helper("ak_terms", _SPLIT)
    values.code.line(found.declaration())
    for word, pair in enumerate(zip(run[::2], run[1::2] or run, strict=True)):
        values.code.line(f"{function}({found.name} + {word}, {found.counts[1]}, {', '.join(map(source.entry, pair))});")
    return found


def words(found: Storage, term: int) -> str:
    """One term's words, side by side."""
    count = found.counts[1]
    listed = ", ".join(f"{found.name}[{term * count + each}]" for each in range(count))
    return f"({memory_type(DType.bfloat16, 2 * count)}{{{listed}}})"


def store(values: Values, buffer: ir.Buffer, address: str, source: Storage, run: Sequence[Index]) -> None:
    """Write adjacent elements to a split buffer."""
    found, kind = terms(values, source, run), memory_type(DType.bfloat16, len(run))
    for term in range(3):
        values.code.line(f"AK_SHARED_STORE({kind}, {address} + {term * buffer.slot_bytes // 3}, {words(found, term)});")
