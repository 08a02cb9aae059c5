"""Launches the kernels of multi-token attention. Each pass takes the arguments of the operator that stands for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from attnkit.blueprint import Blueprint, Implementation
from attnkit.blueprint.expansion import make_request
from attnkit.blueprint.selection import select
from attnkit.components.kernels.multi_token import convolution, rows
from attnkit.components.kernels.multi_token.convolution import Convolution
from attnkit.components.kernels.multi_token.maps import MapFormat
from attnkit.components.kernels.multi_token.normalisers import RowSoftmax, RowSparsemax
from attnkit.components.kernels.multi_token.windows import Taps
from attnkit.components.routines.multi_token import OPERATOR, MultiTokenRoutine
from attnkit.dsl import Kernel
from attnkit.ops.call.views import View
from attnkit.ops.multi_token.call import Geometry
from attnkit.ops.plan import small_kernels
from attnkit.ops.plan.launches import Plan
from attnkit.runtime.executor import Executor
from attnkit.runtime.huge_pages import advised
from attnkit.targets import DType, Target
from attnkit.traits import Signature

_TILE_SIDE = 1024
"""More than any tile's rows or columns."""
Step = tuple[Callable[..., Kernel | list[Kernel]], tuple[Hashable, ...]]
"""What traces some kernels, and its arguments after the target."""


def results(
    scores: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[int], sparse: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Room for the output, and for two numbers about each row of scores."""
    length = Geometry.unflattened(geometry).output_length(scores.shape[2], weight.shape[2:])
    wide = torch.promote_types(scores.dtype, torch.float32)
    return (
        advised(torch.empty((scores.shape[0], weight.shape[0], length, length), dtype=dtype, device=scores.device)),
        torch.empty(*scores.shape[:2], 2, scores.shape[2], dtype=wide, device=scores.device),
    )


def gradients(scores: Tensor, weight: Tensor, of_scores: bool, of_filter: bool) -> dict[str, Tensor]:
    """Room for the gradients that are wanted."""
    wanted = {"d_scores": (scores.shape, scores)} if of_scores else {}
    wanted |= {"d_weight": (weight.shape, weight), "d_bias": (weight.shape[:1], weight)} if of_filter else {}
    return {
        name: advised(torch.empty(shape, dtype=like.dtype, device=like.device))
        for name, (shape, like) in wanted.items()
    }


def forward(
    scores: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[int], sparse: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output, and the rows' statistics."""
    output, statistics = results(scores, weight, bias, geometry, sparse, dtype)
    tensors = {
        "scores": small_kernels.with_contiguous_rows(scores),
        "weight": weight.contiguous(),
        "statistics": statistics,
    }
    tensors |= {"bias": weight.new_empty(0) if bias is None else bias, "output": output}
    _run(tensors, Geometry.unflattened(geometry), sparse)
    return output, statistics


def backward(
    scores: Tensor,
    weight: Tensor,
    statistics: Tensor,
    d_output: Tensor,
    geometry: Sequence[int],
    sparse: bool,
    of_scores: bool,
    of_filter: bool,
) -> list[Tensor]:
    """The gradients that are wanted. The bias's comes with the weight's."""
    found = gradients(scores, weight, of_scores, of_filter)
    tensors = {"scores": small_kernels.with_contiguous_rows(scores), "weight": weight.contiguous(), **found}
    tensors |= {"statistics": statistics.contiguous(), "d_output": small_kernels.with_contiguous_rows(d_output)}
    _run(tensors, Geometry.unflattened(geometry), sparse)
    return [*found.values()]


def steps(target: Target, tensors: Mapping[str, Tensor], geometry: Geometry, sparse: bool) -> list[Step]:
    """What fills in the output or the gradients among these tensors, in order."""
    scores, weight, output = tensors["scores"], tensors["weight"], tensors.get("output", tensors.get("d_output"))
    assert output is not None
    request = make_request(target, Signature(dtype=DType.of(scores.dtype), head_dim=1, value_dim=1), None)
    routine = select(request, Implementation(), Blueprint(), MultiTokenRoutine, OPERATOR)
    assert isinstance(routine, MultiTokenRoutine)
    row_tiling, window_tiling = routine.tilings(scores.shape[2])
    down, across = map(Taps, weight.shape[2:], geometry.stride, geometry.dilation, geometry.before)
    job = Convolution(
        scores=_format(scores, geometry),
        output=_format(output, geometry),
        weight=DType.of(weight.dtype),
        inputs=weight.shape[1],
        outputs=weight.shape[0] * weight.shape[1] // scores.shape[1],
        taps=(down, across),
        tiling=window_tiling,
    )
    normaliser = RowSparsemax() if sparse else RowSoftmax()
    along_rows = job.scores, normaliser, row_tiling
    filling: dict[str, list[Step]] = {
        "output": [(rows.statistics_kernel, along_rows), (convolution.forward_kernel, (job, normaliser))],
        "d_weight": [(convolution.filter_gradient_kernels, (job, normaliser))],
        "d_scores": [(convolution.map_gradient_kernel, (job,)), (rows.score_gradient_kernel, along_rows)],
    }
    return [step for name, some in filling.items() if name in tensors for step in some]


def _format(tensor: Tensor, geometry: Geometry) -> MapFormat:
    # A gradient of this shape is contiguous, and so its rows may lie further apart than an expanded tensor's.
    pitch = max(tensor.stride(2), tensor.shape[3]) * tensor.itemsize
    span = _TILE_SIDE * max(*geometry.stride, *geometry.dilation) * (pitch + tensor.itemsize)
    return MapFormat(DType.of(tensor.dtype), small_kernels.rows_aligned(tensor), span < 2**31)


def _run(tensors: Mapping[str, Tensor], geometry: Geometry, sparse: bool) -> None:
    def plans(executor: Executor) -> list[Plan]:
        views = {name: View.of(each.flatten(1) if name.endswith("weight") else each) for name, each in tensors.items()}
        every = steps(executor.target, tensors, geometry, sparse)
        return [small_kernels.plan_of(executor, *step, views, {}, tensors["scores"].device) for step in every]

    for plan in small_kernels.planned((geometry, sparse, *tensors), [*tensors.values()], plans):
        plan.run([*tensors.values()])
