"""Round trips, and the schema, over every registered component."""

import dataclasses
import enum
import json
import os
import tomllib
from pathlib import Path

import attrs
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit import components
from attnkit.blueprint import Blueprint, Implementation, forms, register
from attnkit.blueprint.files import presets
from attnkit.blueprint.registry import TRAITS, is_standard, kinds
from attnkit.blueprint.schema import json_schema
from attnkit.components import Bias, Causal, MatrixTile, Softcap, TensorMask, Window
from attnkit.targets import DType
from attnkit.traits import Mask, Precision, Reader, Tiling

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "blueprints").glob("*.toml"))
STANDARD = [(trait, kind) for trait in TRAITS for kind, each in kinds(trait).items() if is_standard(each)]


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(json_schema())
    return jsonschema.Draft7Validator(json_schema())


def round_trip(blueprint, folder):
    """Save and load in both languages, and return the JSON."""
    for name in ("saved.toml", "saved.json"):
        blueprint.save(folder / name)
        assert Blueprint.load(folder / name) == blueprint
    return json.loads((folder / "saved.json").read_text("utf-8"))


def example(form):
    match form:
        case forms.Scalar():
            return {bool: True, int: 2, float: 2.0, str: "other", DType: DType.float32}[form.type]
        case forms.Choice():
            return form.options[-1][1]
        case forms.Component():
            return {"mask": Window(1), "reader": components.DirectReader(), "score": Softcap(1.0)}[form.trait]
        case forms.Items():
            return example(form.item), example(form.item)
    return example(form.forms[0])


@pytest.mark.parametrize(("trait", "kind"), STANDARD)
def test_every_field_of_every_component_survives(tmp_path, validator, trait, kind):
    owner = kinds(trait)[kind]
    component = owner(**{key: example(field.form) for key, field in forms.fields_of(owner, trait).items()})
    fields = {"key_reader" if trait == "reader" else trait: component}
    if trait in attrs.fields_dict(Implementation):
        inner = Implementation(**fields)
        fields |= {"backward": inner, "target": {"sm_90": attrs.evolve(inner, backward=inner)}}
    validator.validate(round_trip(Blueprint(**fields), tmp_path))


def test_every_standard_component_has_a_kind():
    registered = [each for trait in TRAITS for each in kinds(trait).values()]
    classes = [each for name in components.__all__ if isinstance(each := getattr(components, name), type)]
    assert [each for each in classes if each not in registered and each is not components.Normaliser] == []


masks = st.recursive(
    st.sampled_from([Causal(), Window(None, 2), TensorMask("a b")]),
    lambda inner: st.one_of(
        st.builds(lambda a, b: a & b, inner, inner),
        st.builds(lambda a, b: a | b, inner, inner),
        st.builds(lambda a: ~a, inner),
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(mask=masks, name=st.text(), scale=st.floats(allow_nan=False, allow_infinity=False))
def test_any_mask_name_and_scale_survive(tmp_path_factory, validator, mask, name, scale):
    blueprint = Blueprint(
        name=name + '\x1b\x7f"\\\n[x]',
        scale=scale,
        mask=mask,
        score=[Bias(name or "bias"), Softcap(3)],
        dropout=0.25,
        deterministic=True,
        tiling=Tiling(tile={"seq_q": 4}, partition={"seq_kv": 2}, stage={"seq_q": 3}),
        precision=Precision(**dict.fromkeys(attrs.fields_dict(Precision), "float32")),
        backward=Implementation(),
        target={"cpu": Implementation(), "gfx950": Implementation(tile=MatrixTile())},
    )
    validator.validate(round_trip(blueprint, tmp_path_factory.mktemp("saved")))


def test_users_classes_and_functions_survive(tmp_path, scratch_registry):
    class Side(enum.Enum):
        LEFT = 1

    @register("reader", "scaled")
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        factors: tuple[float, ...]
        side: Side | None = None
        inner: Reader | None = None

        def __call__(self, load, b, h, token, column):
            return load(token, column) * self.factors[0]

    @register("mask", "even")
    def even(b, h, q_idx, kv_idx):
        return kv_idx % 2 == 0

    saved = round_trip(Blueprint(mask=Mask.of(even), key_reader=Scaled((1.0, 2.5), Side.LEFT, Scaled(()))), tmp_path)
    assert saved["key_reader"]["side"] == "left"
    assert saved["mask"] == [{"kind": "all", "masks": [{"kind": "even"}]}]


def test_an_unregistered_function_cannot_be_saved(tmp_path):
    with pytest.raises(ak.InvalidConfig, match=r"a.toml: mask\[1\]: .*<lambda> is not registered"):
        Blueprint(mask=Causal() & (lambda b, h, q_idx, kv_idx: kv_idx > 0)).save(tmp_path / "a.toml")
    assert list(tmp_path.iterdir()) == []


def test_a_component_that_would_not_be_equal_cannot_be_saved(tmp_path, scratch_registry):
    @register("score", "stateful")
    class Stateful:
        def __call__(self, score, b, h, q_idx, kv_idx):
            return score

    with pytest.raises(ak.InvalidConfig, match="score: it would not be equal when loaded"):
        Blueprint(score=Stateful()).save(tmp_path / "a.toml")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.toml").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"a\.toml"):
        Blueprint().save(tmp_path / "a.toml")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.toml", "old")]


def test_saving_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.toml").touch(0o600)
    (tmp_path / "link.toml").symlink_to("real.toml")
    Blueprint(name="new").save(tmp_path / "link.toml")
    assert Blueprint.load(tmp_path / "real.toml").name == "new"
    assert (tmp_path / "real.toml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("path", [*EXAMPLES, *presets().values()], ids=lambda path: path.name)
def test_shipped_files_fit_the_schema_and_survive(path, validator, tmp_path):
    validator.validate(tomllib.loads(path.read_text("utf-8")))
    assert round_trip(Blueprint.load(path), tmp_path)["name"]


@pytest.mark.parametrize(
    "tables", [{"scael": 1}, {"score": [{"kind": "softcap", "cap": "1"}]}, {"target": {"gfx942": {"scale": 1}}}]
)
def test_the_schema_rejects_mistakes(validator, tables):
    assert not validator.is_valid({"format": 1, **tables})
