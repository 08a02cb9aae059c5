import contextlib

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, StickBreaking
from attnkit.testing import assert_accurate_gradients


def relative(score, b, h, q_idx, kv_idx, *, table):
    return score + table[(q_idx - kv_idx) % 8]


def problem(dtype, device="cpu"):
    """Every cube adds to the table's gradient and, under an ordered state, to those of the keys and values."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 150, 32).to(device, dtype).requires_grad_() for heads in (4, 1, 1))
    return q, k, v, torch.randn(8).to(device).requires_grad_()


def gradients(attend, q, k, v, table):
    return torch.autograd.grad(attend(q, k, v, inputs={"table": table}).square().sum(), (q, k, v, table))


def assert_identical(runs):
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def deterministic_algorithms():
    return setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True)


states = pytest.mark.parametrize("state", [None, StickBreaking()], ids=["softmax", "ordered"])


@pytest.mark.slow
@states
def test_reproducible_gradients_are_accurate_and_repeat(hardware, state):
    if hardware.name == "gpu-sm_80":
        pytest.skip("the sums are those of the default kernels")
    attend = ak.Attention(score=relative, mask=Causal(), state=state, deterministic=True)
    q, k, v, table = problem(torch.bfloat16, hardware.device)
    assert_accurate_gradients(attend(q, k, v, inputs={"table": table}), attend, q, k, v, inputs={"table": table})
    runs = []
    for threads in (1, 2, 3, 5):
        with setting(torch.get_num_threads, torch.set_num_threads, threads):
            runs.append(gradients(attend, q, k, v, table))
    assert_identical(runs)


@pytest.mark.slow
@states
def test_the_order_of_waves_changes_no_bit(clang, state):
    attend, runs = ak.Attention(score=relative, mask=Causal(), state=state, deterministic=True), []
    for seed in (0, 1):
        with ak.simulate("gfx942", seed=seed):
            runs.append(gradients(attend, *problem(torch.bfloat16)))
    assert_identical(runs)


@pytest.mark.slow
def test_torchs_switch_selects_the_reproducible_kernels():
    asked, plain = (ak.Attention(score=relative, mask=Causal(), deterministic=each) for each in (True, False))
    expected = gradients(asked, *problem(torch.bfloat16))
    assert not torch.equal(gradients(plain, *problem(torch.bfloat16))[3], expected[3])
    with deterministic_algorithms():
        assert_identical([expected, gradients(plain, *problem(torch.bfloat16))])


def test_switching_on_after_the_forward_pass_is_refused():
    q, k, v, table = problem(torch.bfloat16)
    out = ak.Attention(score=relative, mask=Causal())(q, k, v, inputs={"table": table})
    with deterministic_algorithms(), pytest.raises(ak.Unavailable, match="before the forward pass"):
        out.sum().backward()


def test_an_exact_sum_does_not_hide_nan():
    q, k, v, table = problem(torch.bfloat16)
    out = ak.Attention(score=relative, mask=Causal(), deterministic=True)(q, k, v, inputs={"table": table})
    upstream = torch.ones_like(out)
    upstream[0, 0, 20, 0] = torch.nan
    assert torch.autograd.grad(out, table, upstream)[0].isnan().all()
