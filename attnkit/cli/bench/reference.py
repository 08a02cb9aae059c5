"""Checks a slice of a result against dense float64."""

from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from attnkit.cli.bench.report import WrongResult
from attnkit.cli.bench.settings import Shape, Tensors

Score = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Mask = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# A few times what rounding gives. This catches a broken kernel; the tests hold kernels to the accuracy rule.
_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
_BLOCK_ROWS = 64
SCORES_AT_ONCE = 1 << 24


def causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def window(size: int) -> Mask:
    """A query's own key, and those just before it."""
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (q_idx - kv_idx < size)


def documents(size: int, length: int, device: torch.device) -> Mask:
    """Causal within documents of one size, which it reads from a tensor."""
    document = torch.arange(length, device=device) // size
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])


def softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


def beside_a_sink(scores: Tensor) -> Tensor:
    """Softmax with a sink of zero."""
    return torch.nn.functional.pad(scores, (0, 1)).softmax(-1)[..., :-1]


@attrs.frozen
class Formula:
    """Attention, densely."""

    score: Score | None = None
    mask: Mask | None = None
    weights: Callable[[Tensor], Tensor] = softmax
    """From rows of scores, in which the hidden ones are minus infinity."""
    readers: Sequence[Callable[[Tensor, Tensor], Tensor] | None] = (None, None, None)
    """Of q, k and v. Each takes rows, and their tokens."""
    writer: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
    """It takes rows, and their sequence, head and tokens."""

    def flops(self, shape: Shape, device: torch.device) -> int:
        """Of the forward pass, over the scores that the first sequence's first head sees."""
        visible = shape.length**2
        if self.mask is not None:
            index = torch.arange(shape.length, device=device)
            visible = sum(int(self.mask(index[0], index[0], index[rows, None], index).sum()) for rows in _chunks(index))
        return 4 * shape.batch * shape.heads * shape.head_dim * visible

    def attend(self, q: Tensor, k: Tensor, v: Tensor, b: Tensor, h: Tensor, q_idx: Tensor) -> Tensor:
        """Some rows of one head."""
        kv_idx = torch.arange(len(k), device=k.device)
        given = zip(self.readers, (q, k, v), (q_idx, kv_idx, kv_idx), strict=True)
        q, k, v = (read(rows, tokens) if read else rows for read, rows, tokens in given)
        scores = q @ k.T * q.shape[-1] ** -0.5
        if self.score is not None:
            scores = self.score(scores, b, h, q_idx[:, None], kv_idx)
        if self.mask is not None:
            scores = scores.masked_fill(~self.mask(b, h, q_idx[:, None], kv_idx), -torch.inf)
        output = self.weights(scores) @ v
        return self.writer(output, b, h, q_idx) if self.writer else output


def check(
    formula: Formula,
    tensors: Tensors,
    results: Sequence[Tensor],
    last_rows: int | None = None,
    limit: float | None = None,
) -> None:
    """Raise `WrongResult` unless the output, and dQ, dK and dV if they follow it, are right.

    The slice is the last sequence's last key head, with its query heads. `last_rows` narrows it to those queries,
    which leaves dK and dV checked only for being finite. `limit` replaces the relative error that a dtype is allowed.
    """
    names = ("the output", "dQ", "dK", "dV")
    for name, result in zip(names, results, strict=False):
        if not result.isfinite().all():
            raise WrongResult(f"{name} is not finite")
    first = max(0, tensors.q.shape[2] - last_rows) if last_rows else 0
    expected = _expected(formula, tensors, first, gradients=len(results) > 1)
    for name, result, wanted in zip(names[: 2 if first else 4], results, expected, strict=False):
        error = _worst_error(result.detach()[-1, -len(wanted) :, first:], wanted[:, first:])
        if not error <= (allowed := limit or _TOLERANCE[result.dtype]):
            raise WrongResult(f"{name} is {error:.1e} from float64; the limit is {allowed:.0e}")


def _chunks(index: Tensor, first: int = 0) -> Iterator[slice]:
    step = max(1, SCORES_AT_ONCE // len(index))
    return (slice(start, start + step) for start in range(first, len(index), step))


def _expected(formula: Formula, tensors: Tensors, first: int, gradients: bool) -> list[Tensor]:
    batch, heads, length, _ = tensors.q.shape
    group, device = heads // tensors.k.shape[1], tensors.q.device
    q, k, v, upstream = (
        x.detach()[-1, -count:].double() for x, count in zip(tensors, (group, 1, 1, group), strict=True)
    )
    leaves = [x.requires_grad_(gradients) for x in (q, k, v)]
    output, index = torch.zeros_like(upstream), torch.arange(length, device=device)
    for head in range(group):
        b, h = torch.tensor([batch - 1, heads - group + head], device=device)
        for rows in _chunks(index, first):
            part = formula.attend(q[head, rows], k[0], v[0], b, h, index[rows])
            output[head, rows] = part.detach()
            if gradients:
                part.backward(upstream[head, rows])
    return [output, *(x.grad for x in leaves if x.grad is not None)]


def _worst_error(result: Tensor, wanted: Tensor) -> float:
    """The relative error of the worst block of rows. Over a whole head, one wrong row would pass for rounding."""

    def norms(x: Tensor) -> Tensor:
        squares = torch.nn.functional.pad(x.square().sum(-1), (0, -x.shape[1] % _BLOCK_ROWS))
        return squares.unflatten(-1, (-1, _BLOCK_ROWS)).sum(-1).sqrt()

    errors = norms(result - wanted)  # keys that no query sees have no gradient, and must have no error
    return float((errors / norms(wanted)).where(errors != 0, 0).max())
