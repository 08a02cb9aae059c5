from pathlib import Path

import numpy as np
import pytest
import torch

from attnkit.blueprint import Blueprint
from attnkit.cli.options import Shape
from attnkit.cli.pictures import SKIPPED, VISIBLE, Pictures
from attnkit.cli.workload import Workload
from attnkit.components import Alibi, MatrixTile, PlanePartitioner, SlidingWindow
from attnkit.layout import Owner
from attnkit.targets import get_target
from attnkit.traits import Tiling

GFX942 = get_target("gfx942")
BLOCKS = {"tile": MatrixTile("32x32x8"), "partitioner": PlanePartitioner(2), "tiling": Tiling(partition={"seq_kv": 1})}


def pictures(head=0, **fields):
    workload = Workload.of(Blueprint(**BLOCKS, **fields), Shape(head_dim=32, q_len=128, kv_len=150), GFX942)
    return Pictures.of(workload, GFX942, head, 0), workload.tensors()


def test_the_mask_and_the_bias_are_the_blueprints():
    drawn, tensors = pictures(head=3, mask=SlidingWindow(20), score=Alibi())
    distance = np.arange(128)[:, None] + 22 - np.arange(150)
    visible = (distance >= 0) & (distance < 20)
    np.testing.assert_array_equal(drawn.fate == VISIBLE, visible)
    np.testing.assert_allclose(drawn.bias[visible], -distance[visible] * tensors.inputs["slopes"][0, 3].item(), 1e-6)
    assert (drawn.fate[:64, 99:] == SKIPPED).all()
    assert (drawn.fate[64:, :67] == SKIPPED).all()


def test_blocks_that_a_captured_table_empties_are_skipped():
    wanted = torch.arange(150) // 32 == 2
    fate = pictures(mask=lambda b, h, q_idx, kv_idx: wanted[kv_idx])[0].fate
    np.testing.assert_array_equal(fate, np.broadcast_to(np.where(wanted, VISIBLE, SKIPPED), (128, 150)))


def test_owners_are_those_of_the_matrix_instruction():
    drawn, (query, key) = pictures()[0], np.indices((64, 32))
    np.testing.assert_array_equal(drawn.owners(Owner.LANE), query % 32 + 32 * (key // 4 % 2))
    np.testing.assert_array_equal(drawn.owners(Owner.PLANE), query // 32)


def test_it_draws_in_the_terminal(attnkit):
    status, output, _ = attnkit("show bloom --target cpu --q-len 128 --head-dim 16")
    assert status == 0
    for expected in ("50.4% of the scores are visible", "\n   124  ####", "Bias", "plane 0: queries 0-"):
        assert expected in output


@pytest.mark.slow
def test_it_draws_an_image(attnkit):
    pytest.importorskip("matplotlib")
    Path("a.toml").write_text("format = 1\nextends = 'bloom'\nname = '$\\not{math$'")
    assert attnkit("show a.toml --target sm_80 --q-len 64 --image a.png").status == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [("--image a.gif", "expected a .png"), ("--heads 2 --head 2", "no head 2"), ("--q-len 9000", "8192 x 8192")],
)
def test_what_cannot_be_drawn_is_refused(attnkit, options, message):
    status, _, errors = attnkit(f"show llama --target cpu {options}")
    assert (status, message in errors) == (1, True), errors
