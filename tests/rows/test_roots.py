"""The root finder, whose search runs in one kernel."""

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.components.kernels.sweep.trace import Asked
from attnkit.dsl.pairs import schedule
from attnkit.ops.plan.hook_trace import setting_of
from attnkit.ops.plan.pairs.loaded import Programs
from attnkit.testing import assert_accurate, reference
from tests.rows.formulas import assert_agrees
from tests.serving.batches import Batch, on


def sparsemax(score, row):
    score = score - row.max(score).detach()
    return torch.relu(score - row.solve(lambda t: row.sum(torch.relu(score - t)) - 1, -1, 0))


def entmax(score, row):
    top = row.max(score).detach() / 2
    return torch.relu(score / 2 - row.solve(lambda t: row.sum(torch.relu(score / 2 - t) ** 2) - 1, top, top - 1)) ** 2


def soft_count(score, row):
    """Rows of one or two keys have no root, and others may have theirs beyond either end."""
    return torch.sigmoid(score - row.solve(lambda t: row.sum(torch.sigmoid(score - t)) - 2, row.mean(score) - 0.5, 1))


def tempered(score, row):
    """Each step takes two passes over the keys."""

    def spread(t):
        terms = torch.sigmoid(score) * t
        return row.mean((terms - row.mean(terms)) ** 2) + t - 1

    return score * row.solve(spread, 0, 2)


def cube_root(score, row):
    """No step meets a key."""
    return score * row.solve(lambda t: t**3 - row.mean(score), -4, 5)


def beside_a_pole(score, row):
    """Newton's first step overshoots the lower end, from which the next ones are tiny."""
    return score * row.solve(lambda t: 1 / t - row.sum(score**2) - 9, 1e-25, 4)


PROGRAMS = sparsemax, entmax, soft_count, tempered, cube_root, beside_a_pole


@pytest.mark.slow(most=2)
@on("interpret-cpu")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_root_and_its_gradients_are_exact(family, program):
    attend = ak.Attention(state=program, mask=c.Causal())
    tensors = family.tensors(13, 11, heads=1, head=4, dtype=torch.float64)
    assert_agrees(attend, lambda *x: reference(attend, *x)[0], *tensors)


@pytest.mark.slow(most=0)
@on("cpu", "interpret-sm_90", "interpret-sm_80", "simulate-gfx942", "gpu")
@pytest.mark.parametrize("program", [entmax, tempered, cube_root])
def test_tiles_search_for_different_times_and_some_meet_no_key(family, program):
    dtype = torch.float32 if family.name == "cpu" else torch.bfloat16
    batch = Batch(family, [300, 0, 9, 3], [600, 5, 9, 0], heads=2, kv_heads=1, head=32, dtype=dtype)
    attend = ak.Attention(state=program, mask=c.SlidingWindow(400))
    batch.verify(attend, attend(**batch.packed()))
    if program is entmax:
        batch.verify(attend, attend(**batch.paged()))


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
def test_many_jobs_of_one_cube_search_in_turn(family):
    attend = ak.Attention(state=sparsemax, mask=c.Causal())
    tensors = family.tensors(900, 500, batch=8 if family.large else 1, heads=8 if family.large else 2, head=64)
    assert_accurate(attend(*tensors), attend, *tensors)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_search_is_one_sweep_and_only_a_threshold_starts_from_the_highest_scores(program):
    attend, tensors = ak.Attention(state=program), torch.empty(3, 1, 1, 8, 4).unbind()
    setting = setting_of(attend.blueprint, tensors, {}, None, False)._replace(asked=Asked(output=True))
    sweeps = schedule(Programs(attend.blueprint, [], setting).traced.program, ()).sweeps
    (search,) = (each.search for each in sweeps if each.search)
    assert len(sweeps) == 3
    assert (search.thresholded is not None) == (program in (sparsemax, entmax))
