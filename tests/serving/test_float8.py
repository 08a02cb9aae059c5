"""Eight-bit floats convert exactly as torch converts them."""

import math

import pytest
import torch

from attnkit import dsl
from attnkit.components.readers import float8
from attnkit.layout import spread
from attnkit.ops.modes import choose_executor
from attnkit.runtime.executor import Binding, Geometry
from attnkit.targets import DType

_STEP = 256


def _convert(backend, function, sources, dtype):
    """Apply `function` in one kernel, to a row of `sources` for each format."""
    executor, source = choose_executor(backend.device), sources.to(backend.device)
    result = torch.empty(source.shape, dtype=dtype, device=backend.device)
    with dsl.kernel("convert", executor.target, 1) as kernel:
        _, axis = spread(("row", 1), ("column", _STEP), planes=1, lanes=executor.target.plane_size, vector=1)
        column = dsl.cube_index() * _STEP + dsl.iota(axis)
        given = dsl.Tensor("source", DType.of(source.dtype), [None, None])
        converted = dsl.Tensor("result", DType.of(dtype), [None, None], writable=True)
        for row, name in enumerate(float8.FORMATS):
            converted.store(function(given.load(row, column, bounded=(1,)), name), row, column, bounded=(1,))
    tensors = {"source": source, "result": result}
    geometries = {name: Geometry(index, tuple(t.shape), t.stride()) for index, (name, t) in enumerate(tensors.items())}
    binding = Binding(geometries, {}, executor.processors(), -(-source.shape[1] // _STEP))
    executor.load(kernel).bind(binding)([t.data_ptr() for t in tensors.values()])
    return result.cpu()


def _codes():
    return torch.arange(-128, 128, dtype=torch.int8)


def _assert_same(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(each[~expected.isnan()].view(torch.int32) for each in (actual, expected)))


def test_every_code_decodes_as_in_torch(family):
    values = _convert(family, float8.decode, _codes().repeat(4, 1), torch.float32)
    for row, name in zip(values, float8.FORMATS, strict=True):
        _assert_same(row, _codes().view(getattr(torch, name)).float())


def test_decoding_survives_a_cpu_that_flushes_subnormals(hardware):
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        values = _convert(hardware, float8.decode, _codes().repeat(4, 1), torch.float32)
    finally:
        torch.set_flush_denormal(False)
    _assert_same(values[0], _codes().view(torch.float8_e4m3fn).float())


def _hard_values(dtype):
    """Every value of the format, every tie between two, their neighbours in float32, and the extremes."""
    exact = _codes().view(dtype).float().nan_to_num(0, 0, 0).sort().values
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2])
    extremes = torch.tensor([math.nan, math.inf, 3e38, 1e5, 464, 248, 1e-30, 1e-42, 0])
    return torch.cat([points, points.nextafter(points + 1), points.nextafter(points - 1), extremes, -extremes])


def test_encoding_rounds_to_even_saturates_and_keeps_nan(family):
    dtypes = [getattr(torch, name) for name in float8.FORMATS]
    values = torch.stack([_hard_values(dtype) for dtype in dtypes])
    codes = _convert(family, float8.encode, values, torch.int8)
    for row, given, dtype in zip(codes, values, dtypes, strict=True):
        largest = torch.finfo(dtype).max
        _assert_same(row.view(dtype).float(), given.clamp(-largest, largest).to(dtype).float())
