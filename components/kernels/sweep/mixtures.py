"""Row programs that mix softmaxes, each of one product, with factors of the row. The usual kernels can run those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.dsl.pairs import Graph, Node, is_mixture
from attnkit.traits import HookMembers, Input, Row, Site
from attnkit.traits.hooks import keywords
from attnkit.traits.row import call_with_coordinates, coordinates_taken_by


class _Noting:
    """A row that notes each softmax's argument by its result, and whether it was asked for anything else."""

    def __init__(self, row: Row) -> None:
        self._row, self.softmaxes, self.only_those = row, dict[Node, Node](), True

    def __getattr__(self, name: str) -> Any:
        self.only_those = False
        return getattr(self._row, name)

    def softmax(self, value: dsl.Value) -> Tile:
        result = dsl.watch(self._row.softmax(value))
        self.softmaxes[result._node] = dsl.as_tile(value)._node
        return result


def mixed_products(graph: Graph, site: Site, program: Any, scores: Sequence[Tile]) -> tuple[int, ...]:
    """For each softmax of a mixture, which product it takes. Any other program has none."""

    def leaves(node: Node) -> list[Node]:
        return [each for each in graph.behind([node]) if each in graph.definitions]

    row = _Noting(Row(graph, site))
    weight = dsl.as_tile(call_with_coordinates(site, program, scores, row))
    dots, taken = [leaves(each._node) for each in scores], [*map(leaves, row.softmaxes.values())]
    mixes = row.only_those and is_mixture(graph, weight._node, row.softmaxes) and all(each in dots for each in taken)
    return tuple(map(dots.index, taken)) if mixes and "kv_token" not in keywords(program) else ()


@attrs.frozen
class _Answering:
    """A row that gives each softmax's output in place of its weights."""

    outputs: Iterator[Tile]

    def softmax(self, value: Any) -> Tile:
        return next(self.outputs)


@attrs.frozen
class Mixer:
    """The last softmax's writer. A program that is linear in its softmaxes mixes their outputs as it does them."""

    program: Any
    products: int
    earlier: tuple[str, ...]
    """The inputs that hold the other outputs."""
    packed: bool

    @property
    def members(self) -> HookMembers:
        own = {name: Input(name) for name in (*self.earlier, "q_token")}
        return attrs.evolve(HookMembers.of(self.program), inputs=keywords(self.program) | own)

    def __call__(self, value: Tile, b: Tile, h: Tile, token: Tile, column: Tile, **named: Any) -> Any:
        at = 0 if self.packed else b, h, named["q_token"], column
        row = _Answering(iter([*(named[name][at].to(value.dtype) for name in self.earlier), value]))
        coordinates = (b, h, token, token * 0)[: coordinates_taken_by(self.program)]
        own = {name: named[name] for name in keywords(self.program) if name in named}
        return self.program((value,) * self.products, row, *coordinates, **own)
