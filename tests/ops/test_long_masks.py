"""Tables that skip runs of blocks, and whose rows are bounded. Lowered limits bring that down to short sequences."""

import pytest
import torch

import attnkit as ak
from attnkit.components import BlockSparse, Causal, SlidingWindow
from attnkit.components.kernels.masks import classifier, summaries
from attnkit.ops.plan import forward, specialised
from attnkit.ops.recent import Recent
from attnkit.testing import assert_accurate
from tests.serving.batches import Batch, on

CHIPS = on("cpu", "interpret-sm_90", "simulate-gfx942", "gpu")


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(classifier, "LONG", 0)
    monkeypatch.setattr(classifier, "MOST_ENTRIES", 3)
    for module in (classifier, summaries):
        monkeypatch.setattr(module, "RUN", 2)
    monkeypatch.setattr(forward, "_PLANS", Recent(8))
    monkeypatch.setattr(specialised, "_KNOWN", Recent(8))


def same_document(b, h, q_idx, kv_idx, *, documents):
    return documents[b, q_idx] == documents[b, kv_idx]


def by_head(b, h, q_idx, kv_idx, *, documents):
    return (documents[h % 2, q_idx] == documents[h % 2, kv_idx]) | (kv_idx < 40 * h)


def two_rows_of_documents(length, device):
    """One has a document of more tiles than a row has entries. In the other, documents recur."""
    index = torch.arange(length, device=device)
    return torch.stack([(index > 130).long() + (index > 900), index // 140 % 2])


@pytest.mark.slow(most=0)
@CHIPS
@pytest.mark.parametrize("mask", [Causal() & same_document, SlidingWindow(700) & by_head], ids=["shared", "by head"])
def test_rows_that_outgrow_their_entries_join_neighbouring_tiles(family, lowered, mask):
    tensors = family.tensors(1100, batch=2 if mask.masks[1] is same_document else 1, heads=2, kv_heads=1, head=32)
    family.train(*tensors, mask=mask, inputs={"documents": two_rows_of_documents(1100, family.device)})


@pytest.mark.slow(most=0)
@CHIPS
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_each_sequence_has_its_own_summaries(family, lowered, layout):
    batch = Batch(family, [300, 500], [1000, 700], heads=1, kv_heads=1, head=32)
    documents = two_rows_of_documents(1000, family.device)
    attend = ak.Attention(mask=same_document)
    out = attend(**getattr(batch, layout)(), inputs={"documents": documents})
    batch.verify(attend, out, inputs=lambda b: {"documents": documents[b:]})


@pytest.mark.slow(most=0)
@CHIPS
def test_a_mask_of_blocks_keeps_an_entry_for_each(family, lowered):
    blocks = torch.rand(9, 9, device=family.device) < 0.6
    family.check(*family.tensors(1100, heads=1, head=32), mask=BlockSparse(128), inputs={"blocks": blocks})


@pytest.mark.slow(most=1)
@on("cpu", "interpret-sm_90")
def test_an_index_out_of_range_is_not_dismissed_with_its_run(family, lowered):
    documents = torch.arange(500)[None] // 100
    with pytest.raises(ak.InvalidInput, match="out of range"):
        ak.Attention(mask=same_document)(*family.tensors(100, 1000, heads=1, head=32), inputs={"documents": documents})


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_millions_of_tokens_of_documents_train_in_linear_memory(target):
    attend, inputs = ak.Attention(mask=Causal() & same_document), {"documents": torch.zeros(1, 1, dtype=torch.int32)}
    programs = [
        attend.emit(target, head_dim=128, dtype=torch.bfloat16, q_len=length, backward=True, inputs=inputs)
        for length in (2**20, 2**23)
    ]
    short, long = ([x.backward.workspace_bytes, *(each.grid for each in x.backward.kernels)] for x in programs)
    assert all(b <= 8.1 * a for a, b in zip(short, long, strict=True))
    headers = 48 * 2**20 // 128  # Hopper's entries and bits alone fill the 128 MiB, and each row also has a few counts
    assert programs[1].workspace_bytes <= 8.1 * programs[0].workspace_bytes <= 8.1 * (2**27 + headers)


@pytest.mark.slow(most=0)
def test_a_million_tokens_of_documents_train_on_the_cpu():
    q, k, v = (each.requires_grad_() for each in torch.randn(3, 1, 1, 2**20, 8, generator=torch.manual_seed(0)))
    attend, documents = ak.Attention(mask=Causal() & same_document), torch.arange(2**20)[None] // 100
    out = attend(q, k, v, inputs={"documents": documents})
    out.sum().backward()
    own = [each[:, :, 900_000:900_300].detach().requires_grad_() for each in (q, k, v)]
    assert_accurate(out[:, :, 900_000:900_300], attend, *own, inputs={"documents": documents})
    attend(*own, inputs={"documents": documents}).sum().backward()
    torch.testing.assert_close([each.grad for each in own], [each.grad[:, :, 900_000:900_300] for each in (q, k, v)])
