"""The back ends that end-to-end tests run on. `pytest -m gpu` selects the tests that need a GPU."""

import collections
import contextlib
import gc
import hashlib
import importlib
import math
import os
from collections.abc import Callable, Iterator

import attrs
import pytest
import torch
from hypothesis import HealthCheck, settings

import attnkit as ak
from attnkit.backends.interpreter import effects
from attnkit.components import MatrixTile
from attnkit.ops.serving import append
from attnkit.runtime.compilers import toolchain
from attnkit.runtime.devices import executor_for
from attnkit.runtime.failures import Failures
from attnkit.targets import Target, get_target
from attnkit.testing import assert_accurate, assert_accurate_gradients

settings.register_profile(
    "attnkit", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("attnkit")
_SAMPLED = 7


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs an NVIDIA or AMD GPU")
    config.addinivalue_line("markers", "caching_allocator: captures a graph, or reads PyTorch's memory statistics")
    config.addinivalue_line("markers", "slow(most): takes some seconds in all, so that --quick samples its cases")
    gc.set_threshold(20_000)  # tracing makes many small objects, and few cycles


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help=f"run one in {_SAMPLED} of the cases of each slow test")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A slow test with one case is left out. The cases of the others are picked by a hash, up to its `most`."""
    if not config.getoption("quick"):
        return
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("gpu"):
            tests[item.nodeid.partition("[")[0]].append(item)
    dropped = set()
    for cases in tests.values():
        cases.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        most = cases[0].get_closest_marker("slow").kwargs.get("most", len(cases))
        dropped.update(cases[min(math.ceil((len(cases) - 1) / _SAMPLED), most) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish() -> None:
    """What has been imported lasts, and each full collection of garbage would spend half a second looking at it."""
    gc.freeze()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@attrs.frozen
class Backend:
    """A way to run attention. Within a test that takes one as a fixture, plain calls run on it."""

    name: str

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.name.startswith("gpu") else torch.device("cpu")

    @property
    def interpreted(self) -> bool:
        return self.name.startswith("interpret")

    @property
    def large(self) -> bool:
        """Whether to fill the chip and repeat calls. Racecheck looks within each cube, and is slow over many."""
        return self.device.type == "cuda" and not os.environ.get("ATTNKIT_TEST_SMALL")

    @property
    def target(self) -> Target:
        if self.device.type == "cuda":
            return executor_for(self.device).target
        return get_target(self.name.rpartition("-")[2])

    @property
    def dtypes(self) -> list[torch.dtype]:
        halves = [torch.bfloat16, torch.float16]
        wide = [torch.float32, torch.float64] if self.target.vendor == "cpu" else [torch.float32]
        return halves if self.name == "gpu-sm_80" else halves + wide

    def attention(self, dtype: torch.dtype = torch.bfloat16, **fields) -> ak.Attention:
        """An `Attention` for tensors of this dtype, with what this back end forces."""
        if self.name == "gpu-sm_80" and dtype.itemsize == 2:
            fields = {"tile": MatrixTile("16x8x16"), **fields}
        return ak.Attention(**fields)

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The same numbers on every device."""
        return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)).to(self.device, dtype)

    def tensors(
        self, queries, keys=None, *, batch=1, heads=2, kv_heads=None, head=64, value=None, dtype=torch.bfloat16
    ) -> list[torch.Tensor]:
        """Random q, k and v."""
        shared = batch, heads if kv_heads is None else kv_heads, queries if keys is None else keys
        shapes = (batch, heads, queries, head), (*shared, head), (*shared, head if value is None else value)
        return [self.randn(*shape, dtype=dtype) for shape in shapes]

    def check(self, q, k, v, *, inputs=None, scale=None, **fields) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Attend with a blueprint's fields, assert the accuracy rule, and return the output and the LSE.

        The rule covers the gradient of every tensor that requires one.
        """
        attend = self.attention(q.dtype, **fields)
        has_lse = attend.blueprint.state is None or attend.blueprint.state.has_lse
        result = attend(q, k, v, inputs=inputs, scale=scale, return_lse=has_lse)
        out, lse = result if has_lse else (result, None)
        floats = [x.dtype for x in (q, k, v) if x.itemsize > 1]
        assert (out.dtype, out.device) == (floats[0] if floats else torch.bfloat16, q.device)
        assert_accurate(out, attend, q, k, v, inputs=inputs, scale=scale, lse=lse)
        if any(getattr(each, "requires_grad", False) for each in (q, k, v, *(inputs or {}).values())):
            assert_accurate_gradients(out, attend, q, k, v, inputs=inputs, scale=scale, lse=lse)
        return out, lse

    def train(self, q, k, v, *, inputs=None, **fields) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`check`, with a gradient required of every floating tensor."""
        for each in (q, k, v, *(inputs or {}).values()):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each.requires_grad_()
        return self.check(q, k, v, inputs=inputs, **fields)

    def mode(self) -> contextlib.AbstractContextManager[None]:
        if self.name.startswith("simulate"):
            return ak.simulate(self.target)
        return ak.interpret(self.target) if self.interpreted else contextlib.nullcontext()


def _dirty(allocate):
    """Wrap an allocator, so that what a kernel leaves unwritten shows."""

    def allocate_dirty(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        junk = math.nan if tensor.is_floating_point() else 0x55555555 if tensor.dtype is torch.int32 else 1
        tensor.detach().fill_(junk)
        return tensor

    return allocate_dirty


@pytest.fixture
def set_threads() -> Iterator[Callable[[int], None]]:
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _backends(name: str, *members: str):
    params = [pytest.param(each, marks=[pytest.mark.gpu] * each.startswith("gpu")) for each in members]

    @pytest.fixture(name=name, params=params)
    def fixture(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Backend]:
        backend = Backend(request.param)
        if backend.name.startswith("simulate"):
            request.getfixturevalue("clang")
        if backend.name == "gpu-sm_80" and backend.target.name != "sm_90":
            pytest.skip("only on sm_90 do the sm_80 components differ from the defaults")
        for allocator in ("empty", "empty_strided", "empty_like"):
            monkeypatch.setattr(torch, allocator, _dirty(getattr(torch, allocator)))
        inductor = torch._C._dynamo.guards
        monkeypatch.setattr(inductor, "_empty_strided_cuda", _dirty(inductor._empty_strided_cuda))
        torch.manual_seed(0)
        # Idle workers spin, which only slows down the tests that run beside this one.
        request.getfixturevalue("set_threads")(2 if name == "hardware" else 1)
        with backend.mode():
            yield backend

    return fixture


_GPUS = ("gpu", "gpu-sm_80")
_INTERPRETED = ("interpret-cpu", "interpret-sm_80", "interpret-sm_90")
_SIMULATED = ("simulate-gfx942", "simulate-gfx950", "simulate-gfx90a")

_every = _backends("backend", "cpu", *_INTERPRETED, *_SIMULATED, *_GPUS)
# One of each kind, for tests whose kernels no other test shares.
_one_of_each = _backends("family", "cpu", "interpret-sm_90", "simulate-gfx942", "gpu")
# For what the back ends' printers have no part in.
_quick = _backends("quick", "interpret-sm_90", "gpu")
_real = _backends("hardware", "cpu", *_GPUS)


class Reports:
    """The messages of the checks that kernels have failed."""

    def __init__(self) -> None:
        self.messages: set[str] = set()

    def take(self) -> set[str]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            executor_for(torch.device("cuda", 0)).raise_failures()
        taken, self.messages = self.messages, set()
        return {each.partition("trusted. ")[2] or each for each in taken}

    def named(self) -> set[str]:
        """The arguments that they begin with."""
        return {each.partition(":")[0] for each in self.take()}


@pytest.fixture
def unchecked(monkeypatch: pytest.MonkeyPatch) -> Iterator[Reports]:
    """Run what a GPU would, on any back end but the CPU: the host checks nothing, and kernels outlive a failure."""
    reports, raise_any = Reports(), Failures.raise_any

    def note(failures: Failures) -> None:
        try:
            raise_any(failures)
        except ak.InvalidInput as error:
            reports.messages.add(str(error))

    monkeypatch.setattr(Failures, "raise_any", note)
    monkeypatch.setattr(effects, "report", lambda message: reports.messages.add(message))
    monkeypatch.setattr(importlib.import_module("attnkit.ops.eager"), "check_values", lambda *_: None)
    monkeypatch.setattr(append, "_check_places", lambda *_: None)
    yield reports
    assert not reports.take()


@pytest.fixture
def clang() -> None:
    """Skips the test where HIP source cannot be compiled."""
    try:
        toolchain.zig()
    except ak.Unavailable as error:
        pytest.skip(str(error))
