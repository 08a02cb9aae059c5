"""Rows of figures, as tables and as JSON."""

import contextlib
import itertools
import json
import os
import platform
import re
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from attnkit._errors import Unavailable

OURS = "attnkit"
_PROBLEM_WIDTH = 300


class WrongResult(Exception):
    """A result disagrees with float64."""


@attrs.define
class Row:
    """One case. Each of its columns has a figure, or the reason why it has none."""

    case: str
    group: str | None = None
    """Rows of one group share geometric means."""
    figures: dict[str, float] = attrs.Factory(dict)
    ratios: dict[str, float] = attrs.Factory(dict)
    """Our figure over each peer's."""
    limit: str | None = None
    """What a model says holds the case back."""
    problems: dict[str, str] = attrs.Factory(dict)
    failed: bool = False
    """Whether something of ours was wrong, or broke instead of declining."""

    @contextlib.contextmanager
    def attempt(self, column: str, ours: bool = True) -> Iterator[None]:
        """Record what the block raises as the column's problem, and go on."""
        try:
            yield
        except Exception as error:
            if isinstance(error, WrongResult):
                problem = f"WRONG: {error}"
            elif isinstance(error, Unavailable):
                problem = f"not run: {error}"
            else:
                problem = f"error: {type(error).__name__}: {error}"
            self.problems[column] = problem
            self.failed |= ours and not isinstance(error, Unavailable)

    def compared(self) -> "Row":
        """The row, with its ratios filled in."""
        if OURS in self.figures:
            self.ratios = {name: self.figures[OURS] / x for name, x in self.figures.items() if name != OURS and x > 0}
        return self


class Report:
    """A run's rows. The JSON file is whole after each one, so a run that is cut short keeps what it measured.

    The file is for showing to others. Of all that it holds, only errors could speak of the user.
    """

    def __init__(self, machine: Mapping[str, str], file: Path | None) -> None:
        self._machine, self._file = machine, file
        self._rows: list[tuple[str, Row]] = []
        self._write()

    @property
    def failed(self) -> bool:
        return any(row.failed for _, row in self._rows)

    def add(self, suite: str, row: Row) -> None:
        self._rows.append((suite, row))
        self._write()

    def print_machine(self) -> None:
        print(", ".join(f"{name} {value}" for name, value in self._machine.items()), flush=True)

    def print_table(self, suite: str, caption: str, ranked: bool = False) -> None:
        """If `ranked`, rows with no ratio come first, and then those of each peer from the lowest ratio up."""
        rows = [row for name, row in self._rows if name == suite]
        if ranked:
            rows.sort(key=lambda row: (bool(row.ratios), "bound" in row.ratios, min(row.ratios.values(), default=0)))
        lines = _table(rows) if any(row.figures for row in rows) else []
        print(f"\n{suite}: {caption}", *lines, *_reasons(rows), sep="\n", flush=True)

    def _write(self) -> None:
        if self._file is not None:
            rows = [
                {"suite": suite, **attrs.asdict(row), "problems": {k: _public(v) for k, v in row.problems.items()}}
                for suite, row in self._rows
            ]
            self._file.write_text(json.dumps({"machine": self._machine, "rows": rows}, indent=1) + "\n", "utf-8")


def _public(problem: str) -> str:
    """An error's first line, without addresses, folders, or the names of the user and the host."""
    text = re.sub(r"\w+://\S+", "<address>", problem.partition("\n")[0])
    text = re.sub(r"(?<![\w.])(?:-[A-Za-z])?[~.]*/(?:[^/'\":]*/)*", "…/", text)
    names = {platform.node(), platform.node().partition(".")[0], Path(os.path.expanduser("~")).name}
    names |= {os.environ.get(variable, "") for variable in ("USER", "LOGNAME")}
    for name in sorted(names - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return textwrap.shorten(text, _PROBLEM_WIDTH)


def _table(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in (*row.figures, *row.problems))
    columns = sorted(names, key=lambda name: name != OURS)
    peers = [name for name in columns if any(name in row.ratios for row in rows)]
    cells = [["", *columns, *(f"× {peer}" for peer in peers)]]
    for row in rows:
        ratios = (f"{row.ratios[peer]:.2f}" if peer in row.ratios else "" for peer in peers)
        cells.append([row.case, *(_figure(row, name) for name in columns), *ratios])
    for group in dict.fromkeys(row.group for row in rows if row.group and row.ratios):
        members = [row for row in rows if row.group == group]
        cells.append([f"geometric mean, {group}", *[""] * len(columns), *(_mean(members, peer) for peer in peers)])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join([case.ljust(first), *map(str.rjust, rest, widths)]) for case, *rest in cells]
    limits = ["limited by", *(row.limit or "" for row in rows)] if any(row.limit for row in rows) else []
    return [f"{line}  {limit}".rstrip() for line, limit in itertools.zip_longest(lines, limits, fillvalue="")]


def _figure(row: Row, column: str) -> str:
    if column not in row.figures:
        return row.problems.get(column, "").partition(":")[0]
    figure = row.figures[column]
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


def _mean(rows: Sequence[Row], peer: str) -> str:
    ratios = [row.ratios[peer] for row in rows if peer in row.ratios]
    if not ratios:
        return ""
    partial = f" ({len(ratios)} of {len(rows)})" if len(ratios) < len(rows) else ""
    return f"{statistics.geometric_mean(ratios):.2f}{partial}"


def _reasons(rows: Sequence[Row]) -> Iterator[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for column, problem in row.problems.items():
            cases.setdefault((column, textwrap.shorten(problem, _PROBLEM_WIDTH)), []).append(row.case)
    for (column, problem), (first, *others) in cases.items():
        yield f"  {column}, {first}{f' and {len(others)} more' if others else ''}: {problem}"
