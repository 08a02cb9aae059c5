"""Integer arithmetic in whole kernels."""

import pytest
import torch

import attnkit as ak
from attnkit.compat import flex_attention
from attnkit.components import Causal, Normaliser
from attnkit.traits.widening import LONGEST_SEQUENCE
from tests.serving.batches import on


def test_a_gaussian_bias_favours_near_keys_past_the_root_of_the_largest_int32():
    q, (k, v) = torch.randn(1, 1, 1, 16), torch.randn(2, 1, 1, 50_000, 16)
    got = flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score - (i - j) ** 2 / 1e4)
    weights = (q.double() @ k.double().mT / 4 - torch.arange(50_000) ** 2 / 1e4).softmax(-1)
    torch.testing.assert_close(got, (weights @ v.double()).float())


@on("cpu", "simulate-gfx942", "gpu")
def test_a_window_may_be_the_largest_int32_of_a_tensor(family):
    def window(b, h, q_idx, kv_idx, *, q_pos, reach):
        return (kv_idx <= q_pos + reach[h]) & (q_pos - kv_idx <= reach[h]) & (kv_idx - q_pos - reach[h] < 1)

    reach = torch.tensor([2**31 - 1, 5], dtype=torch.int32, device=family.device)
    family.check(*family.tensors(150, heads=2, head=16), mask=window, inputs={"reach": reach})


class Scaled(Normaliser):
    def weight(self, score, *, q_len, kv_len):
        return score.sigmoid() * (2.0**40 / (q_len * kv_len * 2**30))


@on("interpret-cpu")
@pytest.mark.parametrize(
    "fields",
    [
        {"key_reader": lambda load, b, h, token, column: load(token, column) + load(token + 2**32, column)},
        {"value_reader": [lambda load, b, h, token, column: load(token * 2**31 // 2**32, column)] * 2},
        {"writer": lambda value, b, h, token, column: value + (token << 28) / 2**33},
        {"mask": lambda b, h, i, j, *, q_len: (i * 2654435761 + j * 2**31) % 7 < 4},
        {"mask": lambda b, h, i, j, *, q_len: (i.int() * 1664525 + j.int() * 1013904223) % 7 < 4},
        {"mask": lambda b, h, i, j, *, q_len, shift: i + shift > j, "inputs": {"shift": 2**31 - 1}},
        {"state": Scaled()},
    ],
    ids=["reader", "stack", "writer", "hash", "hash of 32 bits", "input", "normaliser"],
)
def test_every_hook_agrees_with_the_reference(family, fields):
    family.check(*family.tensors(40, heads=1, head=8), **fields)


@on("cpu", "gpu")
def test_a_product_of_an_input_s_sizes_does_not_wrap(family):
    def by_area(score, b, h, q_idx, kv_idx, *, table):
        return score * (table.shape[0] * table.size(1) / 2**33) + kv_idx * (table.numel() / 2**36)

    table = torch.zeros((), device=family.device).expand(2**17, 2**16)
    q, k, v = family.tensors(24, heads=1, head=8, dtype=torch.float32)
    weights = (q.double() @ k.double().mT / 8**0.5 + torch.arange(24, device=q.device) / 8).softmax(-1)
    got = ak.Attention(score=by_area)(q, k, v, inputs={"table": table})
    torch.testing.assert_close(got, (weights @ v.double()).float())


@on("interpret-sm_90", "gpu")
def test_a_gpu_gives_nan_for_a_zero_divisor_and_reports_it(family, unchecked):
    def periodic(score, b, h, q_idx, kv_idx, *, period):
        return score + kv_idx % period[h]

    attend, tensors = ak.Attention(score=periodic), family.tensors(150, heads=2, head=16)
    sound = attend(*tensors, inputs={"period": torch.tensor([3, 5], device=family.device)})
    assert sound.isfinite().all() and not unchecked.take()
    spoilt = attend(*tensors, inputs={"period": torch.tensor([3, 0], device=family.device)})
    (message,) = unchecked.take()
    assert message.endswith("periodic: an integer is divided by zero.")
    assert torch.equal(spoilt[:, 0], sound[:, 0]) and spoilt[:, 1].isnan().all()


@on("cpu")
def test_dividing_by_zero_raises_only_at_a_visible_position(family):
    def chunked(b, h, q_idx, kv_idx, *, chunk):
        return q_idx // chunk == kv_idx // chunk

    def periodic(score, b, h, q_idx, kv_idx, *, q_pos, shift):
        return score + 7 % (q_pos - kv_idx + shift)

    tensors = family.tensors(24, heads=1, head=8)
    family.check(*tensors, score=periodic, mask=Causal(), inputs={"shift": 1})
    with pytest.raises(ak.InvalidInput, match=r"periodic: an integer is divided by zero"):
        family.check(*tensors, score=periodic, mask=Causal(), inputs={"shift": 0})
    with pytest.raises(ak.InvalidInput, match=r"chunked: an integer is divided by zero"):
        family.check(*tensors, mask=chunked, inputs={"chunk": 0})


@on("interpret-cpu")
@pytest.mark.parametrize("step", [LONGEST_SEQUENCE, LONGEST_SEQUENCE + 1, -LONGEST_SEQUENCE - 1])
def test_an_input_on_either_side_of_the_32_bit_limit_does_not_wrap(family, step):
    def mask(b, h, q_idx, kv_idx, *, q_len, step):
        return (step + step > 0) == (kv_idx < 5)

    family.check(*family.tensors(8, heads=1, head=8), mask=mask, inputs={"step": step})
