"""Replaces the tuned keys of one target's table in a blueprint file's text, keeping every comment."""

from __future__ import annotations

import contextlib
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import tomlkit
import tomlkit.exceptions
import tomlkit.items

from attnkit.blueprint.text import is_json, json_text, parse, plain_lines, toml_table, toml_text
from attnkit.cli.tuning.space import TUNED

_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|' r"'''.*?'{3,5}|" r'"(?:\\.|[^"\\])*"|' r"'[^']*'|(#[^\n]*)", re.DOTALL
)


def with_table(path: Path, text: str, target: str, table: dict[str, Any], note: str = "") -> str:
    """The text, with `table` in place of what tuning owns of a target. `note` becomes a comment under its header."""
    document = parse(path, text)
    targets = document.setdefault("target", {})
    name = next((each for each in targets if each.strip().lower() == target), target)
    targets[name] = {key: value for key, value in targets.get(name, {}).items() if key not in TUNED} | table
    if is_json(path, text):
        edited = json_text(document)
    else:
        prefix = f"# Tuned for {target}: "
        old = re.sub(rf"(?m)^{prefix}.*\n", "", plain_lines(text).rstrip("\n") + "\n")
        edited = _edited(old, name, table, document)
        header = re.search(rf"(?m)^[ \t]*\[target\.{name}\].*\n", edited)
        place = header.end() if header else len(edited)
        added = [*[prefix + note] * bool(note), *(_comments(old) - _comments(edited)).elements()]
        edited = edited[:place] + "".join(f"{line}\n" for line in added) + edited[place:]
    return edited.replace("\n", "\r\n") if "\r\n" in text else edited


def _edited(text: str, name: str, table: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Edit in place. Where dotted keys or inline tables defeat that, write the targets' tables anew."""
    with contextlib.suppress(tomlkit.exceptions.TOMLKitError, ValueError, KeyError):
        document: Any = tomlkit.parse(text)
        if name in document.get("target", {}):
            section = document["target"][name]
            for key in TUNED:
                if key in section and not (key in table and isinstance(section[key], tomlkit.items.InlineTable)):
                    del section[key]
            toml_table(table, section, f"target.{name}")
            edited = tomlkit.dumps(document)
        else:
            edited = f"{text}\n{toml_text({'target': {name: table}})}"
        if tomllib.loads(edited) == wanted:
            return edited
    document = tomlkit.parse(text)
    del document["target"]
    return f"{tomlkit.dumps(document).rstrip()}\n\n{toml_text({'target': wanted['target']})}"


def _comments(text: str) -> Counter[str]:
    return Counter(comment.rstrip() for comment in _STRING_OR_COMMENT.findall(text) if comment)
