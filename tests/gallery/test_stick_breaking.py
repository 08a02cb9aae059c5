import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Bias, Causal, StickBreaking
from attnkit.layout import Axis, register
from attnkit.targets import DType
from attnkit.testing import assert_accurate_gradients
from attnkit.testing.eager import evaluating
from attnkit.traits import Rows

from .gallery import build, tensors


def test_two_runs_of_keys_merge_in_order():
    torch.manual_seed(0)
    q, k, v = (each.detach() for each in tensors(5, 6))
    attend, runs = ak.Attention(state=StickBreaking()), (slice(2, None), slice(2))
    with ak.interpret():
        whole, near, far = (attend(q, k[:, :, run], v[:, :, run]) for run in (slice(None), *runs))
    costs = torch.nn.functional.softplus(q @ k.repeat_interleave(2, 1).mT / math.sqrt(q.shape[3]))
    queries, keys = Axis("query", [register(5)]), Axis("key", [register(6)])
    rows = Rows(axis=queries, keys=keys, dtype=DType.float64, unit=1, coarse=False, site=None)
    with evaluating(q.device):
        merged, a, b = StickBreaking().merge(rows, *({"spent": costs[..., run].sum(-1, True)} for run in runs))
    torch.testing.assert_close(near * a + far * b, whole, rtol=0, atol=1e-12)
    torch.testing.assert_close(merged["spent"], costs.sum(-1, True))


@pytest.mark.slow
def test_rounding_does_not_reach_the_gradients_of_keys_after_the_stick_is_used_up():
    torch.manual_seed(0)
    attend, (q, k, v) = build("stick_breaking", 2000).attend, tensors(9, 2000, dtype=torch.float32)
    out = attend(q, k, v)
    assert_accurate_gradients(out, attend, q, k, v)
    assert not torch.autograd.grad(out.sum(), k)[0][:, :, :1500].any()


@pytest.mark.slow(most=0)
@pytest.mark.parametrize(("queries", "keys", "head"), [(3, 400, 32), (70, 600, 128)])
def test_rounding_does_not_add_up_in_the_gradient_of_a_slope(family, queries, keys, head):
    """The bias makes the stick last for hundreds of keys, and the slope's gradient weighs each by its distance."""
    inputs = {"slopes": family.randn(2) / 1000, "bias": family.randn(2, 1, keys) - 3}
    qkv = family.tensors(queries, keys, head=head, dtype=torch.float32)
    family.train(*qkv, score=[Alibi(), Bias()], mask=Causal(), state=StickBreaking(), inputs=inputs)


def test_a_state_cannot_foresee_a_field_that_it_lacks():
    class Mistaken(StickBreaking):
        foreseen = {"unpaid": "debt"}  # noqa: RUF012

    with ak.interpret(), pytest.raises(ak.InvalidConfig, match=r"`foreseen` names \['debt'\]"):
        ak.Attention(state=Mistaken())(*tensors(5, 6)).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_nan_shows_although_nothing_is_left_for_its_key(quick, dtype):
    q, k, v = quick.tensors(8, 400, heads=1, head=16, dtype=dtype)
    k[0, 0, 0, 0] = torch.nan
    assert ak.Attention(state=StickBreaking())(q, k, v).isnan().all()


def test_many_small_shares_add_up_in_16_bits(quick):
    q, k, v = quick.tensors(8, 6000, heads=1, head=16, dtype=torch.float16)
    quick.check(q, k, v.abs(), state=StickBreaking(), score=lambda s, b, h, i, j: s - 9)
