"""Loops stop short of padding, but only where nothing can read what they leave unwritten."""

import pytest
import torch

import attnkit as ak
from attnkit import dsl
from attnkit.backends.cpu import padding, rewrite
from attnkit.components import Causal, Prefetch, RegisterStaged
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, lane, register
from attnkit.targets import DType
from attnkit.testing import assert_accurate


@pytest.mark.parametrize("lanes_along", ["m", "k"])
def test_products_reductions_and_scans_leave_out_any_amount_of_padding(machine, lanes_along):
    m, k = (
        Axis(name, [lane(machine.lanes), register(64 // machine.lanes)] if name == lanes_along else [register(64)])
        for name in "mk"
    )
    n = Axis("n", [register(7)])

    def body(a, b, counts, out, out_sums):
        rows, terms = (counts.load(dsl.cube_index(), each) for each in range(2))
        dsl.padded(m, rows)
        dsl.padded(k, terms)
        at, own = (dsl.cube_index(), dsl.iota(m)), dsl.iota(m) < rows
        left = a.load(dsl.iota(m), dsl.iota(k), where=dsl.iota(k) < terms)
        total = dsl.Variable("total", DType.float32, m, n)
        found = dsl.product(total, left, b.load(dsl.iota(n), dsl.iota(k)), over=k, accumulate=False).wait()
        out.store(found + dsl.reduce_sum(left, k), *at, dsl.iota(n), where=own)
        out_sums.store(dsl.running_sum(left, k, reverse=True), *at, dsl.iota(k), where=own & (dsl.iota(k) < terms))

    counts = torch.tensor([[64, 64], [1, 1], [17, 33], [48, 16], [0, 5], [40, 0], [99, 50]], dtype=torch.int32)
    a, b = (torch.randint(-4, 5, (rows, 64)).float() for rows in (64, 7))
    tensors = {"a": a, "b": b, "counts": counts, "out": torch.zeros(7, 64, 7), "out_sums": torch.zeros(7, 64, 64)}
    assert len(padding.skippable(machine.trace(body, **tensors).body, machine.lanes)) == 2
    machine.agrees(body, len(counts), **tensors)


@pytest.mark.parametrize("way", ["variable", "value", "buffer", "another count", "another size"])
def test_padding_is_computed_if_a_tile_crosses_the_edge_of_its_region(host, way):
    axis = Axis("k", [register(64)])

    def body(x, out):
        whole = x.load(dsl.iota(axis))
        carried = dsl.Variable.of("carried", whole)
        before, buffer = (
            carried.get(),
            dsl.SharedBuffer("kept", DType.float32, MemoryLayout((MemoryDigit("k", 64, 1),)), 1)[0],
        )
        for step in dsl.loop(x.size(0) // 32):
            dsl.padded(axis, step + 1)
            if way == "variable":
                carried.set(carried.get() + 1)
            elif way == "buffer":
                buffer.store(whole)
            else:
                other = Axis("k", [register(48)]) if way == "another size" else axis
                dsl.padded(axis, step + (64 if way == "another count" else 1))
                out.store(before if way == "value" else x.load(dsl.iota(other)), dsl.iota(other))
        if way in ("variable", "buffer"):
            out.store(carried.get() if way == "variable" else buffer.load(axis), dsl.iota(axis))

    host.agrees(body, x=torch.arange(1.0, 65), out=torch.zeros(64))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, ["query", "key"]), ({"schedule": Prefetch(), "memory": RegisterStaged(buffers=2)}, ["query"])],
    ids=["sequential", "pipelined"],
)
def test_attention_skips_the_padding_of_any_step_that_stands_alone(fields, expected, monkeypatch):
    followed = []

    def skippable(*given):
        found = padding.skippable(*given)
        followed.extend(hint.attrs["axis"].name for hint in found)
        return found

    monkeypatch.setattr(rewrite, "skippable", skippable)
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 2, 70, 8), torch.randn(2, 1, 2, 135, 8)
    attend = ak.Attention(mask=Causal(), scale=0.123, **fields)
    assert_accurate(attend(q, k, v), attend, q, k, v)
    assert followed == expected
