"""Plain output. Nothing that is printed is read as markup, so users' text stays as it is."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from attnkit.blueprint import Blueprint


def printable(text: str) -> str:
    """The text, with control characters escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def title(blueprint: Blueprint) -> str:
    """What to call a blueprint."""
    return printable(blueprint.name or blueprint._source or "blueprint")


def inline(value: Any) -> str:
    """Plain data on one line, as TOML spells it."""
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in value)
        pairs = ", ".join(f"{key} = {inline(each)}" for key, each in zip(keys, value.values(), strict=True))
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    return json.dumps(value)


def print_columns(rows: Iterable[Sequence[str]], indent: int = 2) -> None:
    """Print rows with their columns lined up."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        print(" " * indent + line.replace("\n", "\n" + " " * (indent + sum(widths[:-1]) + 2 * len(widths[:-1]))))


def json_text(value: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: finite(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return [finite(item) for item in each]
        return None if isinstance(each, float) and not math.isfinite(each) else each

    return json.dumps(finite(value), indent=2) + "\n"


def print_json(value: Any) -> None:
    """Print strict JSON."""
    print(json_text(value), end="")


def duration(seconds: float) -> str:
    """A time, in a unit that suits it."""
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * factor:.4g} {unit}"
