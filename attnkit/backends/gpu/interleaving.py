"""Deals a loop's other statements out between its matrix instructions, on CDNA.

A wave that has its SIMD to itself has nothing else to cover its waits. AMD's compiler interleaves only while it has
registers to spare, and otherwise keeps the order of the source. So the source is put in a good order, and fenced.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from attnkit.backends.gpu.reordering import Reordering, Statement
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import DType, Feature

_LEAD = {"product": 8, "shared_load": 8, "shared_store": 3}
"""The matrix instructions that cover an access to shared memory."""
_FENCED = 2
"""The matrix instructions between two fences."""
_ADDRESS, _DIVISION = 14, 6
"""The scalar instructions that find a tile's base, and a quotient."""
_PURE = ir.ELEMENTWISE | ir.LEAVES | {"variable", "read", "assign", "reduce", "scan", "any", "when"}
_PURE |= {"expand", "line_sums", "opaque", "loop"}
_GLOBAL = frozenset({"load", "store", "atomic_add", "copy_async"})
_WRITING_SHARED = frozenset({"shared_store", "copy_async", "bins_add", "bins_take"})
_DIVISIBLE = ir.ELEMENTWISE | _GLOBAL | _WRITING_SHARED | {"expand", "line_sums"}
_UNROLLED = re.compile(r" *AK_UNROLL for \(int (\w) = 0; \1 < (\d+); \1\+\+\)")

Effects = tuple[set[Hashable], set[Hashable]]
"""What is read and what is written: values, variables, buffers, and the words "memory" and "barrier"."""


def applies(values: Values, loop: Node | None) -> bool:
    """Whether a loop asks for it, on a chip whose matrix instructions run beside others."""
    beside = any(each.family == "mfma" for each in values.kernel.target.instructions)
    return beside and loop is not None and any(node.attrs.get("kind") == "interleave" for node in loop.body)


class Interleaving:
    """Writes one loop's body."""

    def __init__(self, values: Values, loop: Node) -> None:
        assert values.kernel.target.costs
        self._values, self._loop, self._costs = values, loop, values.kernel.target.costs
        self._order, self._inverses = Reordering(), dict(values.inverses)
        self._silent: set[Node] = set()
        """Nodes with no lines, whose work is done where they are used."""
        self._unfetched: dict[Node, Node] = {}
        """Results that nothing has used yet, and their products."""

    def prepare(self) -> None:
        """What goes before the loop."""
        values, body = self._values, self._loop.body
        self._pin_sums()
        for divisor in dict.fromkeys(n.args[1] for n in body if n.op in ("floordiv", "mod") and not n.axes):
            if divisor.op != "const" and divisor.dtype is DType.int32 and divisor not in (self._loop, *body):
                name, text = values.code.fresh("inverse"), values.element(divisor, {})
                values.code.line(f"const u32 {name} = ~0u / ({text} + !{text});")
                values.inverses[divisor] = name

    def write(self, in_order: Callable[[Sequence[Node]], None]) -> None:
        """Take back the lines that `in_order` writes for each node, and write them in their new order."""
        values, lines = self._values, self._values.code.lines
        start = len(lines)
        for node in self._loop.body:
            in_order([node])
            self._add(node, [line for line in lines[start:] if not line.lstrip().startswith("//")])
            del lines[start:]
        for statement in self._order.ordered():
            if statement.shadow is not None and (statement.place or 0) % _FENCED == 0:
                values.code.line(values.dialect.keep_order())
            lines += statement.lines
        self._pin_sums()
        values.inverses = self._inverses

    def _add(self, node: Node, lines: Sequence[str]) -> None:
        if not lines or node.op == "hint":
            self._silent.add(node)
        elif node.op == "product" and node.attrs["product"].instruction:
            self._add_product(node, lines)
        else:
            parts = [list(lines)] if node.body else list(_divided(lines))
            self._add_parts(node, parts if node.op in _DIVISIBLE else [_joined(parts)])

    def _add_parts(self, node: Node, parts: Sequence[Sequence[str]]) -> None:
        """The compiler fetches a product's result from where it was last pinned, so pins go with its first use."""
        reads, writes = self._effects(node)
        statements = [Statement(part, self._cost(node, part[-1]), _LEAD.get(node.op, 0)) for part in parts]
        working = [each for each in statements if each.cost] or statements
        for result in [each for each in self._unfetched if each in reads]:
            pins, indent = self._pins(self._unfetched.pop(result)), " " * _indent(parts[0][0])
            for number, (line, count) in enumerate(pins):
                first = working[number * len(working) // len(pins)]
                first.lines, first.cost = [indent + line, *first.lines], first.cost + count
        for statement in statements:
            self._order.add(statement, reads, writes)

    def _add_product(self, node: Node, lines: Sequence[str]) -> None:
        result, spec, costs = node.args[0], node.attrs["product"], self._costs
        shared, held = set[Hashable](), set[Hashable]()
        for arg, buffer in zip(node.args[1:], spec.buffers, strict=True):
            (shared if buffer else held).update(self._sources(arg), [buffer, "barrier"] if buffer else [])
        shadow = (costs.matrix[spec.instruction.name] - costs.matrix_issue) / costs.issue
        read, indent = None, " " * _indent(lines[0])
        for earlier in [] if spec.accumulate else list(self._unfetched):  # there is room for one such result at a time
            pins = [indent + line for line, _ in self._pins(self._unfetched.pop(earlier), "v")]
            self._order.add(Statement(pins), [], [earlier, "matrix"])
        for part in _statements(lines):
            if _UNROLLED.match(part[0]):  # it clears the result
                self._order.add(Statement(_joined(_divided(part))), [], [result])
            elif f"(&{self._values.storage[result].name}[" in part[0]:
                instruction = self._order.add(Statement(part, shadow=shadow), held, [result, "matrix"])
                if read:
                    read.followers.add(instruction)
            else:
                read = self._order.add(Statement(part, int("{ const" in part[0]), _LEAD["product"]), shared, [node])
        if not spec.accumulate:
            self._unfetched[result] = node

    def _pins(self, product: Node, file: str = "a") -> list[tuple[str, int]]:
        """Statements that each have so much of a result in a file of registers, where a wave is alone and has two."""
        kernel, spec, storage = self._values.kernel, product.attrs["product"], self._values.storage[product.args[0]]
        alone = kernel.planes * kernel.resident_cubes <= self._costs.simds
        if not alone or not spec.instruction or storage.stride(spec.m) != 1:
            return []
        run = Axis("", spec.instruction.c_m).registers
        return [
            (f"AK_PIN_RUN({file}, {storage.name}[{first}], {run});", run) for first in range(0, storage.length, run)
        ]

    def _pin_sums(self) -> None:
        """Otherwise the compiler copies what the loop accumulates in and out of its file at each step."""
        for node in self._loop.body:
            if node.op == "product" and node.args[0] not in self._loop.body:
                for line, _ in self._pins(node):
                    self._values.code.line(line)

    def _sources(self, node: Node) -> set[Hashable]:
        """What is read where a node is used."""
        placement = self._values.placement
        in_place = node in placement.inlined or node in placement.aliases or node in self._silent
        return self._effects(node)[0] if in_place else {node}

    def _effects(self, whole: Node) -> Effects:
        """Accesses to memory keep their order, but for reads of LDS. Any other operation counts as a barrier."""
        reads, writes = set[Hashable](), set[Hashable]()
        for node in ir.walk([whole]):
            reads.update(*map(self._sources, node.args))
            writes.add(node.args[0] if node.op in ("assign", "product") else node)
            if node.op in _GLOBAL or node.op in _WRITING_SHARED or node.op == "shared_load":
                reads.add("barrier")
                writes.update(["memory"] if node.op != "shared_load" else [])
                if "buffer" in node.attrs:
                    (writes if node.op in _WRITING_SHARED else reads).add(node.attrs["buffer"])
            elif node.op not in _PURE:
                writes.add("barrier")
        return reads, writes

    def _cost(self, node: Node, line: str) -> float:
        if node.op not in _DIVISIBLE or ("=" not in line and "(" not in line):  # the latter is a declaration
            return 0
        if node.op in ir.ELEMENTWISE:
            return self._element_cost(node) * (2 if node.dtype.bytes == 2 else 1)
        return _ADDRESS if "auto*" in line else 1

    def _element_cost(self, node: Node) -> float:
        values, costs = self._values, self._costs
        slow = next(cycles for names, cycles in costs.slow_vector.items() if re.match(names, "v_exp_")) / costs.issue
        own = {"identity": 0, "floordiv": _DIVISION, "exp2": slow, "div": slow}.get(node.op, 1)
        if node.dtype.bytes == 2:
            own = (
                0.5 if node.dtype is DType.float16 or Feature.PACKED_BFLOAT16 in values.kernel.target.features else 1.5
            )
        inlined = (arg for arg in node.args if arg in values.placement.inlined and arg.op in ir.ELEMENTWISE)
        return own + sum(map(self._element_cost, inlined))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _joined(parts: Iterable[Sequence[str]]) -> list[str]:
    return [line for part in parts for line in part]


def _statements(lines: Sequence[str]) -> list[list[str]]:
    """The lines of each outermost statement."""
    found: list[list[str]] = []
    for line in lines:
        if _indent(line) == _indent(lines[0]) and line.strip() != "}":
            found.append([])
        found[-1].append(line)
    return found


def _divided(lines: Sequence[str]) -> Iterator[list[str]]:
    """The same, with plain blocks opened, and each turn of an unrolled loop as a statement of its own.

    No loop may be left: the compiler sinks values past one to their uses, before it unrolls it.
    """
    for first, *rest in _statements(lines):
        inner = [line[2:] for line in rest if _indent(line) > _indent(first)]
        if first.strip() == "{":
            yield from _divided(inner)
        elif loop := _UNROLLED.match(first):
            parts = list(_divided(inner))
            bodies = parts if len(_statements(inner)) == 1 else [_joined(parts)]
            for turn in range(int(loop[2])):
                for body in bodies:
                    text = " ".join(map(str.strip, body))
                    yield [f"{' ' * _indent(first)}{{ const int {loop[1]} = {turn}; {text} }}"]
        else:
            yield [first, *rest]
