"""Exported kernels for packed tokens and paged caches, launched from C++."""

import ctypes
import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal
from attnkit.testing import assert_accurate

EMIT = "emit llama --target gfx942 --head-dim 16 --dtype float16 -o ."
CAUSAL = ak.Blueprint(mask=Causal())


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed(tokens, heads):
    return torch.randn(1, tokens, heads, 16).half().transpose(1, 2)


def assert_each_sequence_accurate(user, keys, values, key_offsets):
    q, out = user.tensors["query"], user.tensors["output"]
    for (a, b), (c, d) in zip(pairwise(user.tensors["cu_seqlens_q"].tolist()), pairwise(key_offsets), strict=True):
        assert_accurate(out[:, :, a:b], CAUSAL, q[:, :, a:b], keys[:, :, c:d], values[:, :, c:d])


def test_packed_sequences_match_float64(attnkit, user):
    assert attnkit(EMIT, "--packed").status == 0
    user.load("forward.json")
    given = {"query": packed(50, 4), "key": packed(100, 2), "value": packed(100, 2)}
    for name, tensor in (
        given | {"cu_seqlens_q": indices(0, 9, 9, 50), "cu_seqlens_k": indices(0, 20, 30, 100)}
    ).items():
        user.give(name, tensor)
    user.allocate(optional=False)
    user.launch()
    assert_each_sequence_accurate(user, given["key"], given["value"], [0, 20, 30, 100])
    user.give("cu_seqlens_k", indices(0, 20, 30, 101))
    user.launch()
    assert user.tensors["output"][:, :, :9].isfinite().all() and user.tensors["output"][:, :, 9:].isnan().all()
    with pytest.raises(user.Refused, match=r"an earlier launch had bad input.* cu_seqlens_k: offsets must"):
        user.launch()
    user.give("cu_seqlens_k", indices(0, 100))
    with pytest.raises(user.Refused, match='"cu_seqlens_k" is 2; expected 4'):
        user.launch()


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fnuz], ids=str)
def test_tokens_are_appended_to_pages_and_then_decoded_in_splits(attnkit, user, dtype):
    quantised = ["--kv-dtype", "float8_e4m3fnuz"] * (dtype.itemsize == 1)
    assert attnkit(EMIT, "--page-size", 8, "--q-len", 1, *quantised).status == 0
    k, v, caches = packed(170, 2), packed(170, 2), torch.full((2, 40, 8, 2, 16), torch.nan).to(dtype).transpose(2, 3)
    tables = {"block_table": torch.randperm(40, dtype=torch.int32).view(2, 20), "kv_lens": indices(150, 20)}
    user.load("append.json")
    for name, tensor in {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], **tables}.items():
        user.give(name, tensor)
    user.give("cu_seqlens_q", indices(0, 150, 170))
    user.launch()

    user.load("forward.json")
    assert getattr(torch, user.manifest["tensors"][1]["dtype"]) is dtype
    for name, tensor in {"query": packed(7, 4), "key": caches[0], "value": caches[1]}.items():
        user.give(name, tensor)
    user.give("cu_seqlens_q", indices(0, 1, 7))
    user.call("set_scalar", "num_splits", ctypes.c_double(3))
    user.allocate(optional=False)
    user.launch()
    assert user.runtime.launched == ["attnkit_append_kv", "attnkit_forward", "attnkit_merge_splits"]
    assert_each_sequence_accurate(user, k.to(dtype).half(), v.to(dtype).half(), [0, 150, 170])


@pytest.mark.slow
def test_a_mixed_step_is_planned_on_the_device(attnkit, user):
    assert attnkit(EMIT, "--page-size", 8, "--batch", 2).status == 0
    k, v = packed(1600, 1), packed(1600, 1)
    user.load("forward.json")
    given = {"key": k[0, 0].view(200, 1, 8, 16), "value": v[0, 0].view(200, 1, 8, 16), "query": packed(22, 4)}
    table = (torch.arange(190) + indices(0, 5, 10)[:, None]).int()
    given |= {"block_table": table, "kv_lens": indices(40, 40, 1520), "cu_seqlens_q": indices(0, 20, 21, 22)}
    for name, tensor in given.items():
        user.give(name, tensor)
    user.allocate(optional=False)
    user.launch()
    assert user.runtime.launched == [f"attnkit_{x}" for x in ("plan_work", "forward", "forward_narrow", "merge_splits")]
    assert_each_sequence_accurate(user, k, v, [0, 40, 80, 1600])


@pytest.mark.slow
def test_a_latent_cache_is_appended_to_and_decoded_with_no_values(attnkit, user):
    assert attnkit(EMIT, "--value-dim", 8, "--shared-values", "--page-size", 8, "--q-len", 1).status == 0
    k, cache = packed(50, 1), torch.full((7, 1, 8, 16), torch.nan).half()
    tables = {"block_table": torch.randperm(7, dtype=torch.int32)[None], "kv_lens": indices(50)}
    user.load("append.json")
    for name, tensor in {"k": k, "k_cache": cache, "cu_seqlens_q": indices(0, 50), **tables}.items():
        user.give(name, tensor)
    user.launch()
    user.load("forward.json")
    for name, tensor in {"query": packed(2, 4), "key": cache, "cu_seqlens_q": indices(0, 2)}.items():
        user.give(name, tensor)
    user.allocate(optional=False)
    user.launch()
    assert_each_sequence_accurate(user, k, k[..., :8], [0, 50])


@pytest.mark.parametrize(
    ("options", "message"), [("--page-size 8 --backward", "no gradient"), ("--kv-dtype fp8", "float8_e4m3fn")]
)
def test_options_that_do_not_fit_are_refused(attnkit, options, message):
    status, _, errors = attnkit(f"{EMIT} {options}")
    assert (status, message in errors, list(Path().iterdir())) == (1, True, [])


def test_a_manifest_s_rules_name_only_what_it_has_declared_before(attnkit):
    assert attnkit("emit bloom --target cpu --head-dim 16 --packed --backward -o .").status == 0

    def named(rule):
        if not isinstance(rule, list):
            return set()
        return {rule[1]} if rule and rule[0] in ("size", "stride", "scalar") else set().union(*map(named, rule))

    for manifest in (json.loads(Path(name).read_text()) for name in ("forward.json", "backward.json")):
        declared = set()
        for key, field in (("tensors", "shape"), ("scalars", "rule"), ("requires", "rule"), ("workspaces", "shape")):
            for entry in manifest[key]:
                assert named(entry[field]) <= declared, entry
                declared.add(entry.get("name"))
        for kernel in manifest["kernels"]:
            assert named(kernel["grid"]) | {each["source"] for each in kernel["arguments"]} <= declared | {""}
