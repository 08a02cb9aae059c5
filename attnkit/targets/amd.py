"""AMD's CDNA chips."""

import attrs

from attnkit.layout import lane, register
from attnkit.targets.dtypes import DType
from attnkit.targets.target import Feature, MatrixInstruction, Target


def _mfma(side: int, depth: int, dtype: DType, suffix: str) -> MatrixInstruction:
    groups = 64 // side
    return MatrixInstruction(
        family="mfma",
        mnemonic=f"mfma_f32_{side}x{side}x{depth}{suffix}",
        dtype=dtype,
        k=(register(depth // groups), lane(groups, side)),
        a_m=(lane(side),),
        b_n=(lane(side),),
        c_m=(register(4), lane(groups, side), register(side // groups // 4)),
        c_n=(lane(side),),
    )


_NARROW = (
    _mfma(32, 8, DType.float16, "f16"),
    _mfma(32, 8, DType.bfloat16, "bf16_1k"),
    _mfma(32, 2, DType.float32, "f32"),
    _mfma(16, 16, DType.float16, "f16"),
    _mfma(16, 16, DType.bfloat16, "bf16_1k"),
    _mfma(16, 4, DType.float32, "f32"),
)
_WIDE = (
    _mfma(32, 16, DType.float16, "_f16"),
    _mfma(32, 16, DType.bfloat16, "_bf16"),
    _mfma(16, 32, DType.float16, "_f16"),
    _mfma(16, 32, DType.bfloat16, "_bf16"),
)

GFX942 = Target(
    name="gfx942",
    vendor="amd",
    plane_size=64,
    max_planes=16,
    shared_bytes=64 * 1024,
    unit_registers=512,
    processor_registers=4 * 64 * 512,
    instructions=_NARROW,
)
GFX90A = attrs.evolve(GFX942, name="gfx90a")
GFX950 = attrs.evolve(
    GFX942,
    name="gfx950",
    shared_bytes=160 * 1024,
    instructions=_WIDE + _NARROW,
    features=frozenset({Feature.PACKED_BFLOAT16}),
)
