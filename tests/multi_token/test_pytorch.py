"""The module, bad input, and life among PyTorch's other features."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import attnkit as ak
from attnkit.blueprint import use_routine
from attnkit.ops import MultiTokenAttention, multi_token_attention

from .formula import check, dense, problem, results

DEPTHWISE = {"padding": 1, "groups": 2}


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return problem(24, groups=2, dtype=torch.bfloat16)


@pytest.mark.parametrize("bias", [True, False])
def test_the_module_has_the_parameters_of_a_convolution_as_ligers_has(bias):
    torch.manual_seed(0)
    module, convolution = (
        MultiTokenAttention(4, 6, (3, 5), 1, (1, 2), 1, 2, bias),
        torch.nn.Conv2d(4, 6, (3, 5), groups=2),
    )
    assert 0.9 < module.weight.abs().max() * math.sqrt(30) <= 1
    assert not module.bias.any() if bias else module.bias is None
    state = {name: value for name, value in convolution.state_dict().items() if bias or name == "weight"}
    module.load_state_dict(state)
    scores = torch.randn(1, 4, 9, 9)
    with ak.interpret():
        torch.testing.assert_close(module(scores), dense(scores, *state.values(), padding=(1, 2), groups=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups: 3 does not divide both the 2 input channels and the 2 output"),
        ({"groups": 0}, "groups: expected a whole number from 1"),
        ({"groups": 1}, "its second size must be 2"),
        ({"stride": 0}, "stride: expected a whole number from 1"),
        ({"stride": 1.0}, "stride: expected a whole number"),
        ({"stride": (1, 2)}, "24 rows and 12 columns"),
        ({"dilation": (1, 1, 1)}, "dilation: .* or a pair"),
        ({"dilation": 2**20}, "dilation: .* the limit is"),
        ({"dilation": 13}, "the output would be empty"),
        ({"padding": -1}, "padding: expected a whole number from 0"),
        ({"padding": "same"}, 'or "causal"'),
        ({"sparse": "no"}, "sparse: expected True"),
        ({"scores": torch.zeros(2, 8, 8)}, "scores: expected the shape"),
        ({"scores": torch.zeros(1, 2, 8, 9)}, "scores: expected the shape"),
        ({"scores": torch.zeros(1, 2, 8, 8, dtype=torch.int32)}, "scores: expected float16"),
        ({"scores": torch.zeros(1, 2, 8, 8)}, "weight: it is torch.bfloat16, but scores is torch.float32"),
        ({"weight": None}, "weight: expected a dense torch.Tensor"),
        ({"weight": torch.zeros(2, 1, 0, 3)}, "weight: expected the shape"),
        ({"weight": torch.zeros(2, 1, 3, 3, device="meta")}, "weight: it is on meta"),
        ({"bias": torch.zeros(3)}, r"bias: expected the shape \[2\]"),
        ({"bias": torch.zeros(2, dtype=torch.float64)}, "bias: it is torch.float64"),
    ],
    ids=lambda each: each[:24] if isinstance(each, str) else "",
)
def test_bad_input_is_refused(tensors, change, message):
    with pytest.raises(ak.InvalidInput, match=message):
        multi_token_attention(**dict(zip(("scores", "weight", "bias"), tensors, strict=True)) | DEPTHWISE | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((4, 6, 3, 1, 0, 1, 4), "groups"), ((0, 1, 3), "in_channels"), ((1, 1, 0), "kernel_size")],
)
def test_a_bad_module_is_refused_when_it_is_built(arguments, message):
    with pytest.raises(ak.InvalidInput, match=message):
        MultiTokenAttention(*arguments)


def test_a_gpu_has_no_float64(tensors):
    with ak.interpret("sm_90"), pytest.raises(ak.Unavailable, match="float64"):
        multi_token_attention(*(each.double() for each in tensors), **DEPTHWISE)


def test_a_routine_that_is_demanded_must_serve(tensors):
    multi_token_attention(*tensors, **DEPTHWISE)
    with use_routine("multi_token_gpu"), pytest.raises(ak.Unavailable, match="Use multi_token_cpu"):
        multi_token_attention(*tensors, **DEPTHWISE)


@pytest.mark.parametrize("wanted", range(3))
def test_any_one_gradient_may_be_wanted_alone(tensors, wanted):
    _, upstream, gradients = results(multi_token_attention, tensors, **DEPTHWISE)
    tensors[wanted].requires_grad_()
    multi_token_attention(*tensors, **DEPTHWISE).add_(0).backward(upstream)
    assert torch.equal(tensors[wanted].grad, gradients[wanted])


def test_other_derivatives_are_refused(tensors):
    scores, weight, bias = tensors
    with forward_ad.dual_level(), pytest.raises(ak.Unavailable, match="forward-mode"):
        multi_token_attention(forward_ad.make_dual(scores, torch.ones_like(scores)), weight, bias, **DEPTHWISE)
    out = multi_token_attention(scores, weight.requires_grad_(), bias, **DEPTHWISE)
    (gradient,) = torch.autograd.grad(out.sum(), weight, create_graph=True)
    with pytest.raises(ak.Unavailable, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_rounds_the_output_and_not_the_inputs(quick, dtype):
    scores, weight, bias = problem(24, groups=2, device=quick.device)

    def lowered(*arguments, **options):
        with torch.autocast(quick.device.type, torch.bfloat16):
            return multi_token_attention(*arguments, **options)

    assert check((scores * 4).to(dtype), weight, bias, function=lowered, **DEPTHWISE)[0].dtype is torch.bfloat16


def test_every_run_gives_the_same_bits_on_any_number_of_threads(hardware):
    tensors = problem(160, batch=2, groups=2, dtype=torch.bfloat16, device=hardware.device)
    out, upstream, gradients = results(multi_token_attention, tensors, **DEPTHWISE)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    try:
        again = results(multi_token_attention, tensors, upstream, **DEPTHWISE)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, (out, *gradients), (again[0], *again[2])))


@pytest.mark.filterwarnings("ignore:`torch.jit.script(_method)?` is deprecated")
def test_it_compiles_into_one_graph_for_every_length():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    graphs = CompileCounterWithBackend("aot_eager")
    module = MultiTokenAttention(2, 2, 3, dtype=torch.bfloat16, **DEPTHWISE)
    compiled = torch.compile(module, backend=graphs, fullgraph=True, dynamic=True)
    for length in (16, 24):
        scores = torch.randn(1, 2, length, length, dtype=torch.bfloat16, requires_grad=True)
        outs = compiled(scores), module(scores)
        ours, eager = (torch.autograd.grad(out, [scores, *module.parameters()], outs[1].detach()) for out in outs)
        assert all(map(torch.equal, (outs[0], *ours), (outs[1], *eager)))
    assert graphs.frame_count == 1
