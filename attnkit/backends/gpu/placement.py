"""Decides which values get an array of their own, and which are written into the expression that uses them."""

from __future__ import annotations

import math
from collections import defaultdict

from attnkit.dsl import ir
from attnkit.dsl.ir import Node

_TAKES_EXPRESSIONS = ir.ELEMENTWISE | {"assign", "reduce", "any", "check", "load", "store", "shared_store"}
_TAKES_EXPRESSIONS |= {"atomic_add", "prefetch", "copy_async", "shared_gather", "line_sums", "bins_add", "bins_take"}
_ORDERING = frozenset({"product", "product_wait", "barrier", "hint", "signal_wait", "loop", "when", "role"})


def registers(node: Node) -> int:
    """The elements that one unit holds."""
    return math.prod(axis.registers for axis in node.axes)


def is_digits(node: Node) -> bool:
    """Whether it is a coordinate, or some of its bits, and so a register's part plus a unit's."""
    if node.op not in ("floordiv", "mod") or node.args[0].op != "iota" or node.args[1].op != "const":
        return node.op == "iota"
    size, run = node.axes[0].size, node.args[1].attrs["value"]
    return run > 0 and size % run == 0 and size & size - 1 == 0


class Placement:
    """Uses, inlining and aliasing for one kernel."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.order = list(ir.walk(kernel.body))
        self.position = {node: index for index, node in enumerate(self.order)}
        self.parent = {child: node for node in self.order for child in node.body}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.affine: set[Node] = set()
        """Sums and differences of coordinates and scalars. They are written out at every use."""
        for node in self.order:
            for arg in node.args:
                self.users[arg].append(node)
            linear = node.op in ("add", "sub", "neg", "identity") and node.dtype.is_integer and bool(node.axes)
            if is_digits(node) or (linear and all(arg in self.affine or not arg.axes for arg in node.args)):
                self.affine.add(node)
        self.inlined = {node for node in self.order if self._inlines(node)}
        self.aliases = {node for node in self.order if node.op == "read" and node.axes and self._unchanged(node)}
        """Reads that can name the variable itself, because nothing writes it before their last use."""

    def _inlines(self, node: Node) -> bool:
        if node.op in ir.LEAVES:
            return True
        if node.op not in ir.ELEMENTWISE or any(
            user.op not in _TAKES_EXPRESSIONS for user in self.users[node] if node.axes
        ):
            return False
        if node in self.affine or node.static:
            return True
        if len(self.users[node]) != 1:
            return False
        user = self.users[node][0]
        over = user.args[0] if user.op in ("reduce", "any", "line_sums") else user
        if self.parent.get(user) is not self.parent.get(node) or registers(over) != registers(node):
            return False
        between = self.order[self.position[node] + 1 : self.position[user]]
        return bool(node.axes or user.op in ir.ELEMENTWISE) and not any(each.op in _ORDERING for each in between)

    def last_use(self, node: Node) -> int:
        """The last position at which the node's storage is read; a use in an inner loop lasts to that loop's end."""
        last = self.position[node]
        for user in self.users[node]:
            reach = self.last_use(user) if user in self.inlined else self.position[user]
            region = self.parent.get(user)
            while region is not None and self.position[region] > self.position[node]:
                if region.op == "loop":
                    reach = max(reach, self.position[region] + 1 + sum(1 for _ in ir.walk(region.body)))
                region = self.parent.get(region)
            last = max(last, reach)
        return last

    def _unchanged(self, read: Node) -> bool:
        start, end = self.position[read], self.last_use(read)
        for user in self.users[read.args[0]]:
            at = self.position[user]
            if (user.op == "assign" and start < at < end) or (user.op == "product" and start < at <= end):
                return False
        return True

    def computed_under(self, wait: Node) -> list[Node]:
        """Float tiles and loads that were traced while products ran, and are used after this wait for them."""
        found = []
        for node in reversed(self.order[: self.position[wait]]):
            if node.op in ("product", "product_wait"):
                break
            stored = node.op in ir.ELEMENTWISE and node not in self.inlined and node.axes and node.dtype.is_float
            wanted = stored or (node.op == "load" and node.dtype.bytes == 4)
            if wanted and self.parent.get(node) is self.parent.get(wait) and self.last_use(node) > self.position[wait]:
                found.append(node)
        return found
