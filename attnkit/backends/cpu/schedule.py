"""Fuses the nodes of a block into as few loop nests as their dependencies allow.

Effects are placed in trace order, and each pulls in the values that it needs, so that a value is computed in the
loop that first uses it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import attrs

from attnkit.backends.cpu.patterns import ACCESSES, space
from attnkit.backends.cpu.plan import Plan
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis

_ALONE = frozenset({"loop", "when", "product", "scan", "variable", "padding"})
_WRITABLE_TENSORS = "writable tensors"
"""They may overlap, so they count as one memory."""


@attrs.define(eq=False)
class Step:
    """Nodes that share one loop nest over `space`, or, where that is None, one node that writes its own loops."""

    space: frozenset[Axis] | None
    nodes: list[Node] = attrs.Factory(list)


def schedule(block: Sequence[Node], plan: Plan) -> list[Step]:
    """The steps of a block, in order. The bodies of its loops and branches are scheduled separately."""
    scheduler = _Scheduler(block, plan)
    for node in block:
        if node.op not in ir.VALUES and node not in plan.inlined:
            scheduler.place(node, early=False)
    return scheduler.steps


def reduced_axes(nodes: Sequence[Node]) -> set[Axis]:
    """The axes whose registers these nodes fold. A nest can have one, which is its innermost loop."""
    return {node.attrs["axis"] for node in nodes if node.op == "reduce" and node.attrs["axis"].registers > 1}


def _updates_in_place(load: Node, store: Node) -> bool:
    """Whether each register is stored just where it was loaded from, and no two in one place."""
    if (load.op, store.op) != ("load", "store"):
        return False
    first, second = load.attrs["place"], store.attrs["place"]
    tiles = [index for index, _ in first.terms if index.axes]
    return (
        (first.memory, first.terms) == (second.memory, second.terms)
        and all(index.op == "iota" for index in tiles)
        and Counter(index.axes[0] for index in tiles) == Counter(store.axes)
    )


class _Scheduler:
    def __init__(self, block: Sequence[Node], plan: Plan) -> None:
        self.steps: list[Step] = []
        self._plan = plan
        nodes = [node for node in block if node not in plan.inlined and node not in plan.views]
        self._position = {node: index for index, node in enumerate(nodes)}
        self._spaces = {node: self._space(node) for node in nodes}
        self._step_of: dict[Node, Step] = {}
        self._needs: dict[Node, dict[Node, bool]] = {}
        """What must come before each node, and whether it may do so within the same turn of the same loop."""
        self._find_dependencies(nodes)

    def place(self, node: Node, *, early: bool) -> None:
        """Place a node and all that it needs. An early one goes as soon as it can, out of the way of larger nests."""
        own = self._spaces[node]
        while node not in self._step_of:
            group, blockers = self._group(node)
            if not blockers:
                self._insert(group, own, early)
            for blocker in blockers:
                other = self._spaces[blocker]
                self.place(blocker, early=early or (own is not None and other is not None and other < own))

    def _group(self, root: Node) -> tuple[list[Node], list[Node]]:
        """The unplaced nodes that can share the root's loop, and those that must be placed before it."""
        group, blockers, pending = {root}, set(), [root]
        while pending:
            for need, fuses in self._needs[pending.pop()].items():
                if need in self._step_of:
                    continue
                if not fuses:
                    blockers.add(need)
                elif need not in group:
                    group.add(need)
                    pending.append(need)
        return list(group), sorted(blockers, key=self._position.__getitem__)

    def _insert(self, group: list[Node], own: frozenset[Axis] | None, early: bool) -> None:
        needs = [(self._step_of[n], fuses) for x in group for n, fuses in self._needs[x].items() if n in self._step_of]
        last = max((self.steps.index(step) for step, _ in needs), default=-1)
        fusing = last >= 0 and all(fuses for step, fuses in needs if step is self.steps[last])
        if fusing and len(reduced_axes([*self.steps[last].nodes, *group])) <= 1:
            step = self.steps[last]
        else:
            step = Step(own)
            self.steps.insert(last + 1 if early else len(self.steps), step)
        step.nodes = sorted([*step.nodes, *group], key=self._position.__getitem__)
        self._step_of.update(dict.fromkeys(group, step))

    def _space(self, node: Node) -> frozenset[Axis] | None:
        if node.op in _ALONE or node in self._plan.transposed:
            return None
        return space(node.args[0] if node.op in ("reduce", "any") else node)

    def _find_dependencies(self, nodes: Sequence[Node]) -> None:
        writer: dict[object, Node] = {}
        readers: dict[object, list[Node]] = defaultdict(list)
        fences: list[Node] = []
        for place, node in enumerate(nodes):
            operands, reads, writes = self._touched(node)
            operands.update(fences)
            if node.op == "padding":  # it shortens the loops that follow, so nothing may cross it
                operands.update(nodes[:place])
                fences.append(node)
            needs = self._needs[node] = {each: self._fuses(each, node) for each in operands if each in self._position}
            for memory in reads | writes:
                earlier = [
                    *([writer[memory]] if memory in writer else []),
                    *(readers.pop(memory, []) if memory in writes else []),
                ]
                for each in earlier:
                    # A variable is touched element by element; most accesses may reach any element.
                    aligned = isinstance(memory, Node) or _updates_in_place(each, node)
                    needs[each] = needs.get(each, True) and aligned and self._fuses(each, node)
                if memory in writes:
                    writer[memory] = node
                else:
                    readers[memory].append(node)

    def _fuses(self, earlier: Node, later: Node) -> bool:
        same = self._spaces[earlier] is not None and self._spaces[earlier] == self._spaces[later]
        # An atomic addition holds a lock throughout its nest.
        return same and earlier.op not in ("reduce", "any", "atomic_add") and later.op != "atomic_add"

    def _touched(self, root: Node) -> tuple[set[Node], set[object], set[object]]:
        """The values that a node and its body use, and the variables and memories that they read and write."""
        operands: set[Node] = set()
        reads: set[object] = set()
        writes: set[object] = set()
        for node in ir.walk([root]):
            sources = set(self._plan.sources(node))
            operands |= sources
            for each in (node, *(x for x in sources if x in self._plan.inlined or x in self._plan.views)):
                if each.op in ("read", "assign", "product"):
                    operands.add(each.args[0])
                    (reads if each.op == "read" else writes).add(each.args[0])
                elif each.op in ACCESSES:
                    memory = each.attrs["place"].memory
                    if isinstance(memory, ir.Buffer) or memory.writable:
                        touched = memory if isinstance(memory, ir.Buffer) else _WRITABLE_TENSORS
                        (reads if each.op == "load" else writes).add(touched)
        return operands - {root}, reads, writes
