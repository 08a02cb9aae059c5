"""Runs the search, shows its progress, and writes the winner."""

import itertools
import os
from pathlib import Path

import attrs

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint import Blueprint, Config, forms
from attnkit.blueprint.blueprint import BLUEPRINT, Tuned, forced_for
from attnkit.blueprint.encoding import encode
from attnkit.blueprint.expansion import expand
from attnkit.blueprint.files import load_text, preset_path
from attnkit.blueprint.text import read_text, toml_text
from attnkit.cli.check import choices
from attnkit.cli.measure import choose_target
from attnkit.cli.options import Shape
from attnkit.cli.printing import inline, printable, title
from attnkit.cli.tuning.editing import with_tuned
from attnkit.cli.tuning.judges import Trial, judge_for
from attnkit.cli.tuning.search import Search
from attnkit.cli.tuning.space import Space
from attnkit.cli.workload import Workload
from attnkit.ops.problem import call_of
from attnkit.runtime.files import write_whole


def tune(blueprint: Blueprint, source: str, shape: Shape, target_name: str | None, trials: int, dry_run: bool) -> None:
    """However the search ends, Ctrl-C included, the best implementation so far is written."""
    if preset_path(source) and not dry_run:
        raise InvalidInput(f'{source} is a preset. Tune a file with extends = "{source}" in it, or pass --dry-run.')
    path, target = preset_path(source) or Path(os.path.expanduser(source)), choose_target(target_name)
    blueprint = attrs.evolve(blueprint, dropout=0.0)
    workload = Workload.of(blueprint, shape, target)
    start = expand(blueprint, target, call_of(workload.problem, blueprint).signature)
    judge = judge_for(workload, target)
    search = Search(Space(attrs.evolve(blueprint, tuned=()), start.request, judge.unseen), judge)
    print(f"{title(blueprint)} on {target}: {workload}\nImplementations are {judge.method}.\n")
    if forced := choices(forced_for(blueprint, target.name)):
        print(f"The file forces {', '.join(forced)}. Remove a key to have it tuned.\n")
    try:
        for number, trial in enumerate(itertools.islice(search.trials(start), trials), 1):
            mark = "*" if trial is search.best else " "
            print(f"{number:3}/{trials} {mark} {_changes(trial.config, start)}: {trial.cost.text}", flush=True)
    finally:
        if search.best is not None:
            print(f"\nInvalid or over a budget, and so never compiled: {search.refused}.")
            _conclude(search.best, None if dry_run else path, f"{workload}; {judge.method}.")
    if search.best is None:
        raise Unavailable(f"no implementation that was tried works on {target}, so {printable(source)} is unchanged.")


def _changes(config: Config, start: Config) -> str:
    """A step's size, and the components that are not those of the starting point."""
    stage, own, first = config.stage_config, choices(config.implementation), choices(start.implementation)
    own["partitioner"].pop("planes", None)
    first["partitioner"].pop("planes", None)
    changed = [
        f", {key} = {inline(value)}" for key, value in own.items() if key != "tiling" and value != first.get(key)
    ]
    return f"{stage.queries.size} x {stage.keys.size}, planes {stage.planes}{''.join(changed)}"


def _conclude(best: Trial, path: Path | None, note: str) -> None:
    target, signature = best.config.request.target.name, best.config.request.signature
    winner = attrs.evolve(Tuned.of(target, signature), note=note, choices=best.table)
    print(f"\n{toml_text({'tuned': [encode(winner, forms.Record(Tuned))]})}", end="")
    if path is not None:
        # It is read again, because it may have been edited during the search.
        (text, encoding), label = read_text(path), printable(str(path))
        others = [each for each in load_text(BLUEPRINT, text, path, label).tuned if not each.serves(target, signature)]
        edited = with_tuned(path, text, [encode(each, forms.Record(Tuned)) for each in (*others, winner)])
        load_text(BLUEPRINT, edited, path, label)
        write_whole(path, edited.encode(encoding))
        print(f"\nWritten to {label}.")
