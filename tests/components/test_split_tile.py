"""float32 on NVIDIA's matrix units. Only a GPU shows how the instruction rounds; the interpreter checks the layouts."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import BulkCopy, Causal, GradientStage, MatrixTile, RegisterTile, StickBreaking

PREFERRED, BY_PLANES = MatrixTile(split=True), MatrixTile("16x8x16", split=True)
CASES = {
    "narrow": (64, 64, {}),
    "odd": (72, 19, {}),
    "usual": (128, 128, {}),
    "wide": (256, 160, {}),
    "divided": (320, 320, {}),
    "ordered": (128, 128, {"state": StickBreaking()}),
    "by-planes": (72, 72, {"tile": BY_PLANES}),
    "fused": (32, 32, {"tile": PREFERRED, "backward": Implementation(stage=GradientStage(held="shared", fused=True))}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_split_products_obey_the_accuracy_rule(quick, name):
    head, value, fields = CASES[name]
    tensors = quick.tensors(70, 150, kv_heads=1, head=head, value=value, dtype=torch.float32)
    quick.train(*tensors, mask=Causal(), **fields)


@pytest.mark.slow
@pytest.mark.parametrize(("head", "value"), [(64, 64), (128, 128), (72, 19)])
def test_split_products_decode(quick, head, value):
    quick.check(*quick.tensors(2, 700, heads=6, kv_heads=2, head=head, value=value, dtype=torch.float32), mask=Causal())


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 100])
def test_sums_of_one_sign_do_not_drift_and_an_infinity_stays_one(queries):
    torch.manual_seed(0)
    q, k, v = (torch.rand(1, 2, size, 128, device="cuda") + 1 for size in (queries, 20_000, 20_000))
    ak.testing.assert_accurate(ak.attention(q, k, v), ak.Blueprint(), q, k, v)
    v[0, 0, 5, 3] = math.inf
    out = ak.attention(q, k, v)
    assert out[0, 0, :, 3].isposinf().all() and out.isfinite().sum() == out.numel() - queries


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [PREFERRED, BY_PLANES], ids=["preferred", "by-planes"])
def test_either_instruction_follows_the_forward_pass_at_huge_scores(tile):
    torch.manual_seed(0)
    attend = ak.Attention(tile=PREFERRED, backward=Implementation(tile=tile))
    q, k, v = ((torch.randn(1, 2, 200, 96, device="cuda") * size).requires_grad_() for size in (3000, 3000, 1))
    ak.testing.assert_accurate_gradients(attend(q, k, v), attend, q, k, v)


@pytest.mark.parametrize(
    ("target", "sizes", "tile"),
    [
        ("sm_80", {}, BY_PLANES),
        ("sm_80", {"head_dim": 256}, RegisterTile()),
        ("sm_90", {"head_dim": 256}, PREFERRED),
        ("sm_90", {"q_len": 1}, BY_PLANES),
    ],
)
def test_float32_is_split_unless_its_heads_are_too_wide(target, sizes, tile):
    program = ak.Attention().emit(target, **{"head_dim": 32, "dtype": torch.float32, **sizes})
    assert program.config.implementation.tile == tile


def test_a_wide_sweep_is_left_to_fma():
    attend = ak.Attention(state=lambda score, row: row.softmax(score) - 0.5 * row.softmax(2 * score))
    for head in (64, 256):
        kernels = attend.emit("sm_90", head_dim=head, dtype=torch.float32).kernels
        assert any("mma.sync" in each.source for each in kernels) == (head == 64)


def test_only_float32_on_nvidia_is_split():
    for target, dtype in ("gfx942", torch.float32), ("sm_90", torch.bfloat16):
        with pytest.raises(ak.Unavailable, match="only float32 is split"):
            ak.Attention(tile=MatrixTile(split=True)).emit(target, head_dim=64, dtype=dtype)


def test_a_copy_engine_cannot_split():
    attend = ak.Attention(tile=PREFERRED, memory=BulkCopy())
    with pytest.raises(ak.InvalidConfig, match="BulkCopy copies bytes"):
        attend.emit("sm_90", head_dim=64, dtype=torch.float32)
