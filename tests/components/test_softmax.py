"""Softmax alone, and its merge."""

import math

import pytest
import torch

from attnkit.components import Softmax
from attnkit.testing import Harness


def scores_of(*rows):
    return torch.tensor([[rows]])


@pytest.mark.parametrize("runs", [12, (5, 7), ((0, 1), (10, 1))], ids=str)
@pytest.mark.parametrize("spread", [1.0, 50.0, 1e30])
def test_any_runs_of_keys_merge_into_torchs_softmax(runs, spread):
    scores = torch.randn(1, 2, 9, 12, generator=torch.Generator().manual_seed(0)) * spread
    weights, lse = Harness().state(Softmax(), scores, tile=4, runs=runs)
    torch.testing.assert_close(weights, scores.softmax(-1))
    torch.testing.assert_close(lse, scores.logsumexp(-1))


def test_two_empty_states_merge_into_an_empty_one():
    weights, lse = Harness().state(Softmax(), scores_of([1.0, 2.0]), visible=torch.tensor(False), runs=(1, 1))
    assert not weights.any() and lse.item() == -math.inf


@pytest.mark.parametrize("runs", [(0, 3), (3, 0)], ids=str)
def test_merging_an_empty_state_changes_no_bit(runs):
    scores = scores_of([0.3, -2.0, 5.0], [-1e20, -3e20, -1e20])
    assert all(map(torch.equal, Harness().state(Softmax(), scores, runs=runs), Harness().state(Softmax(), scores)))


def test_a_sink_counts_once_however_the_keys_are_split():
    inputs = {"sinks": torch.zeros(1)}
    weights, lse = Harness().state(Softmax(sinks=True), torch.zeros(1, 1, 1, 3), runs=((1, 1), 1), inputs=inputs)
    torch.testing.assert_close(weights, scores_of([0.25] * 3))
    assert lse.item() == pytest.approx(math.log(4))
