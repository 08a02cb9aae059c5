"""Global memory: the caller's own tensors, reached by address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from attnkit._errors import LaunchError
from attnkit.backends.interpreter.faults import fault
from attnkit.dsl.evaluate import convert, numpy_dtype
from attnkit.dsl.ir import Node, TensorSpec
from attnkit.targets import DType


class GlobalTensor:
    """A strided tensor in CPU memory. Accesses take one index array for each dimension, and a mask."""

    def __init__(self, spec: TensorSpec, address: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.spec, self.shape, self.strides = spec, tuple(shape), tuple(strides)
        self._check_promises(address)
        stored = np.dtype(np.uint16) if spec.dtype is DType.bfloat16 else numpy_dtype(spec.dtype)
        if 0 in self.shape:
            self._elements = np.empty(0, stored)
        else:
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            memory = (ctypes.c_char * (span * stored.itemsize)).from_address(address)
            self._elements = np.frombuffer(memoryview(memory), stored)

    def load(self, node: Node, indices: Sequence[np.ndarray], mask: np.ndarray) -> np.ndarray:
        """The elements where the mask holds, and zero elsewhere."""
        result = np.zeros(mask.shape, numpy_dtype(self.spec.dtype))
        result[mask] = self._read(self._offsets(node, indices, mask))
        return result

    def store(self, node: Node, indices: Sequence[np.ndarray], mask: np.ndarray, value: np.ndarray) -> None:
        """Write where the mask holds."""
        self._write(self._offsets(node, indices, mask), np.broadcast_to(value, mask.shape)[mask])

    def add(self, node: Node, indices: Sequence[np.ndarray], mask: np.ndarray, value: np.ndarray) -> None:
        """Add where the mask holds; positions may repeat."""
        offsets, places = np.unique(self._offsets(node, indices, mask), return_inverse=True)
        totals = self._read(offsets)
        np.add.at(totals, places, np.broadcast_to(value, mask.shape)[mask])
        self._write(offsets, convert(totals, self.spec.dtype))

    def _read(self, offsets: np.ndarray) -> np.ndarray:
        values = self._elements[offsets]
        return (values.astype(np.uint32) << 16).view(np.float32) if self.spec.dtype is DType.bfloat16 else values

    def _write(self, offsets: np.ndarray, values: np.ndarray) -> None:
        self._elements[offsets] = values.view(np.uint32) >> 16 if self.spec.dtype is DType.bfloat16 else values

    def _offsets(self, node: Node, indices: Sequence[np.ndarray], mask: np.ndarray) -> np.ndarray:
        offsets = np.zeros((), np.int64)
        for dim, (index, size, stride) in enumerate(zip(indices, self.shape, self.strides, strict=True)):
            outside = (index < 0) | (index >= size)
            if outside.any() and (outside & mask).any():
                first = np.broadcast_to(index, mask.shape)[outside & mask][0]
                raise fault(
                    node, f"{node.op} at index {first} in dimension {dim} of {self.spec.name!r}, of shape {self.shape}."
                )
            offsets = offsets + index * stride
        return np.broadcast_to(offsets, mask.shape)[mask]

    def _check_promises(self, address: int) -> None:
        spec, shape = self.spec, self.shape
        if len(shape) != len(spec.shape) or any(a not in (None, b) for a, b in zip(spec.shape, shape, strict=True)):
            raise LaunchError(f"{spec.name!r} is declared with shape {spec.shape}, but bound with {shape}.")
        if 0 in shape:
            return
        strides = [stride if size > 1 else 0 for size, stride in zip(shape, self.strides, strict=True)]
        if spec.unit_stride and shape and shape[-1] > 1 and strides[-1] != 1:
            raise LaunchError(f"{spec.name!r} is declared with a unit stride, but bound with strides {self.strides}.")
        if address % (spec.alignment * spec.dtype.bytes) or any(stride % spec.alignment for stride in strides[:-1]):
            raise LaunchError(
                f"{spec.name!r} is declared aligned to {spec.alignment} elements, "
                f"but bound at {address:#x} with strides {self.strides}."
            )
