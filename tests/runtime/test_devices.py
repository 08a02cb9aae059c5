import pytest
import torch

from attnkit._errors import Unavailable
from attnkit.runtime import cuda, devices, hip


@pytest.fixture(autouse=True)
def forget_executors():
    devices._executor_for.cache_clear()
    yield
    devices._executor_for.cache_clear()


@pytest.mark.parametrize(("rocm", "expected"), [(None, "cuda"), ("7.1", "hip")])
def test_torch_s_build_decides_between_cuda_and_hip(monkeypatch, rocm, expected):
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(cuda, "CudaExecutor", lambda index: ("cuda", index))
    monkeypatch.setattr(hip, "HipExecutor", lambda index: ("hip", index))
    assert devices.executor_for(torch.device("cuda:1")) == (expected, 1)
    assert devices.executor_for(torch.device("cuda")) == (expected, 3)


def test_a_gpu_that_torch_cannot_reach_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable, match="ROCm or CUDA build"):
        devices.executor_for(torch.device("cuda"))


def test_an_unknown_device_is_named():
    with pytest.raises(Unavailable, match="device mps"):
        devices.executor_for(torch.device("mps"))
