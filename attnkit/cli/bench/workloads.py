"""Any call that a user might make: its tensors, its check against float64, and its rate beside its peers'."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import attnkit as ak
from attnkit.cli.bench import reference
from attnkit.cli.bench.contest import Contender, contest
from attnkit.cli.bench.patterns import Pattern, pattern
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Tensors

Addressing = Literal["BSHD", "BHSD", "packed", "paged"]
"""The first two are dense, and give the order of the dimensions in memory."""


@attrs.frozen
class Workload:
    """A call's sizes, with a length for each sequence, and its variant."""

    queries: Sequence[int]
    keys: Sequence[int]
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int = attrs.Factory(lambda self: self.head_dim, takes_self=True)
    variant: str = "full"
    size: int = 0
    """The tokens of the variant's window, prefix or mean document."""
    addressing: Addressing = "BSHD"
    page_size: int | None = None
    backward: bool = False
    deterministic: bool = False

    @property
    def dense(self) -> bool:
        return self.addressing in ("BSHD", "BHSD")

    def __str__(self) -> str:
        def either(*values: int, joint: str) -> str:
            return joint.join(map(str, dict.fromkeys(values)))

        q, k = (either(min(each), max(each), joint="-") for each in (self.queries, self.keys))
        sizes = f"b{len(self.keys)} h{either(self.heads, self.kv_heads, joint='/')} q{q} k{k}"
        words = [sizes, f"d{either(self.head_dim, self.value_dim, joint='/')}", self.variant, self.size]
        words += [self.addressing, self.page_size, "backward" if self.backward else "forward"]
        return " ".join(str(word) for word in words if word)


def apart(packed: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Each sequence of [tokens, heads, dim], as [1, heads, seq, dim]."""
    return [part.transpose(0, 1)[None] for part in packed.split(list(lengths))]


@attrs.frozen
class Instance:
    """A workload with random tensors."""

    workload: Workload
    settings: Settings
    pattern: Pattern
    tensors: Tensors
    sequences: Any = None
    """The `Packed` or `Paged` of tensors that are not dense."""

    @classmethod
    def of(cls, workload: Workload, settings: Settings) -> "Instance":
        w = workload
        draw: dict[str, Any] = {"generator": settings.generator(str(w)), "device": settings.device}
        variant = pattern(w.variant, w.size, len(w.keys), w.heads, max(w.keys), partial(torch.rand, **draw))
        random = partial(torch.randn, dtype=settings.dtype, **draw)

        def dense(heads: int, length: int, size: int) -> Tensor:
            if w.addressing == "BHSD":
                return random(len(w.keys), heads, length, size)
            return random(len(w.keys), length, heads, size).transpose(1, 2)

        if w.dense:
            q, k = dense(w.heads, w.queries[0], w.head_dim), dense(w.kv_heads, w.keys[0], w.head_dim)
            v, upstream = dense(w.kv_heads, w.keys[0], w.value_dim), dense(w.heads, w.queries[0], w.value_dim)
            sequences = None
        else:
            pages = [-(-length // (w.page_size or 1)) for length in w.keys]
            q, upstream = (random(sum(w.queries), w.heads, w.head_dim) for _ in range(2))
            k, v = (random(sum(pages), *filter(None, [w.page_size]), w.kv_heads, w.head_dim) for _ in range(2))
            indices = partial(torch.tensor, dtype=torch.int32, device=settings.device)
            starts, key_starts = (indices([0, *itertools.accumulate(each)]) for each in (w.queries, w.keys))
            table = pad_sequence(list(torch.randperm(len(k), **draw).int().split(pages)), batch_first=True)
            sequences = ak.Paged(table, indices(w.keys), starts) if w.page_size else ak.Packed(starts, key_starts)
        for leaf in (q, k, v, *variant.learned):
            leaf.requires_grad_(w.backward)
        return cls(w, settings, variant, Tensors(q, k, v, upstream), sequences)

    def gathered(self, b: int) -> Tensors:
        """One of the packed or paged sequences, as dense tensors."""
        w, (q, k, v, upstream) = self.workload, self.tensors
        if w.page_size:
            pages = self.sequences.block_table[b, : -(-w.keys[b] // w.page_size)]
            k, v = (x[pages].flatten(0, 1)[: w.keys[b]].transpose(0, 1)[None] for x in (k, v))
        else:
            k, v = (apart(x, w.keys)[b] for x in (k, v))
        return Tensors(apart(q, w.queries)[b], k, v, apart(upstream, w.queries)[b])

    def formula(self, sequence: int = 0) -> reference.Formula:
        return self.pattern.formula(self.workload.keys[sequence] - self.workload.queries[sequence])

    def work(self) -> tuple[int, int]:
        """The forward pass's FLOPs over visible scores, and its bytes if it moves each that it needs once."""
        w, scores, keys = self.workload, 0, 0
        for b, (q_len, kv_len) in enumerate(zip(w.queries, w.keys, strict=True)):
            seen = torch.zeros(kv_len, dtype=torch.bool, device=self.settings.device)
            for visible in self._visible(b, q_len, kv_len):
                scores, seen = scores + int(visible.sum()), seen | visible.any(0)
            keys += int(seen.sum())
        rows, columns = w.heads * sum(w.queries) + w.kv_heads * keys, w.head_dim + w.value_dim
        return 2 * w.heads * scores * columns, rows * columns * self.settings.dtype.itemsize

    def _visible(self, b: int, q_len: int, kv_len: int) -> Iterator[Tensor]:
        index, mask = torch.arange(max(q_len, kv_len, b + 1), device=self.settings.device), self.formula(b).mask
        for rows in index[:q_len, None].split(max(1, reference.SCORES_AT_ONCE // kv_len)):
            visible = mask(index[b], index[0], rows, index[:kv_len]) if mask else rows >= 0
            yield visible.expand(len(rows), kv_len)

    def check(self, tensors: Tensors, results: Sequence[Tensor], *, whole: bool = False) -> None:
        """The last sequence. Unless all are alike, also the first and the longest; or with `whole`, every one."""
        w = self.workload
        last_rows = None if w.backward and max(w.queries) <= 4096 else 256
        if w.dense:
            return reference.check(self.formula(), tensors, results, last_rows)
        if not all(each.isfinite().all() for each in results):
            raise WrongResult("a result is not finite")
        every, lengths = range(len(w.keys)), (w.queries, w.queries, w.keys, w.keys)
        for b in (
            every if whole else {0, every[-1], *(max(every, key=each.__getitem__) for each in (w.queries, w.keys))}
        ):
            own = [apart(x, each)[b] for x, each in zip(results, lengths, strict=False)]
            reference.check(self.formula(b), self.gathered(b), own, last_rows)

    def timed(self, row: Row, peers: Sequence[Contender]) -> Row:
        """The row, with our rate and each peer's."""
        w = self.workload
        attend = partial(self.pattern.attention(deterministic=w.deterministic), sequences=self.sequences)
        contenders = [
            attrs.evolve(each, check=self.check, learned=self.pattern.learned)
            for each in (Contender(OURS, attend, ours=True), *peers)
        ]
        return contest(row, contenders, self.tensors, self.work()[0], w.backward, self.settings)
