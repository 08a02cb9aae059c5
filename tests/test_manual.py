"""Every block of Python, and every blueprint, in the manual works, and every link leads somewhere."""

import ast
import contextlib
import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnkit as ak

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
# These need processes or a model, or are run by a test that looks at their results too.
SPECIAL = {"context-parallelism.md", "transformers.md", "rows.md", "selection.md", "serving.md", "testing.md"}
PACKAGES = re.findall(r"\[`(attnkit[a-z_.]*)`\]", PAGES["reference.md"].read_text(encoding="utf-8"))


def blocks(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


def run(name):
    torch.manual_seed(0)
    names = {"__name__": "manual"}
    exec(compile("\n".join(blocks(name)), name, "exec"), names)
    return names


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name) and name not in SPECIAL])
def test_a_page_runs(name, clang, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gemma2.toml").write_text(blocks("blueprints.md", "toml")[0])
    with ak.interpret() if name.startswith("migrating") else contextlib.nullcontext():
        assert len(run(name)) > 3


@pytest.mark.slow
def test_the_page_on_transformers_runs():
    pytest.importorskip("transformers")
    try:
        with ak.interpret():
            logits = run("transformers.md")["logits"]
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert logits.isfinite().all()


@pytest.mark.slow
def test_the_ring_script_runs_under_torchrun(tmp_path):
    script = tmp_path / "ring.py"
    script.write_text(blocks("context-parallelism.md")[0].replace("8192", "128"))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*command, "--nproc-per-node", "2", script], env=environment, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "toml")])
def test_a_page_s_blueprints_load(name, tmp_path):
    for text in blocks(name, "toml"):
        (tmp_path / "page.toml").write_text(text)
        assert ak.Blueprint.load(tmp_path / "page.toml") != ak.Blueprint()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", PAGES[name].read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], path


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [name for name in PAGES if name != "README.md" and f"{name})" not in readme] == []


@pytest.mark.parametrize("name", [name for name in PAGES if name.startswith("writing-")])
def test_a_guide_uses_public_names_alone(name):
    public = {f"{package}.{each}" for package in PACKAGES for each in importlib.import_module(package).__all__}
    used = set()
    for node in ast.walk(ast.parse("\n".join(blocks(name)))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attnkit"):
            used |= {f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            if (package := f"attnkit.{ast.unparse(node.value)}".removesuffix(".ak")) in PACKAGES:
                used.add(f"{package}.{node.attr}")
    assert used and used - public - set(PACKAGES) == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_docstring_for_the_reference(package):
    module = importlib.import_module(package)
    # A type alias cannot hold its docstring, which follows it in the source.
    source = "".join(path.read_text(encoding="utf-8") for path in Path(module.__file__).parent.glob("*.py"))
    aliases = re.findall(r'^(\w+) = .*\n"""', source, re.MULTILINE)
    described = [name for name in module.__all__ if getattr(getattr(module, name), "__name__", "").endswith(name)]
    assert {name for name in described if getattr(module, name).__doc__} | set(aliases) >= set(module.__all__)


def test_the_chart_shows_the_figures_of_the_benchmarks_page():
    pytest.importorskip("matplotlib")
    panels = runpy.run_path(str(ROOT / "scripts" / "chart.py"))["panels"]().values()
    figures = [f"{ratio:.2f}" for ratios in panels for ratio in ratios.values()]
    labels = re.findall(r"font(?:-size)?: 7px[^>]*>([\d.]+)<", (ROOT / "docs" / "speed.svg").read_text())
    assert labels == figures
