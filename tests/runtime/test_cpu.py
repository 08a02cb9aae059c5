import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput, Unavailable
from attnkit.layout import Axis, lane, register
from attnkit.runtime import cpu_compiler, cpu_threads
from attnkit.runtime.cpu import executor
from attnkit.runtime.executor import Binding, Geometry
from attnkit.targets import DType, get_target

ROWS, COLUMNS = 4096, 64


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def column_sums():
    """A function that adds up the rows of a matrix of nonnegative numbers, one cube for each row."""
    target = executor().target
    with dsl.kernel("column_sums", target, 1) as kernel:
        column = dsl.iota(Axis("column", [lane(target.plane_size), register(COLUMNS // target.plane_size)]))
        row = dsl.Tensor("x", DType.float32, [None, COLUMNS], unit_stride=True).load(dsl.cube_index(), column)
        dsl.check(row < 1e6, "x is too large")
        dsl.check(row >= 0, "x is negative")
        dsl.Tensor("out", DType.float32, [COLUMNS], unit_stride=True, writable=True).atomic_add(row, column)
    tensors = {"x": Geometry(1, (ROWS, COLUMNS), (COLUMNS, 1)), "out": Geometry(0, (COLUMNS,), (1,))}
    launch = executor().load(kernel).bind(Binding(tensors, {}, executor().processors(), ROWS))

    def call(x):
        out = torch.zeros(COLUMNS)
        launch([out.data_ptr(), x.data_ptr()])
        return out

    return call


def matrix():
    return torch.randint(0, 100, (ROWS, COLUMNS)).float()


def test_the_executor_follows_torch_and_can_key_a_cache():
    assert executor().processors() == 4
    assert {executor(): 1}[executor()] == 1


def test_scalars_sizes_and_counts_reach_the_kernel():
    with dsl.kernel("arguments", executor().target, 1) as kernel:
        out = dsl.Tensor("out", DType.float64, [None], writable=True)
        scalars = [dsl.scalar(dtype.name, dtype) for dtype in (DType.float32, DType.float64, DType.int64, DType.uint32)]
        for place, value in enumerate([*scalars, out.size(0), dsl.processors(), dsl.cube_count()]):
            out.store(value, place)
    result = torch.zeros(7, 3, dtype=torch.float64)[:, 0]
    given = {"float32": 1.5, "float64": 0.1, "int64": -(2**40), "uint32": 2**32 - 1}
    executor().load(kernel).bind(Binding({"out": Geometry(0, (7,), (3,))}, given, 5, 2))([result.data_ptr()])
    assert result.tolist() == [*given.values(), 7, 5, 2]


@pytest.mark.parametrize("openmp", [True, False], ids=["openmp", "pool"])
def test_concurrent_launches_each_run_every_cube_once(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(cpu_threads, "_openmp", lambda: None)
    matrices = [matrix() for _ in range(12)]
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(column_sums(), matrices))
    assert torch.equal(torch.stack(results), torch.stack(matrices).sum(1))


def test_a_failed_check_raises_its_message_for_that_launch_alone():
    call, x = column_sums(), matrix()
    x[1234, 37] = -1
    with pytest.raises(InvalidInput, match="x is negative"):
        call(x)
    x[1234, 37] = 1
    assert torch.equal(call(x), x.sum(0))


def test_a_second_load_comes_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    column_sums()
    monkeypatch.setattr(cpu_compiler, "_build", lambda *_: pytest.fail("compiled twice"))
    x = matrix()
    assert torch.equal(column_sums()(x), x.sum(0))


def test_what_only_a_gpu_can_do_is_unavailable():
    with dsl.kernel("asynchronous", executor().target, 1) as kernel:
        dsl.commit_copies()
    with pytest.raises(Unavailable, match="no copy_commit"):
        executor().load(kernel)
    with dsl.kernel("foreign", get_target("gfx942"), 1) as kernel:
        dsl.launch(1)
    with pytest.raises(Unavailable, match="gfx942"):
        executor().load(kernel)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gives_the_right_result():
    script = """
        import os, runpy, signal, sys, torch

        def sums_are_right():
            tests = runpy.run_path(sys.argv[1])
            x = torch.from_numpy(torch.ones(1).numpy().repeat(tests["ROWS"] * tests["COLUMNS"]))
            return tests["column_sums"]()(x).tolist() == [tests["ROWS"]] * tests["COLUMNS"]

        def in_a_child():
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(not sums_are_right())
            return os.wait()[1] == 0

        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()
        assert in_a_child(), "forked before attnkit was imported"
        assert sums_are_right()
        assert in_a_child(), "forked after a launch"
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script), __file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
