"""The graph of a program over pairs. It is elementwise code, whose leaves stand for products and reductions."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

from attnkit.dsl import ir
from attnkit.dsl.builder import Builder, resuming
from attnkit.dsl.control import Variable
from attnkit.dsl.functions import Value, nonnegative, where
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis
from attnkit.targets import DType, Target

QUERY, KEY, COLUMN = (Axis(name, ()) for name in ("query", "key", "column"))
"""They have no layout. A kernel gives them one when it replays the graph."""


class Domain(NamedTuple):
    """What a value is summed over: the visible pairs, the rows, or the elements of a matrix with a row a token."""

    kind: Literal["pair", "row", "element"]
    side: Literal["query", "key"] = "query"
    width: int = 0


PAIRS, ROWS = Domain("pair"), Domain("row")


@attrs.frozen
class Operand:
    """A matrix that is multiplied. It is zero outside its sequence and its columns."""

    value: Node
    domain: Domain


@attrs.frozen
class Dot:
    """For each pair, a sum of products of a query's row and a key's."""

    pairs: tuple[tuple[Operand, Operand], ...]


@attrs.frozen
class Combination:
    """For each token of one side, the other side's rows summed with weights, as in P·V."""

    domain: Domain
    parts: tuple[tuple[Node, Operand], ...]


@attrs.frozen
class Reduction:
    """Over a row's visible keys. A maximum starts from `least`; if no key passes that, its "argmax" is -1."""

    kind: Literal["sum", "max", "argmax"]
    value: Node
    least: float = -math.inf


@attrs.frozen
class Scan:
    """For each pair, the sum over the row's later visible keys."""

    value: Node


@attrs.frozen(eq=False)
class Cell:
    """A number for each row, which a root finder keeps between its steps."""


@attrs.frozen(eq=False)
class Root:
    """For each row, the number at which `function` is zero. While it is being sought, its leaf is the trial value."""

    function: Node
    slope: Node | None
    start: dict[Node, Node]
    """The first values of this leaf and of its cells."""
    step: dict[Node, Node]
    """Their next values."""
    done: Node
    end: Node
    """The cell that is left negative or positive if the lower or the upper end stands for the root."""
    steps: int
    origin: ir.Origin


Definition = Dot | Combination | Reduction | Scan | Cell | Root


class Check(NamedTuple):
    """What user code requires, such as an index in range."""

    holds: Node
    message: str


class Term(NamedTuple):
    """Adds a value, from all over its domain, to the elements of a tensor that the load `place` would read."""

    place: Node
    value: Node
    domain: Domain

    @classmethod
    def of(cls, place: Tile, value: Tile, domain: Domain) -> Term:
        return cls(place._node, value._node, domain)

    @property
    def tensor(self) -> ir.TensorSpec:
        return self.place.attrs["tensor"]


class Graph:
    """The nodes of a program and of its derivatives. User code is traced into it once, and never called again."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.builder, self.dtype, self._lock = Builder(ir.Kernel("pairs", target, 1)), dtype, threading.RLock()
        self.builder.postpones = False
        self.definitions: dict[Node, Definition] = {}
        self._leaves: dict[Definition, Node] = {}
        self._names: dict[Node, str] = {}
        self.boxes: dict[Node, bool] = {}
        """Loads at a domain's own coordinates, and whether each meets every element of its tensor just once."""
        self.guesses: dict[Node, tuple[Node, Node]] = {}
        """For some reductions, a value, and the rows in which it may stand for the result."""
        self.checks: dict[Operand, tuple[Check, ...]] = {}
        """What must hold as an operand is read."""
        self.lengths: Sequence[Tile] = ()
        """Of the queries and the keys. Like the coordinates, they are whatever a kernel says."""
        self.gathers = self.repeats = False
        """Whether each query lists its own keys, and whether it may list one twice."""
        self.results: dict[tuple[Node, Operand], Node] = {}
        """For some weights and rows, a load of their combination, from a tensor that may be at hand."""
        self.origins: dict[str, str] = {}
        """For a tangent, cotangent or gradient, the tensor whose shape it has."""
        with self.open():
            axes = {"b": (), "h": (), "q_idx": (QUERY,), "kv_idx": (KEY,), "column": (COLUMN,)}
            self.b, self.h, self.q_idx, self.kv_idx, self.column = (
                nonnegative(Variable(name, DType.int32, *each).get()) for name, each in axes.items()
            )

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Within the block, traced operations extend this graph."""
        with self._lock, resuming(self.builder):
            yield

    @contextlib.contextmanager
    def checking(self) -> Iterator[list[Check]]:
        """After the block, the list has what the code in it required."""
        found, body = list[Check](), self.builder.kernel.body
        before = set(body)
        yield found
        found += [Check(x.args[0], x.attrs["message"]) for x in body if x.op == "check" and x not in before]

    def leaf(self, definition: Definition, args: Iterable[Node], dtype: DType, *axes: Axis, **facts: object) -> Tile:
        """The node that stands for a definition. `facts` tell it apart from others in a digest."""
        if definition not in self._leaves:
            node = self._leaves[definition] = self.builder.emit(
                type(definition).__name__, [*args], dtype, axes, **facts
            )
            node.loose, self.definitions[node], self._names[node] = (
                dtype.is_float,
                definition,
                f"row_{len(self._names)}",
            )
        return Tile(self._leaves[definition])

    def name(self, leaf: Node) -> str:
        """Of the tensor that holds a row's leaf between sweeps."""
        return self._names[leaf]

    def ordered(self, leaves: Iterable[Node]) -> list[Node]:
        """In the order in which they were traced."""
        return sorted(leaves, key=lambda leaf: int(self._names[leaf].removeprefix("row_")))

    def dot(self, *pairs: tuple[Operand, Operand]) -> Tile:
        return self.leaf(Dot(pairs), [each.value for pair in pairs for each in pair], self.dtype, QUERY, KEY)

    def combination(self, domain: Domain, parts: Iterable[tuple[Value, Operand]]) -> Tile:
        weighed = tuple((node_of(weights, self.dtype), operand) for weights, operand in parts)
        args = [node for weights, operand in weighed for node in (weights, operand.value)]
        return self.leaf(
            Combination(domain, weighed), args, self.dtype, QUERY if domain.side == "query" else KEY, COLUMN
        )

    def reduce(self, kind: Literal["sum", "max", "argmax"], value: Value, least: float = -math.inf) -> Tile:
        node, dtype = node_of(value, self.dtype), DType.int32 if kind == "argmax" else self.dtype
        return self.leaf(Reduction(kind, node, least), [node], dtype, QUERY, kind=kind, least=least)

    def later(self, value: Value) -> Tile:
        """The sum over each key's later ones."""
        node = node_of(value, self.dtype)
        return self.leaf(Scan(node), [node], self.dtype, QUERY, KEY)

    def earlier(self, value: Tile) -> Tile:
        """The sum over its earlier ones. Keys are walked from the last, so it is what the others leave of the total."""
        return self.reduce("sum", value) - self.later(value) - value

    def cell(self, *roots: Tile) -> Tile:
        """It outlasts the search only if it is given the root."""
        return self.leaf(Cell(), [each._node for each in roots], self.dtype, QUERY)

    def box(self, load: Tile, once: bool) -> Tile:
        """Note that a load is at a domain's own coordinates."""
        self.boxes[load._node] = once
        return load

    def guess(self, leaves: Iterable[Node], values: Iterable[Tile], trusted: Tile) -> None:
        """In the `trusted` rows, these values stand for these reductions."""
        self.guesses |= {leaf: (value._node, trusted._node) for leaf, value in zip(leaves, values, strict=True)}

    def recall(self, weights: Tile, rows: Operand, load: Tile) -> None:
        """Where the load's tensor is at hand, it stands for this combination."""
        self.results[weights._node, rows] = load._node

    def reductions(self) -> set[Node]:
        """Every leaf so far that is not a product."""
        return {leaf for leaf, each in self.definitions.items() if not isinstance(each, Dot | Combination)}

    def reduction(self, leaf: Node) -> Reduction:
        found = self.definitions[leaf]
        assert isinstance(found, Reduction)
        return found

    def pairs(self, leaf: Node) -> tuple[tuple[Operand, Operand], ...]:
        found = self.definitions[leaf]
        assert isinstance(found, Dot)
        return found.pairs

    def checked_operand(self, value: Tile, domain: Domain, checks: Sequence[Check]) -> Operand:
        """One that is NaN where a check fails, since other planes than its reader's may use it."""
        for each in checks:
            value = where(Tile(each.holds), value, math.nan)
        self.checks[operand := self.operand(value, domain)] = tuple(checks)
        return operand

    def operand(self, value: Tile, domain: Domain) -> Operand:
        """A load that has only been widened is taken as it is stored."""
        node = value._node
        return Operand(node.args[0] if node.op == "cast" and node.args[0] in self.boxes else node, domain)

    def behind(self, nodes: Iterable[Node]) -> list[Node]:
        """What some nodes are computed from, as far as the leaves."""
        return ir.ancestors(nodes, lambda node: () if node in self.definitions else node.args)

    def reads(self, coordinate: Tile, nodes: Iterable[Node]) -> bool:
        """Whether some nodes depend on a coordinate other than through the addresses of boxes."""

        def sources(node: Node) -> Iterable[Node]:
            root = self.definitions.get(node)
            return [*root.start.values(), *root.step.values()] if isinstance(root, Root) else node.args

        return coordinate._node in ir.ancestors(nodes, lambda node: [] if node in self.boxes else [*sources(node)])

    @functools.cached_property
    def largest(self) -> float:
        """Of the finite numbers."""
        return (2 - 2.0**-23) * 2.0**127 if self.dtype is DType.float32 else (2 - 2.0**-52) * 2.0**1023
