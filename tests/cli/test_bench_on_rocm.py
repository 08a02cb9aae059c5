"""`attnkit bench` through the stand-in HIP library, beside stand-ins that take what aiter and FlashAttention take."""

import json
import platform
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnkit.cli.bench import settings
from attnkit.cli.bench.report import OURS, Report, Row
from attnkit.ops.modes import running_on
from tests.runtime.simulated_hip import install


def attend(q, k, v, causal=False):
    """On [batch, seq, heads, dim]."""
    given = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*given, is_causal=causal, enable_gqa=True).transpose(1, 2)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal=False):
    lengths = cu_seqlens_q.diff().tolist()
    assert cu_seqlens_k.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == max(lengths)
    sequences = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(*each, causal)[0] for each in sequences])


def aiter_dense(q, k, v, *, causal=False, deterministic=True, return_lse=False):
    assert not deterministic and (return_lse or not q.requires_grad)
    return (attend(q, k, v, causal), None) if return_lse else attend(q, k, v, causal)


def aiter_paged(out, workspace_buffer, query, key_cache, value_cache, scale, block_tables, **more):
    required = "cu_query_lens context_lens max_context_len alibi_slopes kv_cache_dtype kv_cache_layout logits_soft_cap"
    assert set(more) == {*required.split(), "k_scale", "v_scale", "partition_size"}
    assert len(more["cu_query_lens"]) == len(query) + 1 and scale == query.shape[2] ** -0.5
    assert workspace_buffer.nbytes >= out.nbytes + 8 * out[..., 0].numel()
    return out.copy_(attend(query[:, None], *(x[block_tables].flatten(1, 2) for x in (key_cache, value_cache)))[:, 0])


def flash_dense(q, k, v, *, causal=False, deterministic=False):
    return attend(q, k, v, causal)


def flash_cached(q, k_cache, v_cache, *, cache_seqlens=None):
    assert (cache_seqlens == k_cache.shape[1]).all()
    return attend(q, k_cache, v_cache)


LIBRARIES = {
    "aiter": {"flash_attn_func": aiter_dense, "paged_attention_v1": aiter_paged},
    "flash_attn": {"flash_attn_func": flash_dense, "flash_attn_with_kvcache": flash_cached},
}


@pytest.fixture
def runtime(clang, monkeypatch):
    monkeypatch.setattr(settings, "_TINY", settings._TINY._replace(dense=(settings.Shape(2, 2, 1, 32, 16),)))
    for name, functions in LIBRARIES.items():
        module = SimpleNamespace(__spec__=ModuleSpec(name, None), flash_attn_varlen_func=varlen, **functions)
        monkeypatch.setitem(sys.modules, name, module)
    runtime = install(monkeypatch)
    executor = runtime.executor()
    executor.trusted = True
    with running_on(executor):
        yield runtime


def report():
    return json.loads(Path("attnkit-bench.json").read_text())


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("suite", ["forward", "backward", "decode", "prefill"])
def test_each_suite_times_every_installed_peer_and_leaves_a_report(attnkit, runtime, suite):
    status, output, _ = attnkit(f"bench {suite} --tiny --bfloat16 --device cpu")
    machine, first = report()["machine"], report()["rows"][0]
    assert status == 0 and "attnkit-bench.json" in output and "attnkit_forward" in runtime.launched, output
    assert (machine["chip"], machine["processors"], machine["HIP runtime"]) == (runtime.chip, "304", "70100000")
    assert {"aiter", "FlashAttention"} < set(first["ratios"]) and any("SDPA" in name for name in first["ratios"])


@pytest.mark.slow
def test_a_wrong_or_an_absent_library_gets_no_figure_and_fails_nothing(attnkit, runtime, monkeypatch):
    monkeypatch.setattr(sys.modules["aiter"], "flash_attn_func", lambda q, k, v, **_: attend(q, k, v))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert attnkit("bench forward --tiny --bfloat16 --device cpu").status == 0
    full, causal = report()["rows"]
    assert list(full["figures"]) == [OURS, "aiter", "SDPA flash"] and "FlashAttention" not in full["problems"]
    assert causal["problems"]["aiter"].startswith("WRONG") and "aiter" not in causal["figures"]


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("no '/home/alice/secret plans/lib.so': denied", "no '…/lib.so': denied"),
        ("hipcc -I/scratch/secret/include failed\nTOKEN=secret", "hipcc …/include failed"),
        ("see https://alice:secret@example.com/x for ~/secret/a.log", "see <address> for …/a.log"),
        ("alice on node7.corp lacks torchinductor_alice", "<name> on <name> lacks torchinductor_<name>"),
        ("16/32 heads at 2 GB/s", "16/32 heads at 2 GB/s"),
    ],
)
def test_errors_in_the_report_name_no_person_machine_or_folder(message, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setattr(platform, "node", lambda: "node7.corp")
    row = Row("case")
    with row.attempt("peer", ours=False):
        raise OSError(message)
    Report({}, tmp_path / "rows.json").add("suite", row)
    (written,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert written["problems"] == {"peer": f"error: OSError: {kept}"}
