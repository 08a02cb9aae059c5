"""The benchmarks' method and output, on tiny shapes. No figure is held to a speed."""

import json
import random
import subprocess
import sys

import attrs
import pytest
import torch
import typer
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

import attnkit as ak
from attnkit.cli.bench import (
    learned,
    multi_token,
    quantised,
    scale,
    sweep,
    throughput,
    timing,
    variants,
    workload_peers,
)
from attnkit.cli.bench.command import bench
from attnkit.cli.bench.contest import Contender, contest
from attnkit.cli.bench.memory import extra_bytes
from attnkit.cli.bench.patterns import Pattern
from attnkit.cli.bench.reference import Formula, causal, check
from attnkit.cli.bench.report import OURS, Report, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Shape
from attnkit.cli.bench.workloads import Instance, Workload

SETTINGS = Settings(torch.device("cpu"), tiny=True)
SHAPE = Shape(2, 4, 2, 100, 16)


def causal_sdpa(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.fixture
def run(tmp_path):
    def invoke(*arguments):
        app, file = typer.Typer(), tmp_path / "rows.json"
        app.command()(bench)
        result = CliRunner().invoke(app, ["--tiny", "--device", "cpu", "--json", str(file), *arguments])
        return result, json.loads(file.read_text())["rows"] if file.exists() else None

    return invoke


def test_importing_the_command_does_not_import_torch():
    code = "import sys, attnkit.cli.bench.command; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_a_suite_that_cannot_run_says_why_and_the_next_goes_on(run):
    result, (skipped, *rows) = run("portable", "forward")
    assert result.exit_code == 0
    assert "need an NVIDIA GPU" in result.output and not skipped["figures"]
    assert "geometric mean, causal" in result.output and torch.__version__ in result.output
    assert [row["group"] for row in rows] == ["full", "causal"]
    for row in rows:
        assert row["ratios"] == {"SDPA": row["figures"][OURS] / row["figures"]["SDPA"]}


@pytest.mark.slow
def test_hooks_and_extras_agree_with_their_formulas(run):
    result, rows = run("hooks", "extras")
    assert result.exit_code == 0 and len(rows) == 20
    assert all(OURS in row["figures"] for row in rows)


@pytest.mark.parametrize("arguments", [["sideways"], ["--device", "tpu"], ["--device", "cuda:99"]])
def test_bad_arguments_are_refused_before_anything_runs(run, arguments):
    result, rows = run(*arguments)
    assert (result.exit_code, rows) == (2, None)
    assert arguments[-1] in result.output


@pytest.mark.slow
def test_quantised_and_sparse_results_are_checked_and_timed(run, monkeypatch):
    monkeypatch.setattr(quantised, "_MODES", ["qk_int8"])
    monkeypatch.setattr(variants, "_DENSITIES", [0.5])
    monkeypatch.setattr(variants, "flex", lambda *_: Contender("Flex", scaled_dot_product_attention))
    with ak.interpret():
        result, rows = run("quantised", "sparse")
    assert result.exit_code == 0
    assert [set(row["ratios"]) for row in rows] == [{"with quantising", "unquantised", "SDPA"}] * 2 + [{"Flex"}, set()]


@pytest.mark.slow
def test_a_gemm_is_checked_before_it_is_timed(run, monkeypatch):
    result, rows = run("gemm")
    assert result.exit_code == 0 and [set(row["ratios"]) for row in rows] == [{"torch", "torch float32"}] * 3
    monkeypatch.setattr("attnkit.ops.gemm", lambda a, b: a[:, 1:] @ b[:, 1:].T)
    result, rows = run("gemm")
    assert result.exit_code == 1 and "WRONG" in result.output and not any(row["ratios"] for row in rows)


@pytest.mark.slow
def test_multi_token_attention_is_checked_before_it_is_timed(run, monkeypatch):
    result, rows = run("multi-token")
    assert result.exit_code == 0 and [set(row["ratios"]) for row in rows] == [{"eager"}] * 2
    monkeypatch.setattr(multi_token, "multi_token_attention", lambda *a, **k: multi_token.eager(*a, **k) * 1.01)
    result, rows = run("multi-token")
    assert result.exit_code == 1 and "WRONG" in result.output and not any(row["ratios"] for row in rows)


def test_a_wrong_result_fails_the_command(run, monkeypatch):
    monkeypatch.setattr(throughput, "ours", lambda _: Contender(OURS, causal_sdpa, Formula(mask=causal, weights=abs)))
    result, rows = run("forward")
    assert result.exit_code == 1 and "WRONG" in result.output
    assert [list(row["figures"]) for row in rows] == [["SDPA"], ["SDPA"]]


def test_a_wrong_result_is_never_timed_and_a_broken_peer_stops_nothing():
    calls = []

    def unmasked(q, k, v):
        calls.append(q)
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)

    contenders = [
        Contender(OURS, unmasked, Formula(mask=causal)),
        Contender("broken", lambda q, k, v: q @ k),
        Contender("sound", causal_sdpa),
    ]
    row = contest(Row("case"), contenders, SETTINGS.tensors(SHAPE, "case", True), 1, True, SETTINGS)
    assert len(calls) == 1 and list(row.figures) == ["sound"] and not row.ratios
    assert row.problems[OURS].startswith("WRONG") and "RuntimeError" in row.problems["broken"]


@pytest.mark.parametrize(("place", "name"), list(enumerate(["the output", "dQ", "dK", "dV"])))
def test_one_wrong_row_is_found_in_any_result(place, name):
    tensors = SETTINGS.tensors(SHAPE, "case", training=True)
    results = [each.detach() for each in Contender("peer", causal_sdpa).results(tensors, backward=True)]
    check(Formula(mask=causal), tensors, results)
    results[place][-1, -1, 70] *= 1.01
    with pytest.raises(WrongResult, match=name):
        check(Formula(mask=causal), tensors, results)


def test_flops_count_visible_scores_only():
    assert Formula().flops(SHAPE, SETTINGS.device) == 4 * 2 * 4 * 16 * 100 * 100
    assert Formula(mask=causal).flops(SHAPE, SETTINGS.device) == 4 * 2 * 4 * 16 * 5050


def test_a_mean_says_when_cases_are_missing(capsys):
    report = Report({}, None)
    for figures in ({OURS: 2, "peer": 1}, {OURS: 8, "peer": 1}, {"peer": 1}):
        report.add("suite", Row("case", "group", figures).compared())
    report.print_table("suite", "caption")
    assert capsys.readouterr().out.rstrip().endswith("4.00 (2 of 3)")


def test_gpu_launches_alternate_and_each_follows_a_flush(monkeypatch):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.place = len(log)

        def elapsed_time(self, end):
            assert log[self.place - 1] == "flush"
            return sum({"flush": 1, "quick": 20, "slow": 50}[name] for name in log[self.place : end.place])

    class Cache:
        def zero_(self):
            log.append("flush")

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: Cache())
    calls = {"quick": lambda: log.append("quick"), "slow": lambda: log.append("slow")}
    assert timing.median_seconds(calls, Settings(torch.device("cuda", 0))) == {"quick": 0.02, "slow": 0.05}
    assert [name for name in log if name != "flush"][-4:] == ["quick", "slow", "slow", "quick"]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(variants.formulas(SETTINGS)))
def test_each_variant_traces_and_matches_its_dense_form(name):
    formula = variants.formulas(SETTINGS)[name]
    tensors = SETTINGS.tensors(SETTINGS.shapes.variant, name, training=False)
    output = ak.Attention(score=formula.score, mask=formula.mask)(*tensors[:3])
    check(formula, tensors, [output])
    with pytest.raises(WrongResult):
        check(Formula(), tensors, [output])


def test_memory_counts_a_temporary_but_not_the_output():
    def attend(q, k, v):
        temporary = torch.empty(1 << 20, dtype=torch.uint8)
        return torch.empty_like(q, device=temporary.device)

    assert extra_bytes(Contender("peer", attend), SETTINGS.tensors(SHAPE, "case", False), False) == 1 << 20


@pytest.mark.parametrize("case", [scale.FULL, scale.CAUSAL, scale.window(16), scale.documents(50, SETTINGS.device)])
def test_the_scale_suite_counts_the_visible_scores(case):
    assert case.formula(130).flops(Shape(1, 1, 1, 130, 1), SETTINGS.device) == 4 * case.visible(130)


def test_the_scale_suite_checks_and_measures_both_lengths():
    row = scale.measure(scale.CAUSAL, SETTINGS.shapes.variant, False, SETTINGS)
    assert list(row.figures) == ["ms", "time ×", "scores ×", "MiB", "MiB at 10×"] and 99 < row.figures["scores ×"] < 100
    wrong = scale.CAUSAL._replace(formula=lambda length: Formula(mask=causal, weights=abs))
    row = scale.measure(wrong, SETTINGS.shapes.variant, False, SETTINGS)
    assert row.failed and not row.figures


@pytest.mark.slow
def test_amd_estimates_are_labelled_as_not_run(run):
    result, rows = run("amd")
    assert result.exit_code == 0 and "modelled, not run" in result.output and "FLOP" not in result.output
    assert {row["case"].split()[1] for row in rows} == {"forward", "backward", "gemm"}
    assert all(0 < row["figures"]["useful"] <= row["figures"].get("busy", 1) <= 1 for row in rows)
    assert rows[0]["limit"] in result.output and rows[0]["figures"]["global bytes"] > 0


@pytest.mark.slow
def test_few_queries_are_checked_and_timed_in_the_dtype_that_is_asked_for(run):
    result, rows = run("queries", "--bfloat16")
    assert result.exit_code == 0 and "bfloat16" in result.output
    assert [(row["group"], set(row["ratios"])) for row in rows[::2]] == [("ungrouped", {"SDPA"}), ("grouped", {"SDPA"})]


@pytest.mark.slow
def test_learned_variants_are_checked_with_their_parameters_gradients(run, monkeypatch):
    every = learned._variants
    monkeypatch.setattr(learned, "_variants", lambda *given: {"gates": every(*given)["forgetting gates"]})
    with ak.interpret():
        result, rows = run("learned")
        assert result.exit_code == 0 and [set(row["ratios"]) for row in rows] == [{"plain"}] * 2
        gradients = Contender._gradients
        monkeypatch.setattr(Contender, "_gradients", lambda *given: [*(found := gradients(*given))[:-1], -found[-1]])
        assert "WRONG: the parameters' gradient" in run("learned")[0].output


def test_the_sweep_draws_the_same_workloads_from_a_seed_and_reaches_every_kind():
    def drawn(settings):
        return [sweep.draw(random.Random(number), settings) for number in range(300)]

    for settings in (SETTINGS, Settings(torch.device("cpu")), Settings(torch.device("cuda", 0))):
        draws = drawn(settings)
        assert draws == drawn(settings) and len({dtype for _, dtype in draws}) == 3
        assert len({(w.addressing, w.backward) for w, _ in draws}) == 7  # pages have no gradient
        assert len({w.variant for w, _ in draws}) == 9


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(
    ("workload", "column"),
    [
        (Workload([1, 9], [40, 70], 4, 2, 16, variant="window", size=20, addressing="paged", page_size=16), "peer"),
        (Workload([30, 9], [30, 9], 2, 2, 16, variant="causal", addressing="packed", backward=True), "peer"),
        (Workload([30] * 2, [30] * 2, 2, 1, 16, variant="softcap", backward=True), "bound"),
    ],
    ids=str,
)
def test_a_workload_is_checked_and_then_timed_beside_a_peer_or_its_bound(workload, column, monkeypatch):
    row = sweep.measure("case", workload, torch.float32, SETTINGS)
    assert not row.problems and list(row.ratios) == [column]
    monkeypatch.setattr(Pattern, "formula", lambda *_: Formula(weights=abs))
    row = sweep.measure("case", workload, torch.float32, SETTINGS)
    assert row.failed and not row.ratios


@pytest.mark.slow
@pytest.mark.parametrize(("addressing", "page_size"), [("BSHD", None), ("packed", None), ("paged", 16)])
def test_flash_attention_3_is_given_the_same_workload(addressing, page_size, monkeypatch):
    monkeypatch.setattr(workload_peers, "_FLASH_ATTENTION_3", "attnkit.compat.flash_attn_interface")
    workload = Workload([9] * 2, [40] * 2, 4, 2, 16, 16, "window", 20, addressing, page_size)
    instance = Instance.of(workload, attrs.evolve(SETTINGS, dtype=torch.bfloat16))
    row = instance.timed(Row("case"), workload_peers.peers_of(instance)[:1])
    assert not row.problems and list(row.ratios) == ["FA3"]


def test_a_ranked_table_starts_with_the_worst(capsys):
    report = Report({}, None)
    for case, figures in {"c": {"peer": 1}, "d": {"bound": 9}, "b": {"peer": 4}}.items():
        report.add("suite", Row(case, figures={OURS: 2, **figures}).compared())
    report.add("suite", Row("a", figures={"peer": 1}))
    report.print_table("suite", "caption", ranked=True)
    assert [line[0] for line in capsys.readouterr().out.splitlines()[-4:]] == list("abcd")
