"""Tensors as codes and scales."""

from __future__ import annotations

import functools
from typing import Literal

import attrs
import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.blueprint.expansion import LARGEST_HEAD
from attnkit.components.kernels.prepare.quantise import SHARES, Quantising, quantise_kernels
from attnkit.ops.call.tensors import FLOATS
from attnkit.ops.call.views import View, like_queries
from attnkit.ops.plan import small_kernels
from attnkit.ops.quantisation import codebooks
from attnkit.targets import DType

Per = Literal["block", "head", "channel"]

_LINEAR = (torch.int8, *(getattr(torch, dtype.name) for dtype in DType if dtype.float8))
_CODEBOOK_BITS = {"codebook8": 8, "codebook4": 4}
_MOST_ROWS = 128


@attrs.frozen(eq=False)
class Quantised:
    """A [batch, heads, seq, dim] tensor as `codes * scales + mean`, where a `codebook` may decode the codes first."""

    codes: Tensor
    """Of int8, an 8-bit float or a float. With a codebook of 16, a byte holds two, and the first is its lower half."""
    scales: Tensor
    """[batch, heads, blocks] per block, [batch, heads] per head, or [batch, heads, dim] per channel."""
    per: Per = attrs.field(default="block", kw_only=True)
    block: int = attrs.field(default=128, kw_only=True)
    """The tokens that share a scale, per block."""
    codebook: Tensor | None = attrs.field(default=None, kw_only=True)
    """The values of the codes from -128 to 127, or from -8 to 7."""
    mean: Tensor | None = attrs.field(default=None, kw_only=True)
    """[batch, heads, dim]."""
    dtype: torch.dtype = attrs.field(default=torch.bfloat16, kw_only=True)
    """That of the tensor that it stands for."""

    def __attrs_post_init__(self) -> None:
        given = {"codes": self.codes, "scales": self.scales, "codebook": self.codebook, "mean": self.mean}
        small_kernels.check_dense(
            {name: x for name, x in given.items() if x is not None or name in ("codes", "scales")}
        )
        _check_grouping(self.per, self.block)
        bytewise = (torch.int8, torch.uint8)
        if self.codes.ndim != 4 or self.codes.dtype not in (_LINEAR + FLOATS if self.codebook is None else bytewise):
            raise InvalidInput(
                "codes: expected [batch, heads, seq, dim] of int8, or with no codebook of any float; "
                f"got {self.codes.dtype} of shape {list(self.codes.shape)}."
            )
        if self.dtype not in FLOATS:
            raise InvalidInput(f"dtype: expected float16, bfloat16, float32 or float64; got {self.dtype}.")
        _check_codebook(self.codebook, (16, 256))
        batch, heads, _, columns = self.shape
        for name, x, shape in (
            ("scales", self.scales, [batch, heads, *_scales_of_head(self.shape, self.per, self.block)]),
            ("mean", self.mean, [batch, heads, columns]),
        ):
            if x is not None and (list(x.shape) != shape or x.dtype not in FLOATS):
                raise InvalidInput(
                    f"{name}: a tensor of shape {list(self.shape)}, quantised per {self.per}, takes floats of shape "
                    f"{shape}; got {x.dtype} of shape {list(x.shape)}."
                )

    @property
    def shape(self) -> torch.Size:
        """That of the tensor that it stands for."""
        packing = 2 if self.codebook is not None and len(self.codebook) == 16 else 1
        return torch.Size([*self.codes.shape[:3], self.codes.shape[3] * packing])

    def dequantise(self) -> Tensor:
        """The values, in float32."""
        values = self.codes.float() if self.codebook is None else codebooks.decode(self.codes, self.codebook.float())
        values = values * _spread(self.scales.float(), self.per, self.block, self.shape[2])
        return values if self.mean is None else values + self.mean[:, :, None].float()


def values_of(x: Tensor | Quantised) -> Tensor:
    """What a tensor stands for, quantised or not, in float32."""
    return x.dequantise() if isinstance(x, Quantised) else x.float()


def quantise(
    x: Tensor,
    format: torch.dtype | str = torch.int8,
    *,
    per: Per = "block",
    block: int = 128,
    smooth: bool = False,
    codebook: Tensor | None = None,
) -> Quantised:
    """Round a [batch, heads, seq, dim] tensor to int8, an 8-bit float, "codebook8" or "codebook4".

    The largest magnitude of each block of tokens, head or channel becomes the largest code. `smooth` first subtracts
    each channel's mean over the tokens. A codebook that is not given is fitted to the tensor.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(quantise)(x, format, per=per, block=block, smooth=smooth, codebook=codebook)
    _check(x, format, per, block, codebook)
    dtype, x = x.dtype, small_kernels.with_contiguous_rows(x.float() if x.dtype is torch.float64 else x)
    if isinstance(format, torch.dtype):
        codes, scales, mean = _linear(x, format, per, block, bool(smooth))
    else:
        mean = x.sum(2, dtype=torch.float32) / max(x.shape[2], 1) if smooth else None
        scales = _largest(x, per, block, mean)
        values = x.float() if mean is None else x.float() - mean[:, :, None]
        values = (values / _spread(scales, per, block, x.shape[2])).nan_to_num(0, 0, 0)
        if codebook is None:
            codebook = codebooks.fit(values, _CODEBOOK_BITS[format])
        else:
            reach = codebook.abs().max().float()
            values, scales = values * reach, torch.where(reach == 0, 0, scales / reach)
        codes, scales = codebooks.encode(values, codebook.float()), torch.where(scales.isinf(), torch.nan, scales)
    return Quantised(codes, scales, per=per, block=block, codebook=codebook, mean=mean, dtype=dtype)


def _spread(scales: Tensor, per: Per, block: int, tokens: int) -> Tensor:
    """Scales that broadcast over their tensor."""
    if per == "block":
        return scales[:, :, torch.arange(tokens, device=scales.device) // block, None]
    return scales[:, :, None, None] if per == "head" else scales[:, :, None]


def _largest(x: Tensor, per: Per, block: int, mean: Tensor | None) -> Tensor:
    """The largest magnitude of what shares each scale, in float32."""
    batch, heads, tokens, columns = x.shape
    if per == "block":
        sizes = (x if mean is None else x - mean[:, :, None]).abs().amax(3).float()
        size = max(min(block, tokens), 1)
        return torch.nn.functional.pad(sizes, (0, -tokens % size)).unflatten(2, (-(-tokens // size), size)).amax(3)
    low, high = x.aminmax(dim=2) if tokens else x.new_zeros(2, batch, heads, columns)
    sizes = torch.maximum(high, -low).float() if mean is None else torch.maximum(high - mean, mean - low)
    return sizes if per == "channel" else sizes.amax(2)


def _linear(x: Tensor, format: torch.dtype, per: Per, block: int, smooth: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales and the mean."""
    batch, heads, tokens, columns = x.shape
    codes = torch.empty_strided(*like_queries(View.of(x), columns), dtype=format, device=x.device)
    new = functools.partial(torch.empty if tokens else torch.zeros, dtype=torch.float32, device=x.device)
    tensors = {"given": x, "codes": codes, "scales": new(batch, heads, *_scales_of_head(x.shape, per, block))}
    tensors |= {"mean": new(batch, heads, columns)} if smooth else {}
    most = _MOST_ROWS if columns <= 256 else SHARES
    block = min(block, max(tokens, most)) if per == "block" else most

    def job() -> Quantising:
        return Quantising(
            given=DType.of(x.dtype),
            codes=DType.of(format),
            columns=columns,
            rows=min(max(1 << (block - 1).bit_length(), SHARES * smooth), most),
            aligned=small_kernels.rows_aligned(x, codes),
            centred=smooth,
            per=per,
            holds_block=block <= most,
        )

    small_kernels.launch(quantise_kernels, job, tensors, block=block)
    return codes, tensors["scales"], tensors.get("mean")


def _scales_of_head(shape: torch.Size, per: Per, block: int) -> list[int]:
    return {"block": [-(-shape[2] // block)], "head": [], "channel": [shape[3]]}[per]


def _check(x: Tensor, format: torch.dtype | str, per: Per, block: int, codebook: Tensor | None) -> None:
    small_kernels.check_dense({"x": x} | ({} if codebook is None else {"codebook": codebook}))
    small_kernels.refuse_gradients("quantise", [x])
    if x.ndim != 4 or x.dtype not in FLOATS or not 1 <= x.shape[3] <= LARGEST_HEAD:
        raise InvalidInput(
            f"x: expected floats of [batch, heads, seq, dim], with dim from 1 to {LARGEST_HEAD}; "
            f"got {x.dtype} of shape {list(x.shape)}."
        )
    if format not in (*_LINEAR, *_CODEBOOK_BITS):
        known = ", ".join([*map(str, _LINEAR), *map(repr, _CODEBOOK_BITS)])
        raise InvalidInput(f"format: expected one of {known}; got {format!r}.")
    _check_grouping(per, block)
    if isinstance(format, str):
        _check_codebook(codebook, (1 << _CODEBOOK_BITS[format],))
    elif codebook is not None:
        raise InvalidInput(f'codebook: {format} has none. Use the format "codebook8" or "codebook4".')
    if format == "codebook4" and x.shape[3] % 2:
        raise InvalidInput(f"x: two 4-bit codes share a byte, so dim must be even; got {x.shape[3]}. Pad it.")


def _check_grouping(per: Per, block: int) -> None:
    if per not in ("block", "head", "channel"):
        raise InvalidInput(f'per: expected "block", "head" or "channel"; got {per!r}.')
    if type(block) is not int or block < 1:
        raise InvalidInput(f"block: expected a whole number of tokens, 1 or more; got {block!r}.")


def _check_codebook(codebook: Tensor | None, sizes: tuple[int, ...]) -> None:
    if codebook is not None and (codebook.shape not in [(n,) for n in sizes] or codebook.dtype not in FLOATS):
        raise InvalidInput(
            f"codebook: expected {' or '.join(map(str, sizes))} floats; "
            f"got {codebook.dtype} of shape {list(codebook.shape)}."
        )
