"""Attention for any blueprint in plain torch. It shares the hooks with kernels, and nothing else."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnkit._errors import InvalidConfig, InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import has_lse, inputs_of, row_program_of
from attnkit.components import Softmax
from attnkit.ops.attention import Attention
from attnkit.ops.call.tensors import check_tensors
from attnkit.testing.dense_states import dense_weights
from attnkit.testing.eager import evaluating, per_element
from attnkit.traits import HookMembers, Site
from attnkit.traits.hooks import All, AnyOf, Not

Chunk = tuple[slice, slice, slice]
"""Some sequences, heads and queries."""

_SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**24}


class Piece(NamedTuple):
    """The attention of one chunk, and what it was made from."""

    site: Site
    visible: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    scores: Tensor
    """After the score functions; zero where hidden."""
    weights: Tensor
    summed: Tensor
    """The output, before the writer."""
    out: Tensor
    lse: Tensor | None


def blueprint_of(attention: Attention | Blueprint) -> Blueprint:
    """The blueprint, if its result is a function of its inputs."""
    blueprint = attention.blueprint if isinstance(attention, Attention) else attention
    if not isinstance(blueprint, Blueprint):
        raise InvalidConfig(f"expected an Attention or a Blueprint; got {attention!r}.")
    if blueprint.dropout and getattr(attention, "training", True):
        raise Unavailable("dropout: a reference cannot know which weights a kernel dropped. Call .eval() first.")
    return blueprint


class Dense:
    """One call, in `dtype`, a chunk at a time. In 16 bits it rounds where eager PyTorch models do."""

    def __init__(
        self,
        blueprint: Blueprint,
        tensors: tuple[Tensor, Tensor, Tensor],
        inputs: Mapping[str, Any],
        scale: float | None,
        dtype: torch.dtype,
    ) -> None:
        check_tensors(*tensors)
        q, k, v = tensors
        self.blueprint, self.state, self.device = blueprint, blueprint.state or Softmax(), q.device
        self.dtype, self.wide = dtype, torch.promote_types(dtype, torch.float32)
        self.shape, self._keys = (*q.shape[:3], _columns(blueprint.value_reader, v)), k.shape[2]
        self._group = max(q.shape[1] // max(k.shape[1], 1), 1)
        self.scale = next(each for each in (scale, blueprint.scale, (q.shape[3] or 1) ** -0.5) if each is not None)
        q_len, kv_len = (torch.tensor(x.shape[2], device=q.device) for x in (q, k))
        self._site = Site(b=None, h=None, q_len=q_len, kv_len=kv_len, inputs=self._prepared(inputs))
        with evaluating(self.device):
            self._q = self._read(blueprint.query_reader, q, "q_idx")
            self._k = self._read(blueprint.key_reader, k, "kv_idx")
            self._v = self._read(blueprint.value_reader, v, "kv_idx")

    def chunks(self) -> Iterator[Chunk]:
        """Cover every row once."""
        room, steps = _SCORES_AT_ONCE.get(self.device.type, 2**20) // max(self._keys, 1), []
        for size in self.shape[2::-1]:
            steps.append(max(min(size, room), 1))
            room //= max(size, 1)
        batches, heads, rows = (
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(self.shape, steps[::-1], strict=False)
        )
        return itertools.product(batches, heads, rows)

    def piece(self, chunk: Chunk) -> Piece:
        """Attend from these rows."""
        b, h, q_idx, kv_idx = self._indices(*chunk, slice(0, self._keys))
        site = self._site.at(b=b, h=h, q_idx=q_idx, kv_idx=kv_idx)
        queries = self._q[chunk]
        with evaluating(self.device):
            visible = self._visible(site).expand(*queries.shape[:3], self._keys)
            # What no row sees may hold NaN.
            seen = visible.any(-2)[..., None]
            keys, values = (torch.where(seen, x[chunk[0], h.flatten() // self._group], 0) for x in (self._k, self._v))
            scores = self._modified(site, self._rounded(queries @ keys.mT * self.scale), visible)
            rows = site.at(kv_idx=None)
            weights, lse = dense_weights(
                self.state, rows if row_program_of(self.blueprint) is None else site, scores, visible
            )
            summed = self._rounded(weights) @ values
            return Piece(
                rows, visible, queries, keys, values, scores, weights, summed, self.written(chunk, summed), lse
            )

    def written(self, chunk: Chunk, summed: Tensor) -> Tensor:
        """A chunk's output, through the writer."""
        writer = self.blueprint.writer
        if writer is None or not summed.numel():
            return summed.to(self.dtype)

        def write(value: Tensor, b: Tensor, h: Tensor, token: Tensor, column: Tensor) -> Any:
            return self._site.at(b=b, h=h, q_idx=token).call(writer, value, b, h, token, column)

        with evaluating(self.device):
            return per_element(write, summed, *self._indices(*chunk, slice(0, self.shape[3]))).to(self.dtype)

    def _rounded(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).to(self.wide)

    def _indices(self, *ranges: slice) -> list[Tensor]:
        indices = [torch.arange(each.start, each.stop, device=self.device) for each in ranges]
        return [index[(None,) * dim + (...,) + (None,) * (3 - dim)] for dim, index in enumerate(indices)]

    def _prepared(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        sizes = dict(zip(("batch", "heads", "queries", "keys"), (*self.shape[:3], self._keys), strict=True))
        wanted, prepared = inputs_of(self.blueprint), {}
        if not {name for name, each in wanted.items() if each.required} <= inputs.keys() <= wanted.keys():
            raise InvalidInput(f"inputs: this attention takes {list(wanted)}; got {list(inputs)}.")
        for name, value in inputs.items():
            tensor = torch.as_tensor(value, dtype=self.wide if isinstance(value, float) else None, device=self.device)
            dims = wanted[name].dims
            prepared[name] = tensor if dims is None else tensor.expand([sizes[dim] for dim in dims])
        return prepared

    def _read(self, reader: Callable[..., Any] | None, tensor: Tensor, coordinate: str) -> Tensor:
        shape = (*tensor.shape[:3], _columns(reader, tensor))
        tensor = tensor.to(self.wide if tensor.is_floating_point() else torch.int32)
        if reader is None or not tensor.numel():
            return self._rounded(tensor).reshape(shape)
        tokens, columns = tensor.shape[2:]

        def read(b: Tensor, h: Tensor, token: Tensor, column: Tensor) -> Any:
            def load(token: Any, column: Any) -> Tensor:
                row, place = (torch.as_tensor(index, device=self.device) for index in (token, column))
                inside = (row >= 0) & (row < tokens) & (place >= 0) & (place < columns)
                return torch.where(inside, tensor[b, h, row.clamp(0, tokens - 1), place.clamp(0, columns - 1)], 0)

            return self._site.at(b=b, h=h, columns=shape[3], **{coordinate: token}).call(
                reader, load, b, h, token, column
            )

        return self._rounded(per_element(read, *self._indices(*(slice(0, size) for size in shape))))

    def _visible(self, site: Site) -> Tensor:
        """A member of a combined mask sees only the positions that those before it leave in doubt."""
        coordinates = site.b, site.h, site.q_idx, site.kv_idx

        def evaluate(mask: Any, doubt: Tensor) -> Tensor:
            if isinstance(mask, Not):
                return ~evaluate(mask.mask, doubt)
            if isinstance(mask, All | AnyOf):
                either = isinstance(mask, AnyOf)
                result = torch.full((1, 1, 1, 1), not either, device=self.device)
                for member in mask.masks:
                    answer = evaluate(member, doubt & (result != either))
                    result = result | answer if either else result & answer
                return result

            def at(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
                return site.at(b=b, h=h, q_idx=q_idx, kv_idx=kv_idx).call(mask, b, h, q_idx, kv_idx)

            if not doubt.any():
                return doubt
            if doubt.all():
                return per_element(at, *coordinates)
            doubt, *spread = torch.broadcast_tensors(doubt, *coordinates)
            return doubt.masked_scatter(doubt, per_element(at, *(index[doubt] for index in spread)))

        everywhere = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=self.device)
        return (
            evaluate(self.blueprint.mask, everywhere) if self.blueprint.mask is not None and self._keys else everywhere
        )

    def _modified(self, site: Site, scores: Tensor, visible: Tensor) -> Tensor:
        """Score functions see visible positions alone: elsewhere they may index out of range, or give NaN."""
        if not self.blueprint.score or not visible.any():
            return torch.where(visible, scores, 0)

        def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            here = site.at(b=b, h=h, q_idx=q_idx, kv_idx=kv_idx)
            for hook in self.blueprint.score:
                score = torch.as_tensor(
                    here.call(hook, score, b, h, q_idx, kv_idx), dtype=self.wide, device=self.device
                )
            return score

        places = visible.nonzero(as_tuple=True)
        coordinates = [
            index.flatten()[place] if index.numel() > 1 else index.flatten()
            for index, place in zip((site.b, site.h, site.q_idx, site.kv_idx), places, strict=True)
        ]
        return torch.zeros_like(scores).index_put(places, per_element(modify, scores[places], *coordinates))


def _columns(reader: Callable[..., Any] | None, tensor: Tensor) -> int:
    """The head size once read. Only bytes hold several columns."""
    return tensor.shape[3] * (HookMembers.of(reader).columns_per_element if tensor.itemsize == 1 else 1)


def widened(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The same inputs, with floating tensors in float64."""
    return {name: x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for name, x in inputs.items()}


def reference(
    attention: Attention | Blueprint,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE, or None if the state has none, computed densely on the tensors' device.

    Autograd differentiates it. Memory stays linear in the length, as rows are taken a chunk at a time.
    """
    inputs = widened(inputs or {}) if dtype is torch.float64 else inputs or {}
    dense = Dense(blueprint_of(attention), (q, k, v), inputs, scale, dtype)
    out = q.new_zeros(dense.shape, dtype=dtype)
    lse = q.new_full(dense.shape[:3], -math.inf, dtype=dense.wide) if has_lse(dense.blueprint) else None

    def attend(chunk: Chunk) -> tuple[Tensor, Tensor | None]:
        piece = dense.piece(chunk)
        return piece.out, piece.lse

    chunks = list(dense.chunks())
    recompute = len(chunks) > 1 and torch.is_grad_enabled()
    for chunk in chunks:
        out[chunk], sums = checkpoint(attend, chunk, use_reentrant=False) if recompute else attend(chunk)
        if lse is not None and sums is not None:
            lse[chunk] = sums
    return out, lse
