"""Checks the arguments of multi-token attention."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.ops.call.tensors import FLOATS
from attnkit.ops.plan import small_kernels
from attnkit.traits.widening import LONGEST_SEQUENCE

Pair = tuple[int, int]

_FARTHEST = 2**20
"""Of a stride, a padding or a filter's reach, so that a tile's coordinates fit in 32 bits."""


class Geometry(NamedTuple):
    """A convolution's options. Each pair is for the rows, then the columns."""

    stride: Pair
    dilation: Pair
    before: Pair
    after: Pair

    @classmethod
    def of(cls, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Geometry:
        """From a user's arguments."""
        stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
        up, across = (kernel[0] - 1) * dilation[0], (kernel[1] - 1) * dilation[1]
        if max(up, across) > _FARTHEST:
            raise InvalidInput(
                f"dilation: at {dilation}, a {kernel[0]}×{kernel[1]} filter reaches over {max(up, across)} positions; "
                f"the limit is {_FARTHEST}. Use a smaller one."
            )
        if not isinstance(padding, str):
            return cls(stride, dilation, pair("padding", padding, 0), pair("padding", padding, 0))
        if padding != "causal":
            raise InvalidInput(f'padding: expected a whole number, a pair of them, or "causal"; got {padding!r}.')
        return cls(stride, dilation, (up, across // 2), (0, across - across // 2))

    @classmethod
    def unflattened(cls, numbers: Sequence[int]) -> Geometry:
        """From its pairs end to end, as an operator takes them."""
        return cls(*zip(numbers[::2], numbers[1::2], strict=True))

    def output_length(self, length: int, kernel: Sequence[int], axis: int = 0) -> int:
        """Zero if the filter does not fit."""
        room = length + self.before[axis] + self.after[axis] - (kernel[axis] - 1) * self.dilation[axis]
        return (room - 1) // self.stride[axis] + 1 if room > 0 else 0


def whole(name: str, value: Any, least: int) -> int:
    """A count, checked."""
    if not _is_whole(value, least):
        raise InvalidInput(f"{name}: expected a whole number from {least} to {_FARTHEST}; got {value!r}.")
    return int(value)


def pair(name: str, value: Any, least: int) -> Pair:
    """A count for the rows and one for the columns, given as both or as one."""
    both = value if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2 or not (_is_whole(both[0], least) and _is_whole(both[1], least)):
        raise InvalidInput(
            f"{name}: expected a whole number from {least} to {_FARTHEST}, or a pair of them; got {value!r}."
        )
    return int(both[0]), int(both[1])


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= _FARTHEST


def check_groups(inputs: int, outputs: int, groups: Any) -> int:
    """The number of groups, which must divide both counts of channels."""
    groups = whole("groups", groups, 1)
    if inputs % groups or outputs % groups:
        raise InvalidInput(
            f"groups: {groups} does not divide both the {inputs} input channels and the {outputs} output channels. "
            "Use a common divisor of theirs."
        )
    return groups


def check_sparse(sparse: Any) -> bool:
    if not isinstance(sparse, bool):
        raise InvalidInput(f"sparse: expected True for sparsemax or False for softmax; got {sparse!r}.")
    return sparse


def check_tensors(scores: Tensor, weight: Tensor, bias: Tensor | None, groups: Any) -> None:
    """Refuse tensors that do not fit together."""
    tensors = {"scores": scores, "weight": weight} | ({} if bias is None else {"bias": bias})
    small_kernels.check_dense(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            raise InvalidInput(f"{name}: expected float16, bfloat16, float32 or float64; got {tensor.dtype}.")
    if scores.ndim != 4 or scores.shape[2] != scores.shape[3]:
        raise InvalidInput(f"scores: expected the shape [batch, channels, length, length]; got {list(scores.shape)}.")
    if scores.shape[2] > LONGEST_SEQUENCE:
        raise InvalidInput(f"scores: the length is {scores.shape[2]}; the limit is {LONGEST_SEQUENCE}.")
    if weight.ndim != 4 or weight.numel() == 0:
        raise InvalidInput(
            "weight: expected the shape [out_channels, in_channels / groups, height, width], with no zero in it; "
            f"got {list(weight.shape)}."
        )
    channels = scores.shape[1]
    if weight.shape[1] * check_groups(channels, weight.shape[0], groups) != channels:
        raise InvalidInput(
            f"weight: scores has {channels} channels and groups is {groups}, so its second size must be "
            f"{channels // groups}; its shape is {list(weight.shape)}."
        )
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != weight.shape[0]):
        raise InvalidInput(f"bias: expected the shape [{weight.shape[0]}], to match weight; got {list(bias.shape)}.")


def output_dtype(scores: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """That of the scores, or autocast's. Kernels widen what they read, so autocast copies nothing."""
    kind, exact = scores.device.type, scores.dtype == torch.float64
    lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and not exact
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None or tensor.dtype == scores.dtype:
            continue
        if exact or tensor.dtype == torch.float64 or not (lowered or tensor.dtype == torch.float32):
            raise InvalidInput(f"{name}: it is {tensor.dtype}, but scores is {scores.dtype}. Convert it with .to().")
    return torch.get_autocast_dtype(kind) if lowered else scores.dtype


def check_output(length: int, kernel: Sequence[int], geometry: Geometry) -> None:
    """The output must be square, and empty only if the scores are."""
    rows, columns = geometry.output_length(length, kernel, 0), geometry.output_length(length, kernel, 1)
    if length > 0 and (rows == 0 or columns == 0):
        raise InvalidInput(
            f"weight: the output would be empty, for a {kernel[0]}×{kernel[1]} filter at dilation {geometry.dilation} "
            f"does not fit in a length of {length} with padding {geometry.before}. "
            'Pad more, or use padding="causal".'
        )
    if rows != columns:
        raise InvalidInput(
            f"stride, padding and dilation: the output must be square, but a {kernel[0]}×{kernel[1]} filter gives "
            f'{rows} rows and {columns} columns. Use one stride, and pad each axis by its own reach, as "causal" does.'
        )
