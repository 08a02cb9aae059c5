"""Climbs from the best implementation so far to a better neighbour, until there is none."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attnkit._errors import AttnkitError, InvalidConfig, Unavailable
from attnkit.blueprint import Config, Implementation, Proposal
from attnkit.cli.tuning.judges import Cost, Judge, Trial
from attnkit.cli.tuning.space import Space


class Search:
    """`best` is valid at every moment, so the search may be interrupted at any."""

    def __init__(self, space: Space, judge: Judge) -> None:
        self._space, self._judge = space, judge
        self._seen: set[Implementation] = set()
        self.best: Trial | None = None
        self.refused = 0
        """Points that were invalid or over a budget, and so never compiled."""

    def trials(self, start: Config) -> Iterator[Trial]:
        """Try each point in turn, beginning with `start`."""
        pending: Iterator[Proposal] = self._space.starts(start)
        explored = None
        while True:
            for point in pending:
                trial = self._try(point)
                if trial is not None:
                    yield trial
                if explored is not None and self.best is not explored:
                    break
            if self.best is None or self.best is explored:
                return
            explored, pending = self.best, self._space.neighbours(self._space.point(self.best.config))

    def _try(self, point: Proposal) -> Trial | None:
        try:
            table = self._space.table(point)
            config = self._space.config(table)
        except (InvalidConfig, Unavailable):
            self.refused += 1
            return None
        if config.implementation in self._seen:
            return None
        self._seen.add(config.implementation)
        try:
            cost, better = self._judge.assess(config, self.best)
        except AttnkitError as error:
            cost, better = Cost((math.inf,), f"rejected: {error}".partition("\n")[0]), False
        trial = Trial(table, config, cost)
        if better:
            self.best = trial
        return trial
