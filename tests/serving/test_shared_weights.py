"""Latent attention on the stage that computes each score once, and hands its weights to every owner of columns."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.blueprint.expansion import expand
from attnkit.cli.bench.latent import latent as benchmark
from attnkit.cli.bench.settings import Settings
from attnkit.ops.problem import call_of
from attnkit.targets import get_target

from .batches import Batch, on

LATENT = {"head_dim": 576, "value_dim": 512, "dtype": torch.bfloat16, "shared_values": True}
DECODING = LATENT | {"heads": 128, "kv_heads": 1, "q_len": 1, "kv_len": 4096, "sequences": "paged", "page_size": 64}
CHIPS = on("interpret-sm_90", "interpret-gfx942", "gpu")


def latent(backend, q_lengths, kv_lengths, heads=24, head=576, value=512, dtype=torch.bfloat16):
    batch = Batch(backend, q_lengths, kv_lengths, heads=heads, kv_heads=1, head=head, dtype=dtype)
    batch.v = [each[..., :value] for each in batch.k]
    return batch


def paged(batch, page_size=64):
    call = batch.paged(batch.pages(page_size))
    return call | {"v": call["k"][..., : batch.v[0].shape[-1]]}


def config(target, problem=DECODING, **fields):
    blueprint = ak.Blueprint(**fields)
    return expand(blueprint, get_target(target), call_of(ak.Problem(**problem), blueprint).signature)


@pytest.mark.slow
@on("interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu")
@pytest.mark.parametrize(("page_size", "splits"), [(64, 1), (16, 2), (1, None)])
def test_new_tokens_and_heads_share_the_rows_of_a_tile(family, page_size, splits):
    batch = latent(family, [4, 1, 2, 1], [330, 65, 2, 0])
    batch.k[0][:, :, 7] *= 6  # the last step moves most rows' maximum
    batch.check(ak.Attention(mask=c.Causal()), paged(batch, page_size), num_splits=splits)


VARIANTS = {
    "window": ({"score": [c.Softcap(5.0)], "mask": c.SlidingWindow(100), "state": c.Softmax(sinks=True)}, "sinks"),
    "irregular": ({"score": c.Alibi(), "mask": lambda b, h, q_idx, kv_idx: (kv_idx + h) % 3 > 0}, "slopes"),
    "stick-breaking": ({"state": c.StickBreaking(), "mask": c.Causal()}, None),
    "softpick": ({"state": c.Softpick()}, None),
    "sigmoid": ({"state": c.Sigmoid(), "writer": lambda x, b, h, token, column: x * (h + column % 3)}, None),
}


@pytest.mark.slow
@CHIPS
@pytest.mark.parametrize("name", VARIANTS)
def test_any_score_mask_and_state(family, name):
    (fields, by_head), batch = VARIANTS[name], latent(family, [3, 1], [200, 70], head=320, value=256)
    inputs = {by_head: family.randn(24).abs() / 20} if by_head else None
    for splits in (1, 2):
        batch.check(ak.Attention(**fields), paged(batch), inputs, num_splits=splits)


@pytest.mark.slow
@CHIPS
@pytest.mark.parametrize(("head", "value"), [(288, 256), (512, 512), (456, 384), (384, 320), (512, 448)])
def test_other_sizes_of_dense_tensors(family, head, value):
    q, k, _ = family.tensors(2, 150, batch=2, heads=80, kv_heads=2, head=head, dtype=torch.float16)
    family.check(q, k, k[..., :value], mask=c.Causal())


@pytest.mark.slow
@CHIPS
def test_chosen_keys_are_gathered_once(family):
    batch = latent(family, [2, 1], [300, 90], heads=70)
    lists = [
        torch.stack([torch.randperm(keys)[:80] for _ in range(new)]).int().to(family.device)
        for new, keys in zip(batch.q_lengths, batch.kv_lengths, strict=True)
    ]
    lists[1][:, 5:30] = -1
    out = ak.Attention()(**paged(batch), selected=torch.cat(lists))
    keys = [torch.arange(length, device=family.device) for length in batch.kv_lengths]
    masks = [(chosen[..., None] == each).any(1) for chosen, each in zip(lists, keys, strict=True)]
    batch.verify(ak.Blueprint(mask=c.TensorMask()), out, inputs=lambda b: {"mask": masks[b]})


@attrs.frozen
class Roundabout:
    """It only multiplies, but in a way that tracing cannot factor out."""

    gain: float
    gain_block = (None, None)

    def __call__(self, load, b, h, token, column):
        return load(token, column) * (self.gain / 2) + load(token, column) * (self.gain / 2)


BY_TOKEN = c.Dequantise("tokens", per="token")
READERS = {
    "two scales": (c.Dequantise("k_scale"), c.Dequantise("v_scale"), True),
    "one reader": (BY_TOKEN, attrs.evolve(BY_TOKEN), True),
    "declared": (Roundabout(0.25), Roundabout(2.0), True),
    "none": (None, None, True),
    "different": (BY_TOKEN, c.Dequantise("v_scale"), False),
}


@pytest.mark.slow
@on("interpret-sm_90", "simulate-gfx942", "cpu", "gpu")
@pytest.mark.parametrize("name", READERS)
def test_an_fp8_cache_is_read_once_if_its_readers_allow(family, name):
    *readers, once = READERS[name]
    fields = dict(zip(("key_reader", "value_reader"), readers, strict=True))
    q, k, _ = family.tensors(1, 150, heads=20, kv_heads=1, head=320)
    given = {"k_scale": 0.5, "v_scale": 3.0, "tokens": family.randn(1, 1, 150).sign() * 0.5}
    inputs = {each.scale: given[each.scale] for each in readers if isinstance(each, c.Dequantise)}
    k = k.to(torch.float8_e4m3fn)
    family.check(q, k, k[..., :256], inputs=inputs, **fields)
    problem = LATENT | {"q_len": 1, "kv_len": 150, "kv_dtype": k.dtype, "inputs": inputs}
    assert len([each for each in config("sm_90", problem, **fields).stage_config.streams if not each.held]) == 2 - once


@pytest.mark.parametrize(
    ("target", "planes", "value_planes", "query"),
    [("sm_80", 4, 2, "shared"), ("sm_80", 2, 4, "registers"), ("gfx1100", 2, 2, "registers")],
)
def test_partitions_and_owners_of_columns_need_not_be_as_many(target, planes, value_planes, query):
    q, k, v = (x.bfloat16() for x in (torch.randn(1, 2, 70, 64), *torch.randn(2, 1, 2, 150, 64)))
    stage = c.SharedWeightsStage(value_planes=value_planes, query=query)
    attend = ak.Attention(mask=c.Causal(), stage=stage, partitioner=c.PlanePartitioner(planes))
    with ak.interpret(target):
        ak.testing.assert_accurate(attend(q, k, v), attend, q, k, v)


def test_owners_that_do_not_divide_the_partitions_are_refused():
    attend = ak.Attention(stage=c.SharedWeightsStage(value_planes=2), partitioner=c.PlanePartitioner(3))
    assert "one must divide the other" in attend.supports("sm_80", head_dim=64, dtype=torch.bfloat16).reason


def test_a_problem_whose_values_cannot_be_part_of_its_keys_is_refused():
    with pytest.raises(ak.InvalidInput, match="shared_values"):
        ak.Attention().emit("sm_90", **LATENT | {"head_dim": 256})


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx950"])
def test_a_problem_with_shared_values_streams_only_keys(target):
    chosen = config(target)
    assert chosen.routine == "latent" and [each.name for each in chosen.stage_config.streams] == ["key"]
    assert chosen.stage_config.queries.size == 64


@pytest.mark.slow
@pytest.mark.parametrize(("target", "depth"), [("gfx942", 16), ("gfx950", 32)])
def test_cdna_multiplies_nothing_twice_and_spills_nothing(clang, target, depth):
    program = ak.Attention(mask=c.Causal()).emit(target, **DECODING)
    stage, compiled = program.config.stage_config, next(x for x in program.kernels if "mfma" in x.source).compile()
    products = stage.queries.size * stage.keys.size * (576 + 512) // (16 * 16 * depth * stage.planes)
    assert compiled.resources.spills == compiled.resources.scratch_bytes == 0
    assert compiled.assembly.count("v_mfma") == products


@pytest.mark.slow
@on("interpret-cpu", "gpu")
def test_each_benchmark_row_is_checked_and_timed(family):
    rows = list(benchmark(Settings(family.device, tiny=True)))
    assert [row.problems for row in rows] == [{}, {}]
    assert all(row.figures["µs"] > 0 for row in rows)
