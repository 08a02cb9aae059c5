"""Threads, forks, streams, graphs and memory."""

import contextvars
import gc
import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Softcap, TensorMask
from attnkit.ops.plan import forward
from attnkit.ops.recent import Recent
from attnkit.runtime.cpu import CpuExecutor
from attnkit.testing import assert_accurate, assert_accurate_gradients

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run_script(text):
    result = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def masked_problem(backend, length=300):
    """Its mask takes a block table, so a call is several launches and a workspace."""
    return backend.attention(mask=TensorMask()), backend.tensors(length), {"mask": backend.randn(length, length) > 0}


def test_threads_may_share_one_attention(family):
    attend = family.attention(mask=Causal())
    problems = [family.tensors(60 + 30 * (number % 2)) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, attend, *problem) for problem in problems]
    for future, problem in zip(futures, problems, strict=True):
        assert_accurate(future.result(), attend, *problem)


def test_a_mode_belongs_to_its_thread():
    q = torch.ones(1, 1, 9, 64, dtype=torch.float64)
    with ak.interpret("sm_80"), ThreadPoolExecutor(1) as pool:
        assert torch.allclose(pool.submit(ak.attention, q, q, q).result(), q)
        with pytest.raises(ak.Unavailable, match="float64"):
            ak.attention(q, q, q)


def test_the_number_of_threads_does_not_change_the_result(set_threads):
    q, k, v = torch.randn(3, 2, 3, 300, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(ak.attention(q, k, v, causal=True))
    assert torch.equal(*results)


@pytest.mark.slow
@needs_fork
def test_a_forked_child_can_attend_before_and_after_its_parent():
    run_script("""
import numpy, os, torch
from attnkit import attention

torch.set_num_threads(2)
q = torch.from_numpy(numpy.full((1, 2, 200, 64), 0.5, "float32"))

def attends():
    return abs(attention(q, q, q).numpy() - 0.5).max() < 1e-6

for _ in range(2):
    if not (child := os.fork()):
        os._exit(0 if attends() else 1)
    assert os.waitpid(child, 0)[1] == 0 and attends()
""")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_asks_nothing_of_a_gpu_and_starts_no_thread():
    run_script("""
import pathlib, sys, threading, torch

def libraries():
    return {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}

before = libraries()
for name in ("_lazy_init", "init", "is_available", "device_count", "current_device"):
    setattr(torch.cuda, name, lambda *_, name=name: sys.exit(f"torch.cuda.{name} was called"))
import attnkit, attnkit.compat.flash_attn, attnkit.compat.sdpa, attnkit.runtime.cuda, attnkit.runtime.hip
for name in attnkit.__all__:
    getattr(attnkit, name)
assert not [path for path in libraries() - before if any(word in path for word in ("libcuda", "nvrtc", "amdhip"))]
assert threading.active_count() == 1 and "numba" not in sys.modules
""")


@pytest.mark.slow
def test_a_first_call_may_be_interrupted_anywhere():
    q, k, v = (torch.randn(1, 1, 9, 8, requires_grad=True) for _ in range(3))

    def train(attend, interrupted_after=None):
        calls = itertools.count()

        def watch(frame, event, argument):
            # Python drops an exception in a finaliser, and one in `__exit__` defeats any `with`.
            if next(calls) >= (interrupted_after or math.inf) and frame.f_code.co_name in ("apply", "run", "build"):
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        sys.settrace(watch)
        try:
            attend(q, k, v).sum().backward()
        finally:
            sys.settrace(tracer)
        return next(calls)

    with ak.interpret():
        total = train(ak.Attention(score=Softcap(0.25)))
        for tenth in range(1, 9):
            attend = ak.Attention(score=Softcap(tenth + 0.25))
            with pytest.raises(KeyboardInterrupt):
                train(attend, total * tenth // 12)
            assert_accurate_gradients(attend(q, k, v), attend, q, k, v)


@pytest.mark.slow
def test_new_lengths_and_equal_functions_compile_nothing_and_hold_no_more(monkeypatch):
    monkeypatch.setattr(forward, "_PLANS", Recent(8))
    monkeypatch.setattr("attnkit.ops.warm._CHECKED", Recent(8))

    def train(lengths):
        for length in lengths:
            q = torch.ones(1, 1, length, 8, requires_grad=True)
            ak.Attention(score=lambda score, b, h, q_idx, kv_idx: score * 2)(q, q, q).sum().backward()
        gc.collect()
        return len(gc.get_objects())

    before = train(range(5, 25))
    monkeypatch.delattr(CpuExecutor, "load")
    assert train(range(25, 225)) - before < 100


@pytest.mark.gpu
@needs_fork
def test_importing_starts_no_gpu_context():
    run_script("""
import os, torch
from attnkit import attention

if not (child := os.fork()):
    q = torch.ones(1, 2, 9, 64, dtype=torch.bfloat16, device="cuda")
    os._exit(0 if torch.equal(attention(q, q, q), q) else 1)
assert os.waitpid(child, 0)[1] == 0 and not torch.cuda.is_initialized()
""")


on_gpus = pytest.mark.parametrize("hardware", ["gpu", "gpu-sm_80"], indirect=True)


@pytest.mark.gpu
@on_gpus
@pytest.mark.caching_allocator
def test_a_replayed_graph_reads_the_new_inputs(hardware):
    attend, tensors, inputs = masked_problem(hardware)
    attend(*tensors, inputs=inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*tensors, inputs=inputs)
    for tensor in tensors:
        tensor.normal_()
    inputs["mask"].tril_()
    graph.replay()
    assert_accurate(out, attend, *tensors, inputs=inputs)


@pytest.mark.gpu
@on_gpus
def test_a_side_stream_waits_for_its_producer(hardware):
    attend, (q, k, v), inputs = masked_problem(hardware)
    late = torch.zeros_like(v)
    attend(q, k, late, inputs=inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = attend(q, k, late.copy_(v), inputs=inputs)
    torch.cuda.synchronize()
    assert_accurate(out, attend, q, k, v, inputs=inputs)


@pytest.mark.gpu
def test_tensors_run_on_their_own_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = torch.randn(3, 1, 2, 64, 64, device="cuda:1").bfloat16()
    with torch.cuda.device(0):
        assert_accurate(ak.attention(q, k, v), ak.Blueprint(), q, k, v)
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@on_gpus
@pytest.mark.caching_allocator
def test_a_call_allocates_its_output_and_no_more(hardware):
    q, k, v = hardware.tensors(40960 if hardware.large else 4096)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = hardware.attention(mask=Causal())(q, k, v)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * out.nbytes
    assert_accurate(out[:, :, -300:], ak.Blueprint(mask=Causal()), q[:, :, -300:], k, v)


@pytest.mark.gpu
@on_gpus
def test_repeated_calls_give_the_same_bits(hardware):
    length, repeats = (2000, 20) if hardware.large else (300, 1)
    attend, tensors = hardware.attention(mask=Causal()), hardware.tensors(length, batch=4, heads=16, head=128)
    first = attend(*tensors)
    assert all(torch.equal(attend(*tensors), first) for _ in range(repeats))
