"""Each case at a yardstick's length and at ten times that, to show how time and memory grow."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import torch

import attnkit as ak
from attnkit.cli.bench import reference
from attnkit.cli.bench.contest import Contender
from attnkit.cli.bench.memory import extra_bytes
from attnkit.cli.bench.reference import Formula, causal
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape
from attnkit.cli.bench.timing import median_seconds

_FACTOR = 10
_GPU_DECODE = (Shape(16, 32, 8, 4096, 128), Shape(1, 32, 8, 131072, 128), Shape(8, 32, 8, 1024, 128))
_CPU_DECODE = (Shape(1, 8, 2, 1024, 128), Shape(1, 8, 2, 16384, 128))
_CPU_SPARSE = Shape(1, 2, 2, 8192, 64)


class Case(NamedTuple):
    """A kind of attention, at any length."""

    name: str
    visible: Callable[[int], int]
    """The scores of one head, in closed form: counting them would take longer than attending."""
    formula: Callable[[int], Formula] = lambda length: Formula()
    decoding: bool = False


def _triangle(length: int) -> int:
    return length * (length + 1) // 2


FULL = Case("full", lambda length: length**2)
CAUSAL = Case("causal", _triangle, lambda length: Formula(mask=causal))
DECODING = Case("decoding", lambda length: length, decoding=True)


def window(size: int) -> Case:
    """A band, which kernels solve in closed form."""
    formula = Formula(mask=reference.window(size))
    return Case(f"window {size}", lambda length: _triangle(size) + (length - size) * size, lambda _: formula)


def documents(size: int, device: torch.device) -> Case:
    """A mask that reads a tensor, so that every call builds a block table."""

    def formula(length: int) -> Formula:
        return Formula(mask=reference.documents(size, length, device))

    return Case(f"documents of {size}", lambda n: n // size * _triangle(size) + _triangle(n % size), formula)


def scale(settings: Settings) -> Iterator[Row]:
    """On the CPU there are few heads, and only the first dense shape has every case, to save time."""
    shapes, whole = settings.shapes, settings.gpu or settings.tiny
    for shape in shapes.dense:
        cases = [(CAUSAL, False), (CAUSAL, True), (FULL, False)]
        for case, backward in cases if whole or shape == shapes.dense[0] else cases[:1]:
            yield measure(case, shape if whole else shape._replace(heads=1, kv_heads=1), backward, settings)
    sparse = shapes.variant if whole else _CPU_SPARSE
    for case in (window(sparse.length // 8), documents(shapes.document, settings.device)):
        for backward in (False, True):
            yield measure(case, sparse, backward, settings)
    if not settings.tiny:
        yield from million(settings)
    for shape in shapes.dense if settings.tiny else _GPU_DECODE if settings.gpu else _CPU_DECODE:
        yield measure(DECODING, shape, False, settings)


def million(settings: Settings) -> Iterator[Row]:
    """Documents, up to a million tokens. So few heads share the mask's table that its cost shows."""
    shape = Shape(1, 4, 4, 104_960, 128) if settings.gpu else Shape(1, 1, 1, 104_960, 64)
    for backward in (False, True):
        yield measure(documents(settings.shapes.document, settings.device), shape, backward, settings)


def measure(case: Case, shape: Shape, backward: bool, settings: Settings) -> Row:
    """The two lengths take turns. The memory of a backward row is that of both passes."""
    row = Row(f"{shape} {case.name}{' backward' * backward}")
    lengths = {"": shape.length, f" at {_FACTOR}×": _FACTOR * shape.length}
    with row.attempt(OURS):
        calls, memory = {}, {}
        for name, length in lengths.items():
            formula = case.formula(length)
            contender = Contender(OURS, ak.Attention(mask=formula.mask), formula)
            sized = shape._replace(length=length)
            tensors = settings.tensors(sized, f"scale {case.name} {sized}", backward, 1 if case.decoding else None)
            memory[f"MiB{name}"] = extra_bytes(contender, tensors, backward) / 2**20  # which checks the result too
            calls[name] = attrs.evolve(contender, formula=None).warm_call(tensors, backward)
        short, long = median_seconds(calls, settings).values()
        fewer, more = map(case.visible, lengths.values())
        row.figures = {"ms": short * 1e3, "time ×": long / short, "scores ×": more / fewer, **memory}
    return row
