"""Sequences of different lengths, laid out densely, packed and in pages."""

import itertools
import math

import pytest
import torch

import attnkit as ak
from attnkit.testing import assert_accurate


def on(*backends):
    """Narrow the `family` fixture, where a test's kernels are not worth compiling for every back end."""
    marked = [pytest.param(each, marks=[pytest.mark.gpu] * each.startswith("gpu")) for each in backends]
    return pytest.mark.parametrize("family", marked, indirect=True)


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths, device):
    return indices([0, *itertools.accumulate(lengths)], device)


def pack(sequences):
    """[1, heads, length, dim] tensors, end to end as [total, heads, dim]."""
    return torch.cat([each[0].transpose(0, 1) for each in sequences])


def unpack(packed, lengths):
    return [each.transpose(0, 1)[None] for each in packed[: sum(lengths)].split(list(lengths))]


def junk(shape, like):
    """NaN, or for integers their largest value."""
    fill = math.nan if like.is_floating_point() else torch.iinfo(like.dtype).max
    return torch.full(shape, fill, device=like.device).to(like.dtype)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def rotary_tables(positions, pairs, device):
    angles = torch.arange(positions)[:, None] * 10000.0 ** (-torch.arange(pairs) / pairs)
    return {"cos": angles.cos().to(device), "sin": angles.sin().to(device)}


def rotated(x, cos, sin, interleaved=False, first=0):
    """[..., tokens, dim] in float64, rotated as complex numbers from position `first`."""
    x, pairs = x.double().clone(), cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turn = torch.complex(cos.double(), sin.double())[first : first + x.shape[-2]]
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


class Pages:
    """Shuffled pages for sequences of these lengths. Entries of the table that are not in use are invalid."""

    def __init__(self, lengths, page_size, device, layout="NHD", contiguous=False):
        self.lengths, self.page_size, self.device, self.layout = list(lengths), page_size, device, layout
        counts = [1 if contiguous else -(-length // page_size) for length in lengths]
        self.count = len(lengths) if contiguous else sum(counts) + 2
        order = iter(range(self.count) if contiguous else torch.randperm(self.count).tolist())
        self.rows = [[next(order) if place < count else -7 for place in range(max(counts) + 1)] for count in counts]
        self.table = None if contiguous else indices(self.rows, device)

    def slots(self, b):
        size = self.page_size
        return [self.rows[b][j // size] * size + j % size for j in range(self.lengths[b])]

    def flat(self, sequences):
        """[slots, heads, dim], with junk in every slot that is not in use."""
        tokens = pack(sequences)
        cache = junk((self.count * self.page_size, *tokens.shape[1:]), tokens)
        slots = [slot for b in range(len(sequences)) for slot in self.slots(b)]
        cache.view(torch.uint8)[slots] = tokens.contiguous().view(torch.uint8)
        return cache

    def cache(self, sequences):
        cache = self.flat(sequences).unflatten(0, (self.count, self.page_size))
        return cache if self.layout == "NHD" else cache.transpose(1, 2).contiguous()

    def paged(self, q_lengths=None, **options):
        packed = None if q_lengths is None else offsets(q_lengths, self.device)
        return ak.Paged(self.table, indices(self.lengths, self.device), packed, layout=self.layout, **options)


class Batch:
    """Random sequences, each of which is its own dense problem."""

    def __init__(self, backend, q_lengths, kv_lengths, *, heads=4, kv_heads=2, head=64, dtype=torch.bfloat16):
        self.backend, self.q_lengths, self.kv_lengths = backend, list(q_lengths), list(kv_lengths)
        drawn = [
            backend.tensors(queries, keys, heads=heads, kv_heads=kv_heads, head=head, dtype=dtype)
            for queries, keys in zip(q_lengths, kv_lengths, strict=True)
        ]
        self.q, self.k, self.v = map(list, zip(*drawn, strict=True))

    def packed(self):
        """The keywords of a call on packed tensors."""
        sequences = ak.Packed(*(offsets(each, self.backend.device) for each in (self.q_lengths, self.kv_lengths)))
        return {"q": pack(self.q), "k": pack(self.k), "v": pack(self.v), "sequences": sequences}

    def pages(self, page_size=16, **options):
        return Pages(self.kv_lengths, page_size, self.backend.device, **options)

    def paged(self, pages=None, *, dense=False):
        """The keywords of a call on a cache. `dense` queries are [batch, heads, seq, dim]."""
        pages = pages or self.pages()
        q, sequences = (torch.cat(self.q), pages.paged()) if dense else (pack(self.q), pages.paged(self.q_lengths))
        return {"q": q, "k": pages.cache(self.k), "v": pages.cache(self.v), "sequences": sequences}

    def split(self, result, packed):
        return unpack(result, self.q_lengths) if packed else result.split(1)

    def verify(self, attend, out, lse=None, inputs=None, scale=None):
        """Assert the accuracy rule for each sequence. `inputs` may be a function of the sequence's number."""
        outs = self.split(out, out.ndim == 3)
        lses = [None] * len(outs) if lse is None else self.split(lse, out.ndim == 3)
        for b, tensors in enumerate(zip(self.q, self.k, self.v, strict=True)):
            own = inputs(b) if callable(inputs) else inputs
            assert_accurate(outs[b], attend, *tensors, inputs=own, lse=lses[b], scale=scale)

    def check(self, attend, call, inputs=None, **options):
        """Attend, and verify the output and any LSE."""
        has_lse = attend.blueprint.state is None or attend.blueprint.state.has_lse
        result = attend(**call, inputs=inputs, return_lse=has_lse, **options)
        out, lse = result if has_lse else (result, None)
        self.verify(attend, out, lse, inputs)
        return out
