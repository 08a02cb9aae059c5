import importlib.metadata
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput, Unavailable
from attnkit.backends.source import KernelSource
from attnkit.layout import Axis, lane, register
from attnkit.runtime import cpu_compiler, cpu_threads
from attnkit.runtime.devices import executor_for
from attnkit.runtime.executor import Binding, Geometry
from attnkit.targets import DType, get_target

ROWS, COLUMNS = 4096, 64


@pytest.fixture(autouse=True)
def four_threads(set_threads):
    set_threads(4)


def executor():
    return executor_for(torch.device("cpu"))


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


@pytest.mark.parametrize("change", ["source", "numba", "setting", "file of settings"])
def test_whatever_shapes_the_code_is_in_the_key(change, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu_compiler, "_build", lambda *_: os.urandom(8))
    source = KernelSource("example", executor().target, "text", (), 1, 0)
    first = cpu_compiler.compile_source(source)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    assert cpu_compiler.compile_source(source) == first
    match change:
        case "source":
            monkeypatch.setattr(cpu_compiler, "_RECIPE", "edited")
        case "numba":
            monkeypatch.setattr(importlib.metadata, "version", lambda name: "99")
        case "setting":
            monkeypatch.setenv("NUMBA_OPT", "1")
        case _:
            (tmp_path / ".numba_config.yaml").write_text("opt: 1")
    assert cpu_compiler.compile_source(source) != first


def test_a_numba_that_does_not_load_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "numba.core.codegen", None)
    with pytest.raises(Unavailable, match="pip install -U numba"):
        column_sums()


def press_control_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def interruptible():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_control_c_ends_the_wait_for_a_compiler_and_lets_it_finish(interruptible, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))
    build, noticed, builds = cpu_compiler._build, threading.Event(), []

    def interrupted_build(*arguments):
        press_control_c()
        builds.append(noticed.wait(60))
        return build(*arguments)

    monkeypatch.setattr(cpu_compiler, "_build", interrupted_build)
    with pytest.raises(KeyboardInterrupt):
        column_sums()
    noticed.set()
    x = matrix()
    assert torch.equal(column_sums()(x), x.sum(0))
    assert builds == [True]


def test_control_c_waits_for_helpers_that_still_use_the_tensors(interruptible, monkeypatch):
    monkeypatch.setattr(cpu_threads, "_openmp", lambda: None)
    started, finished = threading.Event(), threading.Event()

    def call(job):
        if threading.current_thread() is threading.main_thread():
            started.wait(60)
            return
        started.set()
        for _ in range(2):
            time.sleep(0.05)
            press_control_c()
        time.sleep(0.05)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        cpu_threads.run_on_threads(types.SimpleNamespace(call=call), None, 2)
    assert finished.is_set()


def test_what_only_a_gpu_can_do_is_unavailable():
    with dsl.kernel("asynchronous", executor().target, 1) as kernel:
        dsl.commit_copies()
    with pytest.raises(Unavailable, match="no copy_commit"):
        executor().load(kernel)
    with dsl.kernel("foreign", get_target("gfx942"), 1) as kernel:
        dsl.launch(1)
    with pytest.raises(Unavailable, match="gfx942"):
        executor().load(kernel)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_give_the_right_result(tmp_path):
    script = """
        import os, runpy, signal, sys, threading, time, torch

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

        from attnkit.runtime import cpu_compiler
        compiling = threading.Event()

        def compile_slowly():
            with cpu_compiler._lock:
                compiling.set()
                time.sleep(0.2)

        threading.Thread(target=compile_slowly).start()
        compiling.wait()
        assert in_a_child(), "forked while another thread compiled"

        import numba

        def use_numba(layer):
            numba.config.THREADING_LAYER = layer
            try:
                numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
            except ValueError:  # this layer is not installed
                return layer != "workqueue"
            return numba.threading_layer() == layer and sums_are_right() and in_a_child()

        for layer in ("workqueue", "omp", "tbb"):
            if os.fork() == 0:
                os._exit(not use_numba(layer))
            assert os.wait()[1] == 0, f"forked under numba's {layer}"

        from attnkit.runtime import cache
        os.environ["ATTNKIT_CACHE_DIR"] = sys.argv[2]
        children = []
        for number in range(8):
            if (child := os.fork()) == 0:
                if number == 0:
                    cpu_compiler._build = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
                    cache._read = lambda entry: None
                os._exit(not sums_are_right())
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [signal.SIGKILL] + [0] * 7, "eight filled one cache"
        (entry,) = cache.directory().iterdir()
        os.truncate(entry, 100)
        assert in_a_child() and entry.stat().st_size > 100, "a truncated entry"
    """
    command = [sys.executable, "-c", textwrap.dedent(script), __file__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
