"""Keeps NVIDIA's compiler from moving address arithmetic into or across a loop that needs nearly every register.

It judges pressure by the launch's share of registers, and not by what a role has traded for. So it recomputes a job's
bounds in every step, and yet it hoists the epilogue's addresses above all jobs, and spills them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets import DType

RENEW = "AK_RENEW_UNIT();"
"""Finds the lane and what follows from it anew, so that no register need hold them until here."""
_FIND_LANE = 'asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)); lane = __shfl_sync(~0u, lane, lane) % 32;'
"""Without the shuffle, each step reads the special register again, which queues behind the products' reads."""
_LARGE = 32
_IN_MEMORY = """\
AK_DEVICE void* ak_in_memory(void* array) {
  u32 address = __cvta_generic_to_local(array);
  asm volatile("mul.lo.u32 %0, %0, %1;" : "+r"(address) : "r"(gridDim.z) : "memory");
  return __builtin_assume_aligned(__cvta_local_to_generic(address), 16);
}"""


def _opaque(name: str) -> str:
    return f'asm volatile("" : "+r"({name}));'


@contextlib.contextmanager
def isolated(values: Values, loop: Node, *, renew: bool) -> Iterator[None]:
    """The loop gets opaque copies of the integers that it is given, and the inverses of those that it divides by.

    With `renew`, what follows the loop finds its lane anew.
    """
    inside, code = dict.fromkeys(ir.walk([loop])), values.code
    given = dict.fromkeys(arg for node in inside for arg in node.args if arg not in inside)
    scalars = [node for node in given if node.dtype is DType.int32 and not node.axes and node.op != "const"]
    originals = {node: values.storage[node] for node in scalars if node.op in ir.ELEMENTWISE and node in values.storage}
    for node, original in originals.items():
        copy = values.storage[node] = values.array("given", node.dtype, ())
        code.line(f"int {copy.name} = {original.name}; {_opaque(copy.name)}")
    divisors = {node.args[1] for node in inside if node.op in ("floordiv", "mod") and not node.axes}
    outer = dict(values.inverses)
    for node in (each for each in scalars if each in divisors and each not in outer):
        name = values.inverses[node] = code.fresh("inverse")
        code.line(f"u32 {name} = ~0u / max({values.element(node, {})}, 1); {_opaque(name)}")
    yield
    values.storage.update(originals)
    values.inverses = outer
    if renew:
        code.line(RENEW)


def kept_apart(values: Values, condition: Node, text: str) -> str:
    """A branch's condition, made opaque if it is a flag that only tells which earlier branch was taken.

    Otherwise NVRTC 13.5 joins the two branches, and then serialises the products that run under them.
    """
    if condition.op != "read":
        return text
    assigned = [
        node.args[1] for node in values.placement.order if node.op == "assign" and node.args[0] is condition.args[0]
    ]
    if any(value.op != "const" for value in assigned):
        return text
    name = values.code.fresh("flag")
    values.code.line(f"int {name} = {text}; {_opaque(name)}")
    return name


def declaration(values: Values, variable: Node) -> str:
    """Beside matrix instructions, a large variable that is seldom used lies in memory.

    Its address is multiplied by the grid's depth, which is 1, so that the compiler cannot move it back.
    """
    storage = values.allocate(variable)
    large = variable.attrs.get("seldom") and storage.length >= _LARGE and values.kernel.target.vendor == "nvidia"
    if not (
        large and any(each.op == "product" and each.attrs["product"].instruction for each in values.placement.order)
    ):
        return storage.declaration()
    room, hide = f"{storage.name}_room", values.code.helper("ak_in_memory", _IN_MEMORY)
    kind = C_TYPES[storage.dtype]
    return f"__align__(16) {kind} {room}[{storage.length}]; {kind}* const {storage.name} = ({kind}*){hide}({room});"


def renewal(values: Values) -> str:
    """The definition of `RENEW`, once all of a unit's constants are known."""
    again = "".join(f" \\\n  {constant} = {expression};" for expression, constant in values.code.constants.items())
    return f"#define {RENEW.removesuffix(';')} {_FIND_LANE}{again}"
