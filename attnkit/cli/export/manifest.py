"""The files of an export. docs/amd.md defines the manifest, which is a stored format: keys are only ever added."""

import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import attrs

import attnkit
from attnkit.backends import cpu, gpu
from attnkit.backends.signature import Argument
from attnkit.backends.source import code_of
from attnkit.cli.export.conventions import of_append, of_attention
from attnkit.cli.export.operands import Operands
from attnkit.cli.export.rules import rule_of
from attnkit.cli.passes import Passes
from attnkit.cli.printing import json_text
from attnkit.components.kernels.common.passes import KernelPass, Role
from attnkit.dsl import Kernel
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.compilers.amd import LANGUAGE_FLAGS

FORMAT = 1
_LAUNCHER = ("attnkit_launcher.h", "attnkit_manifest.h")
_SUFFIXES = {"amd": (".hip", ".s", ".hsaco"), "nvidia": (".cu", ".ptx", ".cubin"), "cpu": (".ll",)}
"""Of the source, the assembly and the machine code."""


def exported_files(passes: Passes, about: dict[str, Any]) -> dict[str, bytes]:
    """Each kernel's files, a manifest for each pass, and for AMD the launcher. `about` is for people to read."""
    files: dict[str, bytes] = {}
    target = passes.config.request.target
    for name, kernels in passes.kernels.items():
        operands = Operands(kernels, of_append(passes) if name == "append" else of_attention(passes, name))
        manifest = {
            "format": FORMAT,
            "name": passes.config.blueprint.name,
            "pass": name,
            "target": target.name,
            "about": {"attnkit": attnkit.__version__, **about},
            **({"compiler_flags": ["-O3", *LANGUAGE_FLAGS]} if target.vendor == "amd" else {}),
            "tensors": operands.tensors(),
            "scalars": operands.scalars(),
            "requires": operands.requirements(),
            "workspaces": operands.workspaces(),
            "kernels": [_entry(*each, files) for each in zip(kernels, _stems(name, passes.passes[name]), strict=True)],
        }
        files[f"{name}.json"] = _compact(json_text(manifest)).encode()
    if target.vendor == "amd":
        files |= {name: resources.files(__package__).joinpath(name).read_bytes() for name in _LAUNCHER}
    return files


def _stems(name: str, passes: Sequence[KernelPass]) -> list[str]:
    """A pass with one main kernel lends it its name. Any other is called by its pass, its place and its symbol."""
    symbols = [re.sub(r"\W", "_", each.kernel.name.removeprefix(f"{name}_")) for each in passes]
    stems = [f"{name}_{index}_{symbol}" for index, symbol in enumerate(symbols)]
    if name != "backward":
        stems[next((index for index, each in enumerate(passes) if each.role is Role.ATTEND), 0)] = name
    return stems


def _entry(kernel: Kernel, stem: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Compile a kernel, add its files, and describe it."""
    assert kernel.cubes is not None
    vendor = kernel.target.vendor
    source = (cpu if vendor == "cpu" else gpu).print_kernel(kernel)
    contents, about = [source.text.encode()], dict[str, Any]()
    if vendor != "cpu":
        compiled = compile_source(source)
        contents += [compiled.assembly.encode(), compiled.binary]
        about |= {name: getattr(compiled.resources, name) for name in ("registers", "spills", "scratch_bytes")}
    names = [stem + suffix for suffix in _SUFFIXES[vendor]]
    files.update(zip(names, contents, strict=True))
    return {
        "name": source.name,
        "files": dict(zip(("source", "assembly", "binary"), names, strict=False)),
        "about": about,
        "grid": rule_of(kernel.cubes),
        "block": source.block,
        "shared_bytes": source.shared_bytes,
        "dynamic_shared_bytes": source.shared_bytes if vendor == "nvidia" else 0,
        "arguments": [_argument(each) for each in source.arguments],
        "checks": [{"code": code_of(each), "message": each} for each in source.checks if vendor != "cpu"],
    }


def _argument(argument: Argument) -> dict[str, Any]:
    entry: dict[str, Any] = {"offset": argument.offset, "bytes": argument.bytes, "kind": argument.kind}
    entry |= {"source": argument.source, "dim": argument.dim, "dtype": argument.dtype.name}
    if argument.tensor_map is not None:
        entry |= attrs.asdict(argument.tensor_map)
    return entry


def _compact(text: str) -> str:
    """Put each tensor, rule and argument on one line. JSON strings hold no line breaks, so they are not touched."""
    text = re.sub(r"\n {9,}|\n {8}(?=[]}])", " ", text)
    head, key, kernels = text.partition('\n  "kernels": [')
    return re.sub(r"\n {5,}|\n {4}(?=[]}])", " ", head) + key + kernels
