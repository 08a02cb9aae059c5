"""Lets a kernel choose how user code's reads of tensors are served."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnkit._context import setting
from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.composite import composite
from attnkit.dsl.hook_integers import kernel_integers
from attnkit.dsl.tensor import Tensor
from attnkit.dsl.tile import Tile


class Lookup(NamedTuple):
    """One read of a tensor by user code."""

    tensor: Tensor
    positions: Sequence[Tile]
    """Its indices, made to lie in range."""

    @property
    def written(self) -> list[Tile]:
        """Its indices as user code wrote them."""
        return [Tile(current().positions.get(each._node, each._node)) for each in self.positions]

    def is_at(self, dim: int, index: Tile) -> bool:
        """Whether user code indexed a dimension with this very value."""
        return current().positions.get(self.positions[dim]._node) is index._node


Server = Callable[[Lookup], Tile | None]
"""Gives the same values wherever the indices were in range, or None to have them loaded one by one."""

_server: contextvars.ContextVar[Server | None] = contextvars.ContextVar("attnkit_lookup_server", default=None)


def serving_lookups(server: Server) -> contextlib.AbstractContextManager[object]:
    """Within the block, offer it every lookup."""
    return setting(_server, server)


def served(lookup: Lookup, loaded: Tile) -> Tile:
    """What the server has for a lookup. A gradient still goes to the load, which is never run for it."""
    if (server := _server.get()) is None:
        return loaded
    with kernel_integers():
        tile = server(lookup)
    if tile is None:
        return loaded
    return standing_for(tile, loaded) if tile.dtype.is_float else tile


def standing_for(tile: Tile, original: Tile) -> Tile:
    """The values of a tile, which are those of the original. The gradient goes to that."""
    return composite("lookup", tile, [original], lambda g: g)


def indexed_by(value: Tile, index: Tile) -> list[tuple[ir.TensorSpec, int]] | None:
    """The tensors and dimensions that an index picks from, if a value depends on it in no other way."""
    positions, found = current().positions, list[tuple[ir.TensorSpec, int]]()

    def operands(node: ir.Node) -> Sequence[ir.Node]:
        if node.op != "load":
            return node.args
        rank = len(node.attrs["tensor"].shape)
        direct = [place for place, arg in enumerate(node.args[: 2 * rank]) if positions.get(arg) is index._node]
        found.extend((node.attrs["tensor"], place % rank) for place in direct)
        return [arg for place, arg in enumerate(node.args) if place not in direct]

    return None if index._node in ir.ancestors([value._node], operands) else found
