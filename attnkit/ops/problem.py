"""A call, described without its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs
import torch

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.call.arrangement import DENSE, Arrangement
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.describe import describe_call
from attnkit.ops.call.tensors import result_dtype
from attnkit.targets import DType, Target
from attnkit.traits import HookMembers


class _Unstated(int):
    """A size that was left to its default. An example input from a call of any other size is not wrong."""


def _count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise InvalidInput(f"Problem: {field.name} must be a whole number, zero or more; got {value!r}.")


def _kind(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value not in ("dense", "packed", "paged"):
        raise InvalidInput(f'Problem: sequences must be "dense", "packed" or "paged"; got {value!r}.')


def _torch_dtype(dtype: object) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, DType.of(dtype).name)


def _same_as(name: str) -> Any:
    return attrs.field(default=attrs.Factory(lambda self: getattr(self, name), takes_self=True), validator=_count)


@attrs.frozen(kw_only=True)
class Problem:
    """The shapes and types of a call on contiguous tensors.

    Lengths and counts do not shape a kernel, except that a few queries select one for decoding; they give a
    program its grid and its workspace. Those that are given are held against the shapes of the inputs.
    """

    head_dim: int = attrs.field(validator=_count)
    dtype: torch.dtype = attrs.field(converter=_torch_dtype)
    value_dim: int = _same_as("head_dim")
    batch: int = attrs.field(default=_Unstated(1), validator=_count)
    heads: int = attrs.field(default=_Unstated(1), validator=_count)
    kv_heads: int = _same_as("heads")
    q_len: int = attrs.field(default=_Unstated(1024), validator=_count)
    kv_len: int = _same_as("q_len")
    scale: float | None = None
    inputs: Mapping[str, Any] = attrs.field(factory=dict, converter=dict, hash=False)
    """An example of each run-time input; meta tensors will do. Standard components' default to float32 or bool."""
    sequences: Literal["dense", "packed", "paged"] = attrs.field(default="dense", validator=_kind)
    """With "packed" and "paged", queries are packed, and `q_len` and `kv_len` are each sequence's."""
    page_size: int = attrs.field(default=16, validator=_count)
    q_dtype: torch.dtype | None = attrs.field(default=None, converter=attrs.converters.optional(_torch_dtype))
    kv_dtype: torch.dtype | None = attrs.field(default=None, converter=attrs.converters.optional(_torch_dtype))
    value_dtype: torch.dtype | None = attrs.field(default=None, converter=attrs.converters.optional(_torch_dtype))
    """These three are for tensors that are quantised. The values' follows `kv_dtype`, and all follow `dtype`."""
    shared_values: bool = False
    """Whether v is a view of k's first columns, as in latent attention. Decoding then reads k alone."""
    backward: bool = False
    """Whether q, k and v need gradients. Then so do the inputs and captured tensors that require them."""

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than the pickle takes its default."""
        Problem.__init__(self, **state)


def arguments_of(
    problem: Problem, blueprint: Blueprint
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any], Arrangement]:
    """Meta tensors for q, k, v and the inputs of the call that a problem stands for, and their arrangement."""

    def tensor(*shape: int, dtype: torch.dtype = problem.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    batch, arrangement = problem.batch, DENSE
    queries, keys = (batch, problem.heads, problem.q_len), (batch, problem.kv_heads, problem.kv_len)
    if problem.sequences != "dense":
        offsets, pages = tensor(batch + 1, dtype=torch.int32), -(-problem.kv_len // max(problem.page_size, 1))
        queries, keys = (1, problem.heads, batch * problem.q_len), (1, problem.kv_heads, batch * problem.kv_len)
        indices = {"cu_seqlens_k": offsets}
        if problem.sequences == "paged":
            keys = (batch * pages, problem.kv_heads, problem.page_size)
            indices = {"kv_lens": offsets[1:], "block_table": tensor(batch, pages, dtype=torch.int32)}
        arrangement = Arrangement("packed", problem.sequences, indices={**indices, "cu_seqlens_q": offsets})
    q, k, v = (
        tensor(*rows, size // HookMembers.of(reader).columns_per_element, dtype=dtype or problem.dtype)
        for rows, size, reader, dtype in (
            (queries, problem.head_dim, blueprint.query_reader, problem.q_dtype),
            (keys, problem.head_dim, blueprint.key_reader, problem.kv_dtype),
            (keys, problem.value_dim, blueprint.value_reader, problem.value_dtype or problem.kv_dtype),
        )
    )
    if problem.shared_values:
        if v.dtype != k.dtype or v.shape[3] > k.shape[3]:
            raise InvalidInput("Problem: with shared_values, the values have the keys' dtype and no more columns.")
        v = k[..., : v.shape[3]]
    if result_dtype(q, k, v) != problem.dtype and problem.dtype.itemsize > 1:
        arrangement = arrangement._replace(out=tensor(*queries, problem.value_dim))
    inputs = {
        name: tensor(dtype=torch.bool if wanted.kind == "bool" else torch.float32)
        for name, wanted in inputs_of(blueprint).items()
        if wanted.dims is not None
    }
    inputs |= {name: x.to("meta") if isinstance(x, torch.Tensor) else x for name, x in problem.inputs.items()}
    return q, k, v, inputs, arrangement


def call_of(
    problem: Problem, blueprint: Blueprint, dropout: bool = False, target: Target | None = None, processors: int = 1
) -> Call:
    """That call."""
    q, k, v, inputs, arrangement = arguments_of(problem, blueprint)
    options = CallOptions(True, problem.backward, dropout)
    unknown = [name for name, size in attrs.asdict(problem, recurse=False).items() if isinstance(size, _Unstated)]
    return describe_call(blueprint, q, k, v, inputs, problem.scale, options, arrangement, target, processors, unknown)


def wanted_gradients(problem: Problem, captured: Mapping[str, torch.Tensor]) -> frozenset[str]:
    """The tensors whose gradients a problem's backward pass finds."""
    others = {**{f"input_{name}": value for name, value in problem.inputs.items()}, **captured}
    return frozenset(
        {"query", "key", "value", *(name for name, x in others.items() if getattr(x, "requires_grad", False))}
    )
