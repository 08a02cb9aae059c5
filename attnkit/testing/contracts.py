"""Which contracts a component has."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnkit._errors import InvalidConfig, InvalidInput, LaunchError, Unavailable
from attnkit.blueprint import Blueprint, Implementation
from attnkit.blueprint.forms import PROTOCOLS
from attnkit.blueprint.registry import TRAITS
from attnkit.ops.problem import Problem
from attnkit.targets import Target, get_target
from attnkit.testing.harness import Harness
from attnkit.traits import DifferentiableState, GradientAttention, StageAttention
from attnkit.traits.hooks import keywords

_FIRST_PARAMETERS = {"score": "score", "b": "mask", "load": "reader", "value": "writer"}
_TRAITS = (*TRAITS, "row_program")


def check(
    component: Any,
    *,
    target: str | Target = "cpu",
    compiled: bool = False,
    problem: Problem | None = None,
    trait: str | None = None,
    gradients: bool = True,
) -> list[str]:
    """Assert the contracts of a component's trait on seeded random cases, and return their names.

    `target` and `compiled` are as for a `Harness`. `problem` gives the dtype, the head sizes, the largest shape to
    try, and the values of inputs whose dimensions the component does not declare. A function's `trait` is inferred
    from the names of its first parameters. Without `gradients`, the backward pass is left out.
    """
    __tracebackhide__ = True
    if importlib.util.find_spec("hypothesis") is None:
        raise Unavailable("check draws its cases with hypothesis. Run: pip install hypothesis")
    from attnkit.testing.subject import Subject

    trait, chip = _trait_of(component) if trait is None else trait, get_target(target)
    if trait not in _TRAITS:
        raise InvalidConfig(f"trait: expected one of {', '.join(_TRAITS)}; got {trait!r}.")
    dtype = torch.float32 if chip.vendor == "cpu" else torch.bfloat16
    problem = problem or Problem(head_dim=32, dtype=dtype, batch=2, heads=2, q_len=70, kv_len=150)
    if 0 in (problem.batch, problem.heads, problem.q_len, problem.kv_len):
        raise InvalidInput(f"problem: contracts need at least one score; got {problem!r}.")
    subject = Subject(component, _forcing(component, trait), problem, Harness(chip, compiled=compiled), compiled)
    held = []
    for contract in _contracts(component, trait, gradients):
        held.append(contract.__name__.replace("_", " "))
        try:
            contract(subject)
        except (AssertionError, InvalidInput, LaunchError) as error:
            if str(error).startswith("inputs"):
                raise InvalidInput(f"problem.{error}") from None
            name = getattr(component, "__name__", None) or repr(component)
            raise AssertionError(f'{name} breaks the contract "{held[-1]}" on {chip}: {error}') from error
    return held


def _trait_of(component: Any) -> str:
    if isinstance(component, type):
        raise InvalidConfig(f"component: got the class {component.__name__}. Write {component.__name__}().")
    for protocol, trait in PROTOCOLS.items():
        if isinstance(component, protocol) and (trait != "partitioner" or callable(component.lanes)):
            return trait
    parameters = inspect.signature(getattr(component, "forward", component)).parameters if callable(component) else {}
    first = next(iter(parameters), "")
    if [*parameters][1:2] == ["row"]:
        return "row_program"
    if first not in _FIRST_PARAMETERS:
        raise InvalidConfig(
            f"component: {component!r} satisfies no trait, and is not a function whose first parameter is "
            f"{', '.join(_FIRST_PARAMETERS)}. Pass trait=."
        )
    return _FIRST_PARAMETERS[first]


def _forcing(component: Any, trait: str) -> Blueprint:
    if trait == "reader":
        trait = "query_reader" if keywords(component).keys() & {"q_pos", "q_token"} else "key_reader"
    if trait == "row_program":
        return Blueprint(state=component)
    if isinstance(component, GradientAttention):
        return Blueprint(backward=Implementation(stage=component))
    backward = Implementation(**{trait: component}) if trait in ("memory", "schedule", "batch") else None
    return Blueprint(**{trait: component}, backward=backward)


def _contracts(component: Any, trait: str, gradients: bool) -> list[Callable[[Any], None]]:
    from attnkit.testing import implementation_contracts as how
    from attnkit.testing import variant_contracts as what

    own: dict[str, list[Callable[[Any], None]]] = {
        **{hook: [what.stays_in_bounds] for hook in ("score", "reader", "writer")},
        "mask": [what.stays_in_bounds, what.blocks_agree_with_the_predicate],
        "state": [
            what.hidden_keys_get_no_weight,
            what.respects_the_unit,
            what.is_independent_of_chunking,
            what.merges_associatively,
        ],
        "row_program": [what.survives_large_scores],
        "tile": [how.multiplies],
        "partitioner": [how.covers_each_element_once],
        "stage": [],
        "memory": [how.delivers_tiles_without_racing],
        "schedule": [how.delivers_tiles_without_racing],
        "batch": [how.deals_each_piece_once],
    }
    weighs = trait in ("state", "row_program")
    contracts = [*own[trait], how.attends_accurately] + [what.attends_at_every_precision] * weighs
    forward_only = isinstance(component, StageAttention) or (
        trait == "state" and not isinstance(component, DifferentiableState)
    )
    if gradients and not forward_only:
        contracts += [what.gradients_match_finite_differences] * (weighs or trait in ("score", "reader", "writer"))
        contracts += [how.trains_accurately] + [what.trains_at_every_precision] * weighs
    return contracts
