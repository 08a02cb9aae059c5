"""Decides which values need no storage of their own, and how the others are laid out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from attnkit.backends.cpu.patterns import ACCESSES, Pattern, column_axis, has_lanes, pattern, space, written
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import DType

_CHEAP = ir.COMPARISONS | {"add", "sub", "mul", "min", "max", "and", "or", "not", "identity", "detach"}
_RECOMPUTED_OPERATIONS = 6
_STREAMED_REGISTERS = 8
"""A product reads an operand about once if the other has no more rows than this."""


class Plan:
    """The facts about a rewritten kernel that do not depend on the order of its loops."""

    def __init__(self, body: Sequence[Node], lanes: int) -> None:
        self.lanes = lanes
        self.inlined: set[Node] = set()
        """Values that are computed afresh wherever they are used."""
        self.views: set[Node] = set()
        """Reads whose variable stays as it is until their last use, and so need no copy."""
        self.transposed: dict[Node, Axis] = {}
        """Accesses whose lanes run down the rows of memory, and the axis that runs along them."""
        self.paired: dict[Node, Axis] = {}
        """16-bit tiles that are stored as instructions read B: two neighbours along this axis in each lane."""
        self.operand_casts: set[Node] = set()
        """Roundings that only matrix instructions see."""
        self._innermost: dict[Node, Axis] = {}
        self._contiguous: set[Axis] = set()
        self._users: dict[Node, list[Node]] = defaultdict(list)
        nodes = list(ir.walk(body))
        for node in nodes:
            for arg in dict.fromkeys(node.args):
                self._users[arg].append(node)
            if node.op in ACCESSES:
                self._classify(node)
        self._inline_indices(nodes)
        for block in (body, *(node.body for node in nodes if node.body)):
            self._inline_operands(block)
        self._find_views(nodes)
        self._lay_out_matrices(nodes)

    def home(self, node: Node) -> Node:
        """What has a value's storage."""
        return node.args[0] if node in self.views else node

    def stored_order(self, node: Node) -> list[Axis]:
        """A tile's axes in its storage, from the slowest to the fastest."""
        return sorted(self.ordered(space(node)), key=lambda axis: axis == self._innermost.get(node))

    def along(self, nodes: Sequence[Node]) -> set[Axis]:
        """The axes that a nest's inner loop should run along, for the sake of matrix instructions' tiles."""
        if paired := {self.paired[written(node)] for node in nodes if written(node) in self.paired}:
            return paired
        if any(node.op in ACCESSES for node in nodes):
            return set()
        return {self._innermost[written(node)] for node in nodes if written(node) in self._innermost}

    def ordered(self, axes: Iterable[Axis]) -> list[Axis]:
        """Axes from the slowest to the fastest, in loops and, but for matrix instructions' tiles, in storage."""
        return sorted(
            axes,
            key=lambda axis: (
                has_lanes([axis]),
                axis.size % self.lanes == 0,
                axis in self._contiguous,
                axis.registers,
                str(axis),
            ),
        )

    def sources(self, node: Node) -> Iterator[Node]:
        """The operands of a node, and those of its inlined operands."""
        for arg in node.args:
            yield arg
            if arg in self.inlined:
                yield from self.sources(arg)

    def _classify(self, node: Node) -> None:
        if not has_lanes(node.axes):
            if axis := column_axis(node, self.lanes):
                self._contiguous.add(axis)
        elif self._scattered(node) and (axis := column_axis(node, self.lanes)):
            self.transposed[node] = axis

    def _scattered(self, node: Node) -> bool:
        return pattern(node.attrs["place"], self.lanes) is Pattern.SCATTERED

    def _inline_indices(self, nodes: Sequence[Node]) -> None:
        """Arithmetic on coordinates costs less than its loads would, and shows LLVM how addresses advance."""
        costs: dict[Node, int] = {}
        for node in nodes:
            if node.op == "position" or node.op in ir.LEAVES:
                costs[node] = 0
            elif node.op in _CHEAP and space(node) and not node.dtype.is_float:
                cost = 1 + sum(costs.get(arg, _RECOMPUTED_OPERATIONS if space(arg) else 0) for arg in node.args)
                if cost <= _RECOMPUTED_OPERATIONS:
                    costs[node] = cost
        self.inlined.update(costs)

    def _inline_operands(self, block: Sequence[Node]) -> None:
        """Let products read shared memory in place, and stream the global tiles that they read about once."""
        for node in block:
            product = node.attrs.get("product")
            if node.op == "store" and node in self.transposed:
                self._stream(node.args[-1], block)
            elif product and product.instruction:
                a = node.args[1]
                if "for_product" in a.attrs and pattern(a.attrs["place"], self.lanes, product.k) is Pattern.CONTIGUOUS:
                    self.inlined.add(a)
            elif product:
                for operand, other in zip(node.args[1:], (product.n, product.m), strict=True):
                    if "for_product" in operand.attrs and not self._scattered(operand):
                        self.inlined.update(filter(None, [operand, operand.attrs["place"].start]))
                    elif has_lanes(operand.axes) and other.registers <= _STREAMED_REGISTERS:
                        self._stream(operand, block)

    def _stream(self, node: Node, block: Sequence[Node]) -> bool:
        if len(self._users[node]) > 1 or node not in block:
            return False
        if node.op == "load":
            memory = node.attrs["place"].memory
            streams = isinstance(memory, ir.TensorSpec) and not memory.writable and not self._scattered(node)
        else:
            whole = [arg for arg in node.args if set(arg.axes) == set(node.axes)]
            streams = (node.op in _CHEAP or node.op in ("cast", "select")) and any(
                self._stream(x, block) for x in whole
            )
        if streams:
            self.inlined.add(node)
        return streams

    def _lay_out_matrices(self, nodes: Sequence[Node]) -> None:
        products = [node for node in nodes if node.op == "product" and node.attrs["product"].instruction]
        for node in products:
            product, (variable, a, b) = node.attrs["product"], map(self.home, node.args)
            assigned = [each.args[1] for each in self._users[b] if each.op == "assign" and each.args[0] is b]
            for each in (b, *(self.home(x) for x in assigned if set(x.axes) == set(b.axes))):
                self.paired[each] = self._innermost[each] = product.k
            self._innermost |= {variable: product.m, a: product.k}
        # What is computed from a result lies as that does, so that one loop walks both in order.
        results = {frozenset(node.axes): node.attrs["product"].m for node in products}
        for node in nodes:
            if frozenset(node.axes) in results and node.op != "load":
                self._innermost.setdefault(node, results[frozenset(node.axes)])
        loads = [node for node in nodes if node.op == "load"]

        def only_multiplied(node: Node) -> bool:
            if node.op == "store" and isinstance(buffer := node.attrs["place"].memory, ir.Buffer):
                return all(only_multiplied(each) for each in loads if each.attrs["place"].memory is buffer)
            users = self._users[node]
            return bool(users) and all(x in products or (x.op == "store" and only_multiplied(x)) for x in users)

        casts = (node for node in nodes if products and node.op == "cast" and node.dtype is DType.bfloat16)
        self.operand_casts.update(node for node in casts if has_lanes(node.axes) and only_multiplied(node))

    def _find_views(self, nodes: Sequence[Node]) -> None:
        position = {node: index for index, node in enumerate(nodes)}
        loops = [(position[n], position[n] + sum(1 for _ in ir.walk(n.body))) for n in nodes if n.op == "loop"]
        writes: dict[Node, list[Node]] = defaultdict(list)
        last_use: dict[Node, int] = {}
        for node in nodes:
            if node.op in ("assign", "product"):
                writes[node.args[0]].append(node)
            if node not in self.inlined:
                last_use.update((source, position[node]) for source in self.sources(node) if source.op == "read")
        for read, end in last_use.items():
            start = position[read]
            # A use inside a later loop comes round again, after all the rest of that loop.
            end = max([end, *(last + 1 for first, last in loops if start < first < end <= last)])
            changed = any(start < position[write] < end + (write.op == "product") for write in writes[read.args[0]])
            if space(read) and not changed:
                self.views.add(read)
