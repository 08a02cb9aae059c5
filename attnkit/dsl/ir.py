"""The tile IR that tracing produces and every back end consumes. Private to attnkit.

A kernel is a list of nodes in trace order; a node is both an operation and its result. A value is a tile over
`axes` (none for a scalar), and operands broadcast by axis name. Operands of one arithmetic node have one dtype,
which is bool, int32, uint32, int64, float32 or float64: narrower types are only cast, moved and multiplied.

| op | args | attrs | meaning |
|---|---|---|---|
| const | | value | |
| scalar | | name | a number given at launch |
| size | | tensor, dim | int32 |
| processors | | | compute units (CPU threads) of the device |
| cube_index, cube_count | | | |
| iota | | | the coordinate along its one axis |
| `ELEMENTWISE` | operands | | see below |
| reduce | x | kind, axis | sum, max or min; the result's axis of that name keeps the digits not reduced, if any |
| scan | x | axis, reverse | exclusive running sum, in coordinate order |
| expand | x | lines | each element takes the value of its column or diagonal; see `Lines` |
| line_sums | x | lines | the reverse: the sum of each, within each plane |
| opaque | x | | the same scalar, of which the vendor's compiler must assume nothing |
| any | x | | scalar: whether x holds anywhere in the plane (the interpreter looks at the whole cube) |
| load | `Access` | tensor | zero where a mask is false, and nothing is read there |
| store, atomic_add | `Access`, value | tensor; via, dims | where all masks hold; copies of an element count once |
| prefetch | `Access` | tensor | affects speed alone |
| variable | | | declares a mutable tile, with no defined contents |
| read | variable | | its contents at this point |
| assign | variable, value | | the value broadcasts |
| loop | start, stop | step; dealt | runs `body`; the node is the int32 index; planes divide one that is `dealt` |
| loop | start, stop, cubes, shared | tensor | the same, over the numbers that `Queue.draw` gives |
| when | condition | | runs `body`; the scalar condition is the same throughout a plane |
| role | | first, planes, registers | these planes, renumbered from 0, run `body` while the others run their roles |
| shared_load | slot | buffer | axes match the buffer's in name and size |
| shared_gather | slot, coordinates | buffer | a static coordinate along each axis; axes match the buffer's in name |
| shared_store | slot, value | buffer | |
| bins_add | index, value | buffer | atomically, at offsets in the buffer |
| bins_take | index, condition | buffer | reads there and leaves zeros, where the condition holds; zero elsewhere |
| copy_async | `Access`, slot | tensor, buffer | load and shared_store in one, landing by a `copy_wait` |
| copy_commit | | | closes a group of asynchronous copies |
| copy_wait | | pending | until at most `pending` of this unit's groups are unfinished |
| bulk_load | starts, piece, slot | tensor, buffer, dims, signal, pieces | see `Shared.bulk_load` |
| arrive | slot | signal | one arrival from each plane of the role |
| arrive_copies | slot | signal | one arrival from each unit of the role, when its copies have landed |
| signal_wait | slot, parity | signal | until the phase of this parity has completed |
| count_up, count_wait, count_test | index, arrivals | tensor | see `Counters` |
| barrier | | scope | "role" (the cube, outside roles) or "plane" |
| product | variable, a, b | `Product` | see `Product` |
| product_wait | variables | pending | until at most `pending` asynchronous products are unfinished |
| hint | | kind, ... | affects speed alone, and may be ignored |
| check | condition | message | raises InvalidInput where false; a GPU runs on, and tells the host |
| failed | | | scalar: whether a check has failed in this plane since the last `failed`; GPUs only |

`floordiv` and `mod` round as Python's do, and give an unspecified value, not a trap, for a zero divisor. `max` and
`min` may return either operand when one is NaN. `shr` is arithmetic on signed types. `cast` rounds floats to
nearest even, truncates them to integers, and tests against zero for bool; past an 8-bit float's range it gives the
largest value or NaN, as the chip does. `identity` broadcasts or reorders axes; `detach` does nothing.
Integers wrap. A back end must not fuse or reassociate arithmetic, but may compute `div`, `tanh`
and the like to a few units in the last place on nodes that are `loose`, or have the attribute `approximate`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from attnkit.layout import Axis, MemoryLayout
from attnkit.targets import DType, MatrixInstruction, Target

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
FLOAT_FUNCTIONS = frozenset({"exp2", "log2", "sqrt", "rsqrt", "tanh", "sin", "cos", "erf", "floor", "round"})
FLOAT8 = frozenset(dtype.name for dtype in DType if dtype.float8)
"""Each widens int8 codes to float32, on targets that have an instruction for it. A zero may lose its sign."""
ELEMENTWISE = (
    COMPARISONS
    | FLOAT8
    | FLOAT_FUNCTIONS
    | {"add", "sub", "mul", "div", "fma", "floordiv", "mod", "min", "max", "neg", "abs"}
    | {"and", "or", "xor", "not", "shl", "shr", "select", "cast", "bitcast", "identity", "detach"}
)
LEAVES = frozenset({"const", "scalar", "size", "processors", "cube_index", "cube_count", "iota"})
VALUES = ELEMENTWISE | LEAVES | {"reduce", "scan", "any", "load", "read", "shared_load", "shared_gather"}
VALUES |= {"expand", "line_sums", "opaque"}
"""The operations that have no effect but their result."""


class Origin(NamedTuple):
    """The Python line that traced a node."""

    file: str
    line: int
    function: str


@attrs.define(eq=False, repr=False)
class Node:
    """One operation, and its result if it has one."""

    op: str
    args: tuple[Node, ...]
    attrs: dict[str, Any]
    dtype: DType
    axes: tuple[Axis, ...]
    origin: Origin
    body: list[Node]
    low: float = -math.inf
    high: float = math.inf
    """With `low`, inclusive bounds on every element, as far as they are known."""
    loose: bool = False
    """Whether it derives from a matrix product, so that its last bits mean nothing."""
    static: bool = False
    """Whether it is a function of tile coordinates alone."""

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}[{', '.join(axis.name for axis in self.axes)}]>"


@attrs.frozen(cache_hash=True)
class TensorSpec:
    """What a kernel knows of a tensor in global memory. Other sizes and strides arrive at launch."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    unit_stride: bool = False
    """Whether the last dimension is contiguous."""
    alignment: int = 1
    """Elements that divide the address and every stride but the last."""
    narrow: bool = False
    """Whether byte offsets within one tile fit in 31 bits."""
    writable: bool = False


class Access(NamedTuple):
    """The position of a global access: dimension d is indexed by `starts[d] + offsets[d]`."""

    starts: tuple[Node, ...]
    """Scalars."""
    offsets: tuple[Node, ...]
    """Tiles, or the constant 0."""
    masks: tuple[Node, ...]

    @classmethod
    def of(cls, node: Node) -> Access:
        """The access of a load, prefetch, store, atomic_add or copy_async."""
        rank, args = len(node.attrs["tensor"].shape), node.args if node.op in ("load", "prefetch") else node.args[:-1]
        return cls(args[:rank], args[rank : 2 * rank], args[2 * rank :])


@attrs.frozen(eq=False)
class Buffer:
    """`slots` tiles in shared memory."""

    name: str
    dtype: DType
    layout: MemoryLayout
    slots: int

    @property
    def alignment(self) -> int:
        """In bytes. Hardware swizzles by address, so a swizzled tile starts where the pattern does."""
        return 1024 if self.layout.swizzle else 128

    @property
    def element_bytes(self) -> int:
        """What the layout's offsets count."""
        return 2 if self.layout.split else self.dtype.bytes

    @property
    def slot_bytes(self) -> int:
        one = -(-self.layout.elements * self.element_bytes // self.alignment) * self.alignment
        return 3 * one if self.layout.split else one


@attrs.frozen(eq=False)
class SignalSpec:
    """`slots` counting barriers. A phase completes after `arrivals` arrivals; a bulk load is one."""

    name: str
    slots: int
    arrivals: int
    by_units: bool = False


@attrs.frozen
class Product:
    """`variable[m, n] (+)= Σ a[m, k] · b[n, k]`, accumulated in the variable's dtype.

    An operand that has a buffer lies in shared memory, and its arg is the slot. Without an instruction, every
    unit multiplies what it holds, and the lanes along `k`, if any, then add up their sums.
    """

    m: Axis
    n: Axis
    k: Axis
    buffers: tuple[Buffer | None, Buffer | None]
    instruction: MatrixInstruction | None
    accumulate: bool


@attrs.frozen
class Workspace:
    """A tensor that the launcher allocates, contiguous, before the kernel that declares it."""

    tensor: TensorSpec
    shape: tuple[Node, ...]
    zeroed: bool


class Work(NamedTuple):
    """A part of a traced function."""

    operations: int
    reads: tuple[str, ...]
    """The tensor of each load."""
    lines: tuple[Origin, ...]


@attrs.define(eq=False)
class Kernel:
    """A traced kernel. `cubes` and workspace shapes depend only on what the host knows."""

    name: str
    target: Target
    planes: int
    body: list[Node] = attrs.Factory(list)
    cubes: Node | None = None
    tensors: dict[str, TensorSpec] = attrs.Factory(dict)
    workspaces: dict[str, Workspace] = attrs.Factory(dict)
    buffers: list[Buffer] = attrs.Factory(list)
    signals: list[SignalSpec] = attrs.Factory(list)
    resident_cubes: int = 1
    """How many cubes should fit on one compute unit; it caps the registers."""
    overlap: Literal["leads", "follows", "both"] | None = None
    """A kernel that follows one that leads may be set up on the chip early; it still waits for it to finish."""
    half_precision: bool = False
    """Whether results are rounded to 16 bits, so that loose nodes may use approximations good to 11."""
    flushes: bool = False
    """Whether a result below the smallest normal number may be zero, where such numbers are slow."""
    terms: dict[str, Work] = attrs.Factory(dict)
    """What its scores compute for each "row", "column" and "diagonal" of a tile, and for each "score"."""


def walk(body: Sequence[Node]) -> Iterator[Node]:
    """Every node of a body, nested ones included, in trace order."""
    for node in body:
        yield node
        yield from walk(node.body)


def has_checks(kernel: Kernel) -> bool:
    """Whether any check has been traced."""
    return any(node.op == "check" for node in walk(kernel.body))


def ancestors(roots: Iterable[Node], operands: Callable[[Node], Sequence[Node]] = lambda node: node.args) -> list[Node]:
    """The roots and all that they are computed from, each after its operands."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(operands(node)))
    return order
