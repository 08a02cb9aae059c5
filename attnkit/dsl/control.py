"""Run-time control: variables, loops, branches, roles and barriers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.eager import replaceable
from attnkit.dsl.functions import Value
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis
from attnkit.targets import DType, Feature


class Variable:
    """A mutable tile: the only way to carry a value round a loop or out of a branch."""

    @replaceable
    def __new__(cls, name: str, dtype: DType, *axes: Axis) -> Variable:
        return super().__new__(cls)

    def __init__(self, name: str, dtype: DType, *axes: Axis) -> None:
        """Declare it; its contents are undefined until it is set."""
        elementwise.check_disjoint(axes)
        self.dtype, self.axes = dtype, axes
        self._node = current().emit("variable", (), dtype, axes, name=name)

    @classmethod
    @replaceable
    def of(cls, name: str, value: Value) -> Variable:
        """A variable that starts with this value, and has its type and axes."""
        node = node_of(value)
        variable = cls(name, node.dtype, *node.axes)
        variable.set(value)
        return variable

    def seldom_used(self) -> Variable:
        """The same variable, which may now lie in memory to spare registers."""
        self._node.attrs["seldom"] = True
        return self

    def get(self) -> Tile:
        """The present contents."""
        self._require_settled()
        node = current().emit("read", [self._node], self.dtype, self.axes)
        node.loose = self.dtype.is_float
        return Tile(node)

    def set(self, value: Value) -> None:
        """Replace the contents, converting and broadcasting."""
        self._require_settled()
        node = node_of(value, self.dtype)
        if elementwise.join_axes([self.axes, node.axes]) != self.axes:
            raise fail(f"{Tile(node)!r} does not fit a variable over {[axis.name for axis in self.axes]}.")
        current().emit("assign", [self._node, node], self.dtype, self.axes)

    def _require_settled(self) -> None:
        if any(product.args[0] is self._node for product in current().in_flight):
            raise fail("a matrix product is still writing this variable. Wait for it first.")


class Prologue:
    """A place before a loop, to which its body can add what it turns out to need: variables, and their first values."""

    def __init__(self) -> None:
        self._body = current().emit("when", [node_of(True)], rare=False).body

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Trace the block there. It must use no value from elsewhere."""
        return current().aside(self._body, {})


@contextlib.contextmanager
def discarded() -> Iterator[list[ir.Node]]:
    """Trace the block only to look at it. Its nodes go to a list, and later code shares none of them."""
    traced: list[ir.Node] = []
    with current().aside(traced, {}):
        yield traced


def opaque(value: Value) -> Tile:
    """The same int32 scalar. What follows from it is computed here, and not kept in registers from earlier."""
    node = _scalar(value, DType.int32, "an opaque value")
    return Tile(node if current().kernel.target.vendor == "cpu" else current().emit("opaque", [node], node.dtype))


def _scalar(value: Value, dtype: DType, what: str) -> ir.Node:
    node = node_of(value, dtype)
    if node.axes:
        raise fail(f"{what} must be a scalar; got {Tile(node)!r}. Use where, or any_in_plane.")
    return node


def loop(start: Value, stop: Value | None = None, step: int = 1) -> Iterator[Tile]:
    """A run-time `range`: `for i in dsl.loop(n)` traces its body once. Do not break out of it."""
    if step < 1:
        raise fail(f"a loop's step must be positive; got {step}.")
    limits = (0, start) if stop is None else (start, stop)
    builder = current()
    node = builder.emit("loop", [_scalar(x, DType.int32, "a loop's limit") for x in limits], DType.int32, step=step)
    with builder.inside(node):
        yield Tile(node)


@replaceable
@contextlib.contextmanager
def when(condition: Value, *, rare: bool = False) -> Iterator[None]:
    """Run the block only if a scalar holds. `rare` moves it out of the way of the usual path."""
    builder = current()
    with builder.inside(builder.emit("when", [_scalar(condition, DType.bool, "a branch's condition")], rare=rare)):
        yield


@contextlib.contextmanager
def role(first: int, planes: int, *, registers: int | None = None) -> Iterator[None]:
    """Give the block to `planes` planes, which number themselves from 0 and may ask for `registers` each.

    Roles run at the same time, and are the last thing in a kernel.
    """
    builder = current()
    if Feature.ROLES not in builder.kernel.target.features or len(builder.blocks) > 1:
        raise fail("roles need a target that has them, and must stand at the top level of the kernel.")
    builder.planes = planes
    with builder.inside(builder.emit("role", first=first, planes=planes, registers=registers)):
        yield
    builder.planes = builder.kernel.planes


def plane_count() -> int:
    """The number of planes that run the code being traced."""
    return current().planes


def resident_cubes() -> int:
    """How many of this kernel's cubes are to share a processor."""
    return current().kernel.resident_cubes


def since_last(op: str, **attrs: object) -> list[ir.Node] | None:
    """What this block has done since its last such operation, or None if it has had none."""
    block = current().blocks[-1]
    for index in reversed(range(len(block))):
        if block[index].op == op and block[index].attrs == attrs:
            return list(ir.walk(block[index + 1 :]))
    return None


def barrier(*, plane_only: bool = False, of_global: bool = False) -> None:
    """Order shared-memory accesses among all units of the role, or of each plane. A redundant one is dropped.

    A plane's barrier also orders its accesses to global memory, and is always kept if it is there for those.
    """
    scope = "plane" if plane_only else "role"
    recent = None if of_global else since_last("barrier", scope=scope)
    if recent is None or any("buffer" in n.attrs or n.op in ("product", "product_wait", "copy_wait") for n in recent):
        current().emit("barrier", scope=scope)


def keep_order() -> None:
    """Ask the vendor's compiler not to move instructions across this point."""
    current().emit("hint", kind="keep_order")


def read_ahead(reads: int) -> None:
    """Have the kernel's matrix products keep this many reads of shared memory in flight, in a fixed order.

    It is for a plane that has its matrix unit to itself, so that no other fills its waits. Each read takes registers.
    """
    current().emit("hint", kind="read_ahead", reads=reads)


def interleave() -> None:
    """Have CDNA's printer deal the other work of the enclosing loop out between its matrix instructions."""
    current().emit("hint", kind="interleave")


def by_strips(axis: Axis) -> None:
    """On NVIDIA's chips, take what follows a few registers of this axis at a time, until a product or a wait."""
    if current().kernel.target.vendor == "nvidia":
        current().emit("hint", kind="strips", axis=axis)


def padded(axis: Axis, count: Tile) -> None:
    """Say that, for the rest of this block, an axis is padding past its first `count` coordinates.

    Nothing there may be stored, or count in a reduction or a product. The CPU then skips it.
    """
    if current().kernel.target.vendor == "cpu":
        current().emit("hint", [node_of(count)], kind="padding", axis=axis)


class Turns:
    """Makes groups of planes take turns, so that one multiplies while the others do vector work."""

    def __init__(self, planes: int) -> None:
        """Divide the role into groups of `planes`, and give the first group the turn."""
        self._planes = planes
        current().emit("hint", kind="first_turn", planes=planes)

    def take(self) -> None:
        """Wait for this group's turn."""
        current().emit("hint", kind="take_turn", planes=self._planes)

    def give(self) -> None:
        """Pass the turn on."""
        current().emit("hint", kind="give_turn", planes=self._planes)

    def close(self) -> None:
        """Absorb the last turn, before the role ends."""
        current().emit("hint", kind="last_turn", planes=self._planes)
