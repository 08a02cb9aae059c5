"""float32 on NVIDIA's matrix units. Only a GPU shows how the instruction rounds; the interpreter checks the layouts."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, MatrixTile, RegisterTile, StickBreaking


@pytest.mark.slow
@pytest.mark.parametrize(("head", "value"), [(64, 64), (72, 19), (128, 128)])
@pytest.mark.parametrize("fields", [{}, {"state": StickBreaking()}], ids=["softmax", "ordered"])
def test_split_products_obey_the_accuracy_rule(quick, head, value, fields):
    tensors = quick.tensors(70, 150, kv_heads=1, head=head, value=value, dtype=torch.float32)
    quick.train(*tensors, mask=Causal(), **fields)


@pytest.mark.gpu
def test_sums_of_one_sign_do_not_drift_and_an_infinity_stays_one():
    torch.manual_seed(0)
    q, k, v = (torch.rand(1, 2, size, 64, device="cuda") + 1 for size in (100, 20_000, 20_000))
    ak.testing.assert_accurate(ak.attention(q, k, v), ak.Blueprint(), q, k, v)
    v[0, 0, 5, 3] = math.inf
    out = ak.attention(q, k, v)
    assert out[0, 0, :, 3].isposinf().all() and out.isfinite().sum() == out.numel() - 100


@pytest.mark.parametrize(
    ("sizes", "tile"),
    [({}, MatrixTile(split=True)), ({"q_len": 1}, RegisterTile()), ({"head_dim": 256}, RegisterTile())],
)
def test_float32_is_split_unless_it_decodes_or_has_wide_heads(sizes, tile):
    program = ak.Attention().emit("sm_80", **{"head_dim": 32, "dtype": torch.float32, **sizes})
    assert program.config.implementation.tile == tile


def test_only_float32_on_nvidia_is_split():
    for target, dtype in ("gfx942", torch.float32), ("sm_90", torch.bfloat16):
        with pytest.raises(ak.Unavailable, match="only float32 is split"):
            ak.Attention(tile=MatrixTile(split=True)).emit(target, head_dim=64, dtype=dtype)
