import subprocess
import sys

import pytest

from attnkit import dsl
from attnkit._errors import TraceError
from attnkit.dsl import ir
from attnkit.layout import Axis, lane
from attnkit.targets import DType
from tests.dsl.harness import TARGET, along


def test_importing_the_language_does_not_import_torch():
    program = "import sys, attnkit.dsl.torch_dispatch; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_equal_expressions_are_shared_and_unused_ones_dropped():
    with dsl.kernel("shared", TARGET, 1) as kernel:
        out, n = dsl.Tensor("out", DType.float32, [2], writable=True), dsl.scalar("n", DType.float32)
        out.store(dsl.tanh(n), 0)
        out.store(dsl.tanh(n), 1)
        for step in dsl.loop(9):
            dsl.Variable.of("unused", dsl.sin(n + step))
        with dsl.when(False):
            out.store(n, 0)
    assert [node.op for node in ir.walk(kernel.body) if node.op not in ir.LEAVES] == ["tanh", "store", "store"]


def escape_a_loop():
    for step in dsl.loop(3):
        inside = step + 1
    return inside * 2


def break_a_loop():
    for _ in dsl.loop(3):
        break


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (escape_a_loop, "Carry it out in a dsl.Variable"),
        (break_a_loop, "left by break"),
        (lambda: dsl.iota(along("i", 4)) + dsl.iota(Axis("i", [lane(4)])), "layouts differ"),
        (lambda: dsl.iota(Axis("i", [lane(4)])) + dsl.iota(Axis("j", [lane(4)])), "claim the same lanes"),
        (lambda: dsl.when(dsl.iota(along("i", 4)) > 1).__enter__(), "must be a scalar"),
        (lambda: dsl.Tensor("x", DType.float32, [1]).store(0, 0), "not declared writable"),
        (lambda: dsl.launch(dsl.cube_index()), "may depend only on sizes"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused_at_its_line(mistake, message):
    with pytest.raises(TraceError, match=rf"test_tracing.py:\d+.*{message}"), dsl.kernel("wrong", TARGET, 1):
        mistake()


def test_tiles_do_not_outlive_their_kernel():
    with dsl.kernel("over", TARGET, 1):
        index = dsl.cube_index()
    with pytest.raises(TraceError, match="only while a kernel is being traced"):
        index + 1
