"""Keys that are split among cubes, and merged by the state."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Normaliser, Sigmoid, SlidingWindow, Softmax, Softpick, StickBreaking, TensorMask

from .batches import Batch, on, same_bits

CAUSAL = ak.Attention(mask=Causal())


class Retention(Normaliser):
    def weight(self, score):
        return score

    def term(self, score):
        return score.abs()

    def factor(self, total):
        return 1 / total.clamp(min=1)


@pytest.mark.parametrize("splits", [None, 1, 2, 11])
def test_any_number_of_splits_gives_the_whole(family, splits):
    batch = Batch(family, [1, 3, 1], [400, 70, 0])
    batch.check(CAUSAL, batch.paged(), num_splits=splits)


@pytest.mark.slow(most=2)
@on("interpret-sm_90", "gpu")
@pytest.mark.parametrize("head", [40, 72, 96, 136, 200, 248])
def test_decoding_copies_whole_rows_of_any_head_size(family, head):
    """Lanes beyond a row must leave the next one alone, and those in its padding must clear it."""
    batch = Batch(family, [1, 3, 1], [400, 70, 33], head=head)
    batch.check(CAUSAL, batch.paged())
    family.check(*family.tensors(2, 333, heads=4, kv_heads=2, head=head), mask=Causal() & SlidingWindow(200))


@pytest.mark.slow(most=1)
@pytest.mark.parametrize("head", [200, 256])
def test_decoding_wide_heads_hardly_spills(head):
    """A hundred spilled registers made head size 256 take 2.5 times as long."""
    pytest.importorskip("cuda.bindings")
    assert CAUSAL.emit("sm_90", head_dim=head, dtype=torch.bfloat16, q_len=1).main.compile().resources.spills < 16


def test_prefill_can_be_split_too(family):
    batch = Batch(family, [21, 1], [200, 70])
    batch.check(CAUSAL, batch.paged(), num_splits=3)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [1, 4, 64])
def test_splits_that_a_window_leaves_empty_add_nothing_and_a_sink_counts_once(family, splits):
    batch, attend = Batch(family, [1], [512]), ak.Attention(mask=Causal() & SlidingWindow(5), state=Softmax(sinks=True))
    call = {"q": batch.q[0], "k": batch.k[0], "v": batch.v[0]}
    batch.check(attend, call, {"sinks": family.randn(4)}, num_splits=splits)


def faint(score, b, h, q_idx, kv_idx):
    """Leaves enough of the stick for every split to matter."""
    return score - 7


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
def test_an_ordered_state_is_merged_in_order(family, dense):
    batch = Batch(family, [3, 3] if dense else [1, 2], [2300, 90], heads=10, kv_heads=2, head=128)
    for splits in (3, 5, 18, 70):  # one team takes a row's splits, or several, or all do in more than one round
        attend = ak.Attention(score=faint, mask=Causal(), state=StickBreaking())
        batch.check(attend, batch.paged(dense=dense), num_splits=splits)


@pytest.mark.slow
@on("interpret-sm_90", "interpret-gfx942", "interpret-cpu")
@pytest.mark.parametrize("state", [Sigmoid(bias=-5.0), Softpick(), Retention()], ids=lambda each: type(each).__name__)
def test_other_states_merge_their_splits(family, state):
    batch = Batch(family, [1, 2, 1], [300, 90, 0])
    batch.check(ak.Attention(mask=Causal(), state=state), batch.paged(), num_splits=5)


@on("interpret-sm_90", "interpret-cpu")
def test_splits_follow_the_blocks_of_a_tensor_mask_over_packed_and_paged_keys(family):
    batch, attend = Batch(family, [1, 2], [150, 70], heads=2, kv_heads=1), ak.Attention(mask=TensorMask())
    mask = (family.randn(2, 1, 2, 150) > 0) & (torch.arange(150) >= 64)
    own = [{"mask": mask[0, :, :1]}, {"mask": mask[1, ..., :70]}]
    for call in (batch.packed(), batch.paged()):
        batch.verify(attend, attend(**call, inputs={"mask": mask}, num_splits=3), inputs=own.__getitem__)


def test_splits_merge_at_huge_logits(family):
    batch = Batch(family, [1, 3], [400, 70])
    out, lse = CAUSAL(**batch.paged(), num_splits=4, scale=1e3, return_lse=True)
    batch.verify(CAUSAL, out, lse, scale=1e3)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [None, 3])
def test_a_batch_invariant_sequence_has_the_same_bits_in_any_company(family, splits):
    batch, options = (
        Batch(family, [1, 20, 1], [300, 40, 500], heads=2, kv_heads=1),
        {"batch_invariant": True, "num_splits": splits},
    )
    together = batch.check(CAUSAL, batch.paged(), **options).split(batch.q_lengths)
    for b, expected in enumerate(together):
        alone = Batch(family, batch.q_lengths[b : b + 1], batch.kv_lengths[b : b + 1])
        alone.q, alone.k, alone.v = [batch.q[b]], [batch.k[b]], [batch.v[b]]
        assert same_bits(CAUSAL(**alone.paged(), **options), expected)


@pytest.mark.parametrize("splits", [0, -1, 2.0, 10**6])
def test_a_bad_number_of_splits_is_refused(splits):
    with pytest.raises(ak.InvalidInput, match="num_splits"):
        CAUSAL(*torch.zeros(3, 1, 1, 1, 8), num_splits=splits)
