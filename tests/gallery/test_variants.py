"""The accuracy rule measures kernels against `reference`, so each variant's reference is also held to its formula."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import MatrixTile, PlanePartitioner
from attnkit.testing import assert_accurate, assert_accurate_gradients, reference
from attnkit.traits import Mask, Tiling

from . import formulas
from .gallery import HEAD, VARIANTS, build, example, tensors

# Queries, keys and the largest logit. No length is a multiple of a tile, and the second case starts with empty rows.
CASES = [(77, 141, None), (83, 45, None), (70, 70, 100.0)]
NARROW = {
    "tiling": Tiling(partition={"seq_kv": 48}),
    "backward": Implementation(tiling=Tiling(partition={"seq_kv": 48})),
}

compiled = pytest.mark.parametrize(
    "family", ["cpu", "simulate-gfx942", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def assert_same(out, expected, sources):
    """Two float64 results, and their gradients, agree to 1e-12 of the summed terms, which `magnitude` stands for."""
    upstream = torch.randn_like(out)
    ours, theirs = ([x, *torch.autograd.grad(x, sources, upstream, retain_graph=True)] for x in (out, expected))
    magnitude = max(each.abs().max().item() for each in theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12 * magnitude)


def assert_obeys_the_rule(variant, q, k, v):
    out = variant.attend(q, k, v, inputs=variant.inputs)
    assert_accurate(out, variant.attend, q, k, v, inputs=variant.inputs)
    checked = assert_accurate_gradients(out, variant.attend, q, k, v, inputs=variant.inputs, captured=variant.captured)
    assert len(checked) == 3 + len(variant.trained)
    assert not out[:, :, : max(q.shape[2] - k.shape[2], 0)].any()


def padded(variant, lengths, **fields):
    """The same variant, for sequences with their own numbers of keys."""
    mask = Mask.of(variant.attend.blueprint.mask) & (lambda b, h, q_idx, kv_idx: kv_idx < lengths[b])
    return attrs.evolve(variant, attend=ak.Attention(variant.attend.blueprint, mask=mask, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_and_float64_kernels_give_the_formula(name):
    torch.manual_seed(0)
    for queries, keys, largest in CASES:
        lengths = torch.tensor([keys, 29])
        variant = padded(build(name, keys, torch.float64), lengths, **NARROW)
        q, k, v = tensors(queries, keys, largest, scale=variant.attend.blueprint.scale)
        expected, sources = variant.formula(formulas.Grid(q, k, v, lengths)), [q, k, v, *variant.trained]
        assert_same(reference(variant.attend, q, k, v, inputs=variant.inputs)[0], expected, sources)
        with ak.interpret():
            assert_same(variant.attend(q, k, v, inputs=variant.inputs), expected, sources)


@pytest.mark.slow(most=1)
@compiled
@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_and_gradients_obey_the_accuracy_rule(family, name):
    dtype = torch.float32 if family.name == "cpu" else torch.bfloat16
    for queries, keys, largest in CASES:
        variant = build(name, keys, device=family.device)
        scale = variant.attend.blueprint.scale
        assert_obeys_the_rule(variant, *tensors(queries, keys, largest, dtype, family.device, scale))


def small_tiles(target):
    tiling = Tiling(partition={"seq_q": 1, "seq_kv": 2}, stage={"seq_q": 1 if target.vendor == "cpu" else 2})
    if target.vendor == "cpu":
        return {"partitioner": PlanePartitioner(), "tiling": tiling, "backward": Implementation(tiling=tiling)}
    tile = MatrixTile("16x16x16" if target.vendor == "amd" else "16x8x16")
    return {"tile": tile, "tiling": tiling, "backward": Implementation(tiling=tiling)}


@pytest.mark.slow
@compiled
@pytest.mark.parametrize("name", ["forgetting", "softpick", "stick_breaking"])
def test_another_tiling_serves_sequences_of_different_lengths(family, name):
    dtype = torch.float32 if family.name == "cpu" else torch.float16
    lengths = torch.tensor([53, 21], device=family.device)
    variant = padded(build(name, 53, device=family.device), lengths, **small_tiles(family.target))
    assert_obeys_the_rule(variant, *tensors(60, 53, None, dtype, family.device))


@pytest.mark.parametrize(("queries", "keys", "largest"), CASES)
def test_differential_attention_gives_its_formula(queries, keys, largest):
    torch.manual_seed(0)
    module = example("differential")["DifferentialAttention"](HEAD // 2, layer=3).double()
    q, k, v = tensors(queries, keys, largest)
    with ak.interpret():
        out = module(q, k, v)
    assert_same(
        out, formulas.differential(formulas.Grid(q, k, v), module.a, module.b, 3), [q, k, v, module.a, module.b]
    )


@pytest.mark.slow
@compiled
def test_the_kernels_of_differential_attention_obey_the_accuracy_rule(family):
    dtype = torch.float32 if family.name == "cpu" else torch.bfloat16
    module, calls = example("differential")["DifferentialAttention"](HEAD // 2, layer=3).to(family.device), []
    module.attend.register_forward_hook(lambda _, arguments, both: calls.append((both, arguments)))
    for case in CASES:
        q, k, v = tensors(*case, dtype, family.device)
        out = module(q, k, v)
        both, arguments = calls.pop()
        (upstream,) = torch.autograd.grad(out, both, torch.randn_like(out), retain_graph=True)
        assert arguments[2] is v and not calls
        assert_accurate(both, module.attend, *arguments)
        assert_accurate_gradients(both, module.attend, *arguments, grad_out=upstream)
