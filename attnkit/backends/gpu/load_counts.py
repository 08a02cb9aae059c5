"""Waits for CDNA's direct loads. The IR counts groups of copies, and the hardware counts instructions."""

from __future__ import annotations

from attnkit.backends.gpu.indices import first_copy
from attnkit.backends.gpu.placement import registers
from attnkit.backends.gpu.values import Values
from attnkit.dsl.ir import Node

LOAD_BYTES = 16
_MOST_COUNTED = 63


class LoadCounts:
    """Loads finish in order, so a group has landed once no more are unfinished than the newer groups must hold.

    Where a branch skips a group's copies, the kernel waits for every load instead, and the count stays a safe one.
    """

    def __init__(self, values: Values) -> None:
        self._values = values
        self.branches: set[Node] = set()
        """Those that may skip copies."""
        sizes, group = [], []
        for node in values.placement.order:
            if node.op == "copy_async":
                group.append(node)
            elif node.op == "copy_commit":
                sizes.append(sum(self._certain_loads(copy, node) for copy in group))
                group = []
        self._least = min(sizes, default=0)
        waits = [node.attrs["pending"] for node in values.placement.order if node.op == "copy_wait"]
        self.runs_ahead = self._least > 0 and any(waits)
        """Whether any wait leaves loads unfinished."""

    def wait(self, pending: int) -> str:
        """A statement that leaves at most this many groups unfinished."""
        loads = min(pending * self._least, _MOST_COUNTED)
        return f"__builtin_amdgcn_s_waitcnt({0x0F70 | loads % 16 | loads // 16 << 14:#06x});  // vmcnt({loads})"

    def _certain_loads(self, copy: Node, commit: Node) -> int:
        """The instructions that every plane issues for a copy, or else makes up for by waiting."""
        values, parents = self._values, self._values.placement.parent
        place = parents.get(copy)
        if place is not parents.get(commit):
            if place is None or place.op != "when" or parents.get(place) is not parents.get(commit):
                return 0
            self.branches.add(place)
        if first_copy(copy.axes, values.kernel.target.plane_size, values.kernel.planes):
            return 0
        return registers(copy) * copy.dtype.bytes // LOAD_BYTES
