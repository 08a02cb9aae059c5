"""The tiles of multi-token attention."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.kernels.multi_token.rows import RowTiling
from attnkit.components.kernels.multi_token.windows import WindowTiling
from attnkit.traits import Request

OPERATOR = "multi_token_attention"


@runtime_checkable
class MultiTokenRoutine(Routine, Protocol):
    """A routine that tiles multi-token attention."""

    @property
    def rows(self) -> RowTiling:
        """For the kernels that walk whole rows."""

    @property
    def windows(self) -> WindowTiling:
        """For those that convolve."""


@attrs.frozen
class _Tiles:
    name: str
    scope: Scope
    rows: RowTiling
    windows: WindowTiling
    priority: int = 8

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        return None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterable[Proposal]:
        return ()  # there is no matrix product to implement


register_routine(
    _Tiles(
        "multi_token_cpu",
        Scope(operator=OPERATOR, vendors=["cpu"]),
        RowTiling(planes=1, rows=4, columns=128),
        WindowTiling(planes=1, rows=16, columns=144, channels=4, products=36, walks=True),
    )
)
register_routine(
    _Tiles(
        "multi_token_gpu",
        Scope(operator=OPERATOR, vendors=["amd", "nvidia"]),
        RowTiling(planes=4, rows=2, columns=512),
        WindowTiling(planes=4, rows=4, columns=256, channels=4, products=36, reads=160),
    )
)
