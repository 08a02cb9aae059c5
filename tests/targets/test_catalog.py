import numpy as np
import pytest
import torch

from attnkit._errors import InvalidConfig, Unavailable
from attnkit.layout import Axis
from attnkit.targets import DType, get_target, target_names


def test_targets_are_found_as_drivers_spell_them():
    assert get_target(" GFX942:sramecc+:xnack-") is get_target("gfx942")
    assert [get_target(name).name for name in target_names()] == list(target_names())


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(Unavailable, match=r"'gfx803'.*gfx942"):
        get_target("gfx803")


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_90"])
def test_every_element_of_a_matrix_operand_has_one_owner(name):
    target = get_target(name)
    for each in target.instructions:
        m, n, k = each.shape
        operands = [(each.a_m, each.k, (m, k)), (each.c_m, each.c_n, (m, n))]
        for first, second, shape in operands + ([] if each.asynchronous else [(each.b_n, each.k, (n, k))]):
            down, across = Axis("down", first), Axis("across", second)
            i, j, lane, plane = np.indices((down.registers, across.registers, target.plane_size, each.planes))
            counts = np.zeros(shape, int)
            np.add.at(counts, (down.coordinate(i, lane, plane), across.coordinate(j, lane, plane)), 1)
            assert (counts == 1).all(), each.mnemonic


def test_element_types_agree_with_torchs():
    for dtype in DType:
        theirs = getattr(torch, dtype.name)
        assert (DType.of(theirs), dtype.bytes, dtype.is_float) == (dtype, theirs.itemsize, theirs.is_floating_point)


def test_element_types_have_short_names():
    assert [DType.of(name) for name in ("BF16", "half", "f32")] == [DType.bfloat16, DType.float16, DType.float32]
    with pytest.raises(InvalidConfig, match="unknown dtype"):
        DType.of(torch.complex64)
