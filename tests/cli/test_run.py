import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

SMALL = "--device cpu --head-dim 16 --heads 2 --q-len 24"


def tensors(**others):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (1, 2, 24, 16), "k": (1, 1, 40, 16), "v": (1, 1, 40, 16)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()} | others


def test_it_compares_and_times(attnkit):
    status, output, _ = attnkit(f"run bloom {SMALL}")
    assert status == 0
    for expected in ("bloom on cpu: float32", "q, k, v, slopes (seed 0)", "within the accuracy rule", "warm call"):
        assert expected in output


def test_it_runs_the_hip_source_in_the_simulator(attnkit, clang):
    report = json.loads(attnkit("run llama --simulate GFX942 --head-dim 32 --q-len 40 --json").output)
    assert (report["target"], report["simulated"], report["accurate"]) == ("gfx942", True, True)
    assert 0 < report["largest_error"] < 0.05
    assert report["warm_call_seconds"] is None


def test_every_kind_of_tensor_file_gives_the_same_result(attnkit):
    saved = tensors(slopes=torch.tensor([0.5, 0.25]), notes=torch.zeros(1))
    save_file(saved, "a.safetensors")
    torch.save(saved, "a.pt")
    np.savez("a.npz", **{name: x.numpy().astype(">f4") for name, x in saved.items()})
    names = ("a.safetensors", "a.pt", "a.npz")
    reports = [json.loads(attnkit("run bloom --device cpu --json --input", name).output) for name in names]
    assert len({report["largest_error"] for report in reports}) == 1
    for report in reports:
        assert (report["accurate"], report["random"], report["unused"]) == (True, [], ["notes"])
        assert (report["problem"]["kv_heads"], report["problem"]["kv_len"]) == (1, 40)


def test_an_inaccurate_result_fails(attnkit, monkeypatch):
    monkeypatch.setattr("attnkit.cli.run.attending", lambda blueprint, tensors, backward: lambda: tensors.q)
    status, output, _ = attnkit(f"run bloom {SMALL}")
    assert (status, "NOT ACCURATE" in output) == (1, True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"query": torch.zeros(1)}, "it has no tensor 'q'; it holds 'query'"),
        (torch.zeros(1), "expected a dictionary"),
        (tensors(k=torch.zeros(40, 16)), "a.pt: k: expected [batch, heads, seq, dim]"),
        (tensors(slopes=torch.zeros(5)), "does not broadcast"),
        (tensors(extra=Path("an object")), "something other than tensors"),
    ],
)
def test_unfit_tensors_are_refused(attnkit, contents, message):
    torch.save(contents, "a.pt")
    status, _, errors = attnkit("run bloom --input a.pt")
    assert (status, message in errors) == (1, True), errors


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "a.safetensors", "a.csv"])
def test_a_damaged_file_is_named(attnkit, name):
    Path(name).write_text("not tensors")
    status, _, errors = attnkit("run llama --input", name)
    assert (status, errors.startswith(f"error: {name}: ")) == (1, True), errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--simulate sm_90", "only AMD targets are simulated"),
        ("--dtype int8", "--dtype: expected float16"),
        ("--device abacus", "--device: expected cpu"),
        ("--heads 3 --kv-heads 2", "2 heads do not divide"),
        ("--input a.pt --q-len 3", "--q-len: --input fixes the shape"),
        ("--import no_such_module", "ModuleNotFoundError"),
    ],
)
def test_bad_options_are_explained(attnkit, options, message):
    status, _, errors = attnkit(f"run llama {options}")
    assert (status, message in errors) == (1, True), errors


@pytest.mark.slow
def test_it_checks_gradients_when_asked(attnkit):
    status, output, _ = attnkit(f"run bloom {SMALL} --backward")
    assert (status, "gradients included" in output) == (0, True), output


def test_quantised_tensors_of_a_file_keep_their_dtypes(attnkit):
    q, k, v = torch.randn(3, 1, 2, 40, 64)
    torch.save({"q": q.to(torch.float8_e4m3fnuz), "k": k.to(torch.float8_e4m3fnuz), "v": v}, "codes.pt")
    status, output, _ = attnkit("check llama --input codes.pt --dtype float16 --target gfx942")
    assert status == 0 and "32x32x16" in output and "float8_e4m3fnuz" in output
    assert "--dtype: expected float16" in attnkit("check llama --dtype float8_e5m2 --target gfx942")[2]
