"""Every standard component keeps the contracts of its trait."""

import pytest

from attnkit import components as c
from attnkit.testing import check

INTERPRETED = [
    (c.Softcap(5.0), "cpu"),
    (c.Alibi(), "gfx942"),
    (c.Bias(), "cpu"),
    (c.Causal(), "cpu"),
    (c.SlidingWindow(70, align="start"), "cpu"),
    (c.Window(3, 80), "gfx942"),
    (c.TensorMask(), "cpu"),
    (c.Softmax(sinks=True), "gfx942"),
    (c.Softmax(slack=0.0), "cpu"),
    (c.Sigmoid(), "cpu"),
    (c.Softpick(), "cpu"),
    (c.DirectReader(), "cpu"),
    (c.DirectWriter(), "cpu"),
    (c.RegisterTile(), "cpu"),
    (c.MatrixTile(), "sm_90"),
    (c.MatrixTile("16x8x16"), "sm_80"),
    (c.UnitPartitioner(), "gfx942"),
    (c.PlanePartitioner(), "sm_90"),
    (c.PartitionedStage(query="shared", output="shared"), "gfx942"),
    (c.GradientStage(fused=True), "sm_90"),
    (c.RegisterStaged(2), "gfx942"),
    (c.AsyncCopy(2), "sm_80"),
    (c.BulkCopy(), "sm_90"),
    (c.BulkCopy(3, held_buffers=2), "sm_90"),
    (c.Sequential(), "cpu"),
    (c.Prefetch(), "sm_90"),
    (c.ProducerConsumer(take_turns=True), "sm_90"),
    (c.Grid(), "cpu"),
    (c.Persistent(), "cpu"),
]


def name_of(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.mark.slow
@pytest.mark.parametrize(("component", "target"), INTERPRETED, ids=name_of)
def test_a_standard_component_keeps_its_contracts(component, target):
    assert "attends accurately" in check(component, target=target)


@pytest.mark.slow
@pytest.mark.usefixtures("clang")
@pytest.mark.parametrize("component", [c.MatrixTile("16x16x16"), c.Softmax(), c.Persistent()], ids=name_of)
def test_contracts_hold_in_hip_source(component):
    assert "attends accurately" in check(component, target="gfx942", compiled=True, gradients=False)
