"""Exported kernels, launched from C++ on shapes other than those they were emitted for."""

import ctypes
import json
import operator
from pathlib import Path

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit import dsl
from attnkit.backends.host import host_function
from attnkit.cli.export.rules import rule_of
from attnkit.targets import DType, get_target
from attnkit.testing import assert_accurate, assert_accurate_gradients

EMIT = "emit a.toml --target gfx942 --head-dim 16 --dtype float16 -o out"
SLOPES = "pentes é 🙂"
CAUSAL = ak.Blueprint(mask=c.Causal())


@pytest.fixture
def export(attnkit, user):
    def export(blueprint, *options):
        blueprint.save("a.toml")
        result = attnkit(EMIT, *options)
        assert result.status == 0, result.errors
        user.load("out/forward.json")

    return export


def operands(user, queries=37, keys=90):
    """Grouped heads, in transposed views."""
    shapes = {"query": (2, queries, 4, 16), "key": (2, keys, 2, 16), "value": (2, keys, 2, 16)}
    for name, shape in shapes.items():
        user.give(name, torch.randn(shape).half().transpose(1, 2))
    return [user.tensors[name] for name in shapes]


@pytest.mark.slow
def test_forward_needs_only_its_operands_and_an_output(user, export):
    export(CAUSAL)
    q, k, v = operands(user)
    user.allocate(optional=False)
    user.launch()
    assert set(user.tensors) == {"query", "key", "value", "output"}
    assert_accurate(user.tensors["output"], CAUSAL, q, k, v)
    assert {launch[1] for launch in user.runtime.launches} == {user.stream}


@pytest.mark.slow
def test_a_training_step_matches_float64(user, export):
    blueprint = ak.Blueprint(mask=c.Causal(), score=c.Alibi(SLOPES))
    export(blueprint, "--backward")
    sources = [*operands(user), torch.rand(4)]
    user.give(f"input_{SLOPES}", sources[3].expand(2, 4))
    user.call("set_scalar", "scale", ctypes.c_double(0.4))
    user.allocate()
    user.launch()

    class Exported(torch.autograd.Function):
        @staticmethod
        def forward(context, *sources):
            return user.tensors["output"].clone()

        @staticmethod
        def backward(context, upstream):
            user.load("out/backward.json")
            user.give("output_gradient", upstream)
            user.give(f"total_input_{SLOPES}", (total := torch.zeros(4)).expand(2, 4))
            user.allocate()
            user.launch()
            return *(user.tensors[f"{name}_gradient"] for name in ("query", "key", "value")), total

    q, k, v, slopes = (each.detach().requires_grad_() for each in sources)
    out, given = Exported.apply(q, k, v, slopes), {"inputs": {SLOPES: slopes}, "scale": 0.4}
    assert_accurate(out, blueprint, q, k, v, lse=user.tensors["lse"], **given)
    assert len(assert_accurate_gradients(out, blueprint, q, k, v, **given)) == 4


@pytest.mark.slow
def test_block_tables_and_persistent_grids_follow_their_rules(user, export):
    blueprint = ak.Blueprint(mask=c.TensorMask("visible"), batch=c.Persistent())
    export(blueprint)
    (q, k, v), visible = operands(user), torch.rand(37, 90) < 0.5
    user.give("input_visible", visible.expand(2, 4, 37, 90))
    user.allocate()
    with pytest.raises(user.Refused, match=r"needs a workspace of \d+ bytes"):
        user.launch(short_by=1)
    user.launch()
    assert_accurate(user.tensors["output"], blueprint, q, k, v, inputs={"visible": visible})
    assert user.runtime.launches[-1][2] == user.runtime.processors


@pytest.mark.slow
def test_a_workspace_that_must_start_at_zero_is_cleared_on_the_stream_first(user, export):
    export(CAUSAL)
    spare = {"name": "sums", "element_bytes": 4, "shape": [["size", "query", 2]], "zeroed": True}
    Path("out/forward.json").write_text(json.dumps(user.manifest | {"workspaces": [spare]}))
    user.load("out/forward.json")
    operands(user)
    user.allocate()
    user.launch()
    assert user.runtime.launched == [f"{37 * 4} bytes of 0 on {user.stream}", "attnkit_forward"]


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_sequences_are_served(user, export, queries, keys):
    export(CAUSAL)
    operands(user, queries, keys)
    user.allocate()
    user.launch()
    assert torch.equal(user.tensors["output"], torch.zeros(2, 4, queries, 16))
    assert len(user.runtime.launches) == (queries > 0)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def test_a_call_that_the_kernels_cannot_serve_is_refused_before_any_launch(user, export):
    export(CAUSAL)
    with pytest.raises(user.Refused, match='"query" is missing'):
        user.launch()
    operands(user)
    user.allocate()
    sound = dict(user.tensors)
    for changes, message in [
        ({"query": half(2, 4, 37, 32)}, 'size 3 of "query" is 32; expected 16'),
        ({"query": half(4, 37, 16)}, "must have 4 dimensions"),
        ({"value": half(2, 2, 89, 16)}, 'size 2 of "value" is 89; expected 90'),
        ({"key": half(2, 3, 90, 16), "value": half(2, 3, 90, 16)}, "heads must divide"),
        ({"key": half(2, 2, 90, 20)[..., :16]}, "multiple of 16 bytes"),
        ({"key": half(2, 2, 90, 24)[..., 1:17]}, "multiple of 16 bytes"),
        ({"key": half(2, 2, 90, 32)[..., ::2]}, "last stride"),
        ({"key": half(2, 2, 90, 16).to("meta")}, "has no address"),
        ({"key": half(1).to("meta").as_strided((2, 2, 90, 16), (0, 0, 2**26, 1))}, "within 2 GiB"),
    ]:
        for name, tensor in (sound | changes).items():
            user.give(name, tensor)
        with pytest.raises(user.Refused, match=message):
            user.launch()
    user.give("key", sound["key"])
    user.runtime.thread.device = 1
    with pytest.raises(user.Refused, match="loaded on device 0"):
        user.launch()
    user.call("set_scalar", "scale", ctypes.c_double(-1))
    with pytest.raises(user.Refused, match='"scale" is -1'):
        user.launch()
    assert user.runtime.launches == []


def test_damaged_files_and_the_wrong_chip_are_explained(user, export):
    export(CAUSAL)
    text = Path("out/forward.json").read_text()
    for damaged, message in [
        (text.replace('"format": 1', '"format": 2'), "not of format 1"),
        (text[: len(text) // 2], "not JSON"),
        ("", "not JSON"),
        (text.replace('"kernels"', '"colonels"'), 'lacks the key "kernels"'),
        (text.replace("forward.hsaco", "gone.hsaco"), "cannot read out/gone.hsaco"),
    ]:
        Path("out/damaged.json").write_text(damaged)
        with pytest.raises(user.Refused, match=message):
            user.call("load", "out/damaged.json")
    user.runtime.chip = "gfx950"
    with pytest.raises(user.Refused, match=r"loading forward\.hsaco for gfx942 failed"):
        user.load("out/forward.json")


def test_what_rules_have_no_word_for_is_rewritten_or_refused(user):
    with dsl.kernel("example", get_target("gfx942"), 1) as kernel:
        count = dsl.processors() - 3
        dsl.launch(dsl.where(~count.to(DType.bool), 1, abs(count) * 100 + -count * 10 + ~count))
        inexact = dsl.sqrt(count.to(DType.float32)).to(DType.int32)
    value = ctypes.c_int64()
    user.call("evaluate", json.dumps(rule_of(kernel.cubes)), ctypes.byref(value))
    assert value.value == host_function(kernel.cubes)({}, {}, 0) == 332
    with pytest.raises(ak.Unavailable, match="integer arithmetic only"):
        rule_of(inexact._node)


def test_format_1_keeps_its_keys(user, export):
    export(CAUSAL, "--q-len", 1)
    manifest, kernel = user.manifest, user.manifest["kernels"][0]
    for entry, keys in [
        (manifest, "format name pass target about compiler_flags tensors scalars requires workspaces kernels"),
        (manifest["tensors"][0], "name dtype element_bytes access optional shape unit_stride alignment"),
        (manifest["scalars"][0], "name dtype low high rule default"),
        (manifest["requires"][0], "rule message"),
        (manifest["workspaces"][0], "name dtype element_bytes shape zeroed"),
        (kernel, "name files about grid block shared_bytes dynamic_shared_bytes arguments"),
        (kernel["arguments"][0], "offset bytes kind source dim dtype"),
    ]:
        assert set(keys.split()) <= set(entry)


def test_rules_mean_what_they_mean_in_python(user):
    def evaluate(rule):
        value = ctypes.c_int64()
        user.call("evaluate", json.dumps(rule), ctypes.byref(value))
        return value.value

    names = "add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "xor"
    functions = {name: getattr(operator, name) for name in names}
    for name, function in (functions | {"and": operator.and_, "or": operator.or_, "min": min, "max": max}).items():
        for a, b in [(7, 2), (-7, 2), (7, -2), (-6, -2), (3, 3), (2**60 + 1, 3)]:
            assert evaluate([name, a, b]) == function(a, b), (name, a, b)
    rules = ["shl", -3, 4], ["shr", -7, 1], ["floordiv", 7, 0], ["mod", 7, 0], ["select", 0, 1, 2]
    assert [evaluate(rule) for rule in rules] == [-48, -4, 0, 0, 2]
    with pytest.raises(user.Refused, match="beyond 64 bits"):
        evaluate(["mul", 2**62, 2])
