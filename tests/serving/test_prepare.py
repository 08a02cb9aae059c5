"""After `prepare_serving`, no batch needs another kernel."""

import contextlib
import random
from unittest.mock import Mock

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan import forward
from attnkit.ops.serving import prepare

from .batches import Batch, on


def random_call(kind, group, rng=None):
    """Without `rng`, a small one. Nothing reads the tensors, so a little memory is under them all."""

    def size(most):
        return int(most ** rng.random()) if rng else 2

    def rows(*shape, dtype=torch.bfloat16):
        return torch.empty(shape[-1], dtype=dtype).expand(shape)

    def indices(*shape):
        return rows(*shape, dtype=torch.int64)

    batch, queries, keys, heads = size(512), size(rng.choice([8, 64, 4096]) if rng else 2), size(2**17), 2 * group
    tokens = max(batch * queries - (rng.choice([0, 1, rng.randrange(batch * queries)]) if rng else 0), 0)
    q, offsets = rows(tokens, heads, 64), indices(batch + 1)
    head = 20 if kind == "odd" else 64
    call = {"inputs": {"slopes": rows(batch, heads, dtype=torch.float32)}}
    if kind in ("dense", "odd"):
        return call | {"q": rows(batch, heads, queries, head), **dict.fromkeys("kv", rows(batch, 2, keys, head))}
    if kind == "packed":
        k, v = (rows(tokens if keys % 2 else batch * keys, 2, 64) for _ in "kv")
        return call | {"q": q, "k": k, "v": v, "sequences": ak.Packed(offsets, offsets)}
    k, v = (rows(9, 16, 2, 64) for _ in "kv")
    paged = ak.Paged(indices(batch, -(-keys // 16)), indices(batch), None if kind == "unpacked" else offsets)
    call |= {"q": rows(batch, heads, queries, 64) if kind == "unpacked" else q, "sequences": paged}
    if kind == "unaligned":
        k, v = (torch.empty(65, dtype=torch.bfloat16)[1:].expand(k.shape) for _ in "kv")
    return call | {"k": k, "v": k[..., :32] if kind == "latent" else v, "batch_invariant": kind == "invariant"}


class Found(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize(
    ("kind", "group"),
    [
        ("paged", 1),
        ("paged", 3),
        ("paged", 7),
        ("paged", 64),
        ("latent", 8),
        ("invariant", 2),
        ("unaligned", 2),
        ("unpacked", 4),
        ("packed", 1),
        ("dense", 4),
        ("odd", 4),
    ],
)
def test_random_batches_have_the_prepared_signatures(kind, group, target, monkeypatch):
    prepared, met, rng, attend = set(), set(), random.Random(0), ak.Attention(score=Alibi(), mask=Causal())

    def meet(blueprint, seen, call, *_):
        met.add(call.signature)
        raise Found

    monkeypatch.setattr(prepare, "specialise", lambda _, seen, call, device: prepared.add(call.signature) or Mock())
    monkeypatch.setattr(forward, "specialise", meet)
    with ak.interpret(target):
        ak.prepare_serving(attend, **random_call(kind, group), progress=False)
        for _ in range(1000):
            with contextlib.suppress(Found):
                attend(**random_call(kind, group, rng))
    assert len(met) > 1 or kind in ("invariant", "latent")
    assert met and met <= prepared


@pytest.mark.slow
@on("cpu", "gpu")
def test_nothing_is_compiled_afterwards(family, set_threads, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    set_threads(2)
    attend = ak.Attention(mask=lambda b, h, q_idx, kv_idx, *, q_pos: kv_idx <= q_pos)
    batches = [Batch(family, *each, head=16) for each in (([2], [2]), ([1, 1], [300, 7]), ([70, 1, 9], [70, 40, 9]))]

    def appended(call):
        return {"k": call["q"][:, :2], "sequences": ak.Slots(torch.full((len(call["q"]),), -1, device=family.device))}

    call = batches[0].paged()
    ak.prepare_serving(attend, **call, batch_invariant=True, append=appended(call))
    assert "100%" in capsys.readouterr().err
    monkeypatch.setattr(type(choose_executor(family.device)), "load", lambda *_: pytest.fail("a request compiled"))
    for batch in batches:
        call = batch.paged()
        ak.append_kv(v=None, k_cache=call["k"], v_cache=None, **appended(call))
        batch.verify(ak.Attention(mask=Causal()), attend(**call, batch_invariant=True))
