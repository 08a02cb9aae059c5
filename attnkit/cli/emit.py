"""`attnkit emit`."""

from pathlib import Path

from attnkit.blueprint import Blueprint
from attnkit.blueprint.text import write_whole
from attnkit.cli.check import choices
from attnkit.cli.export.manifest import exported_files
from attnkit.cli.options import Shape
from attnkit.cli.passes import Passes
from attnkit.cli.printing import title
from attnkit.cli.workload import Workload
from attnkit.targets import get_target


def emit(blueprint: Blueprint, shape: Shape, target_name: str, folder: Path, backward: bool) -> None:
    """Write each kernel's files, and for each pass a manifest of how to launch them. All is compiled first."""
    target = get_target(target_name)
    workload = Workload.of(blueprint, shape, target)
    passes = Passes.trace(blueprint, workload.with_gradients() if backward else workload.problem, target)
    files = exported_files(passes, {"problem": workload.record(), "implementation": choices(passes.config)})
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{title(blueprint)} for {target}: {workload}")
    for name, contents in files.items():
        write_whole(folder / name, contents)
        print(f"  {folder / name} ({len(contents)} bytes)")
