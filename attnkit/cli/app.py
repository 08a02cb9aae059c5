"""The commands and their options. Each imports its work only after the blueprint has loaded, as torch is slow to."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import attnkit
from attnkit.cli.bench.command import bench
from attnkit.cli.options import AsJson, Backward, Imports, Seed, Shape, Source, with_shape

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

TargetName = Annotated[str, typer.Option(metavar="T", help="Such as gfx942, sm_90 or cpu.")]
LocalTarget = Annotated[str | None, typer.Option(metavar="T", help="Such as gfx942; this machine's by default.")]
_Objective = Literal["speed", "determinism"]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="A torch device; by default a GPU, if any.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"attnkit {attnkit.__version__}")
        raise typer.Exit


@app.callback()
def root(
    imports: Imports = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Attention kernels composed from components, emitted as HIP, CUDA and SIMD code."""


@app.command()
@with_shape
def run(
    source: Source,
    shape: Shape,
    simulate: Annotated[str | None, typer.Option(metavar="T", help="Run an AMD target's HIP on the host.")] = None,
    device: Device = None,
    backward: Backward = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Run a blueprint, compare it with float64, and time it."""
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.run import run

    if not run(blueprint, shape, simulate, device, backward, seed, as_json):
        raise typer.Exit(1)


@app.command()
@with_shape
def emit(
    source: Source,
    shape: Shape,
    target: TargetName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    backward: Backward = False,
    packed: Annotated[bool, typer.Option("--packed", help="Sequences lie end to end.")] = False,
    page_size: Annotated[
        int | None, typer.Option(min=1, max=2**30 - 1, metavar="N", help="Packed queries attend to a paged cache.")
    ] = None,
    kv_dtype: Annotated[str | None, typer.Option(metavar="D", help="An 8-bit cache, such as float8_e4m3fn.")] = None,
    shared_values: Annotated[
        bool, typer.Option("--shared-values", help="The values are the keys' first columns, as in latent attention.")
    ] = False,
) -> None:
    """Write source, assembly, machine code and a launch manifest. No GPU is needed."""
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.emit import emit

    emit(blueprint, shape, target, output, backward, packed, page_size, kv_dtype, shared_values)


@app.command()
@with_shape
def check(
    source: Source,
    shape: Shape,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="Check one target, and compile for it to count registers.")
    ] = None,
    backward: Backward = False,
    as_json: AsJson = False,
) -> None:
    """Validate a blueprint; print its expanded config and its budgets."""
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.check import check

    if not check(blueprint, shape, target, backward, as_json):
        raise typer.Exit(1)


@app.command()
@with_shape
def explain(
    shape: Shape,
    source: Annotated[
        str | None, typer.Argument(metavar="[BLUEPRINT]", help="A TOML or JSON file, or a preset's name.")
    ] = None,
    gemm: Annotated[
        tuple[int, int, int] | None, typer.Option(metavar="M N K", help="Explain a GEMM instead of a blueprint.")
    ] = None,
    target: LocalTarget = None,
    objective: Annotated[
        _Objective | None, typer.Option(help="By default, determinism if the blueprint sets deterministic.")
    ] = None,
) -> None:
    """Say which routine is chosen, and why each other is not."""
    if (source is None) == (gemm is None):
        raise typer.BadParameter("give either a BLUEPRINT or --gemm M N K.")
    if gemm is not None:
        from attnkit.cli.explain import explain_gemm

        return explain_gemm(gemm, shape, target)
    assert source is not None
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.explain import explain

    explain(blueprint, shape, target, None if objective is None else objective == "determinism")


@app.command()
@with_shape
def show(
    source: Source,
    shape: Shape,
    target: LocalTarget = None,
    head: Annotated[int, typer.Option(min=0, max=2**16, metavar="N", help="The query head to draw.")] = 0,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw into a .png, .svg or .pdf file.")] = None,
    seed: Seed = 0,
) -> None:
    """Draw the mask, the bias and the skipped blocks, and who owns each score."""
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.show import show

    show(blueprint, shape, target, head, seed, image)


@app.command()
@with_shape
def tune(
    source: Source,
    shape: Shape,
    target: LocalTarget = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="The most implementations to compile.")] = 40,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the winner, and leave the file alone.")] = False,
) -> None:
    """Search for the fastest forward kernel, and write it into the file."""
    blueprint = attnkit.Blueprint.load(source)
    from attnkit.cli.tuning.command import tune

    tune(blueprint, source, shape, target, trials, dry_run)


@app.command("list")
def list_components(
    trait: Annotated[
        str | None, typer.Argument(metavar="[SECTION]", help="One trait, or routine, preset or target.")
    ] = None,
    imports: Imports = None,
) -> None:
    """List components and their fields, routines, presets and targets."""
    from attnkit.cli.listing import list_all

    list_all(trait)


@app.command()
def schema(imports: Imports = None) -> None:
    """Print the JSON Schema of blueprint files, for editors."""
    from attnkit.blueprint.schema import json_schema
    from attnkit.cli.printing import print_json

    print_json(json_schema())


@app.command()
def doctor(
    device: Device = None,
    simulate: Annotated[str | None, typer.Option(metavar="T", help="Examine the simulator of an AMD target.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the report.")] = Path(
        "attnkit-doctor.json"
    ),
) -> None:
    """Probe this machine's instructions and kernels, and write a report to attach to a bug."""
    from attnkit.cli.doctor import doctor

    if not doctor(device, simulate, output):
        raise typer.Exit(1)


app.command()(bench)
