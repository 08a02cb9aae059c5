"""The 16-bit GEMM beside PyTorch's."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from attnkit import ops
from attnkit.cli.bench.contest import race
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.timing import Call

_FEW_ROWS = ((64, 4096, 4096), (16, 4096, 4096), (1, 4096, 4096))
_GPU = ((8192, 8192, 8192), (4096, 4096, 4096), (16384, 4096, 1024), (1024, 1024, 1024), (4095, 4095, 4095), *_FEW_ROWS)
_CPU = ((1024, 1024, 1024), (1023, 1023, 1023), *_FEW_ROWS)
_TINY = ((72, 40, 64),)
_CHECKED_ROWS = 64


def gemm(settings: Settings) -> Iterator[Row]:
    """bfloat16 at every shape. The first is also taken with B transposed, and with both, as in the gradients."""
    shapes = _TINY if settings.tiny else _GPU if settings.gpu else _CPU
    for (m, n, k), transposed in [*((shape, "") for shape in shapes), (shapes[0], "B"), (shapes[0], "AB")]:
        row = Row(f"{m} x {n} x {k}" + (f", {' and '.join(transposed)} transposed" if transposed else ""))
        generator = settings.generator(row.case)
        a, b = (_draw(size, k, name in transposed, generator) for name, size in (("A", m), ("B", n)))
        calls: dict[str, Call] = {}
        with row.attempt(OURS):
            _check(ops.gemm(a, b), a, b)
            calls[OURS] = functools.partial(ops.gemm, a, b)
        # Most CPUs have no 16-bit instructions, so there float32 shows what the chip can do.
        for name, dtype in [("torch", a.dtype), *[("torch float32", torch.float32)] * (not settings.gpu)]:
            with row.attempt(name, ours=False):
                call = functools.partial(torch.matmul, a.to(dtype), b.to(dtype).T)
                call()
                calls[name] = call
        yield race(row, calls, settings, functools.partial(settings.rate, 2 * m * n * k))


def _draw(rows: int, columns: int, transposed: bool, generator: torch.Generator) -> Tensor:
    shape = (columns, rows) if transposed else (rows, columns)
    matrix = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
    return matrix.T if transposed else matrix


def _check(result: Tensor, a: Tensor, b: Tensor) -> None:
    """Rows from top to bottom may be off by one rounding, and by what a float32 sum of K terms may be."""
    rows = torch.linspace(0, len(a) - 1, min(len(a), _CHECKED_ROWS), device=a.device).long()
    left, right = a[rows].double(), b.double().T
    exact, summing = left @ right, len(right) ** 0.5 * torch.finfo(torch.float32).eps
    allowed = exact.abs() * torch.finfo(result.dtype).eps / 2 + left.abs() @ right.abs() * summing
    error = (result[rows] - exact).abs()
    if not (error <= allowed).all():
        raise WrongResult(f"the product is off by up to {error.max():.3g}.")
