"""`attnkit emit`."""

import re
from pathlib import Path
from typing import Any

import attrs

import attnkit
from attnkit.blueprint import Blueprint
from attnkit.blueprint.text import write_whole
from attnkit.cli.check import choices
from attnkit.cli.options import Shape
from attnkit.cli.printing import json_text, title
from attnkit.cli.workload import Workload
from attnkit.ops.attention import Attention
from attnkit.ops.program import EmittedKernel, Program
from attnkit.targets import Target, get_target

_SUFFIXES = {"amd": (".hip", ".s", ".hsaco"), "nvidia": (".cu", ".ptx", ".cubin"), "cpu": (".ll",)}
"""Of the source, the assembly and the machine code."""


def emit(blueprint: Blueprint, shape: Shape, target_name: str, folder: Path, backward: bool) -> None:
    """Write each kernel's files, and for each pass a manifest of how to launch them. All is compiled first."""
    target = get_target(target_name)
    workload = Workload.of(blueprint, shape, target)
    program = Attention(blueprint).emit(target, workload.with_gradients() if backward else workload.problem)
    signature = attrs.asdict(program.config.request.signature)
    header = {
        "format": 1,
        "attnkit": attnkit.__version__,
        "name": blueprint.name,
        "target": target.name,
        "problem": workload.record(),
        "assumes": {name: value for name, value in signature.items() if type(value) is bool},
    }
    files: dict[str, bytes] = {}
    _add_pass("forward", program, header | {"implementation": choices(program.config)}, files)
    if program.backward is not None:
        _add_pass("backward", program.backward, header, files)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{title(blueprint)} for {target}: {workload}")
    for name, contents in files.items():
        write_whole(folder / name, contents)
        print(f"  {folder / name} ({len(contents)} bytes)")


def _add_pass(name: str, program: Program, header: dict[str, Any], files: dict[str, bytes]) -> None:
    """The kernel that attends is called forward; any other is called by its pass, its place in it and its symbol."""
    entries = []
    for index, kernel in enumerate(program.kernels):
        symbol = re.sub(r"\W", "_", kernel.name.removeprefix("attnkit_").removeprefix(f"{name}_"))
        stem = name if name == "forward" and kernel.source == program.source else f"{name}_{index}_{symbol}"
        entries.append(_entry(kernel, stem, program.config.request.target, files))
    manifest = header | {"workspace_bytes": program.workspace_bytes, "kernels": entries}
    files[f"{name}.json"] = json_text(manifest).encode()


def _entry(kernel: EmittedKernel, stem: str, target: Target, files: dict[str, bytes]) -> dict[str, Any]:
    """Compile a kernel, add its files, and describe it."""
    contents, resources = [kernel.source.encode()], None
    if target.vendor != "cpu":
        compiled = kernel.compile()
        contents += [compiled.assembly.encode(), compiled.binary]
        resources = {name: getattr(compiled.resources, name) for name in ("registers", "spills", "scratch_bytes")}
    names = [stem + suffix for suffix in _SUFFIXES[target.vendor]]
    files.update(zip(names, contents, strict=True))
    return {
        "name": kernel.name,
        "files": dict(zip(("source", "assembly", "binary"), names, strict=False)),
        "grid": kernel.grid,
        "grid_rule": kernel.grid_rule,
        "block": kernel.block,
        "shared_bytes": kernel.shared_bytes,
        "resources": resources,
        "arguments": [
            attrs.asdict(argument) | {"dtype": argument.dtype.name, "bytes": argument.bytes}
            for argument in kernel.signature
        ],
    }
