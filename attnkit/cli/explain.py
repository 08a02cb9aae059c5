"""`attnkit explain`."""

import attrs

from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import forced_for
from attnkit.blueprint.expansion import expand, make_request
from attnkit.blueprint.routine import routines
from attnkit.blueprint.selection import objection, override
from attnkit.cli.measure import choose_target
from attnkit.cli.options import Shape
from attnkit.cli.printing import print_columns, title
from attnkit.cli.workload import Workload
from attnkit.ops.problem import call_of


def explain(blueprint: Blueprint, shape: Shape, target_name: str | None, deterministic: bool | None) -> None:
    """Print each routine's standing. If the blueprint then fails to expand, raise the error that a call would."""
    if deterministic is not None:
        blueprint = attrs.evolve(blueprint, deterministic=deterministic)
    target = choose_target(target_name)
    workload = Workload.of(blueprint, shape, target)
    signature, forced = call_of(workload.problem, blueprint).signature, forced_for(blueprint, target.name)
    request, demanded = make_request(target, signature, forced.precision), override(forced)
    reasons = [(each, objection(each, request, forced, blueprint)) for each in routines("attention")]
    able = [each for each, reason in reasons if reason is None]
    winner, origin = demanded or (able[0] if able else None, None)

    rows = []
    for routine, reason in reasons:
        if reason is not None or winner is None:
            standing = ("rejected", reason or "")
        elif routine is winner:
            standing = ("chosen", f"{origin} asks for it" if origin else "the highest priority that fits")
        elif origin:
            standing = ("fits", f"but {origin} asks for {winner.name}")
        else:
            tied = routine.priority == winner.priority
            standing = ("fits", f"but {winner.name} {'was registered first' if tied else 'has a higher priority'}")
        rows.append((routine.name, f"priority {routine.priority}", *standing))
    print(f"{title(blueprint)} on {target}, for {'determinism' if blueprint.deterministic else 'speed'}: {workload}")
    print_columns(rows)
    expand(blueprint, target, signature)
