import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnkit as ak
from attnkit.components import Bias

EXAMPLES = Path(__file__).parents[2] / "examples" / "blueprints"


def test_emit_writes_source_assembly_code_and_a_manifest(attnkit, clang):
    assert attnkit("emit llama --target gfx942 --head-dim 32 --dtype bf16 -o out/amd").status == 0
    folder = Path("out/amd")
    launcher = {"attnkit_launcher.h", "attnkit_manifest.h"}
    written = {each.name for each in folder.iterdir()}
    assert written == {"forward.hip", "forward.s", "forward.hsaco", "forward.json", *launcher}
    (kernel,) = json.loads((folder / "forward.json").read_text())["kernels"]
    assert kernel["name"] in (folder / "forward.hip").read_text()
    assert "v_mfma" in (folder / "forward.s").read_text()
    assert (folder / "forward.hsaco").read_bytes().startswith(b"\x7fELF")
    assert {"query", "key", "value", "output"} <= {each["source"] for each in kernel["arguments"]}


def test_text_from_a_file_stays_text(attnkit, clang):
    text = '../[bold]x */\n#error "text became source"\x1b[2J'
    ak.Blueprint(name=text, score=Bias(text)).save("a.toml")
    status, output, errors = attnkit("emit a.toml --target gfx942 --head-dim 16 -o out")
    assert status == 0, errors
    assert "../[bold]x */\\n#error" in output
    assert "\x1b" not in output
    assert sorted(each.name for each in Path().iterdir()) == ["a.toml", "out"]
    assert json.loads(Path("out/forward.json").read_text())["name"] == text


def test_an_unwritable_folder_is_named(attnkit):
    Path("taken").touch()
    status, _, errors = attnkit("emit llama --target cpu --head-dim 16 -o taken")
    assert (status, errors) == (1, "error: taken: File exists.\n")


def test_check_tells_forced_from_inferred_and_counts_budgets(attnkit, clang):
    result = attnkit("check --target gfx942 --head-dim 32 --json", EXAMPLES / "gemma2.toml")
    report = json.loads(result.output)["targets"]["gfx942"]
    assert report["implementation"]["partitioner"] == {"kind": "plane", "planes": 8}
    assert {"schedule", "precision.key"} <= set(report["inferred"])
    assert not {"tile", "partitioner"} & set(report["inferred"])
    assert 0 < report["shared_bytes"]["used"] <= report["shared_bytes"]["budget"] == 65536
    assert 0 < report["registers"]["used"] <= report["registers"]["budget"] <= 256


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_every_example_expands_for_every_target(attnkit, path):
    status, output, _ = attnkit("check", path)
    assert (status, "refused" in output) == (0, False), output
    assert "sm_90: bfloat16" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status"),
    [('tile.kind = "matrix"', 0), ('target.cpu.tile.kind = "matrix"', 1), ('precision.scores = "bf16"', 1)],
)
def test_a_target_may_refuse_unless_the_file_is_meant_for_it(attnkit, body, status):
    Path("a.toml").write_text(f"format = 1\n{body}")
    result = attnkit("check a.toml --head-dim 32")
    assert (result.status, "refused  a.toml: " in result.output) == (status, True)


def test_list_shows_kinds_and_their_fields(attnkit):
    output = attnkit("list").output
    for expected in ("softcap: Squash scores", "a number; required", "gemma2-local", "portable", "32x32x8"):
        assert expected in output
    assert "softcap" not in attnkit("list mask").output
    assert 'Did you mean "mask"' in attnkit("list masks").errors


def test_the_schema_is_json(attnkit):
    assert json.loads(attnkit("schema").output)["required"] == ["format"]


@pytest.mark.parametrize("arguments", [["--help"], ["run", "a.toml"]])
def test_help_and_rejection_import_nothing_slow(tmp_path, arguments):
    (tmp_path / "a.toml").write_text('format = 1\n[target.cpu]\ntile.kind = "registr"')
    command = [sys.executable, "-X", "importtime", "-m", "attnkit.cli", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "numba", "llvmlite"} & imported
    assert "Traceback" not in done.stderr
    assert "Usage: attnkit" in done.stdout if arguments == ["--help"] else 'Did you mean "register"?' in done.stderr


def test_emit_writes_the_backward_pass_when_asked(attnkit):
    assert attnkit("emit bloom --target cpu --head-dim 16 --backward -o .").status == 0
    kernels = json.loads(Path("backward.json").read_text())["kernels"]
    assert len({Path(kernel["files"]["source"]).read_text() for kernel in kernels}) == len(kernels) > 1


def test_check_looks_at_a_backward_table(attnkit):
    Path("a.toml").write_text('format = 1\n[backward]\nstage.kind = "partitioned"')
    status, _, errors = attnkit("check a.toml --target gfx942")
    assert (status, errors.startswith("error: a.toml: backward.stage")) == (1, True), errors


def test_check_says_how_often_each_part_of_a_score_is_computed(attnkit):
    ak.Blueprint(score=Bias()).save("a.toml")
    assert "for each score" in attnkit("check a.toml --target cpu --head-dim 16").output
    report = json.loads(attnkit("check a.toml --target cpu --head-dim 16 --json").output)["targets"]["cpu"]["score"]
    assert report["score"]["operations"] > 0 and report["score"]["lines"][0].startswith("bias.py:")


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942"])
def test_only_the_last_operations_remain_for_each_score(target):
    def score(s, b, h, i, j, *, of_query, of_key, table):
        return s * of_key[j].sigmoid() + of_query[i].exp() + table[(i - j).abs().sqrt().long()]

    inputs = dict.fromkeys(("of_query", "of_key", "table"), torch.empty(1024))
    terms = ak.Attention(score=score).emit(target, head_dim=64, dtype="bfloat16", inputs=inputs).main.terms
    reads = {"row": ("input_of_query",), "column": ("input_of_key",), "diagonal": ("input_table",), "score": ()}
    assert {name: work.reads for name, work in terms.items()} == reads
    assert terms["score"].operations <= 4
