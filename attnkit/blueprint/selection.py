"""Chooses the routine for a request, and says why the others were passed over."""

from __future__ import annotations

import contextlib
import contextvars
import os
import warnings
from collections.abc import Hashable, Iterator

from attnkit._errors import AttnkitError, InvalidConfig, Unavailable
from attnkit.blueprint import routine as registered
from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.blueprint.registry import is_standard
from attnkit.blueprint.routine import Routine, routines
from attnkit.traits import Request

VARIABLE = "ATTNKIT_ROUTINE"
_chosen: contextvars.ContextVar[str | None] = contextvars.ContextVar("attnkit_routine", default=None)


@contextlib.contextmanager
def use_routine(name: str) -> Iterator[None]:
    """Within the block, in this thread or task, blueprints that name no routine use this one, or raise."""
    _named(name, "use_routine")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def selection_key() -> Hashable:
    """All that selection depends on, beyond its arguments. Whatever caches a config must key on it."""
    return _chosen.get() or os.environ.get(VARIABLE), registered.revision


def override(forced: Implementation) -> tuple[Routine, str] | None:
    """The routine that is demanded, and by what. The most local demand wins."""
    demands = (forced.routine, "the blueprint"), (_chosen.get(), "use_routine"), (os.environ.get(VARIABLE), VARIABLE)
    return next(((_named(name, origin), origin) for name, origin in demands if name), None)


def objection(
    routine: Routine, request: Request, forced: Implementation, blueprint: Blueprint, protocol: type = object
) -> str | None:
    """Why a routine cannot serve, or None."""
    outside = next(
        routine.scope.objections(request, "attention", blueprint.deterministic or request.deterministic), None
    )
    if outside is None and not isinstance(routine, protocol):
        return f"it is not a {protocol.__name__}"
    try:
        return outside or routine.decline(request, forced, blueprint)
    except Exception as error:
        if is_standard(routine) or isinstance(error, AttnkitError):
            raise
        reason = f"its decline raised {type(error).__name__}: {error}"
        warnings.warn(f"the routine {routine.name!r} is skipped: {reason}", stacklevel=2)
        return reason


def select(request: Request, forced: Implementation, blueprint: Blueprint, protocol: type = object) -> Routine:
    """The routine that is demanded, or else the preferred one among those that fit and satisfy `protocol`."""
    demanded = override(forced)
    if demanded is not None:
        routine, origin = demanded
        reason = objection(routine, request, forced, blueprint, protocol)
        if reason is None:
            return routine
        able = [each.name for each in routines() if objection(each, request, forced, blueprint, protocol) is None]
        way_out = f"Use {' or '.join(able)}, or leave it open." if able else "Nor can any other."
        raise Unavailable(
            f"routine: {origin} asks for {routine.name}, which cannot serve on {request.target}: "
            f"{reason.rstrip('.')}. {way_out}"
        )
    reasons = []
    for routine in routines():
        reason = objection(routine, request, forced, blueprint, protocol)
        if reason is None:
            return routine
        reasons.append(f"\n  {routine.name}: {reason}")
    raise Unavailable(f"no routine serves this blueprint on {request.target}:{''.join(reasons)}")


def _named(name: str, origin: str) -> Routine:
    known = {routine.name.lower(): routine for routine in routines()}
    if not isinstance(name, str) or name.strip().lower() not in known:
        raise InvalidConfig(f"routine: {origin} asks for {name!r}, which is unknown. Use one of: {', '.join(known)}.")
    return known[name.strip().lower()]
