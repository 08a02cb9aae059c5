"""Files as people save them, and files that are wrong."""

import json
import re
import sys
import tomllib

import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Blueprint, Implementation
from attnkit.components import Alibi, Causal, MatrixTile, PlanePartitioner, SlidingWindow, Softcap, Softmax, Window
from attnkit.traits import Precision, Tiling

CLEAN = """\
format = 1
name = "naïve"  # é
[[score]]
kind = "softcap"
cap = 50.0
[[mask]]
kind = "sliding_window"
size = 4096
align = "start"
[target.gfx942]
tile = { kind = "matrix", instruction = "32x32x8" }
precision = { weights = "bfloat16" }
backward = { partitioner = { kind = "plane", planes = 4 }, tiling.partition.seq_kv = 2 }
"""
MEANT = Blueprint(
    name="naïve",
    score=Softcap(50.0),
    mask=SlidingWindow(4096, align="start"),
    target={
        "gfx942": Implementation(
            tile=MatrixTile("32x32x8"),
            precision=Precision(weights="bfloat16"),
            backward=Implementation(partitioner=PlanePartitioner(4), tiling=Tiling(partition={"seq_kv": 2})),
        )
    },
)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_do_not_matter(tmp_path, encoding, line_end):
    (tmp_path / "a.toml").write_bytes(CLEAN.replace("\n", line_end).encode(encoding))
    assert Blueprint.load(tmp_path / "a.toml") == MEANT


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ('"softcap"', '"SoftCap"'),
        ("gfx942", "GFX942"),
        ('"bfloat16"', '"BF16"'),
        ('"start"', '"Start"'),
        ("50.0", "50"),
        ("4096", "4096.0"),
        ("[[mask]]", "[mask]"),
        ("[[score]]", "[score]"),
    ],
)
def test_other_spellings_give_the_same_blueprint(load, clean, typed):
    assert repr(load(CLEAN.replace(clean, typed), header="")) == repr(MEANT)


def test_only_the_format_is_required(load):
    assert load("") == Blueprint()


def test_json_says_what_toml_says(load):
    document = {"$schema": "blueprint.schema.json", "scale": None, **tomllib.loads(CLEAN)}
    assert load(json.dumps(document), "a.json", header="") == MEANT


def test_mask_kinds_match_the_operators(load):
    body = """
    [[mask]]
    kind = "causal"
    [[mask]]
    kind = "any"
    masks = [{ kind = "window", left = 3 }, { kind = "not", mask = { kind = "sliding_window", size = 9 } }]
    """
    assert load(body).mask == Causal() & (Window(left=3) | ~SlidingWindow(9))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("scael = 1.0", 'scael: unknown key. Did you mean "scale"?'),
        ("_source = 'x'", "_source: unknown key"),
        ('[[score]]\nkind = "softcap"\ncapp = 1', 'score[0].capp: unknown key. Did you mean "cap"?'),
        ('[[score]]\nkind = "sofcap"', 'score[0].kind: unknown score "sofcap". Did you mean "softcap"?'),
        ('[[score]]\nkind = "causal"', "That is a kind of mask."),
        ('[[score]]\nKind = "alibi"', 'score[0].Kind: unknown key. Did you mean "kind"?'),
        ('[[score]]\nkind = "softcap"', "score[0]: the key cap is missing"),
        ("[[score]]\ncap = 3", "score[0]: the key kind is missing"),
        ('[[score]]\nkind = "softcap"\ncap = "50"', 'score[0].cap: expected a number; got "50". Leave out the quotes.'),
        ('[[score]]\nkind = "softcap"\ncap = -1', "cap must be a positive number"),
        ('[[score]]\nkind = "softcap"\ncap = 0x' + "f" * 5000, "does not fit in 64 bits"),
        ('[mask]\nkind = "sliding_window"\nsize = true', "size: expected a whole number; got true."),
        ('[mask]\nkind = "sliding_window"\nsize = 1.5', "size: expected a whole number; got 1.5."),
        ('[mask]\nkind = "causal"\nalign = "left"', 'expected "end" or "start"; got "left".'),
        ('[mask]\nkind = "causal"\nname = "late"', "name belongs at the top level"),
        ('mask = "causal"', 'Write { kind = "causal" }.'),
        ('[[state]]\nkind = "softmax"', "Write one table, in single brackets."),
        ("name = 2024-01-02", "name: expected text"),
        ("dropout = 2", "dropout: expected a probability"),
        ("[target.gfx924]", 'target.gfx924: unknown target. Did you mean "gfx942"?'),
        ("[target.gfx942]\n[target.GFX942]", "gfx942 has two tables"),
        ("[target.gfx942]\nscale = 1.0", "target.gfx942.scale: unknown key"),
        ("[backward.backward]", "backward.backward: unknown key"),
        ('[precision]\nkey = "bflot16"', 'precision.key: unknown dtype "bflot16". Did you mean "bfloat16"?'),
        ("[tiling.partition]\nseq_kv = 1000000", "tiling.partition: seq_kv must be a whole number from 1 to 1024"),
        ("scale =\u00a01", "not valid TOML: Invalid value (at line 2, column 8).\nscale =\\xa01"),
        ("score = " + "[" * 40 + "]" * 40, "nest more than 32 deep"),
        ("score = " + "[" * 5000 + "]" * 5000, "nest more than 32 deep"),
        ("#" * 300_000, "holds at most 262144 bytes"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_names_the_file_the_key_and_the_way_out(load, body, message):
    with pytest.raises(ak.InvalidConfig, match=f"blueprint.toml: .*{re.escape(message)}"):
        load(body)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.toml", b"", "the key format is missing"),
        ("a.toml", b"format = 2\nnovelty = 1", "reads format 1; the file has 2. Upgrade attnkit."),
        ("a.toml", b"format = true", "format: expected a whole number"),
        ("a.toml", b"format = 1\n# caf\xe9", "line 2 is not UTF-8 text"),
        ("a.json", b"[]", "expected an object"),
        ("a.json", b'{"format": 1, "scale": 1, "scale": 2}', 'the key "scale" appears twice'),
        ("a.json", b'{"format": 1, "name": "\\ud800"}', "not valid Unicode"),
        ("a.json", b'{"format": 1,\n', "not valid JSON"),
    ],
)
def test_a_malformed_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ak.InvalidConfig, match=f"{name}: .*{re.escape(message)}"):
        Blueprint.load(tmp_path / name)


def test_what_cannot_be_read_is_named(tmp_path):
    for source, message in [("absent.toml", "no such file"), (tmp_path, "cannot read"), ("lama", 'mean "llama"')]:
        with pytest.raises(ak.InvalidConfig, match=message):
            Blueprint.load(source)


def test_a_kind_is_never_imported(load, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Score: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for body in ('score.kind = "named_by_a_file.Score"', 'extends = "named_by_a_file.py"'):
        with pytest.raises(ak.InvalidConfig):
            load(body)
    assert "named_by_a_file" not in sys.modules


def test_an_impossible_tiling_is_blamed_on_its_file_and_table(load):
    attend = ak.Attention(load("[target.gfx942]\ntiling.partition.seq_kv = 8"))
    with pytest.raises(ak.Unavailable, match=r"blueprint.toml: target.gfx942.tiling: .* shared memory"):
        attend.emit("gfx942", head_dim=128, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("preset", "meant"),
    [
        ("Llama", Blueprint(name="llama", mask=Causal())),
        ("mistral", Blueprint(name="mistral", mask=SlidingWindow(4096))),
        ("gemma2", Blueprint(name="gemma2", mask=Causal(), score=Softcap(50))),
        ("gemma2-local", Blueprint(name="gemma2-local", mask=SlidingWindow(4096), score=Softcap(50))),
        ("gpt-oss", Blueprint(name="gpt-oss", mask=Causal(), state=Softmax(sinks=True))),
        ("gpt_oss_local", Blueprint(name="gpt-oss-local", mask=SlidingWindow(128), state=Softmax(sinks=True))),
        ("bloom", Blueprint(name="bloom", mask=Causal(), score=Alibi())),
    ],
)
def test_presets_load_by_name(preset, meant):
    assert Blueprint.load(preset) == meant


def test_a_path_is_never_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").write_text("format = 1")
    assert (Blueprint.load("./llama").name, Blueprint.load("llama").name) == (None, "llama")
