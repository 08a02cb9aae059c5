import tomllib
from pathlib import Path

import attrs
import pytest

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.blueprint.expansion import expand
from attnkit.cli.options import Shape
from attnkit.cli.tuning import command, judges
from attnkit.cli.tuning.editing import with_tuned
from attnkit.cli.tuning.judges import Cost
from attnkit.cli.workload import Workload
from attnkit.components import RegisterStaged, Sequential
from attnkit.ops.problem import call_of
from attnkit.targets import get_target
from attnkit.traits import Tiling

FILE = """\
# Kept at the top.
format = 1
extends = "llama"  # kept beside a key
memory = { kind = "register_staged", buffers = 2 }

[target.GFX942]  # kept beside a header
partitioner = { kind = "plane", planes = 2 }  # kept beside a forced key
precision = { accumulator = "float32" }
"""
TABLE = {"tile": {"kind": "register"}, "tiling": {"partition": {"seq_q": 2}}}


class PrefersLongSteps:
    """A judge that compiles nothing, and is interrupted after some trials."""

    method = "ranked by length"
    unseen = ()

    def __init__(self, patience):
        self.patience, self.seen = patience, []

    def assess(self, config, best):
        if len(self.seen) == self.patience:
            raise KeyboardInterrupt
        self.seen.append(config)
        rank = (-config.stage_config.keys.size,)
        return Cost(rank, "fine"), best is None or rank < best.cost.rank


def tuned_with(judge, attnkit, monkeypatch, data=None):
    Path("a.toml").write_bytes(data or FILE.encode())
    monkeypatch.setattr(command, "judge_for", lambda workload, target: judge)
    result = attnkit("tune a.toml --target gfx942 --head-dim 64 --trials 200")
    return result, ak.Attention(ak.Blueprint.load("a.toml")).emit("gfx942", head_dim=64, dtype="bf16").config


def test_the_winner_is_written_and_what_the_file_forces_is_kept(attnkit, monkeypatch):
    judge = PrefersLongSteps(None)
    result, config = tuned_with(judge, attnkit, monkeypatch)
    assert result.status == 0
    assert config.stage_config.keys.size == max(each.stage_config.keys.size for each in judge.seen)
    assert config.implementation in [each.implementation for each in judge.seen[1:]]
    assert {each.memory for each in judge.seen} == {RegisterStaged(2)}
    assert len({each.implementation for each in judge.seen}) == len(judge.seen)
    assert max(each.shared_bytes for each in judge.seen) <= 65536
    assert "never compiled: 0." not in result.output
    assert {each.stage_config.planes for each in judge.seen} == {2}
    assert Path("a.toml").read_text().startswith(FILE)


def test_what_a_judge_cannot_see_is_not_varied(attnkit, monkeypatch):
    judge = PrefersLongSteps(None)
    judge.unseen = ("schedule", "batch")
    tuned_with(judge, attnkit, monkeypatch)
    assert len({(each.schedule, each.batch) for each in judge.seen}) == 1 < len(judge.seen)


def test_an_interruption_keeps_the_best_so_far(attnkit, monkeypatch):
    judge = PrefersLongSteps(4)
    result, config = tuned_with(judge, attnkit, monkeypatch)
    assert result.status == 130
    assert config.implementation == max(judge.seen, key=lambda each: each.stage_config.keys.size).implementation
    assert "ranked by length" in Path("a.toml").read_text()


def test_an_interruption_before_any_result_leaves_the_file(attnkit, monkeypatch):
    assert tuned_with(PrefersLongSteps(0), attnkit, monkeypatch)[0].status == 130
    assert [(each.name, each.read_text()) for each in Path().iterdir()] == [("a.toml", FILE)]


def test_the_files_encoding_and_line_ends_are_kept(attnkit, monkeypatch):
    tuned_with(PrefersLongSteps(2), attnkit, monkeypatch, FILE.replace("\n", "\r\n").encode("utf-16"))
    text = Path("a.toml").read_bytes().decode("utf-16")
    assert text.count("\r\n") == text.count("\n") > FILE.count("\n")


@pytest.mark.slow
def test_an_absent_gpu_is_ranked_by_the_model_and_says_so(attnkit, clang):
    if judges.choose_device(None).type != "cpu":
        pytest.skip("this machine's GPU may be the target")
    status, output, _ = attnkit("tune llama --target gfx942 --head-dim 32 --q-len 64 --trials 1 --dry-run")
    assert status == 0
    for expected in ("the issue model, not timed", "0 spills", "% useful, limited by", 'target = "gfx942"'):
        assert expected in output


@pytest.mark.slow
def test_the_model_prefers_the_schedule_that_overlaps(clang):
    target = get_target("gfx950")
    workload = Workload.of(ak.Blueprint(), Shape(head_dim=128, dtype="bfloat16"), target)
    judge = judges._Estimating(target, workload, judges._sample(workload))
    default, sequential = (
        ak.Attention(schedule=each).emit(target, workload.problem).config for each in (None, Sequential())
    )
    assert judge.assess(default, judges.Trial(None, sequential, judge._cost(sequential)))[1]
    assert not judge.assess(default, judges.Trial(None, default, judge._cost(default)))[1]


@pytest.mark.slow
def test_the_cpu_is_timed(attnkit):
    Path("a.json").write_text('{"format": 1, "extends": "bloom"}')
    status, output, _ = attnkit("tune a.json --target cpu --head-dim 16 --q-len 24 --trials 2")
    assert (status, "timed on this CPU" in output, ", against " in output) == (0, True, True)
    assert ak.Blueprint.load("a.json").tuned[0].choices.tiling is not None


def test_a_wrong_result_is_never_timed_or_written(attnkit, monkeypatch):
    monkeypatch.setattr(judges, "attending", lambda blueprint, tensors: lambda: tensors.q)
    monkeypatch.setattr(judges, "warm_times", lambda *_: pytest.fail("it was timed"))
    Path("a.toml").write_text(FILE)
    status, output, _ = attnkit("tune a.toml --target cpu --head-dim 16 --q-len 24")
    assert (status, "rejected: wrong result" in output, Path("a.toml").read_text()) == (1, True, FILE)


def test_a_preset_is_not_edited(attnkit):
    status, _, errors = attnkit("tune llama")
    assert (status, 'extends = "llama"' in errors) == (1, True)


def test_a_table_that_does_not_fit_is_refused_and_kept(attnkit):
    text = "format = 1\n[target.gfx942]\ntiling = { partition = { head_dim = 1 } }\n"
    Path("a.toml").write_text(text)
    status, _, errors = attnkit("tune a.toml --target gfx942")
    assert (status, "target.gfx942.tiling" in errors, Path("a.toml").read_text()) == (1, True, text)


def test_other_calls_are_expanded_as_before(attnkit, monkeypatch):
    def config(blueprint, **problem):
        signature = call_of(ak.Problem(**{"head_dim": 64, "dtype": "bf16", **problem}), blueprint).signature
        return expand(blueprint, get_target("gfx942"), signature).implementation

    tuned_with(PrefersLongSteps(None), attnkit, monkeypatch, b"format = 1")
    tuned, plain = ak.Blueprint.load("a.toml"), ak.Blueprint()
    assert config(tuned) != config(plain)
    for other in ({"head_dim": 256}, {"dtype": "fp32"}, {"q_len": 1, "kv_len": 999}):
        assert config(tuned, **other) == config(plain, **other)
    unfit = attrs.evolve(tuned.tuned[0], choices=Implementation(tiling=Tiling(partition={"head_dim": 1})))
    assert config(ak.Blueprint(tuned=[unfit])) == config(plain)


def test_each_kind_of_call_keeps_one_table(attnkit, monkeypatch):
    tuned_with(PrefersLongSteps(2), attnkit, monkeypatch)
    monkeypatch.setattr(command, "judge_for", lambda workload, target: PrefersLongSteps(None))
    for size in (32, 64):
        assert attnkit(f"tune a.toml --target gfx942 --head-dim {size} --trials 2").status == 0
    assert [each.head_dim for each in ak.Blueprint.load("a.toml").tuned] == [32, 64]
    assert Path("a.toml").read_text().startswith(FILE)


@pytest.mark.parametrize(
    "body",
    [
        "name = '# no comment'  # one",
        '[target.gfx942]\ntile = { kind = "matrix" }  # one\nbatch.kind = "grid"  # two\n[state]\nkind = "softmax"',
        '[[tuned]]  # one\ntarget = "cpu"\n# two\n[target.cpu]\nroutine = "cpu"\n[[tuned]]\nhead_dim = 1  # three',
        'tuned = [{ target = "cpu" }]  # one\nscale = 1.0  # two\ntarget.cpu.batch.kind = "grid"',
    ],
)
def test_only_the_tuned_tables_are_replaced_however_they_were_written(body):
    text = f"format = 1\n{body}"
    for note in ("first", "second"):
        tables = [{"note": note, "choices": TABLE}]
        text = with_tuned(Path("a.toml"), text, tables)
        assert tomllib.loads(text) == tomllib.loads(f"format = 1\n{body}") | {"tuned": tables}
    for comment in ("# one", "# two", "# three", "# no comment"):
        assert text.count(comment) == body.count(comment)
