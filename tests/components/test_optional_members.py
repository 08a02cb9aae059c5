"""What the manual says of optional members."""

import re
from pathlib import Path

import attrs
import torch

import attnkit as ak
from attnkit.components import RegisterStaged, Staggered
from attnkit.traits import Input
from attnkit.traits.defaults import Members
from attnkit.traits.hooks import keywords

PROBLEM = ak.Problem(head_dim=64, dtype=torch.float16)


def test_the_manual_lists_every_member():
    page = (Path(__file__).parents[2] / "docs" / "components.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+)", page.partition("## Optional members")[2].partition("\n## ")[0]))
    assert {name for record in Members.__subclasses__() for name in attrs.fields_dict(record)} - listed == set()


def test_cdna_gives_a_schedule_its_buffers_and_another_routine_asks_for_a_memory():
    attend = ak.Attention(schedule=Staggered())
    assert attend.emit("gfx942", PROBLEM).config.memory.buffers >= Staggered.least_buffers
    assert "Give the memory two" in attend.supports("gfx1201", PROBLEM).reason
    assert ak.Attention(schedule=Staggered(), memory=RegisterStaged(2)).supports("gfx1201", PROBLEM)


def test_a_hook_that_takes_any_keyword_is_given_the_inputs_that_it_declares():
    def wrapper(score, b, h, q_idx, kv_idx, *, own, **given):
        return score

    assert list(keywords(wrapper)) == ["own"]
    wrapper.inputs = {"bias": Input("renamed"), "layer": object()}
    assert keywords(wrapper) == {"own": Input("own"), "bias": Input("renamed")}
