"""One case: every contender is run and checked, and those that pass are timed."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from attnkit.cli.bench.reference import Formula, check
from attnkit.cli.bench.report import Row
from attnkit.cli.bench.settings import Settings, Tensors
from attnkit.cli.bench.timing import Call, median_seconds

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BACKWARD_COST = 2.5


@attrs.frozen
class Contender:
    """An implementation of attention."""

    name: str
    attend: Attend
    formula: Formula | None = None
    """What it is checked against."""
    ours: bool = attrs.Factory(lambda self: self.formula is not None, takes_self=True)
    learned: Sequence[Tensor] = ()
    """Further tensors whose gradients it must find."""
    check: Callable[[Tensors, Sequence[Tensor]], None] | None = None
    """What checks its results, if no formula can."""

    def results(self, tensors: Tensors, backward: bool) -> list[Tensor]:
        """The output and, for `backward`, the gradients."""
        output = self.attend(*tensors[:3])
        return [output, *(self._gradients(output, tensors) if backward else ())]

    def verify(self, tensors: Tensors, results: Sequence[Tensor], last_rows: int | None = None) -> None:
        if self.check is not None:
            self.check(tensors, results)
        elif self.formula is not None:
            check(self.formula, tensors, results, last_rows)

    def warm_call(self, tensors: Tensors, backward: bool) -> Call:
        """One pass alone, which has run once and been verified."""
        results = self.results(tensors, backward)
        self.verify(tensors, results)
        output, (q, k, v, _) = results[0], tensors
        return (lambda: self._gradients(output, tensors)) if backward else (lambda: self.attend(q, k, v))

    def _gradients(self, output: Tensor, tensors: Tensors) -> Sequence[Tensor]:
        return torch.autograd.grad(output, [*tensors[:3], *self.learned], tensors.upstream, retain_graph=True)


def warm_calls(row: Row, contenders: Sequence[Contender], tensors: Tensors, backward: bool) -> dict[str, Call]:
    """The calls that deserve timing. The row is told why the others do not."""
    calls = {}
    for contender in contenders:
        with row.attempt(contender.name, contender.ours):
            calls[contender.name] = contender.warm_call(tensors, backward)
    return calls


def contest(
    row: Row, contenders: Sequence[Contender], tensors: Tensors, forward_flops: int, backward: bool, settings: Settings
) -> Row:
    """The row, with each contender's rate."""
    flops = forward_flops * (BACKWARD_COST if backward else 1)
    seconds = median_seconds(warm_calls(row, contenders, tensors, backward), settings)
    row.figures = {name: settings.rate(flops, each) for name, each in seconds.items()}
    return row.compared()
