"""x86's matrix instructions. Each case runs where the host has its instruction, and in the interpreter everywhere."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import dsl
from attnkit.backends.cpu import print_kernel
from attnkit.blueprint import Implementation
from attnkit.blueprint.expansion import expand
from attnkit.components import Alibi, Causal, GradientStage, LatentStage, MatrixTile, PartitionedStage, RegisterTile
from attnkit.layout import Axis, MemoryLayout, lane, register
from attnkit.ops.problem import call_of
from attnkit.targets import DType, cpu, get_target
from attnkit.testing import assert_accurate, assert_accurate_gradients
from attnkit.traits import Signature, Sizes, Tiling

FEATURES = "+avx,+avx2,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"
XEON = cpu.Processor("x86_64-unknown-linux-gnu", "sapphirerapids", FEATURES + ",+amx-tile,+amx-bf16")
EPYC = cpu.Processor(XEON.triple, "znver4", FEATURES)
each_instruction = pytest.mark.parametrize("instruction", XEON.instructions, ids=lambda each: each.mnemonic)


def target_of(processor):
    return attrs.evolve(get_target("cpu"), plane_size=16, instructions=processor.instructions)


def on_host(instruction):
    found = [each for each in get_target("cpu").instructions if each.mnemonic == instruction.mnemonic]
    return found[0] if found else pytest.skip(f"this processor has no {instruction.mnemonic}")


@each_instruction
@pytest.mark.parametrize("way", ["tiles", "rows", "columns"])
def test_operands_may_lie_anywhere(host, instruction, way):
    instruction = on_host(instruction)
    m, n, k = Axis("m", [register(48)]), Axis("n", [lane(16), register(3)]), Axis("k", [register(160)])

    def placed(tile, axis):
        if way == "tiles":
            return tile
        sides = [(axis.name, axis.size), ("k", k.size)][:: 1 if way == "rows" else -1]
        buffer = dsl.SharedBuffer(axis.name, tile.dtype, MemoryLayout.rows(*sides, padding=2), slots=2)[1]
        buffer.store(tile)
        dsl.barrier()
        return buffer

    def body(a, b, out):
        left = placed(a.load(dsl.iota(m), dsl.iota(k)), m)
        right = placed(b.load(dsl.iota(n), dsl.iota(k), bounded=[0, 1]), n)
        total = dsl.Variable("total", DType.float32, m, n)
        first = dsl.product(total, left, right, over=k, accumulate=False, instruction=instruction).wait()
        thirds = (b.load(dsl.iota(n), dsl.iota(k), bounded=[0, 1]).to("float32") * 3).to("bfloat16")
        second = dsl.product(total, left, thirds, over=k, instruction=instruction).wait()
        out.store(first * 1024 + second, dsl.iota(m), dsl.iota(n))

    a, b = (torch.randint(-4, 5, shape).bfloat16() for shape in ((m.size, k.size), (n.size - 1, k.size - 1)))
    host.agrees(body, a=a, b=b, out=torch.zeros(m.size, n.size))


FORMS = {
    "usual": {},
    "two-passes": {"backward": Implementation(stage=GradientStage())},
    "shared": {
        "stage": PartitionedStage(query="shared", output="shared"),
        "backward": Implementation(stage=GradientStage(held="shared", fused=True)),
    },
    "speculating": {"stage": PartitionedStage(speculate=True), "score": Alibi()},
}


def trains(instruction, head, value, **fields):
    torch.manual_seed(0)
    shapes = (4, 150, head), (2, 170, head), (2, 170, value)
    q, k, v = (torch.randn(1, *shape).bfloat16().requires_grad_() for shape in shapes)
    attend = ak.Attention(mask=Causal(), tile=MatrixTile(instruction.name), **fields)
    inputs = {"slopes": torch.rand(4)} if "score" in fields else {}
    out = attend(q, k, v, inputs=inputs)
    assert_accurate(out, attend, q, k, v, inputs=inputs)
    assert_accurate_gradients(out, attend, q, k, v, inputs=inputs)


@pytest.mark.slow
@each_instruction
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("head", "value"), [(64, 64), (41, 72)])
def test_attention_trains_accurately(instruction, form, head, value):
    trains(on_host(instruction), head, value, **FORMS[form])


@each_instruction
@pytest.mark.slow
def test_any_host_interprets_them(instruction):
    with ak.interpret(target_of(XEON)):
        trains(instruction, 40, 24)


@pytest.mark.slow
@each_instruction
@pytest.mark.parametrize("stage", [PartitionedStage(), LatentStage()], ids=repr)
@pytest.mark.parametrize("queries", [1, 7])
def test_decoding_is_accurate_where_the_values_are_in_the_keys(instruction, stage, queries):
    torch.manual_seed(0)
    q, k = torch.randn(2, 6, queries, 96).bfloat16(), torch.randn(2, 2, 300, 96).bfloat16()
    attend = ak.Attention(mask=Causal(), tile=MatrixTile(on_host(instruction).name), stage=stage)
    assert_accurate(attend(q, k, k[..., :64]), attend, q, k, k[..., :64])


@pytest.mark.parametrize(
    ("processor", "fields", "traits", "mnemonic"),
    [
        (XEON, {}, {}, "tdpbf16ps"),
        (XEON, {}, {"few_queries": True, "group_rows": 8}, "tdpbf16ps"),
        (XEON, {}, {"few_queries": True}, None),
        (XEON, {}, {"dtype": DType.float16}, None),
        (XEON, {"tile": RegisterTile()}, {}, None),
        (XEON, {"tiling": Tiling(partition=Sizes(seq_q=2, seq_kv=48))}, {}, None),
        (XEON.without("amx"), {}, {}, None),
        (XEON.without("amx"), {"tile": MatrixTile()}, {}, "vdpbf16ps"),
        (EPYC, {}, {}, "vdpbf16ps"),
        (EPYC.without("avx512bf16"), {}, {}, None),
    ],
)
def test_an_instruction_is_the_default_only_where_it_is_quicker(processor, fields, traits, mnemonic):
    signature = Signature(**{"dtype": DType.bfloat16, "head_dim": 64, "value_dim": 64, **traits})
    config = expand(ak.Blueprint(**fields), target_of(processor), signature)
    if mnemonic:
        assert config.stage_config.tile.first.mnemonic == mnemonic
    else:
        assert (config.implementation.tile, config.request.dtype("key")) == (RegisterTile(), DType.float32)


def test_a_processor_without_the_instruction_refuses_it():
    with dsl.kernel("test", target_of(XEON), 1) as kernel:
        m, n, k = Axis("m", [register(16)]), Axis("n", [lane(16)]), Axis("k", [register(32)])
        a, b = (dsl.full(1, DType.bfloat16, axis, k) for axis in (m, n))
        dsl.product(dsl.Variable("total", DType.float32, m, n), a, b, over=k, instruction=XEON.instructions[0])
    with pytest.raises(ak.Unavailable, match="this CPU has no tdpbf16ps"):
        print_kernel(kernel, EPYC)


def test_tiles_are_not_used_if_the_operating_system_refuses(monkeypatch):
    monkeypatch.setattr(cpu, "_may_use_tiles", lambda: False)
    assert "tdpbf16ps" not in [each.mnemonic for each in cpu.host_processor.__wrapped__().instructions]


def test_the_environment_can_limit_the_instruction_set(monkeypatch):
    monkeypatch.setenv(cpu.VARIABLE, "AVX2")
    limited = cpu.host_processor.__wrapped__()
    assert (limited.instructions, limited.vector_bytes) == ((), min(cpu.host_processor().vector_bytes, 32))
    monkeypatch.setenv(cpu.VARIABLE, "avx3")
    with pytest.raises(ak.InvalidConfig, match=r"ATTNKIT_MAX_CPU_ISA: 'avx3' is unknown\. Use one of: amx, "):
        cpu.host_processor.__wrapped__()


@pytest.mark.parametrize(
    ("queries", "heads", "mask", "rows"),
    [(4096, 2, None, 128), (500, 64, None, 128), (4096, 64, None, 256), (4096, 64, Causal(), 128)],
)
def test_tiles_grow_with_the_sequences(queries, heads, mask, rows):
    blueprint, target = ak.Blueprint(mask=mask), target_of(XEON)
    call = call_of(ak.Problem(head_dim=8, heads=heads, q_len=queries, dtype=torch.bfloat16), blueprint, target=target)
    assert expand(blueprint, target, call.signature).stage_config.queries.size == rows
