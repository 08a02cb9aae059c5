"""The HIP launcher, against a stand-in libamdhip64 that runs the simulator."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnkit as ak
from attnkit._errors import InvalidInput, LaunchError, Unavailable
from attnkit.backends.signature import Argument
from attnkit.components.kernels.masks.block_lists import mark_blocks_kernel
from attnkit.runtime import hip
from attnkit.targets import DType
from tests.runtime.handwritten import binding, hip_source, launch, pointers
from tests.runtime.simulated_hip import WIDE, install

SOURCE = hip_source(
    "AK_STORE(float, x + (cube * 128 + unit) * x_stride, factor * (cube * 128 + unit));",
    [*pointers(x=torch.zeros(1)), Argument("stride", "x", DType.int64), Argument("scalar", "factor", DType.float32)],
    units=128,
)


@pytest.fixture
def runtime(monkeypatch):
    return install(monkeypatch)


def fill(runtime, device_index=0):
    x = torch.zeros(384, 2)[:, 0]
    runtime.tensors.append(x)
    launch(hip.HipExecutor(device_index).load_source(SOURCE), 3, {"factor": 0.5}, x=x)
    return x


def test_the_target_and_processors_are_the_device_s(runtime):
    executor = hip.HipExecutor(0)
    assert (executor.target.name, executor.processors()) == ("gfx942", 304)


def test_a_launch_has_the_right_grid_stream_and_arguments(runtime):
    assert torch.equal(fill(runtime), torch.arange(384) / 2)
    assert runtime.launches == [(0, WIDE + 10, 3, 1, 1, 128, 1, 1, 0, None)]
    assert runtime.capture_mode == 0


def test_another_device_is_current_only_during_the_launch(runtime):
    fill(runtime, device_index=1)
    assert runtime.launches[0][:2] == (1, WIDE + 11)
    assert runtime.device() == 0


def test_overlapping_launches_keep_their_own_addresses(runtime):
    runtime.tensors, runtime.during_launch = [torch.zeros(128) for _ in range(4)], threading.Barrier(4, timeout=60).wait
    bound = hip.HipExecutor(0).load_source(SOURCE).bind(binding(1, {"factor": 1}, x=runtime.tensors[0]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: bound([x.data_ptr()]), runtime.tensors))
    assert all(torch.equal(x, torch.arange(128.0)) for x in runtime.tensors)


def test_a_failed_check_is_raised_later_and_once(runtime):
    executor = hip.HipExecutor(0)
    executor.trusted, one = True, torch.ones(1, dtype=torch.int32)
    marking = executor.load(mark_blocks_kernel(executor.target, DType.int32))
    launch(marking, indices=one[None], counts=one, marks=torch.zeros(1, 2, dtype=torch.bool))
    executor.raise_failures()
    launch(marking, indices=one[None], counts=one, marks=torch.zeros(1, 1, dtype=torch.bool))
    with pytest.raises(InvalidInput, match=r"an earlier call .* indices: a block is out of range"):
        executor.raise_failures()
    executor.raise_failures()
    assert len(runtime.pinned) == 1


def test_a_failed_launch_is_explained_and_leaves_no_error_for_torch(runtime):
    runtime.launch_status = 400
    with pytest.raises(LaunchError, match="example failed with error 400: invalid resource handle"):
        fill(runtime, device_index=1)
    assert (runtime.last_error, runtime.device()) == (0, 0)


def test_a_grid_beyond_the_hardware_is_refused():
    problem = ak.Problem(head_dim=64, dtype=torch.float16, batch=2**26, q_len=17)
    with pytest.raises(Unavailable, match=r"would take \d+ cubes; gfx942 launches"):
        ak.Attention().emit("gfx942", problem)
