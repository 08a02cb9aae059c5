"""Users' readers and writers, in whole kernels."""

import pytest
import torch

from attnkit.components import Causal, TensorMask


def rotary(load, b, h, token, column, *, cos, sin):
    half = cos.shape[1]
    partner = torch.where(column < half, -load(token, column + half), load(token, column - half))
    return load(token, column) * cos[token, column % half] + partner * sin[token, column % half]


@pytest.mark.slow
def test_readers_rotate_queries_and_keys(family):
    q, k, v = family.tensors(150, heads=4, kv_heads=2)
    angles = family.randn(150, 32)
    inputs = {"cos": angles.cos(), "sin": angles.sin()}
    family.check(q, k, v, query_reader=rotary, key_reader=rotary, mask=Causal(), inputs=inputs)


def test_a_reader_gets_the_head_of_its_own_tensor_and_zero_outside_it(family):
    def smoothed(load, b, h, token, column, *, gains):
        return (load(token - 1, column) + load(token + 1, column + 1) + 1) * gains[b, h, token]

    q, k, v = family.tensors(9, 70, batch=2, heads=4, kv_heads=2, head=40)
    family.check(q, k, v, value_reader=smoothed, inputs={"gains": family.randn(2, 2, 70)})


@pytest.mark.slow
def test_a_writer_gates_the_output(family):
    def gated(value, b, h, token, column, *, gate):
        return value * torch.sigmoid(gate[b, h, token, column])

    q, k, v = family.tensors(70, batch=2, head=40)
    family.check(q, k, v, writer=gated, inputs={"gate": family.randn(*q.shape)})


@pytest.mark.slow
def test_a_mask_reader_transposes_the_mask(family):
    q, k, v = family.tensors(70)
    mask = TensorMask(reader=lambda load, b, h, token, column: load(column, token))
    upper = torch.ones(70, 70, dtype=torch.bool, device=family.device).triu()
    out, _ = family.check(q, k, v, mask=mask, inputs={"mask": upper})
    assert torch.equal(out[:, :, 0], v[:, :, 0])
