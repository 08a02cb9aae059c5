"""Users' components, by decorator, by `--import` and by a package's entry point."""

import ast
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import testing
from attnkit.blueprint import register, registry
from attnkit.components import Softcap

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PUBLIC = {f"attnkit.{name}" for name in ("layout", "targets", "dsl", "traits", "blueprint")}

pytestmark = pytest.mark.usefixtures("scratch_registry")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which pip has installed the example package."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", folder / "source"], check=True)
    return folder / "site"


@pytest.fixture
def discover(monkeypatch, scratch_registry):
    """Puts a folder of packages on the path, as if they had been there when the process began."""

    def discover(folder):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(registry, "_plugins_sought", False)

    yield discover
    for name in [name for name in sys.modules if name.startswith(("attnkit_example", "plugin_"))]:
        del sys.modules[name]


def write_plugin(folder, name, body):
    (folder / f"{name}-1.dist-info").mkdir()
    (folder / f"{name}-1.dist-info" / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (folder / f"{name}-1.dist-info" / "entry_points.txt").write_text(f"[attnkit.plugins]\n{name} = {name}\n")
    registration = f"register('score', '{name}')(lambda score, b, h, q_idx, kv_idx: score)"
    (folder / f"{name}.py").write_text(f"from attnkit.blueprint import register\n{registration}\n{body}\n")


@pytest.mark.slow
def test_the_installed_example_runs_forward_and_backward_on_simulated_gfx942(installed, discover, clang):
    discover(installed)
    attend = ak.Attention(ak.Blueprint.load(EXAMPLE / "blueprint.toml"))
    chosen = attend.emit("gfx942", head_dim=16, dtype=torch.float32).config.implementation
    assert {type(each).__name__ for each in (chosen.tile, chosen.partitioner)} == {"TeamTile", "InterleavedPartitioner"}
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 150, 16, generator=generator, requires_grad=True) for heads in (2, 1, 1))
    with ak.simulate("gfx942"):
        out = attend(q, k, v)
    testing.assert_accurate(out, attend, q, k, v)
    assert set(testing.assert_accurate_gradients(out, attend, q, k, v)) == {"q", "k", "v"}


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("name", ["InterleavedPartitioner", "SmearedKeys", "TeamTile"])
def test_each_component_of_the_example_keeps_its_contracts(installed, discover, name):
    discover(installed)
    component = getattr(importlib.import_module("attnkit_example"), name)()
    problem = ak.Problem(head_dim=16, dtype=torch.float32, q_len=20, kv_len=24)
    assert testing.check(component, target="gfx942", problem=problem)


def test_the_example_uses_the_public_interface_alone():
    nodes = [node for path in EXAMPLE.glob("attnkit_example/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [(node.module, each.name) for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names]
    ours = [(module, name) for module, name in imports if module.partition(".")[0] == "attnkit"]
    assert ours
    for module, name in ours:
        assert f"{module}.{name}" in PUBLIC or (module in PUBLIC and name in importlib.import_module(module).__all__)


def test_a_broken_plugin_warns_and_leaves_nothing_behind(tmp_path, discover, load):
    write_plugin(tmp_path, "plugin_broken", "raise RuntimeError('half way')")
    write_plugin(tmp_path, "plugin_sound", "")
    discover(tmp_path)
    with pytest.warns(UserWarning, match="'plugin_broken' is skipped: RuntimeError: half way"):
        assert load('score.kind = "plugin_sound"').score
    with pytest.raises(ak.InvalidConfig, match='unknown score "plugin_broken"'):
        load('score.kind = "plugin_broken"')


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--import plugin_mine list score", "list score --import plugin_mine.py"])
def test_the_command_imports_a_module_when_asked(tmp_path, arguments):
    (tmp_path / "plugin_mine.py").write_text(
        "import attnkit.blueprint\nattnkit.blueprint.register('score', 'mine')(abs)"
    )
    command = [sys.executable, "-P", "-m", "attnkit.cli", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "\n  mine: " in done.stdout


def test_a_kind_cannot_be_taken_over_but_can_be_redefined(load):
    def define(default):
        @register("score", "Shift")
        @attrs.frozen
        class Shift:
            by: float = attrs.field(default=default, validator=attrs.validators.gt(0))

            def __call__(self, score, b, h, q_idx, kv_idx):
                return score + self.by

        return Shift

    define(1.0)
    latest = define(2.0)
    assert load('score.kind = "shift"').score == (latest(2.0),)
    with pytest.raises(ak.InvalidConfig, match=r"score\[0\]: 'by' must be > 0"):
        load('score = { kind = "shift", by = -1 }')
    with pytest.raises(ak.InvalidConfig, match=r"'softcap' is already attnkit\.components"):
        register("score", "softcap")(latest)
    assert load('score = { kind = "softcap", cap = 1 }').score == (Softcap(1),)
