"""The HIP launcher, against a stand-in libamdhip64 that runs the simulator."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from attnkit._errors import LaunchError, Unavailable
from attnkit.backends.signature import Argument
from attnkit.runtime import hip
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.simulator.launch import SimulatedFunction
from attnkit.targets import DType
from tests.runtime.handwritten import binding, hip_source, launch, pointers
from tests.runtime.stand_in import LAUNCH, StandIn, answer, swap

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="the real libamdhip64 is loaded")

PROTOTYPES = {
    "hipGetDevice": "int(void*)",
    "hipSetDevice": "int(int)",
    "hipGetLastError": "int()",
    "hipGetErrorString": "void*(int)",
    "hipThreadExchangeStreamCaptureMode": "int(void*)",
    "hipModuleLoadData": "int(void*,void*)",
    "hipModuleGetFunction": "int(void*,void*,void*)",
    "hipModuleLaunchKernel": LAUNCH,
}
WIDE = 0x7F00_0000_0000  # Handles beyond 32 bits show any truncation.
ERROR_TEXT = ctypes.create_string_buffer(b"invalid resource handle")
SOURCE = hip_source(
    "AK_STORE(float, x + (cube * 128 + unit) * x_stride, factor * (cube * 128 + unit));",
    [*pointers(x=torch.zeros(1)), Argument("stride", "x", DType.int64), Argument("scalar", "factor", DType.float32)],
    units=128,
)


class Runtime:
    def __init__(self) -> None:
        self.thread, self.streams, self.launches = threading.local(), [WIDE + 10, WIDE + 11], []
        self.capture_mode = self.last_error = self.launch_status = 0
        self.tensors, self.during_launch = [], lambda: None

    def device(self):
        return getattr(self.thread, "device", 0)

    def hipGetDevice(self, device):
        return answer(device, self.device(), ctypes.c_int)

    def hipSetDevice(self, device):
        self.thread.device = device
        return 0

    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def hipGetErrorString(self, status):
        return ctypes.addressof(ERROR_TEXT)

    def hipThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode = swap(mode, self.capture_mode)
        return 0

    def hipModuleLoadData(self, module, image):
        binary = compile_source(SOURCE).binary
        sound = ctypes.string_at(image, len(binary)) == binary and self.capture_mode == 2
        return answer(module, WIDE + self.device()) if sound else 200

    def hipModuleGetFunction(self, function, module, name):
        return answer(function, module) if ctypes.string_at(name) == b"example" else 500

    def hipModuleLaunchKernel(self, function, *rest):
        *shape, stream, parameters, extra = rest
        self.last_error = self.launch_status or (400 if function != WIDE + self.device() else 0)
        if not self.last_error:
            self.during_launch()
            self.launches.append((self.device(), stream, *shape, extra))
            address = ctypes.c_void_p.from_address(ctypes.c_void_p.from_address(parameters).value).value
            (x,) = (tensor for tensor in self.tensors if tensor.data_ptr() == address)
            SimulatedFunction(SOURCE, 0).run(parameters, shape[0], binding(x=x).tensors, [address])
        return self.last_error


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("rocm lib") / "libamdhip64.so.7", PROTOTYPES)


@pytest.fixture
def runtime(library, monkeypatch):
    library.driver = runtime = Runtime()
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", runtime.device, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", runtime.streams.__getitem__, raising=False)
    return runtime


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


def test_a_failed_launch_is_explained_and_leaves_no_error_for_torch(runtime):
    runtime.launch_status = 400
    with pytest.raises(LaunchError, match="example failed with error 400: invalid resource handle"):
        fill(runtime, device_index=1)
    assert (runtime.last_error, runtime.device()) == (0, 0)


def test_a_grid_beyond_the_hardware_is_refused(runtime):
    with pytest.raises(Unavailable, match="33554432 cubes"):
        hip.HipExecutor(0).load_source(SOURCE).bind(binding(2**25, {"factor": 1}, x=torch.zeros(1)))
