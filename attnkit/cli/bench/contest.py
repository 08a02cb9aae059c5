"""One case: every contender is run and checked, and those that pass are timed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs
import torch
from torch import Tensor

from attnkit.cli.bench.reference import Formula, check
from attnkit.cli.bench.report import Row
from attnkit.cli.bench.settings import Settings, Tensors
from attnkit.cli.bench.timing import Call, median_seconds
from attnkit.runtime.torch_private import keeping_saved_tensors

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BACKWARD_COST = 2.5
DIRECTIONS = ("forward", False), ("backward", True)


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


def race(row: Row, calls: Mapping[str, Call], settings: Settings, figure: Callable[[float], float]) -> Row:
    """The row, with a figure made from the seconds of each warm call."""
    row.figures = {name: figure(each) for name, each in median_seconds(calls, settings).items()}
    return row.compared()


def contest(
    row: Row, contenders: Sequence[Contender], tensors: Tensors, forward_flops: int, backward: bool, settings: Settings
) -> Row:
    """The row, with each contender's rate."""
    rate = partial(settings.rate, forward_flops * (BACKWARD_COST if backward else 1))
    # Timing a backward pass alone repeats it on one graph, which a compiled peer's donated buffers forbid.
    with keeping_saved_tensors():
        return race(row, warm_calls(row, contenders, tensors, backward), settings, rate)
