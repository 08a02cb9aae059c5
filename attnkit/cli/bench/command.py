"""The arguments of `attnkit bench`. Torch is imported only once they are known to be good."""

import os
import pkgutil
from pathlib import Path
from typing import Annotated

import attrs
import typer

from attnkit._errors import AttnkitError
from attnkit.cli.bench.suites import Suite

_AMD_REPORT = Path("attnkit-bench.json")


def bench(
    suites: Annotated[list[Suite] | None, typer.Argument(help="The suites to run; all of them if none.")] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help=f"The report; on ROCm, {_AMD_REPORT}.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N; a GPU if there is one.")] = None,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="On the CPU too, instead of float32.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny shapes, only to see that the suites run.")] = False,
    seed: Annotated[int, typer.Option(help="Chooses the workloads of the sweep.")] = 0,
    draws: Annotated[int, typer.Option(min=1, help="How many workloads the sweep has.")] = 100,
) -> None:
    """Check results against float64, then time them beside their peers. Exits with 1 if ours is wrong or crashes."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler otherwise logs each start and stop among the tables.
    import torch

    from attnkit.cli.bench.report import Report, Row
    from attnkit.cli.bench.settings import Settings

    try:
        settings = attrs.evolve(Settings.choose(device, tiny), seed=seed, draws=draws)
        settings = attrs.evolve(settings, dtype=torch.bfloat16) if bfloat16 else settings
        machine = settings.machine()
        if hip := settings.hip:
            machine |= {"chip": hip.chip, "processors": str(hip.processors()), **hip.versions()}
            json = json or _AMD_REPORT
        report = Report(machine, json)
    except (AttnkitError, OSError) as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from None
    report.print_machine()
    # Events and synchronisation act on the current device. An index of -1 leaves it alone.
    with torch.cuda.device(settings.device if settings.gpu else -1):
        for suite in dict.fromkeys(suites or Suite):
            whole = Row("the suite")
            with whole.attempt("attnkit"):  # one that cannot run does not stop the rest
                for row in pkgutil.resolve_name(suite.function)(settings):
                    report.add(suite, row)
            if whole.problems:
                report.add(suite, whole)
            report.print_table(suite, suite.caption.format(rate=settings.rate_unit), ranked=suite is Suite.SWEEP)
    if json:
        print(f"\nThe report is in {json}.")
    if report.failed:
        raise typer.Exit(1)
