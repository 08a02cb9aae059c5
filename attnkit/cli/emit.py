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
from attnkit.ops.program import EmittedKernel
from attnkit.targets import Target, get_target

_SUFFIXES = {"amd": (".hip", ".s", ".hsaco"), "nvidia": (".cu", ".ptx", ".cubin"), "cpu": (".ll",)}
"""Of the source, the assembly and the machine code."""


def emit(blueprint: Blueprint, shape: Shape, target_name: str, folder: Path) -> None:
    """Write each kernel's files, and a manifest of how to launch them. The main kernel's are called forward."""
    target = get_target(target_name)
    workload = Workload.of(blueprint, shape, target)
    program = Attention(blueprint).emit(target, workload.problem)
    stems = [re.sub(r"\W", "_", kernel.name) for kernel in program.kernels[:-1]] + ["forward"]
    files: dict[str, bytes] = {}
    manifest = {
        "format": 1,
        "attnkit": attnkit.__version__,
        "name": blueprint.name,
        "target": target.name,
        "problem": workload.record(),
        "assumes": {
            name: value for name, value in attrs.asdict(program.config.request.signature).items() if type(value) is bool
        },
        "implementation": choices(program.config),
        "workspace_bytes": program.workspace_bytes,
        "kernels": [_entry(kernel, stem, target, files) for kernel, stem in zip(program.kernels, stems, strict=True)],
    }
    files["forward.json"] = json_text(manifest).encode()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{title(blueprint)} for {target}: {workload}")
    for name, contents in files.items():
        write_whole(folder / name, contents)
        print(f"  {folder / name} ({len(contents)} bytes)")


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
