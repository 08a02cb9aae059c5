import pytest

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import Causal, MatrixTile, PlanePartitioner, RegisterTile, Softcap, Softmax, Window

BASE = """
scale = 0.5
mask = { kind = "sliding_window", size = 8 }
state = { kind = "softmax", sinks = true }
[target.GFX942]
tile = { kind = "matrix", instruction = "32x32x8" }
partitioner = { kind = "plane", planes = 8 }
"""


def test_tables_merge(load):
    load(BASE, "base.toml")
    child = load('extends = "base.toml"\nstate.slack = 2\ntarget.gfx942.partitioner = { kind = "Plane", planes = 2 }')
    assert (child.scale, child.state) == (0.5, Softmax(sinks=True, slack=2))
    assert dict(child.target) == {"gfx942": Implementation(tile=MatrixTile("32x32x8"), partitioner=PlanePartitioner(2))}


def test_a_table_of_another_kind_replaces(load):
    load(BASE, "base.toml")
    child = load('extends = "base.toml"\ntarget.gfx942.tile.kind = "register"')
    assert dict(child.target)["gfx942"].tile == RegisterTile()


@pytest.mark.parametrize(("body", "mask"), [('[mask]\nkind = "window"', Window()), ("mask = []", None)])
def test_lists_are_replaced(load, body, mask):
    load(BASE, "base.toml")
    assert load(f'extends = "base.toml"\n{body}').mask == mask


def test_json_null_takes_a_value_back(load):
    load(BASE, "base.toml")
    assert load('{"format": 1, "extends": "base.toml", "scale": null}', "child.json", header="").scale is None


def test_paths_start_from_the_file_that_holds_them(load, tmp_path):
    (tmp_path / "shared").mkdir()
    load('extends = "gemma2"', "shared/root.toml")
    load('extends = "root.toml"', "shared/base.toml")
    child = load("extends = 'shared\\base.toml'")
    assert (child.score, child.mask) == ((Softcap(50),), Causal())


def test_a_mistake_is_blamed_on_the_file_that_made_it(load, tmp_path):
    (tmp_path / "base.toml").write_text("format = 1\nscael = 1")
    with pytest.raises(ak.InvalidConfig, match=r"blueprint.toml: extends: \S*base.toml: scael: unknown key"):
        load('extends = "base.toml"')


def test_a_missing_parent_suggests_a_preset(load):
    with pytest.raises(ak.InvalidConfig, match=r'extends: "gemma": .* Did you mean "gemma2"'):
        load('extends = "gemma"')


def test_a_cycle_is_refused(load, tmp_path):
    (tmp_path / "base.toml").write_text('format = 1\nextends = "./blueprint.toml"')
    with pytest.raises(ak.InvalidConfig, match=r"cycle: \S*blueprint.toml -> \S*base.toml -> ./blueprint.toml"):
        load('extends = "base.toml"')


def test_a_chain_has_a_limit(load):
    load("", "0.toml")
    for index in range(1, 16):
        load(f'extends = "{index - 1}.toml"', f"{index}.toml")
    with pytest.raises(ak.InvalidConfig, match="at most 16 files"):
        load('extends = "15.toml"')
