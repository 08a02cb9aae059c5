"""NVIDIA's chips, from Ampere on."""

import attrs

from attnkit.layout import lane, plane, register
from attnkit.targets.dtypes import DType
from attnkit.targets.target import Feature, MatrixInstruction, Target

_MMA = tuple(
    MatrixInstruction(
        family="mma",
        mnemonic=f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32",
        dtype=dtype,
        k=(register(2), lane(4), register(2)),
        a_m=(lane(8, 4), register(2)),
        b_n=(lane(8, 4),),
        c_m=(lane(8, 4), register(2)),
        c_n=(register(2), lane(4)),
    )
    for dtype, name in ((DType.float16, "f16"), (DType.bfloat16, "bf16"))
)
# A warpgroup's product is four warps' stacked; one instruction covers any multiple of n, up to 256.
_WGMMA = tuple(
    attrs.evolve(
        mma,
        family="wgmma",
        mnemonic=mma.mnemonic.replace(
            "mma.sync.aligned.m16n8k16.row.col", "wgmma.mma_async.sync.aligned.m64n{n}k16"
        ).removesuffix(".f32"),
        a_m=(*mma.a_m, plane(4)),
        c_m=(*mma.c_m, plane(4)),
    )
    for mma in _MMA
)

SM_80 = Target(
    name="sm_80",
    vendor="nvidia",
    plane_size=32,
    max_planes=32,
    shared_bytes=163 * 1024,
    unit_registers=255,
    processor_registers=65536,
    instructions=_MMA,
    features=frozenset({Feature.ASYNC_COPY, Feature.TRANSPOSING_READ, Feature.PACKED_BFLOAT16}),
)
SM_90 = attrs.evolve(
    SM_80,
    name="sm_90",
    shared_bytes=227 * 1024,
    instructions=_WGMMA + _MMA,
    features=SM_80.features
    | {
        Feature.BULK_COPY,
        Feature.ROLES,
        Feature.TRANSPOSING_WRITE,
        Feature.VECTOR_ATOMICS,
        Feature.OVERLAPPED_LAUNCH,
        Feature.FLOAT8_CONVERSION,
    },
)
