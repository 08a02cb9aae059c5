import runpy

import pytest

import attnkit as ak

from .gallery import EXAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_prints_a_finite_gradient(path, capsys):
    with ak.interpret():
        runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert "tensor([" in printed and "nan" not in printed and "inf" not in printed
