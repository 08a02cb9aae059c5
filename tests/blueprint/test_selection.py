"""Which routine serves a request."""

from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch

import attnkit as ak
from attnkit.blueprint import Blueprint, Scope, register_routine, use_routine
from attnkit.blueprint.expansion import expand
from attnkit.blueprint.registry import ROUTINES
from attnkit.components import RegisterTile
from attnkit.targets import DType, get_target
from attnkit.traits import Signature

pytestmark = pytest.mark.usefixtures("scratch_registry")


@attrs.define
class Borrowed:
    """A routine that makes another's proposals, and counts them."""

    scope: Scope = attrs.Factory(Scope)
    name: str = "borrowed"
    priority: int = 19
    lender: str = "portable"
    proposals: int = 0

    def decline(self, request, forced, blueprint):
        return None

    def propose(self, request, forced, blueprint):
        self.proposals += 1
        return ROUTINES[self.lender].propose(request, forced, blueprint)


def chosen(target="gfx942", dtype="bf16", **fields):
    signature = Signature(dtype=DType.of(dtype), head_dim=64, value_dim=64)
    return expand(Blueprint(**fields), get_target(target), signature).routine


def test_the_highest_priority_that_fits_wins():
    assert [chosen(target) for target in ("gfx942", "sm_80", "sm_90", "cpu")] == ["cdna", "ampere", "hopper", "cpu"]
    assert chosen(tile=RegisterTile()) == "portable"
    register_routine(Borrowed(priority=5))
    assert (chosen(), chosen(tile=RegisterTile())) == ("cdna", "borrowed")


def test_a_request_within_every_part_of_a_scope_is_served():
    scope = Scope(vendors="amd", oldest="gfx90a", newest="gfx1100", dtypes={"key": ["bf16"]}, traits={"head_dim": [64]})
    register_routine(Borrowed(scope))
    assert chosen() == "borrowed"


@pytest.mark.parametrize(
    ("scope", "reason"),
    [
        (Scope(operator="gemm"), "it serves gemm, not attention"),
        (Scope(vendors=["nvidia"]), "it serves nvidia targets, not amd"),
        (Scope(oldest="gfx950"), "it needs gfx950 or newer, not gfx942"),
        (Scope(newest="gfx90a"), "it needs gfx90a or older, not gfx942"),
        (Scope(oldest="sm_80"), "it needs sm_80 or newer, not gfx942"),
        (Scope(features=["bulk_copy"]), "gfx942 lacks the feature bulk_copy"),
        (Scope(dtypes={"value": ["fp16"]}), "it needs the value in float16, not bfloat16"),
        (Scope(traits={"head_dim": range(1, 33)}), "it needs head_dim to be 1 to 32, not 64"),
    ],
)
def test_a_request_outside_a_scope_is_passed_on_and_an_override_says_why(scope, reason):
    register_routine(Borrowed(scope))
    assert chosen() == "cdna"
    with pytest.raises(ak.Unavailable, match=f"{reason}. Use cdna or portable"):
        chosen(routine="borrowed")


def test_determinism_passes_over_a_routine_without_it():
    register_routine(Borrowed(Scope(deterministic=False)))
    assert (chosen(), chosen(deterministic=True)) == ("borrowed", "cdna")


def test_the_most_local_override_wins(monkeypatch):
    register_routine(Borrowed(priority=0))
    monkeypatch.setenv("ATTNKIT_ROUTINE", "Portable")
    with use_routine("borrowed"):
        with use_routine("cdna"):
            assert chosen() == "cdna"
        assert (chosen(), chosen(routine="cdna")) == ("borrowed", "cdna")
    assert chosen() == "portable"


def test_overrides_are_validated(monkeypatch):
    with pytest.raises(ak.InvalidConfig, match="use_routine asks for 'fast', which is unknown"), use_routine("fast"):
        chosen()
    monkeypatch.setenv("ATTNKIT_ROUTINE", "hopper")
    with pytest.raises(ak.Unavailable, match="ATTNKIT_ROUTINE asks for hopper, which cannot serve on gfx942"):
        chosen()


def test_an_override_stays_in_its_thread():
    with use_routine("portable"), ThreadPoolExecutor(1) as pool:
        assert (chosen(), pool.submit(chosen).result()) == ("portable", "cdna")


def test_warm_calls_select_nothing_but_notice_overrides_and_new_routines(monkeypatch):
    q, attend = torch.zeros(1, 1, 8, 4), ak.Attention()
    with ak.interpret():
        attend(q, q, q)
        routine = register_routine(Borrowed(lender="cpu"))
        attend(q, q, q)
        proposals = routine.proposals
        attend(q, q, q)
        assert routine.proposals == proposals > 0
        with use_routine("hopper"), pytest.raises(ak.Unavailable, match="hopper"):
            attend(q, q, q)
        monkeypatch.setenv("ATTNKIT_ROUTINE", "cdna")
        with pytest.raises(ak.Unavailable, match="cdna"):
            attend(q, q, q)


def test_a_routine_that_crashes_warns_and_is_skipped():
    class Broken(Borrowed):
        def decline(self, request, forced, blueprint):
            raise KeyError("oops")

    register_routine(Broken())
    with pytest.warns(UserWarning, match="'borrowed' is skipped: its decline raised KeyError"):
        assert chosen() == "cdna"


@pytest.mark.parametrize(
    "declare",
    [
        lambda: register_routine(Borrowed(priority=20)),
        lambda: register_routine(Borrowed),
        lambda: Scope(vendors=["intel"]),
        lambda: Scope(traits={"head_size": [64]}),
        lambda: Scope(oldest="hopper"),
    ],
)
def test_a_malformed_declaration_is_refused(declare):
    with pytest.raises(ak.InvalidConfig, match=r"Scope: |a routine"):
        declare()
