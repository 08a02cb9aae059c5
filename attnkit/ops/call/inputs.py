"""Checks a call's run-time inputs against what its blueprint takes."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.call.views import View
from attnkit.targets import DType
from attnkit.targets.dtypes import COMPUTABLE
from attnkit.traits import Input, InputSpec
from attnkit.traits.widening import LONGEST_SEQUENCE

_FEW = 4
"""Queries. Decoding would gain nothing by a further kernel."""


def describe_inputs(
    blueprint: Blueprint,
    inputs: Mapping[str, Any],
    dtype: DType,
    device: torch.device,
    sizes: Mapping[str, int],
    gradients: bool,
) -> tuple[tuple[InputSpec, ...], dict[str, View], dict[str, float]]:
    """What kernels know of the inputs, and then the tensors and the numbers by their names in kernels."""
    specs, views, scalars = [], {}, {}
    wanted = _check_names(blueprint, inputs)
    for name in sorted(inputs):
        given = inputs[name]
        if isinstance(given, torch.Tensor):
            views[f"input_{name}"] = view = _input_view(wanted[name], given, device, sizes)
            repeats = _repeats(wanted[name], given, view, gradients)
            spoilable = wanted[name].spoilable and given.dtype is torch.bool
            specs.append(InputSpec(name, DType.of(given.dtype), len(view.shape), repeats, spoilable))
        else:
            specs.append(InputSpec(name, _number_type(wanted[name], given, dtype), None))
            scalars[f"input_{name}"] = given
    return tuple(specs), views, scalars


def _repeats(wanted: Input, tensor: torch.Tensor, view: View, gradients: bool) -> tuple[int, ...]:
    """The dimension of the queries, if only the keys tell its elements apart."""
    if wanted.dims is None or not {"queries", "keys"} <= set(wanted.dims):
        return ()
    down, across = map(wanted.dims.index, ("queries", "keys"))
    own = ([1] * len(view.shape) + list(tensor.shape))[down - len(view.shape)]
    if gradients and tensor.is_floating_point() and own > 1:  # each row has its own gradient
        return ()
    return (down,) if view.shape[down] > _FEW and not view.strides[down] and view.strides[across] else ()


def _check_names(blueprint: Blueprint, inputs: Mapping[str, Any]) -> dict[str, Input]:
    wanted = inputs_of(blueprint)
    for name in inputs:
        if name not in wanted:
            close = difflib.get_close_matches(str(name), wanted, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(map(repr, wanted)) or 'none'}."
            raise InvalidInput(f"inputs: this attention has no input {name!r}. {hint}")
    for name, each in wanted.items():
        if each.required and name not in inputs:
            raise InvalidInput(f"inputs: {name!r} is missing. Pass inputs={{{name!r}: ...}}.")
    return wanted


def number_kind(value: Any) -> object:
    """Equal for numbers that one plan serves."""
    if type(value) is float or not isinstance(value, int | numbers.Integral):
        return type(value)
    return type(value), abs(int(value)) <= LONGEST_SEQUENCE, -(2**63) <= int(value) < 2**63


def input_kinds(inputs: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Equal for inputs with which hooks trace alike."""
    return [(k, x.dtype, x.ndim) if isinstance(x, torch.Tensor) else (k, number_kind(x)) for k, x in inputs.items()]


def as_inputs(inputs: Any) -> Mapping[str, Any]:
    """A call's argument of that name, which may be None."""
    if inputs is not None and type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InvalidInput(f"inputs: expected a mapping from names to tensors or numbers; got {type(inputs).__name__}.")
    return inputs or {}


def _number_type(wanted: Input, value: Any, dtype: DType) -> DType:
    if wanted.dims is not None or not isinstance(value, numbers.Real):
        expected = "a tensor or a number" if wanted.dims is None else "a tensor"
        raise InvalidInput(f"inputs[{wanted.name!r}]: expected {expected}; got {type(value).__name__}.")
    if isinstance(value, bool):
        return DType.bool
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise InvalidInput(f"inputs[{wanted.name!r}]: the integer does not fit in 64 bits. Pass a float.")
        return DType.int32 if abs(int(value)) <= LONGEST_SEQUENCE else DType.int64
    return DType.float64 if dtype is DType.float64 else DType.float32


def _input_view(wanted: Input, tensor: torch.Tensor, device: torch.device, sizes: Mapping[str, int]) -> View:
    place = f"inputs[{wanted.name!r}]"
    if tensor.device != device:
        raise InvalidInput(f"{place}: it is on {tensor.device}, but q is on {device}. Move it with .to().")
    if tensor.layout is not torch.strided:
        raise InvalidInput(f"{place}: kernels read dense tensors; got {tensor.layout}. Convert it with .to_dense().")
    if str(tensor.dtype).removeprefix("torch.") not in COMPUTABLE:
        raise InvalidInput(f"{place}: kernels read dense tensors of {', '.join(COMPUTABLE)}; got {tensor.dtype}.")
    if wanted.kind != "any" and not (
        tensor.dtype is torch.bool if wanted.kind == "bool" else tensor.is_floating_point()
    ):
        raise InvalidInput(f"{place}: expected a {wanted.kind} tensor; got {tensor.dtype}. Convert it with .to().")
    if wanted.dims is None:
        return View.of(tensor)
    own = ([1] * len(wanted.dims) + list(tensor.shape))[-len(wanted.dims) :]
    shape = [
        size if sizes[dim] < 0 and size != 1 else abs(sizes[dim]) for dim, size in zip(wanted.dims, own, strict=True)
    ]
    try:
        return View.of(tensor.expand(shape))
    except RuntimeError:
        raise InvalidInput(
            f"{place}: the shape {list(tensor.shape)} does not broadcast to [{', '.join(wanted.dims)}] = {shape}."
        ) from None
