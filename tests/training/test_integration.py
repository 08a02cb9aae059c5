"""Attention among PyTorch's tools for training."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit as ak
from attnkit.components import Bias, Causal
from attnkit.testing import assert_accurate, assert_accurate_gradients

from .dense import assert_same, leaves, problem, scores_of
from .layers import Layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_q_k_and_v_and_gradients_come_back_in_float32(interpreted, dtype):
    layer, (q, k, v) = Layer(), (each.float() for each in problem())
    with torch.autocast("cpu", dtype):
        out = layer(q, k, v.to(dtype))
    expected = layer(q.to(dtype), k.to(dtype), v.to(dtype))
    assert out.dtype is dtype
    assert_same(out, expected, [q, k, v, *layer.parameters()])


def test_autocast_leaves_float64_alone(interpreted):
    q, k, v = problem()
    with torch.autocast("cpu"):
        assert_same(ak.attention(q, k, v), scores_of(q, k).softmax(-1) @ v, [q, k, v])


@pytest.mark.gpu
def test_autocast_on_a_gpu_obeys_the_accuracy_rule():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 150, 64).bfloat16().cuda().requires_grad_() for _ in range(3))
    attend = ak.Attention(mask=Causal())
    with torch.autocast("cuda", torch.bfloat16):
        out = attend(q.float(), k.float(), v.float())
    assert out.dtype is torch.bfloat16
    assert_accurate(out, attend, q, k, v)
    assert_accurate_gradients(out, attend, q, k, v)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(reentrant):
    torch.manual_seed(0)
    layer, tensors, runs = Layer(dropout=0.3).double(), problem(), []
    sources = [*tensors, *layer.parameters()]
    for call in (layer, lambda *tensors: checkpoint(layer, *tensors, use_reentrant=reentrant)):
        torch.manual_seed(1)
        with ak.interpret():
            call(*tensors).square().sum().backward()
        runs.append([each.grad for each in sources])
        for each in sources:
            each.grad = None
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_checkpointing_survives_a_first_call_and_a_captured_tensor_of_a_new_shape():
    (q, k, v), table = problem(), None
    attend = ak.Attention(score=lambda s, b, h, i, j: s * table.sin()[j])
    for size in (30, 31):
        (table,) = leaves(size)
        with ak.interpret():
            out = checkpoint(attend, q, k, v, use_reentrant=False)
            assert_same(out, (scores_of(q, k) * table.sin()[:30]).softmax(-1) @ v, [q, k, v, table])


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor.clone()


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("unpack", [torch.Tensor.contiguous, transposed, misaligned])
def test_saved_tensor_hooks_may_hand_back_any_layout(interpreted, unpack):
    q, k, v, bias = leaves((2, 21, 2, 8), (2, 30, 3, 8), (1, 1, 30, 8), (30, 21))
    attend = ak.Attention(score=Bias(), dropout=0.2, writer=lambda value, b, h, token, column: value.tanh())

    def call():
        torch.manual_seed(0)
        return attend(q.transpose(1, 2), k.transpose(1, 2)[:, 1:2], v.expand(2, -1, -1, -1), inputs={"bias": bias.T})

    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x.detach().clone(), unpack):
        out = call()
    assert_same(out, call(), [q, k, v, bias])
    assert len(packed) >= 5


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
def test_a_copy_reads_and_trains_its_own_parameters(interpreted, clone):
    layer, tensors = Layer().double(), problem()
    expected, twin = layer(*tensors), clone(layer)
    for each in (*layer.parameters(), *layer.buffers()):
        each.detach().zero_()
    out = twin(*tensors)
    out.square().sum().backward()
    assert torch.equal(out, expected)
    assert [each.grad is None for each in (*layer.parameters(), *twin.parameters())] == [True, True, False, False]


@pytest.mark.parametrize("assign", [False, True])
def test_hooks_parameters_follow_to_and_state_dict(interpreted, assign):
    layer, other, tensors = Layer().double(), Layer().double(), problem()
    assert list(layer.state_dict()) == ["gain", "attend.components.0.table", "attend.components.1.keys"]
    assert {each.dtype for each in layer.parameters()} == {torch.float64}
    assert not torch.equal(other(*tensors), layer(*tensors))
    other.load_state_dict(layer.state_dict(), assign=assign)
    assert torch.equal(other(*tensors), layer(*tensors))


def test_functional_call_substitutes_hooks_parameters(interpreted):
    layer, other, tensors = Layer().double(), Layer().double(), problem()
    out = torch.func.functional_call(layer, other.state_dict(keep_vars=True), tuple(tensors))
    assert_same(out, other(*tensors), [*other.parameters()])
