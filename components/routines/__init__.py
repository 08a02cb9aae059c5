"""Routines, where the choices for each chip are made."""

import importlib
import pkgutil


def register_all() -> None:
    """Import every module here, in alphabetical order. Each registers its own routines."""
    for name in sorted(module.name for module in pkgutil.iter_modules(__path__)):
        importlib.import_module(f"{__name__}.{name}")
