"""Conversions between element types."""

from attnkit.backends.cpu.code import Type, Value
from attnkit.targets import DType
from attnkit.targets.cpu import Processor

UNSIGNED = frozenset({DType.bool, DType.uint8, DType.uint32})
_HALF_REBIAS = (127 - 15) << 23


def cast(x: Value, source: DType, result: DType, processor: Processor) -> Value:
    """Convert as the IR's `cast` does. The 16-bit floats convert only to and from float32."""
    element = Type.of(result).element
    if source is result:
        return x
    if source is DType.bfloat16:
        return (x.convert("zext", "i32") << 16).convert("bitcast", "float")
    if result is DType.bfloat16:
        bits = x.bits()
        return (x.differs(x).select(0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).convert("trunc", "i16")
    if source is DType.float16:
        return x.convert("bitcast", "half").convert("fpext", "float") if processor.converts_float16 else _from_half(x)
    if result is DType.float16:
        return x.convert("fptrunc", "half").bits() if processor.converts_float16 else _to_half(x)
    if result is DType.bool:
        return x.differs(0)
    if source.is_float and result.is_float:
        return x.convert("fpext" if result.bytes > source.bytes else "fptrunc", element)
    if source.is_float:
        # A float out of range gives poison, which would spread to any branch or address that it reached.
        whole = x.convert("fptoui" if result in UNSIGNED else "fptosi", element)
        return x.code.emit(whole.type, f"freeze {whole}")
    if result.is_float:
        return x.convert("uitofp" if source in UNSIGNED else "sitofp", element)
    return x.convert("trunc" if result.bytes < source.bytes else "zext" if source in UNSIGNED else "sext", element)


def to_operands(*vectors: Value) -> Value:
    """Round one or two vectors to one of bfloat16. Subnormals become zeros, as a matrix instruction takes them."""
    lanes, name = 16 * len(vectors), "cvtne2ps2bf16" if len(vectors) == 2 else "cvtneps2bf16"
    arguments = [each.splat(16) for each in reversed(vectors)]
    rounded = vectors[0].code.call(Type("bfloat", lanes), f"llvm.x86.avx512bf16.{name}.512", *arguments)
    return rounded.viewed(Type("i16", lanes))


def _from_half(x: Value) -> Value:
    bits = x.convert("zext", "i32")
    size = bits & 0x7FFF
    normal = (size << 13) + _HALF_REBIAS
    subnormal = (size.convert("sitofp", "float") * 2.0**-24).bits()
    widened = (size < 0x400).select(subnormal, (size < 0x7C00).select(normal, normal + _HALF_REBIAS))
    return (widened | (bits & 0x8000) << 16).convert("bitcast", "float")


def _to_half(x: Value) -> Value:
    size = abs(x)
    bits = size.bits()
    normal = (bits - _HALF_REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13
    # The last place of 0.5 is worth a subnormal float16's, so the addition rounds it.
    subnormal = (size + 0.5).bits() & 0xFFFF
    narrowed = (size < 2.0**-14).select(subnormal, (size < 65536).select(normal, 0x7C00))
    return (x.differs(x).select(0x7E00, narrowed) | x.bits() >> 16 & 0x8000).convert("trunc", "i16")
