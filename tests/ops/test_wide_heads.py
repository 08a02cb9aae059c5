"""Above 256, several planes or warpgroups divide the columns of an output or a gradient."""

import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import Alibi, Causal, GradientStage, SlidingWindow, Softcap, Softpick, StickBreaking
from attnkit.testing import assert_accurate_gradients
from tests.serving.batches import Batch


def checkered(b, h, q_idx, kv_idx):
    return (q_idx // 50 + kv_idx // 70) % 3 != 0


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("backend", ["interpret-sm_90", "interpret-sm_80"], indirect=True)
@pytest.mark.parametrize(("head", "value"), [(288, 264), (512, 512), (512, 64), (64, 400), (1000, 600)])
def test_both_instructions_train_them(backend, head, value):
    backend.train(*backend.tensors(70, 100, kv_heads=1, head=head, value=value), mask=Causal())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head", "value", "dtype"),
    [
        *((*each, torch.bfloat16) for each in [(288, 264), (384, 384), (512, 64), (64, 400), (576, 512), (1000, 600)]),
        (512, 512, torch.float16),
        (288, 288, torch.float32),
        (512, 512, torch.float32),
    ],
)
def test_a_gpu_trains_them(head, value, dtype):
    torch.manual_seed(0)
    shapes = (2, 4, 200, head), (2, 2, 330, head), (2, 2, 330, value)
    tensors = [torch.randn(each, device="cuda", dtype=dtype, requires_grad=True) for each in shapes]
    attend = ak.Attention(mask=Causal())
    ak.testing.assert_accurate(out := attend(*tensors), attend, *tensors)
    assert_accurate_gradients(out, attend, *tensors)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [320, 640])
@pytest.mark.parametrize("name", ["window", "table", "slopes", "softpick", "ordered", "sinks"])
def test_so_do_variants(quick, name, head):
    fields, inputs = {
        "window": ({"mask": SlidingWindow(30), "score": Softcap(5.0)}, None),
        "table": ({"mask": checkered}, None),
        "slopes": ({"score": Alibi()}, {"slopes": quick.randn(2).abs() / 20}),
        "softpick": ({"state": Softpick()}, None),
        "ordered": ({"state": StickBreaking(), "mask": Causal()}, None),
        "sinks": ({"state": ak.components.Softmax(sinks=True)}, {"sinks": quick.randn(2)}),
    }[name]
    quick.train(*quick.tensors(70, 140, head=head), inputs=inputs, **fields)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [512, 640])
def test_every_owner_drops_the_same_weights(quick, head):
    tensors, results = [each.requires_grad_() for each in quick.tensors(70, 100, head=head)], []
    for forced in ({}, {"partitioner": ak.components.PlanePartitioner()}):
        torch.manual_seed(0)
        out = ak.Attention(dropout=0.3, **forced)(*tensors)
        results.append([out, *torch.autograd.grad(out, tensors, tensors[0])])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("page_size", [None, 16, 64])
@pytest.mark.parametrize("head", [288, 512])
def test_they_serve_packed_and_paged_sequences(quick, head, page_size):
    batch = Batch(quick, [70, 1, 0, 30], [150, 90, 5, 30], head=head)
    call = batch.paged(batch.pages(page_size)) if page_size else batch.packed()
    batch.check(ak.Attention(mask=SlidingWindow(100)), call)


@pytest.mark.gpu
def test_passes_that_mix_the_instructions_agree_at_huge_scores():
    torch.manual_seed(0)
    sizes, attend = (3000, 3000, 1), ak.Attention()
    q, k, v = ((torch.randn(1, 2, 200, 576, device="cuda") * size).bfloat16().requires_grad_() for size in sizes)
    v = v[..., :512].detach().requires_grad_()
    assert_accurate_gradients(attend(q, k, v), attend, q, k, v)


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [288, 512, 1000])
def test_no_sum_lies_in_local_memory(head):
    pytest.importorskip("nvidia", reason="NVRTC is not installed")
    program = ak.Attention().emit("sm_90", head_dim=head, dtype=torch.bfloat16, backward=True)
    for kernel in (each for each in (*program.kernels, *program.backward.kernels) if each.role == "attend"):
        assert kernel.compile().resources.spills <= 8 and ("wgmma.mma" in kernel.source) == (head <= 512)


def test_a_pass_whose_sums_would_be_repeated_is_refused():
    attend = ak.Attention(backward=Implementation(stage=GradientStage(held="shared", fused=True, value_planes=2)))
    with pytest.raises(ak.InvalidConfig, match="Leave value_planes out"):
        attend.emit("sm_80", head_dim=64, dtype=torch.bfloat16, backward=True)
