"""Records nodes as Python runs, sharing common subexpressions."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from attnkit._context import setting
from attnkit._errors import TraceError
from attnkit.dsl import ir
from attnkit.dsl.bounds import bounds
from attnkit.dsl.ir import Node, Origin
from attnkit.layout import Axis
from attnkit.targets import DType

_HERE = os.path.dirname(__file__) + os.sep
_PLUMBING = (_HERE, contextlib.__file__)
_RELAYS = ("torch.", "attnkit.ops.captures.", "attnkit.traits.row")
_active: contextvars.ContextVar[Builder | None] = contextvars.ContextVar("attnkit_builder", default=None)


def origin() -> Origin:
    """The innermost Python line outside the tile language and torch."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PLUMBING) or frame.f_globals.get("__name__", "").startswith(_RELAYS)
    ):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)


def fail(message: str, at: Origin | None = None) -> TraceError:
    """An error that points at the line being traced."""
    at = at or origin()
    return TraceError(f"{at.file}:{at.line}, in {at.function}: {message}")


class Builder:
    """The kernel being traced, and the place where the next node goes."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.planes = kernel.planes
        self.blocks = [kernel.body]
        self.in_flight: list[Node] = []
        """Asynchronous products not yet waited for, oldest first."""
        self.marks: dict[Any, int] = {}
        """Numbers that tell apart the identities with which `composite` and `watch` mark values."""
        self.rules: dict[Node, Any] = {}
        """The `composite.Rule` of each marked node that has one."""
        self.narrowing: Any = None
        """The `narrowing.Narrowing` that builds integer nodes, while a hook is being traced."""
        self.hoistable: list[tuple[Any, list[Node], str]] = []
        """The nodes of each tracing of a score, with their `terms.Terms` and their `hoisting.Timing`."""
        self.positions: dict[Node, Node] = {}
        """For each index of a hook's tensor, what the hook wrote, before it was wrapped round and kept in range."""
        self.postpones = True
        """Whether `postponed` may list requirements. If not, each is checked where it is traced."""
        self._known: list[dict[Any, Node]] = [{}]
        self._visible: set[Node] = set()
        self._aside = False

    def emit(
        self,
        op: str,
        args: Sequence[Node] = (),
        dtype: DType = DType.bool,
        axes: tuple[Axis, ...] = (),
        **attrs: Any,
    ) -> Node:
        """Append a node, or find the equal one that is already in scope."""
        args = tuple(args)
        for arg in args:
            if arg not in self._visible and not self._aside:
                raise fail(
                    f"this uses a value traced at line {arg.origin.line} of {arg.origin.function}, inside a loop, "
                    "branch or kernel that has ended. Carry it out in a dsl.Variable."
                )
        key = None
        if op in ir.ELEMENTWISE or op in ir.LEAVES or op == "check" or (op == "load" and not attrs["tensor"].writable):
            key = (op, args, dtype, axes, repr(attrs["value"]) if op == "const" else tuple(attrs.values()))
            for known in reversed(self._known):
                if key in known:
                    return known[key]
        node = Node(op, args, attrs, dtype, axes, origin(), [])
        node.low, node.high = bounds(node)
        if op in ir.ELEMENTWISE or op in ("reduce", "scan"):
            node.loose = dtype.is_float and any(arg.loose for arg in args)
        node.static = op in ("const", "iota") or (op in ir.ELEMENTWISE and all(arg.static for arg in args))
        # Leaves cost nothing and belong to no branch.
        depth = 0 if op in ir.LEAVES else -1
        if depth == 0:
            self.blocks[0].insert(0, node)
        else:
            self.blocks[-1].append(node)
        self._visible.add(node)
        if key is not None:
            self._known[depth][key] = node
        return node

    @property
    def in_scope(self) -> frozenset[Node]:
        """The nodes that can be used here."""
        return frozenset(self._visible)

    def sees(self, node: Node) -> bool:
        """Whether a node is still in scope."""
        return node in self._visible

    @contextlib.contextmanager
    def aside(self, block: list[Node], known: dict[Any, Node]) -> Iterator[None]:
        """Trace into some other list, sharing only the `known` nodes. The caller answers for what is in scope there."""
        before = self.blocks, self._known, self._aside
        self.blocks, self._known, self._aside = [self.kernel.body, block], [known, known], True
        yield
        self.blocks, self._known, self._aside = before

    @contextlib.contextmanager
    def inside(self, node: Node) -> Iterator[None]:
        """Trace into the body of a loop, branch or role."""
        self.blocks.append(node.body)
        self._known.append({})
        before = list(self.in_flight)
        yield
        if self.in_flight != before:
            raise fail("a matrix product must be waited for in the loop or branch that starts it.", node.origin)
        self._known.pop()
        self._visible.difference_update(self.blocks.pop())
        self._visible.discard(node)


def current() -> Builder:
    """The builder of the kernel being traced."""
    builder = _active.get()
    if builder is None:
        raise fail("the tile language works only while a kernel is being traced.")
    return builder


@contextlib.contextmanager
def building(kernel: ir.Kernel) -> Iterator[Builder]:
    """Send traced operations to this kernel."""
    with setting(_active, Builder(kernel)):
        yield current()


def resuming(builder: Builder) -> contextlib.AbstractContextManager[object]:
    """Send them to a builder that outlives the block."""
    return setting(_active, builder)
