import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnkit._errors import InvalidConfig
from attnkit.layout import Axis, MemoryLayout, Owner, lane, plane, register, spread

KEYS = Axis("key", [register(4), lane(2, 32), register(4)])


def test_a_coordinate_is_the_sum_of_its_digits():
    assert [KEYS.coordinate(r, 32) for r in range(6)] == [4, 5, 6, 7, 12, 13]
    assert (KEYS.size, KEYS.registers, KEYS.without(Owner.REGISTER).size) == (32, 16, 2)


def test_equivalent_layouts_are_equal():
    assert Axis("i", [register(2), plane(1), register(3), lane(2), lane(4, 2)]) == Axis("i", [register(6), lane(8)])
    assert Axis("i", [lane(2), lane(4, 4)]) != Axis("i", [lane(8)])


def test_an_axis_splits_within_a_digit_but_only_evenly():
    assert Axis("i", [register(2), lane(8, 2)]).split(4) == ((register(2), lane(2, 2)), (lane(4, 4),))
    for size in (3, 64):
        with pytest.raises(InvalidConfig, match="does not split"):
            KEYS.split(size)


def test_an_empty_digit_is_refused():
    with pytest.raises(InvalidConfig, match="at least 1"):
        Axis("i", [register(0)])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.sampled_from([1, 3, 16, 24, 64]),
    st.sampled_from([1, 6, 8, 40, 64]),
    st.sampled_from([1, 2, 3, 4, 8]),
    st.sampled_from([4, 32, 64]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([1, 2, 4]),
)
def test_a_spread_gives_every_element_to_equally_many_units(rows, columns, planes, lanes, vector, run):
    down, across = spread(("row", rows), ("column", columns), planes=planes, lanes=lanes, vector=vector, run=run)
    i, j, unit, group = np.indices((down.registers, across.registers, lanes, planes))
    counts = np.zeros((rows, columns), int)
    np.add.at(counts, (down.coordinate(i, unit, group), across.coordinate(j, unit, group)), 1)
    assert counts.min() == counts.max() >= 1


def test_a_spread_gives_neighbouring_vectors_to_neighbouring_lanes():
    _, across = spread(("row", 64), ("column", 64), planes=4, lanes=32, vector=8)
    assert [across.coordinate(r, unit) for unit in range(8) for r in range(8)] == list(range(64))


@pytest.mark.parametrize(
    "layout",
    [
        MemoryLayout.rows(("row", 16), ("column", 24), padding=4),
        *(MemoryLayout.panels(("row", 16), ("column", 128), width, 8) for width in (16, 32, 64)),
    ],
)
def test_elements_lie_apart_and_within_the_buffer(layout):
    offsets = layout.offset(dict(zip(layout.shape, np.indices(tuple(layout.shape.values())), strict=True)))
    assert len(np.unique(offsets)) == offsets.size and offsets.max() < layout.elements


@pytest.mark.parametrize("width", [16, 32, 64])
def test_a_swizzle_spreads_eight_rows_over_all_banks(width):
    offsets = MemoryLayout.panels(("row", 16), ("column", 128), width, 8).offset({"row": np.arange(8), "column": 8})
    assert sorted(offsets // 8 % 8) == list(range(8))
