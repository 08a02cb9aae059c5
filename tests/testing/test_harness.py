"""A harness runs each kind of component alone, interpreted or compiled."""

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.runtime.devices import executor_for
from attnkit.testing import Harness, assert_accurate


@pytest.fixture(params=["interpreted", "cpu", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
def harness(request):
    torch.manual_seed(0)
    if request.param == "gfx942":
        request.getfixturevalue("clang")
    if request.param == "interpreted":
        return Harness("sm_90")
    return Harness(
        executor_for(torch.device("cuda")).target if request.param == "gpu" else request.param, compiled=True
    )


def test_a_score_sees_its_coordinates_inputs_and_captured_tensors(harness, request):
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    scores, table = torch.randn(2, 3, 5, 19), torch.randn(19, device=device)

    def score(score, b, h, q_idx, kv_idx, *, q_pos, gain):
        return score * gain + table[kv_idx] + 100 * b + 10 * h + q_pos

    b, h, q_idx = torch.meshgrid(*map(torch.arange, (2, 3, 5)), indexing="ij")
    expected = scores * 2 + table.cpu() + (100 * b + 10 * h + q_idx + 14)[..., None]
    torch.testing.assert_close(harness.score(score, scores, inputs={"gain": 2.0}), expected)


def test_a_mask_gives_booleans(harness):
    assert torch.equal(harness.mask(c.SlidingWindow(3), 40, 45)[0, 0], torch.ones(40, 45).tril(5).triu(3).bool())


def test_a_state_gives_final_weights(harness):
    scores, visible = torch.randn(1, 2, 5, 11) * 9, torch.ones(5, 11).tril(4).bool()
    weights, lse = harness.state(c.Softmax(), scores, visible=visible, tile=3, runs=(4, 7))
    hidden = scores.masked_fill(~visible, -torch.inf)
    torch.testing.assert_close((weights, lse), (hidden.softmax(-1), hidden.logsumexp(-1)))


def test_a_reader_and_a_writer_transform_a_tensor(harness):
    tensor = torch.randn(1, 2, 7, 9)
    shifted = harness.reader(lambda load, b, h, token, column: load(token + 1, column), tensor)
    assert torch.equal(shifted, torch.nn.functional.pad(tensor, (0, 0, -1, 1)))
    assert torch.equal(
        harness.writer(lambda value, b, h, token, column: value * column, tensor), tensor * torch.arange(9)
    )


def test_a_tile_gives_both_products(harness):
    q, k, weights, v = (torch.randn(shape).round().half() for shape in ((5, 24), (70, 24), (5, 70), (70, 8)))
    scores, output = harness.tile(c.RegisterTile(), q, k, weights, v)
    assert torch.equal(scores, q.float() @ k.float().T) and torch.equal(output, weights.float() @ v.float())


def test_a_stage_attends(harness):
    q, k, v = torch.randn(3, 1, 2, 70, 64).bfloat16()
    assert_accurate(harness.stage(c.PartitionedStage(), q, k, v), ak.Blueprint(), q, k, v)


def test_a_pipeline_gives_each_step_its_tiles(harness):
    tiles = torch.randn(3, 2, 4, 16, 32)
    delivered = harness.pipeline(c.RegisterStaged(2), c.Prefetch(), tiles, steps=[4, 1])
    assert torch.equal(delivered[1:, 0], tiles[1:, 0]) and torch.equal(delivered[0, 0, 3], tiles[0, 0, 0])
    assert torch.equal(delivered[:, 1, 0], tiles[:, 1, 0]) and delivered[:, 1, 1:].isnan().all()


def test_a_batch_order_gives_counts_of_visits(harness):
    assert torch.equal(harness.batch(c.Persistent(), 2, 30, 7), torch.ones(2, 30, 7, dtype=torch.int32))


def test_a_partitioner_gives_each_units_partition():
    assert torch.equal(Harness("gfx942").partitioner(c.UnitPartitioner(2)), torch.arange(128).view(2, 64))
    assert Harness("sm_90").partitioner(c.PlanePartitioner(8))[:, 0].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: h.score(c.Softcap(1.0), torch.ones(3, 3)), r"scores: .* \[batch, heads, queries, keys\]; got"),
        (lambda h: h.state(c.Softmax(), torch.ones(1, 1, 1, 3), runs=(1, 1)), "they cover 2 keys, but there are 3"),
        (lambda h: h.score(c.Alibi(), torch.ones(1, 1, 1, 3)), "'slopes' is missing"),
        (lambda h: h.tile(c.RegisterTile(), *torch.ones(4, 2, 3)), r"weights: .* \[2, 2\]"),
        (lambda h: h.pipeline(c.RegisterStaged(), c.Prefetch(), torch.ones(3, 1, 1, 16, 32), steps=[2]), "steps: "),
    ],
)
def test_tensors_that_do_not_fit_are_named(call, message):
    with pytest.raises(ak.InvalidInput, match=message):
        call(Harness())


def test_an_absent_nvidia_gpu_cannot_run_compiled_code(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ak.Unavailable, match="cannot be simulated"):
        Harness("sm_90", compiled=True)
