import warnings
from typing import NamedTuple

import pytest

from attnkit.cli import main


class Result(NamedTuple):
    status: int
    output: str
    errors: str


@pytest.fixture
def attnkit(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def attnkit(line, *more):
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), *map(str, more)])
        return Result(stopped.value.code, *capsys.readouterr())

    return attnkit
