"""Gradients at the edges: of sizes, of values, and of what requires one."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import (
    Alibi,
    Bias,
    Causal,
    Sigmoid,
    SlidingWindow,
    Softcap,
    Softmax,
    Softpick,
    StickBreaking,
    TensorMask,
    Window,
)
from attnkit.testing import assert_accurate_gradients

from .hooks import same_document
from .strategies import misaligned, tokens_first


def gradients_of(out, *tensors):
    return torch.autograd.grad(out, tensors, torch.ones_like(out))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "value"), [(1, 1), (6, 59), (128, 128), (192, 128), (256, 256), (576, 512), (1024, 1024)]
)
def test_any_head_size_trains(quick, head, value):
    quick.train(*quick.tensors(33, 70, head=head, value=value), mask=Causal())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "gfx942", "gfx950", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_widest_heads_have_a_backward_pass(target, dtype):
    verdict = ak.Attention().supports(target, head_dim=256, dtype=dtype, backward=True)
    assert verdict, verdict.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "head", "dtype"), [("gfx942", 40, torch.float32), ("gfx1100", 160, torch.bfloat16)], ids=str
)
def test_an_ordered_state_trains_where_matrix_tiles_do_not_fit(clang, target, head, dtype):
    torch.manual_seed(0)
    attend, tensors = ak.Attention(state=StickBreaking()), [torch.randn(1, 1, 37, head, dtype=dtype) for _ in "qkv"]
    with ak.simulate(target):
        assert assert_accurate_gradients(attend(*(x.requires_grad_() for x in tensors)), attend, *tensors)


def test_a_normaliser_trains_under_a_mask_that_is_known_to_hide_everything(quick):
    out, _ = quick.train(*quick.tensors(20, 70), state=Softpick(), mask=~Window(None, None))
    assert not out.any()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulate-gfx942"], indirect=True)
def test_a_head_too_wide_for_matrix_tiles_trains(backend):
    backend.train(*backend.tensors(20, 30, heads=1, head=256, dtype=torch.float32), mask=Causal())


@pytest.mark.slow
@pytest.mark.parametrize(("head", "dtype"), [(64, torch.bfloat16), (128, torch.float16)], ids=str)
def test_long_sequences_keep_every_processor_busy(hardware, head, dtype):
    length, heads = (1100, 48) if hardware.large else (300, 4)
    tensors = hardware.tensors(length, length + 77, heads=heads, kv_heads=heads // 2, head=head, dtype=dtype)
    hardware.train(*tensors, mask=Causal())


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_an_empty_problem_gives_zero_gradients(quick, sizes):
    tensors = quick.tensors(**{"queries": 9, "keys": 9, **sizes})
    out, _ = quick.train(*tensors, mask=Causal())
    for tensor, gradient in zip(tensors, gradients_of(out, *tensors), strict=True):
        assert gradient.shape == tensor.shape and not gradient.any()


@pytest.mark.slow
def test_rows_that_see_no_key_have_no_gradient(backend):
    q, k, v = backend.tensors(200, 40)
    (gradient,) = gradients_of(backend.train(q, k, v, mask=Causal())[0], q)
    assert not gradient[:, :, :160].any()


def test_masked_rows_and_keys_have_no_gradient(quick):
    q, k, v = quick.tensors(8)
    mask = torch.zeros(8, 8, dtype=torch.bool, device=quick.device)
    mask[:4, 3:] = True
    d_q, d_k, d_v = gradients_of(quick.train(q, k, v, mask=TensorMask(), inputs={"mask": mask})[0], q, k, v)
    assert not d_q[:, :, 4:].any() and not d_k[:, :, :3].any() and not d_v[:, :, :3].any()


@pytest.mark.slow
def test_keys_before_every_window_may_be_nan(family):
    q, k, v = family.tensors(70, 301)
    k[:, :, :224] = v[:, :, :224] = math.nan
    d_k, d_v = gradients_of(family.train(q, k, v, mask=SlidingWindow(8))[0], k, v)
    assert not d_k[:, :, :224].any() and not d_v[:, :, :224].any()


@pytest.mark.slow
@pytest.mark.parametrize("size", [32.0, -32.0, 2.0**17, -(2.0**17)])
def test_equal_scores_of_any_size_share_the_gradient(family, size):
    q, k, v = family.tensors(17, 150)
    out, _ = family.check(q.fill_(abs(size)), k.fill_(size), v.requires_grad_(), mask=Causal())
    assert gradients_of(out, v)[0].isfinite().all()


@pytest.mark.parametrize("scale", [-0.2, 0.0, 3.0])
def test_any_finite_scale_trains(quick, scale):
    q, k, v = quick.tensors(70, 60)
    quick.train(q.round(), k.round(), v, scale=scale, mask=Causal())


def test_a_row_biased_by_the_lowest_number_trains(quick):
    q, k, v = quick.tensors(65)
    bias = q.new_zeros(65, 65)
    bias[3], bias[5, 1:], bias[7] = torch.finfo(q.dtype).min, torch.finfo(q.dtype).min, -math.inf
    out, _ = quick.train(q, k, v, score=Bias(), inputs={"bias": bias})
    assert all(each.isfinite().all() for each in gradients_of(out, q, k, v, bias))


@pytest.mark.parametrize("layout", ["summed", "tokens_first", "misaligned"])
def test_the_upstream_gradient_may_have_any_strides(family, layout):
    q, k, v = (each.requires_grad_() for each in family.tensors(17, batch=2))
    attend, noise = family.attention(mask=Causal()), family.randn(*q.shape, dtype=q.dtype)
    views = {
        "summed": noise[0, 0, 0, 0].expand_as(q),
        "tokens_first": tokens_first(noise),
        "misaligned": misaligned(noise),
    }
    assert assert_accurate_gradients(attend(q, k, v), attend, q, k, v, grad_out=views[layout])


def test_the_lse_alone_has_a_gradient(quick):
    q, k, v = (each.requires_grad_() for each in quick.tensors(70))
    attend = quick.attention(mask=Causal())
    _, lse = attend(q, k, v, return_lse=True)
    unused = torch.zeros_like(q, requires_grad=True)
    assert assert_accurate_gradients(unused, attend, q, k, v, lse=lse, grad_out=unused.detach())


@pytest.mark.parametrize("wanted", ["q", "k", "v", "slopes"])
def test_one_gradient_may_be_required_alone(quick, wanted):
    tensors = dict(zip("qkv", quick.tensors(70, heads=4, kv_heads=2), strict=True), slopes=quick.randn(4).abs())
    tensors[wanted].requires_grad_()
    q, k, v, slopes = tensors.values()
    quick.check(q, k, v, score=Alibi(), inputs={"slopes": slopes})[0].sum().backward()
    assert [name for name, tensor in tensors.items() if tensor.grad is not None] == [wanted]


def test_an_ordered_state_carries_its_fields_when_the_values_alone_train(quick):
    q, k, v = quick.tensors(20, 300, heads=1)
    quick.check(q, k, v.requires_grad_(), state=StickBreaking())


def test_one_tensor_may_be_query_key_and_value(quick):
    x = quick.tensors(70)[0]
    quick.train(x, x, x, mask=Causal())


@pytest.mark.slow
def test_slopes_biases_and_sinks_get_gradients_in_their_own_shapes(family):
    q, k, v = family.tensors(129, batch=2, heads=4, kv_heads=2)
    inputs = {"slopes": family.randn(4).abs() / 8, "bias": family.randn(2, 1, 1, 129), "sinks": family.randn(4)}
    fields = {"score": [Softcap(5.0), Alibi(), Bias()], "mask": Causal(), "state": Softmax(sinks=True)}
    family.train(q, k, v, inputs=inputs, **fields)


class Forgetting(torch.nn.Module):
    def __init__(self, gates):
        super().__init__()
        self.gates = torch.nn.Parameter(gates)

    def forward(self, score, b, h, q_idx, kv_idx):
        return score + self.gates[h, q_idx] - self.gates[h, kv_idx]


def test_parameters_and_captured_tensors_get_gradients(quick):
    q, k, v = quick.tensors(129)
    table = quick.randn(16).requires_grad_()

    def nearby(score, b, h, q_idx, kv_idx, *, q_pos):
        return score * table[q_pos - kv_idx] + torch.log(q_pos - kv_idx + 1) * table[0].detach()

    attend = quick.attention(score=[nearby, Forgetting(quick.randn(2, 129))], mask=SlidingWindow(16))
    checked = assert_accurate_gradients(attend(q, k, v), attend, q, k, v, captured={"table": table})
    assert checked.keys() == {"table", "components.0.gates"}


@pytest.mark.slow
@pytest.mark.parametrize("state", [Sigmoid(bias=-3.0), Softpick()], ids=["sigmoid", "softpick"])
def test_other_normalisers_train_on_packed_documents(quick, state):
    q, k, v = quick.tensors(200, heads=4, kv_heads=2)
    documents = torch.arange(200, device=quick.device)[None] // 70
    quick.train(q, k, v, state=state, mask=same_document, inputs={"documents": documents})


def test_gradients_flow_through_readers_and_the_writer(quick):
    def mixed(load, b, h, token, column, *, gains):
        return load(token, column) * gains[column] + load(token - 1, column ^ 1)

    def gated(value, b, h, token, column, *, gate):
        return torch.tanh(value) * gate[h, token]

    q, k, v = quick.tensors(70, heads=4, kv_heads=2)
    inputs = {"gains": quick.randn(64) / 2, "gate": quick.randn(4, 70)}
    quick.train(q, k, v, query_reader=mixed, key_reader=mixed, value_reader=mixed, writer=gated, inputs=inputs)


@pytest.mark.slow
def test_deterministic_gradients_repeat_bit_for_bit(hardware):
    q, k, v = hardware.tensors(1500 if hardware.large else 300, heads=8, kv_heads=2)
    inputs = {"slopes": hardware.randn(8).abs() / 64}
    out, _ = hardware.train(q, k, v, score=Alibi(), deterministic=True, inputs=inputs)
    runs = [torch.autograd.grad(out, [q, k, v, inputs["slopes"]], out.detach(), retain_graph=True) for _ in range(4)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs[1:])


@pytest.mark.slow
def test_both_passes_drop_the_same_weights(family):
    q, k, v = family.tensors(64)
    v[:] = torch.eye(64)
    out = family.attention(mask=Causal(), dropout=0.3)(q.requires_grad_(), k.requires_grad_(), v.requires_grad_())
    kept, causal = out.detach() != 0, torch.ones(64, 64, dtype=torch.bool, device=family.device).tril()
    assert 0.66 < kept[..., causal].float().mean() < 0.74 and not torch.equal(kept[0, 0], kept[0, 1])

    # With one-hot values, dropping a weight is dropping an element of the output.
    def thinned(value, b, h, token, column):
        return value * kept[b, h, token, column] / 0.7

    assert assert_accurate_gradients(out, ak.Blueprint(mask=Causal(), writer=thinned), q, k, v.detach())
    (d_v,) = torch.autograd.grad(out, v, v.detach())
    torch.testing.assert_close(d_v, out.detach().mT)


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
@pytest.mark.caching_allocator
def test_training_memory_is_linear_in_the_length(hardware):
    peaks = []
    for length in (4096, 40960):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        tensors = [each.requires_grad_() for each in hardware.tensors(length, heads=8)]
        gradients_of(ak.attention(*tensors, causal=True), *tensors)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        del tensors
    assert peaks[1] < 11 * peaks[0]


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
@pytest.mark.caching_allocator
def test_a_training_step_can_be_captured_in_a_graph(hardware):
    attend = hardware.attention(mask=Causal(), deterministic=True)
    tensors = [each.requires_grad_() for each in hardware.tensors(300)]
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients_of(attend(*tensors), *tensors)
    with torch.cuda.graph(graph, stream=side):
        replayed = gradients_of(attend(*tensors), *tensors)
    for tensor in tensors:
        tensor.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, gradients_of(attend(*tensors), *tensors)))


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(("head", "value"), [(5, 5), (35, 7), (100, 100)])
def test_the_cpu_takes_one_pass_at_any_head_size(set_threads, head, value):
    set_threads(1)
    torch.manual_seed(0)
    attend = ak.Attention(mask=Causal())
    program = attend.emit("cpu", head_dim=head, value_dim=value, dtype=torch.float32, backward=True)
    assert sum(kernel.role == "attend" for kernel in program.backward.kernels) == 1
    tensors = [torch.randn(2, 2, 90, size, requires_grad=True) for size in (head, head, value)]
    assert_accurate_gradients(attend(*tensors), attend, *tensors)
