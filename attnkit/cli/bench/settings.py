"""The device, and the shapes that are measured on it."""

from __future__ import annotations

import contextlib
import platform
import zlib
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

import attnkit
from attnkit.cli.measure import choose_device
from attnkit.ops import modes
from attnkit.runtime.devices import executor_for
from attnkit.runtime.hip import HipExecutor
from attnkit.targets import DType, Target


class Shape(NamedTuple):
    """Self-attention's sizes."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        return f"b{self.batch} h{heads} s{self.length} d{self.head_dim}"


class Tensors(NamedTuple):
    """Inputs, and the gradient that the output receives."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    upstream: torch.Tensor


class Shapes(NamedTuple):
    """The shapes of each suite."""

    dense: tuple[Shape, ...]
    variant: Shape
    document: int
    """Tokens in each document of the variant that has them."""
    memory: tuple[Shape, ...]


_GPU = Shapes(
    dense=(
        Shape(4, 16, 16, 4096, 128),
        Shape(1, 32, 8, 16384, 128),
        Shape(16, 16, 16, 1024, 128),
        Shape(4, 32, 32, 4096, 64),
        Shape(4, 8, 8, 4096, 256),
    ),
    variant=Shape(2, 16, 16, 8192, 128),
    document=700,
    memory=(Shape(1, 16, 16, 4096, 128), Shape(1, 16, 16, 40960, 128)),
)
_CPU = Shapes(
    dense=(Shape(1, 12, 12, 1024, 64), Shape(1, 8, 2, 2048, 128)),
    variant=Shape(1, 8, 8, 2048, 64),
    document=700,
    memory=(Shape(1, 1, 1, 4096, 64), Shape(1, 1, 1, 40960, 64)),
)
_TINY = Shapes(
    dense=(Shape(2, 4, 2, 128, 64),),
    variant=Shape(1, 2, 2, 128, 64),
    document=50,
    memory=(Shape(1, 1, 1, 128, 64), Shape(1, 1, 1, 1280, 64)),
)


@attrs.frozen
class Settings:
    """Where a run takes place, and at what size."""

    device: torch.device
    tiny: bool = False
    dtype: torch.dtype = attrs.Factory(lambda self: torch.bfloat16 if self.gpu else torch.float32, takes_self=True)
    seed: int = 0
    draws: int = 100
    """How many workloads the sweep draws from that seed."""

    @classmethod
    def choose(cls, name: str | None, tiny: bool) -> Settings:
        """For a named device, or else for a GPU if there is one."""
        device = choose_device(name)
        executor_for(device)  # refuses one that has no kernels
        return cls(torch.device("cuda", device.index or 0) if device.type == "cuda" else device, tiny)

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def nvidia(self) -> bool:
        return self.gpu and not torch.version.hip

    @property
    def hip(self) -> HipExecutor | None:
        """The AMD GPU that runs the kernels, if one does."""
        executor = modes.choose_executor(self.device) if self.gpu and not self.nvidia else modes.override.get()
        return executor if isinstance(executor, HipExecutor) else None

    @property
    def shapes(self) -> Shapes:
        return _TINY if self.tiny else _GPU if self.gpu else _CPU

    @property
    def rate_unit(self) -> str:
        return "TFLOP/s" if self.gpu else "GFLOP/s"

    def rate(self, flops: float, seconds: float) -> float:
        """In `rate_unit`."""
        return flops / seconds / (1e12 if self.gpu else 1e9)

    def generator(self, seed: str) -> torch.Generator:
        """Give each case its own seed: recycled memory then never holds the right answer to an unwritten output."""
        return torch.Generator(self.device).manual_seed(zlib.crc32(seed.encode()))

    def tensors(self, shape: Shape, seed: str, training: bool, queries: int | None = None) -> Tensors:
        """Transposed views of random [batch, seq, heads, dim] tensors. A sequence may have fewer queries than keys."""
        options: dict[str, Any] = {"generator": self.generator(seed), "device": self.device, "dtype": self.dtype}
        held, keys = (queries or shape.length, shape.heads), (shape.length, shape.kv_heads)
        *operands, upstream = (
            torch.randn(shape.batch, *rows, shape.head_dim, **options).transpose(1, 2)
            for rows in (held, keys, keys, held)
        )
        q, k, v = (each.requires_grad_(training) for each in operands)
        return Tensors(q, k, v, upstream)

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def machine(self) -> dict[str, str]:
        """The hardware and the versions that a figure depends on."""
        facts = {
            "device": torch.cuda.get_device_name(self.device) if self.gpu else _processor(),
            "threads": str(torch.get_num_threads()),
            "dtype": str(self.dtype).removeprefix("torch."),
            "attnkit": attnkit.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        }
        if self.nvidia:
            facts |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        elif self.gpu:
            facts["rocm"] = str(torch.version.hip)
        for package in ("numba", "ziglang", "triton", "amd-aiter", "aiter", "flash-attn"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                facts[package] = metadata.version(package)
        return facts


def float8_of(target: Target) -> torch.dtype:
    """The e4m3 format that a chip multiplies, or else OCP's."""
    return torch.float8_e4m3fnuz if target.multiplies(DType.float8_e4m3fnuz) else torch.float8_e4m3fn


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
