"""Packs a kernel's arguments in the form that CUDA, HIP and the simulator all take."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from attnkit._errors import InvalidInput
from attnkit.backends.signature import Argument
from attnkit.runtime.executor import Binding
from attnkit.targets import DType

_ALIGNMENT = 128  # Tensor maps need 64 bytes; CUDA 13's headers declare them with 128.
_C_TYPES = {
    DType.int32: ctypes.c_int32,
    DType.int64: ctypes.c_int64,
    DType.float32: ctypes.c_float,
    DType.float64: ctypes.c_double,
}


def pack(arguments: Sequence[Argument], binding: Binding) -> bytes:
    """The argument block, with zeros in place of pointers and tensor maps."""
    block = bytearray(max((argument.offset + argument.bytes for argument in arguments), default=0))
    for argument in arguments:
        if argument.kind not in ("pointer", "tensor_map"):
            block[argument.offset : argument.offset + argument.bytes] = _encode(argument, _value_of(argument, binding))
    return bytes(block)


def pointer_places(arguments: Sequence[Argument], binding: Binding, start: int) -> list[tuple[int, int]]:
    """For each pointer of a block that lies `start` bytes in: its 64-bit word, and its place in a launch's list."""
    pointers = [each for each in arguments if each.kind == "pointer"]
    return [((start + each.offset) // 8, binding.tensors[each.source].index) for each in pointers]


def number_places(arguments: Sequence[Argument], binding: Binding) -> list[tuple[Any, int, int]]:
    """For each number that arrives with a launch: its C type, its offset in the block, and its place in the list."""
    given = [each for each in arguments if each.kind == "scalar" and each.source in binding.numbers]
    return [(_C_TYPES[each.dtype], each.offset, binding.numbers[each.source]) for each in given]


def _value_of(argument: Argument, binding: Binding) -> float:
    """An argument that is not an address."""
    match argument.kind:
        case "stride":
            return binding.tensors[argument.source].strides[argument.dim]
        case "size":
            return binding.tensors[argument.source].shape[argument.dim]
        case "scalar":
            return binding.scalars[argument.source]
        case "processors":
            return binding.processors
        case _:
            return binding.cubes


def _encode(argument: Argument, value: float) -> bytes:
    dtype = argument.dtype
    if dtype.is_integer:
        try:
            return int(value).to_bytes(dtype.bytes, "little", signed=not dtype.name.startswith("u"))
        except (OverflowError, ValueError):
            raise InvalidInput(f"a {argument.kind} of {argument.source!r} is {value}, beyond {dtype}.") from None
    if dtype is DType.bool:
        return struct.pack("?", value)
    if dtype is DType.float32:
        return bytes(ctypes.c_float(value))  # This overflows to infinity, as torch does; struct would raise.
    import torch

    return bytes(torch.tensor([value], dtype=getattr(torch, dtype.name), device="cpu").view(torch.uint8).tolist())


class Given:
    """The addresses and numbers of one call, where all of its kernels find them.

    Drivers copy a kernel's arguments as it is launched, so the next call may use the same memory.
    """

    def __init__(self, binding: Binding) -> None:
        self._count = 1 + max((each.index for each in binding.tensors.values()), default=-1)
        self._addresses = (ctypes.c_uint64 * self._count)()
        self._pack = functools.partial(struct.Struct(f"{self._count}Q").pack_into, self._addresses, 0)
        self._numbers: dict[tuple[Any, int], Any] = {}
        self._latest: Sequence[int] | None = None

    def address(self, index: int) -> ctypes.c_void_p:
        """That of a tensor, whatever it is at the time."""
        return ctypes.c_void_p.from_buffer(self._addresses, 8 * index)

    def number(self, kind: Any, index: int) -> Any:
        return self._numbers.setdefault((kind, index), kind())

    def fill(self, addresses: Sequence[Any]) -> bool:
        """Take a launch's list, and say whether any tensor has moved since the last."""
        for (_, index), number in self._numbers.items():
            number.value = addresses[index]
        if moved := (tensors := addresses[: self._count]) != self._latest:
            self._pack(*tensors)
            self._latest = tensors
        return moved


class ArgumentBlock:
    """One kernel's arguments in memory."""

    def __init__(self, arguments: Sequence[Argument], binding: Binding, packed: bytes, given: Given) -> None:
        self._memory, self._given = (ctypes.c_char * (len(packed) + _ALIGNMENT))(), given
        self.address = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        ctypes.memmove(self.address, packed, len(packed))

        def place(each: Argument) -> int:
            if each.kind == "pointer":
                return ctypes.addressof(given.address(binding.tensors[each.source].index))
            if each.kind == "scalar" and each.source in binding.numbers:
                return ctypes.addressof(given.number(_C_TYPES[each.dtype], binding.numbers[each.source]))
            return self.address + each.offset

        self.parameters = (ctypes.c_void_p * len(arguments))(*map(place, arguments))
        """The address of each argument: the drivers' `kernelParams`."""
