import math

import pytest
import torch

import attnkit as ak
from attnkit.components import StickBreaking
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
