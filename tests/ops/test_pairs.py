"""Dense biases and boolean masks are read a tile at a time, however they lie in memory."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Bias, Causal, SlidingWindow, TensorMask
from tests.serving.batches import on

QUERIES, KEYS = 150, 200

LAYOUTS = {
    "whole": lambda make: make(2, 4, QUERIES, KEYS),
    "shared by heads": lambda make: make(2, 1, QUERIES, KEYS),
    "shared by all": lambda make: make(QUERIES, KEYS),
    "padding": lambda make: make(2, 1, 1, KEYS),
    "expanded rows": lambda make: make(1, 4, 1, KEYS).expand(-1, -1, QUERIES, -1),
    "one column": lambda make: make(2, 1, QUERIES, 1),
    "transposed": lambda make: make(4, KEYS, QUERIES).mT,
    "misplaced": lambda make: make(QUERIES, KEYS + 8)[:, 1:-7],
    "odd rows": lambda make: make(4, QUERIES, KEYS + 3)[..., :KEYS],
    "overlapping": lambda make: make(QUERIES + KEYS).as_strided((QUERIES, KEYS), (1, 1)),
}


def tensors(backend, keys=KEYS):
    return backend.tensors(QUERIES, keys, batch=2, heads=4, kv_heads=2)


def train_in(backend, layout):
    bias = LAYOUTS[layout](lambda *shape: backend.randn(*shape, dtype=torch.bfloat16))
    mask = LAYOUTS[layout](lambda *shape: backend.randn(*shape) > -0.5)
    backend.train(*tensors(backend), inputs={"bias": bias, "mask": mask}, score=Bias(), mask=TensorMask())


def train_captured(backend, band):
    keys = 197
    gain, bias = backend.randn(4, QUERIES, keys, dtype=torch.bfloat16), backend.randn(QUERIES + 9, keys + 5)
    shown, allowed = backend.randn(keys, QUERIES) > -1, backend.randn(2, QUERIES, keys) > -1

    def score(score, b, h, q_idx, kv_idx):
        score = score * gain[h, q_idx, kv_idx].sigmoid() + bias[q_idx, kv_idx] + gain[3 - h, q_idx, kv_idx]
        return torch.where(allowed[b, q_idx, kv_idx], score, -math.inf)

    backend.train(*tensors(backend, keys), score=score, mask=band & (lambda b, h, q_idx, kv_idx: shown[kv_idx, q_idx]))


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bias_and_a_mask_train_in_any_layout(quick, layout):
    train_in(quick, layout)


@pytest.mark.slow
def test_captured_tensors_of_pairs_combine_with_a_band(quick):
    for band in Causal(), SlidingWindow(77):
        train_captured(quick, band)


@pytest.mark.slow
@on("simulate-gfx942")
def test_amd_reads_them_by_wide_loads_and_as_bits(family):
    for layout in "shared by heads", "padding", "odd rows":
        train_in(family, layout)
    train_captured(family, SlidingWindow(77))


@pytest.mark.slow
def test_a_table_is_learned_through_an_index_for_each_pair(quick):
    def edges(score, b, h, q_idx, kv_idx, *, table, kinds):
        return score + table[h, kinds[b, q_idx, kv_idx]]

    for dtype in torch.int32, torch.int64:
        kinds = torch.randint(-9, 9, (2, QUERIES, KEYS - 1)).to(quick.device, dtype)
        quick.train(*tensors(quick, KEYS - 1), inputs={"table": quick.randn(4, 9), "kinds": kinds}, score=edges)


def test_an_index_out_of_range_in_a_tile_is_reported(quick, unchecked):
    table, kinds = quick.randn(9), torch.zeros(40, 37, dtype=torch.int32, device=quick.device)
    attend = ak.Attention(score=lambda score, b, h, q_idx, kv_idx: score + table[kinds[q_idx, kv_idx]])
    q, k, v = quick.tensors(40, 37, heads=1, head=32)
    assert attend(q, k, v).isfinite().all() and not unchecked.take()
    kinds[21, 30] = 9
    assert attend(q, k, v)[0, 0, 21].isnan().all() and unchecked.take()


def test_an_empty_gate_is_not_read(quick):
    def gated(value, b, h, token, column, *, gate):
        return value * gate[b, h, token, column].sigmoid()

    q, k, v = (each[0].transpose(0, 1).requires_grad_() for each in quick.tensors(0, 30, head=16))
    sequences = ak.Packed(*torch.tensor([[0, 0], [0, 30]], dtype=torch.int32, device=quick.device))
    out = ak.Attention(writer=gated)(q, k, v, sequences=sequences, inputs={"gate": quick.randn(1, 2, 0, 16)})
    assert not any(each.any() for each in torch.autograd.grad(out.sum(), (k, v)))


@pytest.mark.slow
def test_a_writers_gate_is_read_in_rows(quick):
    def gated(value, b, h, token, column, *, gate, shift):
        return value * gate[b, token, h, column].sigmoid() + shift[token, column]

    for head in 64, 20:
        inputs = {"gate": quick.randn(2, 70, 3, head, dtype=torch.bfloat16), "shift": quick.randn(head + 3, 70).T}
        quick.train(*quick.tensors(70, batch=2, heads=3, head=head), inputs=inputs, writer=gated)


def emitted(attend, target="sm_90", **inputs):
    return attend.emit(target, head_dim=64, dtype=torch.bfloat16, batch=2, heads=8, inputs=inputs, backward=True)


def test_the_copy_engine_brings_a_bias_in_both_passes():
    program = emitted(ak.Attention(score=Bias()), bias=torch.empty(8, 1024, 1024, dtype=torch.bfloat16, device="meta"))
    for kernel in program.main, program.backward.main:
        kinds = {each.kind for each in kernel.signature if each.source.endswith("input_bias")}
        assert "tensor_map" in kinds and "pointer" not in kinds


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_heads_share_the_bits_and_the_table_of_a_mask_that_they_share(target):
    masks = (torch.empty(2, heads, 1024, 1024, dtype=torch.bool, device="meta") for heads in (1, 8))
    shared, own = (emitted(ak.Attention(mask=TensorMask()), target, mask=each) for each in masks)
    assert 2 * 1024**2 // 8 < shared.workspace_bytes < own.workspace_bytes / 7
    assert not any(each.kind == "pointer" and each.source == "input_mask" for each in shared.main.signature)
