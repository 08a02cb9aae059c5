"""Lets a package import each of its names on first use, because importing torch takes seconds."""

import dis
import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_names(*modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The calling package's `__getattr__` and `__dir__`, for these submodules and the names in its `__all__`.

    A name comes from where the package imports it `if TYPE_CHECKING`. That is read from bytecode, so needs no source.
    """
    namespace, code, homes = sys._getframe(1).f_globals, sys._getframe(1).f_code, {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            home = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            homes[instruction.argval] = home

    def find(name: str) -> Any:
        if name in modules:
            return importlib.import_module(f"{namespace['__name__']}.{name}")
        if name not in homes:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
