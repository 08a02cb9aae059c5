"""Keeps NVIDIA's compiler from moving address arithmetic into or across a loop that needs nearly every register.

It judges pressure by the launch's share of registers, and not by what a role has traded for. So it recomputes a job's
bounds in every step, and yet it hoists the epilogue's addresses above all jobs, and spills them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets import DType

RENEW = "AK_RENEW_UNIT();"
KEEP_LANE = "lane = __shfl_sync(~0u, lane, lane) % 32;"
"""Otherwise it is read again from a special register, which queues behind the products' reads of shared memory."""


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


def renewal(values: Values) -> str:
    """The definition of `RENEW`, once all of a unit's constants are known."""
    again = "".join(f" \\\n  {constant} = {expression};" for expression, constant in values.code.constants.items())
    return f"#define {RENEW.removesuffix(';')} {_opaque('lane')}{again}"
