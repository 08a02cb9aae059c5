"""The CUDA launcher, against a stand-in driver that records what it is asked."""

import ctypes
import struct
import threading

import attrs
import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput, LaunchError, Unavailable
from attnkit.backends.signature import Argument, TensorMap
from attnkit.backends.source import FAILURE_WORD, KernelSource, code_of
from attnkit.runtime import cuda, tensor_maps
from attnkit.runtime.compilers import meanwhile
from attnkit.targets import DType, get_target
from tests.runtime.handwritten import binding, launch, placed
from tests.runtime.stand_in import StandIn, answer, swap

bindings = pytest.importorskip("cuda.bindings.driver")

PROTOTYPES = {
    "cuInit": "int(unsigned)",
    "cuGetErrorString": "int(int,void*)",
    "cuDeviceGet": "int(void*,int)",
    "cuDeviceGetAttribute": "int(void*,int,int)",
    "cuDevicePrimaryCtxRetain": "int(void*,int)",
    "cuCtxGetCurrent": "int(void*)",
    "cuCtxPushCurrent_v2": "int(void*)",
    "cuCtxPopCurrent_v2": "int(void*)",
    "cuThreadExchangeStreamCaptureMode": "int(void*)",
    "cuModuleLoadData": "int(void*,void*)",
    "cuModuleGetFunction": "int(void*,void*,void*)",
    "cuFuncSetAttribute": "int(void*,int,int)",
    "cuMemAlloc_v2": "int(void*,long)",
    "cuMemHostAlloc": "int(void*,long,unsigned)",
    "cuMemHostGetDevicePointer_v2": "int(void*,void*,unsigned)",
    "cuTensorMapEncodeTiled": "int(void*,int,unsigned,void*,void*,void*,void*,void*,int,int,int,int)",
    "cuTensorMapReplaceAddress": "int(void*,void*)",
    "cuLaunchKernelEx": "int(void*,void*,void*,void*)",
}
CONTEXT, STREAM, ALLOCATION = (0x7F00_0000_0000 + place * 256 for place in range(3))
ERROR_TEXT = ctypes.create_string_buffer(b"invalid device context")
SOURCE = KernelSource(
    "example",
    get_target("sm_90"),
    """struct alignas(64) Map { char bytes[128]; };
    extern "C" __global__ void example(const __grid_constant__ Map k, float* out, int size) { *out = size; }""",
    placed(
        Argument("tensor_map", "k", DType.bfloat16, tensor_map=TensorMap((1, 128, 64), 128)),
        Argument("pointer", "out", DType.float32),
        Argument("size", "k", dim=1),
    ),
    block=384,
    shared_bytes=200_000,
)


class Driver:
    def __init__(self) -> None:
        self.contexts, self.launches, self.encodings, self.replacements = [], [], [], 0
        self.capture_mode = self.shared_limit = self.launch_status = 0

    def cuInit(self, flags):
        return 0

    def cuGetErrorString(self, status, text):
        return answer(text, ctypes.addressof(ERROR_TEXT))

    def cuDeviceGet(self, device, ordinal):
        return answer(device, ordinal, ctypes.c_int)

    def cuDeviceGetAttribute(self, value, attribute, device):
        name = bindings.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        values = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 132}
        return answer(value, (values | {"MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448})[name], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        return answer(context, CONTEXT + device)

    def cuCtxGetCurrent(self, context):
        return answer(context, self.contexts[-1] if self.contexts else 0)

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)
        return 0

    def cuCtxPopCurrent_v2(self, context):
        return answer(context, self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode = swap(mode, self.capture_mode)
        return 0

    def may_allocate(self):
        return self.contexts and self.capture_mode == bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def cuModuleLoadData(self, module, image):
        return answer(module, self.contexts[-1]) if self.may_allocate() else 201

    def cuMemAlloc_v2(self, address, size):
        return answer(address, ALLOCATION) if self.may_allocate() else 201

    def cuMemHostAlloc(self, address, size, flags):
        self.word = ctypes.c_uint32(0xFF)
        allowed = self.may_allocate() and flags == bindings.CU_MEMHOSTALLOC_DEVICEMAP
        return answer(address, ctypes.addressof(self.word)) if allowed else 201

    def cuMemHostGetDevicePointer_v2(self, on_device, on_host, flags):
        return answer(on_device, ALLOCATION) if self.contexts and on_host == ctypes.addressof(self.word) else 1

    def cuModuleGetFunction(self, function, module, name):
        return answer(function, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            self.shared_limit = value
        return 0

    def cuTensorMapEncodeTiled(self, place, dtype, rank, address, sizes, strides, box, steps, *options):
        wide, narrow = ctypes.c_uint64, ctypes.c_uint32
        arrays = [(wide * rank, sizes), (wide * (rank - 1), strides), (narrow * rank, box), (narrow * rank, steps)]
        self.encodings.append((dtype, *(list(kind.from_address(at)) for kind, at in arrays), *options))
        return answer(place, address) if self.contexts and place % 64 == 0 else 201

    def cuTensorMapReplaceAddress(self, place, address):
        self.replacements += 1
        return answer(place, address) if self.contexts else 201

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        given = bindings.CUlaunchConfig(_ptr=config)
        shape = [getattr(given, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        shape, stream = [*shape, given.sharedMemBytes], int(given.hStream)
        places = (ctypes.c_void_p * 3).from_address(parameters)
        values = [struct.unpack_from(f, ctypes.string_at(at, 8))[0] for f, at in zip("QQi", places, strict=True)]
        self.launches.append((stream, *shape, *values))
        return self.launch_status or (0 if self.contexts[-1:] == [function] and shape[-1] <= self.shared_limit else 201)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver") / "stand_in.so", PROTOTYPES)


@pytest.fixture
def driver(library, monkeypatch):
    pytest.importorskip("nvidia", reason="NVRTC is not installed")
    library.driver = Driver()
    monkeypatch.setattr(cuda, "LIBRARY", str(library.path))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    return library.driver


def run(k, device_index=0):
    out = torch.zeros(1)
    launch(cuda.CudaExecutor(device_index).load_source(SOURCE), 7, k=k, out=out)
    return out


def test_a_kernel_with_checks_is_given_a_mapped_word_from_which_the_host_raises(driver):
    k, _, size = SOURCE.arguments
    source = attrs.evolve(
        SOURCE, arguments=placed(k, Argument("scalar", FAILURE_WORD, DType.int64), size), checks=("a", "b")
    )
    executor = cuda.CudaExecutor(0)
    launch(executor.load_source(source), k=keys(2, 300, 64))
    executor.raise_failures()
    assert driver.launches[0][-2] == ALLOCATION and driver.capture_mode == 0
    driver.word.value = code_of("b")
    with pytest.raises(InvalidInput, match=r"an earlier call .* b$"):
        executor.raise_failures()
    assert driver.word.value == 0


def keys(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("contexts", [[], [CONTEXT], [CONTEXT + 1]], ids=["none", "another", "its own"])
def test_a_launch_uses_its_device_s_context_and_stream_and_restores_the_thread_s(driver, contexts):
    driver.contexts, k = list(contexts), keys(2, 300, 64)
    out = run(k, device_index=1)
    assert driver.launches == [(STREAM + 1, 7, 1, 1, 384, 1, 1, 200_000, k.data_ptr(), out.data_ptr(), 300)]
    assert (driver.contexts, driver.capture_mode) == (contexts, 0)


def test_a_tensor_map_lists_dimensions_innermost_first(driver):
    run(keys(300, 2, 64).transpose(0, 1))
    assert driver.encodings == [
        (
            bindings.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            *([64, 300, 2], [256, 128], [64, 128, 1], [1, 1, 1]),
            bindings.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            bindings.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            bindings.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            bindings.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    ]


def test_tensor_map_constants_are_the_driver_s():
    assert {size: bindings.CUtensorMapDataType(n).name[24:] for size, n in tensor_maps._DATA_TYPES.items()} == {
        size: f"UINT{8 * size}" for size in (1, 2, 4, 8)
    }
    assert [bindings.CUtensorMapSwizzle(tensor_maps._SWIZZLES[size]).name[22:] for size in (0, 32, 64, 128)] == [
        *("NONE", "32B", "64B", "128B")
    ]


def test_a_dimension_of_size_one_is_given_a_legal_stride(driver):
    run(keys(64).as_strided((1, 1, 60), (3, 5, 1)))
    assert driver.encodings[0][2] == [128, 128]


def test_an_empty_tensor_gets_a_legal_map(driver):
    run(keys(2, 0, 64))
    assert driver.encodings[0][1:3] == ([1, 1, 1], [16, 16])
    assert driver.launches[0][-3] == ALLOCATION


def test_strides_that_the_copy_engine_cannot_follow_are_refused(driver):
    with pytest.raises(InvalidInput, match=r"'k' has strides \(180, 60, 1\)"):
        run(keys(2, 3, 60))


def test_a_tensor_map_is_encoded_once_and_readdressed_only_when_a_tensor_moves(driver):
    bound = cuda.CudaExecutor(0).load_source(SOURCE).bind(binding(k=keys(2, 300, 64), out=torch.zeros(1)))
    addresses = [ALLOCATION + step * 4096 for step in (1, 1, 2, 2, 1)]
    for address in addresses:
        bound([address, 0])
    assert [each[-3] for each in driver.launches] == addresses
    assert (len(driver.encodings), driver.replacements) == (1, 3)


def test_the_kernels_of_a_call_share_its_addresses_and_numbers_and_follow_the_stream(driver, monkeypatch):
    executor, (k, out, _) = cuda.CudaExecutor(0), SOURCE.arguments
    function = executor.load_source(attrs.evolve(SOURCE, arguments=placed(k, out, Argument("scalar", "size"))))
    one = attrs.evolve(binding(1, {"size": 0}, k=keys(2, 300, 64), out=torch.zeros(1)), numbers={"size": -1})
    streams = []
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: streams[-1])
    bound = executor.bind_all([(function, one), (function, attrs.evolve(one, cubes=2))])
    calls = [(stream, ALLOCATION + 4096 * size, 64 * size, size) for size, stream in enumerate((0, STREAM, 0), 1)]
    for stream, *given in calls:
        streams.append(stream)
        bound(given)
    expected = [(stream, cubes, *given) for stream, *given in calls for cubes in (1, 2)]
    assert [(*each[:2], *each[-3:]) for each in driver.launches] == expected


def test_a_failed_launch_is_explained(driver):
    driver.launch_status = 201
    with pytest.raises(LaunchError, match="example failed with error 201: invalid device context"):
        run(keys(1, 1, 64))
    assert driver.contexts == []


def test_the_target_and_processors_are_the_device_s(driver):
    executor = cuda.CudaExecutor(0)
    assert (executor.target, executor.processors()) == (get_target("sm_90"), 132)


def test_other_chips_run_ampere_s_instructions_under_their_own_name():
    target = cuda.target_of(12, 0, 101376)
    assert (target.name, target.shared_bytes) == ("sm_120", 101376)
    assert target.instructions == get_target("sm_80").instructions
    with pytest.raises(Unavailable, match=r"7\.5"):
        cuda.target_of(7, 5, 65536)


def test_a_missing_driver_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(Unavailable, match="Install NVIDIA's driver"):
        cuda.CudaExecutor(0)


def test_a_kernel_that_compiles_meanwhile_is_printed_once(monkeypatch):
    compiled = []
    monkeypatch.setattr(meanwhile, "compile_source", lambda source: compiled.append((source, threading.get_ident())))
    with dsl.kernel("nothing", get_target("sm_90"), 1) as kernel:
        dsl.Tensor("out", DType.int32, [1], writable=True).store(1, 0)
    meanwhile.start_compiling(kernel)
    source = meanwhile.source_of(kernel)
    assert len(compiled) == 1 and compiled[0][0] is source and compiled[0][1] != threading.get_ident()
