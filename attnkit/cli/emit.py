"""`attnkit emit`."""

from pathlib import Path
from typing import Any

import attrs
import torch

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.cli.check import choices
from attnkit.cli.export.manifest import exported_files
from attnkit.cli.options import Shape
from attnkit.cli.passes import Passes
from attnkit.cli.printing import title
from attnkit.cli.workload import Workload
from attnkit.ops.call.tensors import QUANTISED
from attnkit.runtime.files import write_whole
from attnkit.targets import get_target


def emit(
    blueprint: Blueprint,
    shape: Shape,
    target_name: str,
    folder: Path,
    backward: bool,
    packed: bool,
    page_size: int | None,
    kv_dtype: str | None,
    shared_values: bool,
) -> None:
    """Write each kernel's files, and for each pass a manifest of how to launch them. All is compiled first."""
    target = get_target(target_name)
    workload = Workload.of(blueprint, shape, target)
    problem = workload.with_gradients() if backward else workload.problem
    problem = attrs.evolve(problem, shared_values=shared_values, **_serving(packed, page_size, kv_dtype, backward))
    passes = Passes.trace(blueprint, problem, target, exported=True)
    about = {"problem": workload.record(), "implementation": choices(passes.config.implementation)}
    files = exported_files(passes, about)
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{title(blueprint)} for {target}: {workload}")
    for name, contents in files.items():
        write_whole(folder / name, contents)
        print(f"  {folder / name} ({len(contents)} bytes)")


def _serving(packed: bool, page_size: int | None, kv_dtype: str | None, backward: bool) -> dict[str, Any]:
    """The fields of a problem that these options set."""
    if kv_dtype not in (None, *QUANTISED):
        raise InvalidInput(f"--kv-dtype: expected one of {', '.join(QUANTISED)}; got {kv_dtype!r}.")
    if backward and (page_size or kv_dtype):
        raise InvalidInput("--backward: a paged or quantised cache has no gradient. Use dense or --packed tensors.")
    fields: dict[str, Any] = {"kv_dtype": getattr(torch, kv_dtype)} if kv_dtype else {}
    if page_size:
        return fields | {"sequences": "paged", "page_size": page_size}
    return fields | {"sequences": "packed" if packed else "dense"}
