"""The tiles of multi-token attention."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.kernels.multi_token.rows import RowTiling
from attnkit.components.kernels.multi_token.windows import WindowTiling
from attnkit.traits import Request

OPERATOR = "multi_token_attention"


@runtime_checkable
class MultiTokenRoutine(Routine, Protocol):
    """A routine that tiles multi-token attention."""

    def tilings(self, length: int) -> tuple[RowTiling, WindowTiling]:
        """For the kernels that walk whole rows, and for those that convolve. Each answer takes kernels of its own."""


class _Tiles(Routine):
    priority = 8

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterable[Proposal]:
        return ()  # there is no matrix product to implement


class _Cpu(_Tiles):
    name = "multi_token_cpu"
    scope = Scope(operator=OPERATOR, vendors=["cpu"])

    def tilings(self, length: int) -> tuple[RowTiling, WindowTiling]:
        # A stage and a tile of sums fit in the first-level cache together.
        width = 64 if length <= 256 else 128
        windows = WindowTiling(planes=1, rows=16, columns=width + 16, channels=4, products=36, walks=True)
        return RowTiling(planes=1, rows=4, columns=width), windows


class _Gpu(_Tiles):
    name = "multi_token_gpu"
    scope = Scope(operator=OPERATOR, vendors=["amd", "nvidia"])

    def tilings(self, length: int) -> tuple[RowTiling, WindowTiling]:
        # A 3×3 filter's stage takes 20 KiB, so several cubes share a processor and hide one another's loads.
        windows = WindowTiling(planes=4, rows=4, columns=256, channels=4, products=36, reads=160)
        return RowTiling(planes=4, rows=2, columns=512), windows


register_routine(_Cpu())
register_routine(_Gpu())
