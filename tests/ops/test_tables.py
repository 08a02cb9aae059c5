"""Tables that scores read in ways of their own: flat, by class, along the diagonals of squares, or as scalars."""

import math

import pytest
import torch

import attnkit as ak
from attnkit import dsl
from attnkit.components import Causal, SlidingWindow
from attnkit.layout import Axis, register
from attnkit.targets import get_target

pytestmark = pytest.mark.filterwarnings("ignore:.*compares q_idx with kv_idx")
WIDTH, LENGTH = 14, 196


def down(i, j):
    return i // WIDTH - j // WIDTH


def across(i, j):
    return i % WIDTH - j % WIDTH


def bucket(distance):
    far = 8 + (torch.log(distance.abs().clamp(min=8) / 8) * (8 / math.log(8))).long()
    return torch.where(distance.abs() < 8, distance.abs(), far.clamp(max=15)) + 16 * (distance < 0)


FLAT = {
    "wrapped": ((2, 27, 27), lambda s, b, h, i, j, *, w, x: s + w[h, down(i, j), across(i, j)]),
    "one index": ((729, 2), lambda s, b, h, i, j, *, w, x: s + w[(down(i, j) + 13) * 27 + across(i, j) + 13, h]),
    "loaded": ((2, 40), lambda s, b, h, i, j, *, w, x: s * w[h, x[i] - x[j]].exp()),
    "clamped": ((7, 9), lambda s, b, h, i, j, *, w, x: s + w[down(i, j).clamp(-3, 3), x[j] % 9]),
    "of each query": ((LENGTH, 27), lambda s, b, h, i, j, *, w, x: s + w[i, down(i, j)]),
}


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("name", FLAT)
def test_a_table_that_both_tokens_index_is_read_flat(quick, name):
    (shape, score), places = FLAT[name], torch.randint(20, (LENGTH,)).to(quick.device)
    table = quick.randn(*shape[::-1]).permute(*reversed(range(len(shape)))) if len(name) % 2 else quick.randn(*shape)
    inputs = {"w": table, "x": places}
    assert "flat_" in ak.Attention(score=score).emit("sm_90", head_dim=128, dtype="bfloat16", inputs=inputs).source
    quick.train(*quick.tensors(LENGTH, kv_heads=1, head=128), inputs=inputs, score=score, mask=Causal())


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("far", [20, -21, 2**32, -(2**40)])
def test_one_key_whose_index_is_out_of_range_is_reported(quick, unchecked, far):
    attend = ak.Attention(score=lambda s, b, h, i, j, *, w, x, y: s + w[x[i] - y[j]], mask=SlidingWindow(300))
    (q, k, v), x = quick.tensors(130, 700, heads=1, head=128), torch.zeros(130, dtype=torch.int64, device=quick.device)
    for key, reported in (0, False), (500, True):
        y = torch.zeros(700, dtype=torch.int64).index_fill(0, torch.tensor(key), -far).to(quick.device)
        out = attend(q, k, v, inputs={"w": quick.randn(20), "x": x, "y": y})
        assert bool(unchecked.take()) == reported == bool(out.isnan().any())


@pytest.mark.parametrize(
    ("index", "spans"),
    [
        (lambda d: d.clamp(0, 128), [128, 0]),
        (lambda d: (d + 5).clamp(max=40), [35]),
        (lambda d: (-d).clamp(min=0), [0]),
        (bucket, [50, -50]),
        (lambda d: d.clamp(-5000, 5000), []),
        (lambda d: d.clamp(0, 9) + d % 2, []),
    ],
)
def test_a_plateau_starts_where_an_index_stops_changing(index, spans):
    with dsl.kernel("probe", get_target("sm_90"), 1), dsl.valid_where(lambda: False):
        axes = [Axis(name, [register(2)]) for name in ("query", "key")]
        q_idx, kv_idx = (dsl.iota(axis) + dsl.scalar(axis.name, dsl.iota(axis).dtype) for axis in axes)
        bias = dsl.Indexed(dsl.Tensor("w", dsl.as_tile(0.0).dtype, [None]))[index(q_idx - kv_idx)]
        assert [min(each.span, key=abs) for each in dsl.plateaus(bias, *axes)] == spans


@pytest.mark.slow(most=2)
@pytest.mark.parametrize(("head", "dtype"), [(128, torch.bfloat16), (64, torch.float16)])
@pytest.mark.parametrize("scaling", [False, True])
def test_far_tiles_read_and_credit_the_last_bucket(quick, head, dtype, scaling):
    def score(s, b, h, i, j, *, q_pos, w):
        return s * w[bucket(q_pos - j), h].exp() if scaling else s + w[bucket(q_pos - j), h]

    tensors = quick.tensors(470, 530, kv_heads=1, head=head, dtype=dtype)
    quick.train(*tensors, inputs={"w": quick.randn(32, 2) / 2}, score=score)


@pytest.mark.slow
def test_a_last_bucket_that_is_out_of_range_is_reported_only_if_it_is_read(quick, unchecked):
    attend = ak.Attention(score=lambda s, b, h, i, j, *, w: s + w[(i - j).clamp(0, 200)], mask=Causal())
    for length, reported in (200, False), (640, True):
        out = attend(*quick.tensors(length, heads=1, head=128), inputs={"w": quick.randn(200)})
        assert bool(unchecked.take()) == reported == bool(out.isnan().any())


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("width", [16, 32, 48, 64])
def test_an_image_whose_width_suits_a_plane_follows_diagonals(family, width):
    def score(s, b, h, i, j, *, w):
        return s + w[h, (i // width - j // width).clamp(-2, 2), i % width - j % width]

    inputs = {"w": family.randn(2, 5, 2 * width - 1)}
    program = ak.Attention(score=score, mask=Causal()).emit(
        "sm_90", head_dim=128, dtype="bfloat16", inputs=inputs, backward=True
    )
    assert all(each.main.terms["diagonal"].reads for each in (program, program.backward))
    family.train(*family.tensors(300, 290, kv_heads=1, head=128), inputs=inputs, score=score, mask=Causal())


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (6, 1)])
def test_a_table_of_classes_is_chosen_from_or_else_read(family, shape):
    def score(s, b, h, i, j, *, w, x, y):
        return s + w[x[i], h, y[j]]

    x, y = (torch.randint(-size, size, (200,)).to(family.device) for size in shape)
    inputs = {"w": family.randn(shape[0], 2, shape[1]), "x": x, "y": y}
    family.train(*family.tensors(200, kv_heads=1, head=128), inputs=inputs, score=score)
