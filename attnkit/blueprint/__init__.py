"""Blueprints, their expansion into configs, their files, and the registry of components and routines."""

from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.blueprint.config import Config, PassConfig
from attnkit.blueprint.registry import register
from attnkit.blueprint.routine import Proposal, Routine, register_routine
from attnkit.blueprint.scope import Scope
from attnkit.blueprint.selection import use_routine

__all__ = [
    "Blueprint",
    "Config",
    "Implementation",
    "PassConfig",
    "Proposal",
    "Routine",
    "Scope",
    "register",
    "register_routine",
    "use_routine",
]
