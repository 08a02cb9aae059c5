"""Lets a package import each of its names on first use, because importing torch takes seconds."""

import dis
import importlib
import sys
from collections.abc import Callable, Collection
from typing import Any


def lazy_names(modules: Collection[str] = ()) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The calling package's `__getattr__` and `__dir__`, for these modules and what it imports for type checkers."""
    caller, homes = sys._getframe(1), {}
    namespace, package = caller.f_globals, caller.f_globals["__name__"]
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.opname == "IMPORT_NAME":
            home = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            homes[instruction.argval] = home

    def find(name: str) -> Any:
        if name in modules:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
