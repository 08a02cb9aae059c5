"""Turns on AMD chips, where a cube has only one barrier: every other group of planes runs one barrier behind.

While one group is between `take` and `give`, the other is between `give` and `take`. Accesses are then ordered only if
two barriers lie between them, so an ordinary barrier is written twice, unless a `give` and a `take` do its work.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from attnkit.backends.gpu.code import Code
from attnkit.backends.gpu.load_counts import LoadCounts
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node

_MATRIX, _SHARED_READ = 0x008, 0x100


class Stagger:
    """Follows the turns of one kernel, in trace order."""

    def __init__(self, values: Values, loads: LoadCounts) -> None:
        self._values, self._code, self._loads = values, values.code, loads
        self._pending: int | None = None
        self.active = False
        """Whether the groups are a barrier apart."""
        self.in_turn = False

    def turn(self, node: Node) -> None:
        kind, barrier = node.attrs["kind"], self._values.dialect.barrier("role")
        order = self._values.dialect.keep_order()
        if kind in ("first_turn", "last_turn"):
            self.active = kind == "first_turn"
            later = self._values.placement.order[self._values.placement.position[node] + 1 :]
            staggered = takewhile(lambda each: each.attrs.get("kind") != "last_turn", later)
            self._pending = min((each.attrs["pending"] for each in staggered if each.op == "copy_wait"), default=None)
            self._code.line(f"if (plane / {node.attrs['planes']} % 2 == {int(self.active)}) {barrier}")
            return
        self.in_turn = kind == "take_turn"
        if self.in_turn:
            self._code.line(f"{order} {barrier} __builtin_amdgcn_s_setprio(1); {order}")
            return
        self._code.line(f"{order} __builtin_amdgcn_s_setprio(0);")
        if self._pending is not None:  # the group that leads reads these copies as soon as it passes the barrier
            self._code.line(self._loads.wait(self._pending))
        self._code.line(f"{barrier} {order}")

    def assigned(self, node: Node) -> None:
        """Keep vector work out of the next turn: the compiler would sink it to its uses there."""
        variable, placement = node.args[0], self._values.placement
        region = placement.parent.get(node)
        carried = region is not None and region.op == "loop" and variable not in region.body
        if self.active and not self.in_turn and variable.axes and variable.dtype.is_float and carried:
            storage = self._values.storage[variable]
            self._code.line(f"AK_UNROLL for (int i = 0; i < {storage.length}; i++) AK_PIN({storage.name}[i]);")

    def barrier(self, node: Node) -> None:
        """A barrier of the whole cube."""
        block = self._block(node)
        following = next((each for each in block[block.index(node) + 1 :] if _matters(each)), None)
        if following is None or following.attrs.get("kind") != "take_turn" or not self._follows_give(node):
            self._code.line(" ".join([self._values.dialect.barrier("role")] * 2))

    def _block(self, node: Node) -> list[Node]:
        parent = self._values.placement.parent.get(node)
        return parent.body if parent else self._values.kernel.body

    def _follows_give(self, node: Node) -> bool:
        """Whether, on every path to this node, nothing has used shared memory since a `give`."""
        block, parent = self._block(node), self._values.placement.parent.get(node)
        earlier = block[: block.index(node)]
        if any(map(_matters, earlier)) or parent is None:
            return _ends_with_give(earlier)
        return self._follows_give(parent) and (parent.op != "loop" or _ends_with_give(block))


def _ends_with_give(nodes: Sequence[Node]) -> bool:
    return next((node.attrs.get("kind") for node in reversed(nodes) if _matters(node)), None) == "give_turn"


def _matters(node: Node) -> bool:
    return any(
        "buffer" in each.attrs
        or each.op in ("product", "copy_commit")
        or (each.op == "hint" and "planes" in each.attrs)
        for each in ir.walk([node])
    )


def declare_interleaving(code: Code, reads: Sequence[int], ahead: int) -> None:
    """Order a product whose matrix instructions each need this many new reads of shared memory."""
    groups = [(_SHARED_READ, sum(reads[:ahead]))]
    for place in range(len(reads)):
        groups += [(_MATRIX, 1), (_SHARED_READ, sum(reads[place + ahead : place + ahead + 1]))]
    code.helper("ak_next", "#define AK_NEXT(kinds, count) __builtin_amdgcn_sched_group_barrier(kinds, count, 0)")
    statements = [f"AK_NEXT({kinds:#05x}, {count});" for kinds, count in groups if count]
    for start in range(0, len(statements), 6):
        code.line(" ".join(statements[start : start + 6]))
