"""The suite on selection: attention over each query's own blocks beside full causal attention, and `top_k`."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench import reference
from attnkit.cli.bench.contest import Contender
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Shape
from attnkit.cli.bench.timing import Call, median_seconds
from attnkit.components import Causal

_CHECKED_ROWS = 64


class _Case(NamedTuple):
    shape: Shape
    block: int
    places: int

    def __str__(self) -> str:
        return f"{self.shape}, {self.places} of {self.block}"


_GPU = (
    _Case(Shape(1, 16, 1, 65536, 128), 64, 16),
    _Case(Shape(1, 16, 4, 32768, 128), 64, 12),
    _Case(Shape(1, 16, 16, 65536, 128), 512, 3),
)
_CPU = (_Case(Shape(1, 16, 1, 4096, 64), 64, 4), _Case(Shape(1, 4, 4, 8192, 64), 256, 3))
_TINY = (_Case(Shape(1, 4, 1, 128, 64), 32, 2),)


def selection(settings: Settings) -> Iterator[Row]:
    """Each query lists its own block, the first, and random earlier ones, so neighbours share as little as they can."""
    for case in _TINY if settings.tiny else _GPU if settings.gpu else _CPU:
        yield _attend(case, False, settings)
        yield _attend(case, True, settings)
        yield _rank(case, settings)


def _timed(row: Row, calls: Mapping[str, Call], settings: Settings) -> None:
    ours, other = (seconds := median_seconds(calls, settings)).values()
    row.figures = {name: each * 1e3 for name, each in seconds.items()} | {"×": other / ours}


def _attend(case: _Case, backward: bool, settings: Settings) -> Row:
    (batch, _, kv_heads, length, _), device = case.shape, settings.device
    row, attend = Row(f"{case}{' backward' * backward}"), ak.Attention(mask=Causal())
    with row.attempt(OURS):
        own, index = (
            torch.arange(length, device=device)[:, None] // case.block,
            torch.arange(length // case.block, device=device),
        )
        draws = torch.rand(batch, kv_heads, length, len(index), generator=settings.generator(str(case)), device=device)
        best, lists = (draws + (index == 0) + (index == own)).masked_fill(index > own, -1).topk(case.places)
        lists = lists.masked_fill(best < 0, -1).int()

        def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return (kv_idx <= q_idx) & (lists[-1, -1, q_idx] == kv_idx[:, None] // case.block).any(-1)

        tensors = settings.tensors(case.shape, f"selection {case}", backward)
        ours = Contender(OURS, functools.partial(attend, selected=ak.Selected(lists, block=case.block)))
        rows = None if settings.tiny else _CHECKED_ROWS
        reference.check(reference.Formula(mask=visible), tensors, ours.results(tensors, backward), rows)
        calls = {each.name: each.warm_call(tensors, backward) for each in (ours, Contender("all keys", attend))}
        _timed(row, calls, settings)
    return row


def _rank(case: _Case, settings: Settings) -> Row:
    """Blocks are ranked by the sum of a group's exponentials. PyTorch forms the scores a group of heads at a time."""
    row, block = Row(f"{case} top_k"), case.block
    with row.attempt(OURS):
        q, k, *_ = settings.tensors(case.shape, f"selection {case}", False)
        k, q_idx = k[:, :, ::block], torch.arange(q.shape[2], device=q.device)[:, None]
        choose = ak.TopK(case.places, score=lambda s, *at: s.exp(), mask=lambda b, h, i, j: j * block <= i)
        hidden, groups = q_idx[: k.shape[2], 0] * block > q_idx, q.unflatten(1, (k.shape[1], -1))

        def totals(group: int, rows: slice = slice(None), dtype: torch.dtype = q.dtype) -> Tensor:
            scores = groups[:, group, :, rows].to(dtype) @ (k[:, group, None].mT.to(dtype) * q.shape[3] ** -0.5)
            return scores.exp_().sum(1).masked_fill_(hidden[rows], -1)

        last = slice(-_CHECKED_ROWS // 2, None)
        exact = totals(-1, last, torch.float64)
        found = exact.gather(-1, choose(q, k)[:, -1, last].long()).sort(descending=True).values
        if not torch.allclose(found, exact.topk(case.places).values, rtol=1e-3):
            raise WrongResult("a list lacks one of the best blocks")
        dense = {"PyTorch": lambda: [totals(group).topk(case.places) for group in range(k.shape[1])]}
        _timed(row, {OURS: lambda: choose(q, k), **dense}, settings)
    return row
