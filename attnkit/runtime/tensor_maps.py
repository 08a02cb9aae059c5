"""The descriptors through which Hopper's copy engine reads and writes tensors."""

import ctypes
from collections.abc import Sequence

from attnkit._errors import InvalidInput
from attnkit.backends.signature import Argument
from attnkit.runtime.driver import Driver
from attnkit.runtime.executor import Geometry
from attnkit.targets import DType

# Values of cuda.h's enumerations. A copy only moves bits, so an unsigned type stands for every dtype of its size,
# except float32, which the engine also adds.
_FLOAT32 = 7
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_INTERLEAVE_NONE = 0
_L2_PROMOTION_128_BYTES = 2
_FILL_WITH_ZEROS = 0

_STRIDE_ALIGNMENT = 16


def encode_map(driver: Driver, place: int, argument: Argument, geometry: Geometry, placeholder: int) -> int | None:
    """Describe a tensor as if it lay at `placeholder`. A context must be current.

    The result is how many bytes before the tensor the map must be made to start. An empty tensor has no address and no
    legal sizes, so its map describes one element, stays where it is, and gives None.
    """
    assert argument.tensor_map is not None
    rank, empty, shift = len(argument.tensor_map.box), 0 in geometry.shape, 0
    if rank > len(geometry.shape):  # a leading dimension moves the end of the rows; see `Shared.bulk_load`
        rows = geometry.shape[-2]
        step = geometry.strides[-2] if rows > 1 else geometry.shape[-1]
        geometry = Geometry(geometry.index, (rows + 1, *geometry.shape), (step, *geometry.strides))
        shift = rows * step * argument.dtype.bytes * argument.tensor_map.shifted
    sizes = [1] * rank if empty else geometry.shape[::-1]
    driver.call(
        "cuTensorMapEncodeTiled",
        ctypes.c_void_p(place),
        _FLOAT32 if argument.dtype is DType.float32 else _DATA_TYPES[argument.dtype.bytes],
        rank,
        ctypes.c_void_p(placeholder),
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*_byte_strides(argument, sizes, geometry.strides[::-1])),
        (ctypes.c_uint32 * rank)(*argument.tensor_map.box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _INTERLEAVE_NONE,
        _SWIZZLES[argument.tensor_map.swizzle_bytes],
        _L2_PROMOTION_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    return None if empty else shift


def _byte_strides(argument: Argument, sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides of all dimensions but the innermost, which comes first here and must be contiguous."""
    result, extent = [], sizes[0] * argument.dtype.bytes
    for size, stride in zip(sizes[1:], strides[1:], strict=True):
        # torch leaves any stride on a dimension of size 1, but the driver checks it.
        result.append(stride * argument.dtype.bytes if size > 1 else extent + -extent % _STRIDE_ALIGNMENT)
        extent = max(extent, size * result[-1])
    if (sizes[0] > 1 and strides[0] != 1) or any(stride % _STRIDE_ALIGNMENT for stride in result):
        raise InvalidInput(
            f"{argument.source!r} has strides {tuple(strides[::-1])}; a bulk copy needs a last stride of 1, and the "
            f"others in multiples of {_STRIDE_ALIGNMENT} bytes. Make it contiguous, or choose another stage memory."
        )
    return result
