import json
from pathlib import Path

import pytest
import torch

import attnkit as ak
from attnkit.cli import doctor
from attnkit.ops.modes import running_on
from attnkit.targets import get_target
from tests.runtime.simulated_hip import exchange_operands, install

SMALL = doctor._Case("small", doctor._CAUSAL, doctor._shape("bfloat16", 16, 40, 48), paged=True)


def report():
    return json.loads(Path("attnkit-doctor.json").read_text())


@pytest.fixture
def runtime(clang, monkeypatch):
    monkeypatch.setattr(doctor, "_CASES", (SMALL,))
    monkeypatch.setattr(doctor, "_SAGE_MODES", {})
    runtime = install(monkeypatch)
    with running_on(runtime.executor()):
        yield runtime


@pytest.mark.slow
def test_a_sound_chip_is_described_and_passes(attnkit, runtime, monkeypatch):
    monkeypatch.setenv("ATTNKIT_NOTE", str(Path.home() / "mine"))
    status, output, _ = attnkit("doctor --device cpu")
    assert status == 0, output
    machine, names = report()["machine"], [each["name"] for each in report()["checks"]]
    assert (machine["chip"], machine["HIP runtime"]) == ("gfx942:sramecc+:xnack-", "70100000")
    assert "clang version" in machine["clang"] and machine["ATTNKIT_NOTE"] == "~/mine"
    assert report()["sound"] and {"mfma 32x32x8 float16, from registers", "small"} <= set(names)


@pytest.mark.slow
def test_a_wrong_product_is_reported_with_the_kernels_that_it_spoils(attnkit, runtime):
    runtime.damage = exchange_operands
    status, output, _ = attnkit("doctor --device cpu")
    failed = {each["name"].partition(",")[0] for each in report()["checks"] if each["failure"]}
    assert (status, report()["sound"], failed) == (1, False, {"mfma 32x32x8 bfloat16", "small"})
    assert "FAILED  products" in output


@pytest.mark.slow
def test_the_report_names_the_check_under_way_in_case_the_process_dies(attnkit, runtime):
    seen = []
    runtime.during_launch = lambda: seen.append((report()["unfinished"], report()["sound"]))
    attnkit("doctor --device cpu")
    assert (seen[0], seen[-1], report()["unfinished"]) == (("products", False), ("small", False), None)


@pytest.mark.slow
def test_a_failing_launch_does_not_stop_the_other_checks(attnkit, runtime):
    runtime.launch_status = 400
    assert attnkit("doctor --device cpu").status == 1
    assert [("error 400" in each["failure"]) for each in report()["checks"]] == [True] * 7


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "allowed"), doctor._SAGE_MODES.items())
def test_sage_attention_is_checked_against_its_own_codes(mode, allowed, monkeypatch):
    with ak.interpret("gfx950"):
        assert doctor._sage(mode, get_target("gfx950"), torch.device("cpu"))[0].mismatch is None
        attend = doctor.sage_attention
        monkeypatch.setattr(doctor, "sage_attention", lambda *x, **options: attend(*x, **options) * (1 + 2 * allowed))
        assert "from float64" in doctor._sage(mode, get_target("gfx950"), torch.device("cpu"))[0].mismatch


def test_a_device_that_cannot_be_reached_still_gets_a_report(attnkit, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert attnkit("doctor --device cuda").status == 1
    assert "cannot reach" in report()["checks"][0]["failure"]


@pytest.mark.gpu
def test_this_gpu_passes(attnkit):
    status, output, _ = attnkit("doctor")
    assert (status, report()["sound"]) == (0, True), output
