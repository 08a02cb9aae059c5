"""Lowers tile IR to the code of one unit, and prints it as HIP or CUDA."""

from collections.abc import Sequence

from attnkit._errors import Unavailable
from attnkit.backends.gpu import checks, counters, pressure, signals
from attnkit.backends.gpu.code import Code, comment, identifier
from attnkit.backends.gpu.cuda import Cuda
from attnkit.backends.gpu.dialect import C_TYPES, Dialect
from attnkit.backends.gpu.hip import Hip
from attnkit.backends.gpu.statements import Statements
from attnkit.backends.gpu.values import Values, parameter_name
from attnkit.backends.signature import Argument, signature
from attnkit.backends.source import KernelSource
from attnkit.dsl import ir
from attnkit.targets import Feature


def lower(kernel: ir.Kernel, arguments: Sequence[Argument]) -> Statements:
    """Write the kernel's body."""
    code, target = Code(), kernel.target
    dialect: Dialect = Hip(code, kernel) if target.vendor == "amd" else Cuda(code, target)
    statements = Statements(Values(kernel, arguments, dialect))
    shared = statements.memory.bytes
    if shared > target.shared_bytes:
        raise Unavailable(f"{kernel.name} needs {shared} bytes of shared memory; {target} has {target.shared_bytes}.")
    if kernel.signals:
        signals.initialise_signals(statements.memory)
    statements.checks.declare()
    statements.run_to_exit(kernel.body)
    return statements


def print_kernel(kernel: ir.Kernel) -> KernelSource:
    """The source of a kernel that was traced for a GPU."""
    target, arguments = kernel.target, signature(kernel, *[checks.WORD] * ir.has_checks(kernel))
    statements = lower(kernel, arguments)
    code, dialect, shared = statements.code, statements.values.dialect, statements.memory.bytes
    name, size = f"attnkit_{identifier(kernel.name)}", target.plane_size
    first = "".join(f"cube_plane >= {r.attrs['first']} ? {r.attrs['first']} : " for r in statements.roles[:0:-1])
    plane = f"cube_plane - ({first}0)" if first else "cube_plane"
    fixed = "" if statements.roles else "const "
    opening = [
        *([f"AK_SHARED_MEMORY({shared});"] if shared else []),
        f"{fixed}u32 unit = {dialect.unit_index}, lane = unit % {size};",
        f"const u32 cube_plane = {dialect.uniform(f'unit / {size}')}, plane = {plane};",
        *(f"{fixed}int {constant} = {expression};" for expression, constant in code.constants.items()),
    ]
    overlap = kernel.overlap if Feature.OVERLAPPED_LAUNCH in target.features else None
    follows = overlap in ("follows", "both")
    for argument in (each for each in arguments if follows and each.tensor_map):  # while the leader runs
        opening.append(f'if (unit == 0) asm volatile("prefetch.tensormap [%0];" :: "l"(&{parameter_name(argument)}));')
    if follows and not any(node.attrs.get("kind") == "wait_for_leader" for node in ir.walk(kernel.body)):
        opening.append(counters.WAIT_FOR_LEADER)
    if overlap in ("leads", "both"):
        opening.append('asm volatile("griddepcontrol.launch_dependents;" ::: "memory");')
    parameters = ",\n".join(f"    {_declaration(kernel, argument)}" for argument in arguments)
    lines = [
        comment(f"{kernel.name} for {target}, traced by attnkit. Comments name the component behind each part."),
        dialect.prelude,
        *code.helpers.values(),
        *([pressure.renewal(statements.values)] if statements.roles else []),
        f"\n{dialect.entry(kernel)} void {name}(\n{parameters}) {{",
        *(f"  {line}" for line in opening),
        *code.lines,
        "}\n",
    ]
    return KernelSource(
        name,
        target,
        "\n".join(lines),
        arguments,
        kernel.planes * size,
        shared,
        tuple(statements.checks.messages),
        follows,
    )


def _declaration(kernel: ir.Kernel, argument: Argument) -> str:
    name, kind = parameter_name(argument), C_TYPES[argument.dtype]
    if argument.kind == "tensor_map":
        return f"const __grid_constant__ ak_tensor_map {name}"
    if argument.kind == "pointer":
        return f"{kind}* {name}" if kernel.tensors[argument.source].writable else f"const {kind}* __restrict {name}"
    return f"{kind} {name}"
