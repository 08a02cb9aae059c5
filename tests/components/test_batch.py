"""Orders that even out causal work."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit import dsl
from attnkit.components import Causal, Grid, Persistent
from attnkit.runtime import interpreter
from attnkit.runtime.executor import Binding, Geometry
from attnkit.targets import DType, get_target
from attnkit.testing import Harness
from attnkit.traits import Extent

ORDERS = [Grid(level=True), Persistent(), Persistent(look_ahead=False), Persistent(paired=False)]


@pytest.mark.slow
@pytest.mark.parametrize("order", [*ORDERS, Grid(whole_heads=True)], ids=repr)
def test_each_piece_is_dealt_once_among_any_number_of_cubes(order, monkeypatch):
    @settings(max_examples=60)
    @given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 13), st.integers(1, 12))
    def deals(sequences, heads, tiles, processors):
        monkeypatch.setattr("attnkit.runtime.interpreter._Interpreter.processors", lambda self: processors)
        assert (Harness().batch(order, sequences, heads, tiles) == 1).all()

    deals()


@pytest.mark.parametrize("window", [16, 32, 64])
def test_persistent_cubes_share_the_steps_of_a_window_evenly(window):
    heads, tiles, cubes, target = 32, 64, 132, get_target("sm_90")
    with dsl.kernel("steps", target, 1) as kernel:
        dsl.launch(cubes)
        steps = dsl.Variable.of("steps", dsl.full(0, DType.int32))
        for work in Persistent().work(Extent(*(dsl.full(size, DType.int32) for size in (1, heads, tiles)))):
            steps.set(steps.get() + dsl.minimum(work.tile, window) + 1)
        dsl.Tensor("out", DType.int32, [cubes], writable=True).store(steps.get(), dsl.cube_index())
    out = torch.zeros(cubes, dtype=torch.int32)
    binding = Binding({"out": Geometry(0, (cubes,), (1,))}, {}, cubes, cubes)
    interpreter.executor(target).load(kernel).bind(binding)([out.data_ptr()])
    assert out.sum() == heads * (torch.arange(tiles).clamp(max=window) + 1).sum()
    assert out.max() < 1.05 * out.float().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS, ids=repr)
@pytest.mark.parametrize(("heads", "length"), [(7, 2100), (1, 40_000), (331, 300)])
def test_the_order_changes_no_bit_over_many_rounds(order, heads, length):
    """The order depends on the queries alone, so a few keys will do."""
    q, k, v = torch.randn(3, 3, heads, length, 64, device="cuda", dtype=torch.bfloat16)
    tensors, mask = (q, k[:, :, :500], v[:, :, :500]), Causal(align="start")
    assert torch.equal(*(ak.Attention(mask=mask, batch=each)(*tensors) for each in (order, Grid())))
