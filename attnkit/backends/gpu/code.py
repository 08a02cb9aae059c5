"""The text of one translation unit, as it is being written."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator

from attnkit.layout import Axis


def identifier(text: str) -> str:
    """Any text as a C identifier. Names reach us from users' files and functions."""
    cleaned = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:48]
    return cleaned if cleaned[:1].isalpha() else f"x{cleaned}"


def comment(text: str) -> str:
    """Any text as a comment that cannot end early or swallow the next line."""
    return "// " + re.sub(r"[^A-Za-z0-9 _.:,()<>=+*\[\]-]", "_", text)


class Code:
    """Helper definitions, the kernel's opening constants, and its statements."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}
        self.constants: dict[str, str] = {}
        self.lines: list[str] = []
        self.strip: tuple[Axis, range] | None = None
        """If it is set, statements cover only these registers of that axis."""
        self._depth = 1
        self._used: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """An unused name. Its number keeps it clear of keywords, helpers and vendors' headers."""
        stem = identifier(stem)
        self._used[stem] += 1
        return f"{stem}_{self._used[stem]}"

    def helper(self, name: str, definition: str) -> str:
        """Define a function before the kernel, once, and return its name."""
        known = self.helpers.setdefault(name, definition)
        assert known == definition, f"two functions are named {name}"
        return name

    def constant(self, stem: str, expression: str) -> str:
        """Name an integer that depends only on which unit this is."""
        if expression not in self.constants:
            self.constants[expression] = self.fresh(stem)
        return self.constants[expression]

    def registers(self, axis: Axis) -> range:
        """Those of an axis that a statement is to cover."""
        return self.strip[1] if self.strip and self.strip[0] == axis else range(axis.registers)

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        """Braces round what is written inside; none if that is one plain statement under a loop."""
        start = len(self.lines)
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        if opening.startswith("AK_UNROLL") and len(self.lines) == start + 2:
            self.lines[start] = self.lines[start].removesuffix(" {")
        else:
            self.line("}")
