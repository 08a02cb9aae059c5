import pytest

from attnkit import Blueprint
from attnkit.blueprint import registry


@pytest.fixture
def load(tmp_path):
    """Loads the body of a TOML file."""

    def load(body, name="blueprint.toml", header="format = 1\n"):
        (tmp_path / name).write_text(header + body, encoding="utf-8")
        return Blueprint.load(tmp_path / name)

    return load


@pytest.fixture
def scratch_registry():
    """Forgets what a test registers."""
    tables = [*map(registry.kinds, registry.TRAITS), registry.ROUTINES]
    before = [dict(table) for table in tables]
    yield
    for table, contents in zip(tables, before, strict=True):
        table.clear()
        table.update(contents)
