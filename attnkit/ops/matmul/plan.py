"""From the layout of a GEMM's tensors to its signature, its config and its launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

import attrs
import torch
from torch import Tensor

from attnkit._errors import InvalidConfig, Unavailable
from attnkit.blueprint import Blueprint, Implementation, Proposal
from attnkit.blueprint.cpu_operands import unwidened_precisions
from attnkit.blueprint.expansion import LONGEST_STAGE, first_valid, make_request
from attnkit.blueprint.selection import select
from attnkit.components.kernels.gemm import GemmConfig, gemm_kernels
from attnkit.components.stage.product import ProductStage
from attnkit.dsl import Kernel
from attnkit.ops.call.views import View
from attnkit.ops.plan.launches import Plan
from attnkit.ops.plan.small_kernels import plan_of, rows_aligned
from attnkit.runtime.executor import Executor
from attnkit.targets import DType, Target
from attnkit.traits import GemmSignature, Request

_ROWS: tuple[Literal[1, 4, 16, 64], ...] = (1, 4, 16, 64)
_SHARES: tuple[Literal[4096, 16384, 32768], ...] = (4096, 16384, 32768)
_SIDE = 64
"""Of the smallest tiles. Sums are split if half the processors would have no such tile."""
_SHORTEST_SPLIT = 1024


@attrs.frozen
class GemmCall:
    """One call, without its addresses."""

    signature: GemmSignature
    views: Mapping[str, View]
    """Of a, b, the output and any alpha, in that order, under the names that the kernel knows them by."""


def readable(operand: Tensor) -> Tensor:
    """The same matrix, unless neither its rows nor its columns are contiguous."""
    return operand if 1 in operand.stride() or 1 in operand.shape else operand.contiguous()


def describe_gemm(a: Tensor, b: Tensor, output: Tensor, tensor_alpha: bool, processors: int) -> GemmCall:
    """Class a call on readable tensors."""
    names = ["a", "b"]
    if len(b) < len(a) and len(b) <= _ROWS[-1]:  # tiles come in few rows, not in few columns: compute B · Aᵀ
        a, b, output, names = b, a, output.T, names[::-1]
    (m, k), n = a.shape, len(b)
    transposed = _is_transposed(a), _is_transposed(b)
    operands = [each.T if flipped else each for each, flipped in zip((a, b), transposed, strict=True)]
    reach = max(each.stride(0) * min(len(each), LONGEST_STAGE) * each.itemsize for each in operands)
    rows = next((each for each in _ROWS if m <= each), None)
    signature = GemmSignature(
        dtype=DType.of(a.dtype),
        out_dtype=DType.of(output.dtype),
        aligned=rows_aligned(*operands),
        narrow=reach < 2**31 - 2**16,
        rows=rows,
        share=_SHARES[0] if rows else next((each for each in _SHARES if m * n <= each * processors), None),
        split=k >= _SHORTEST_SPLIT and 2 * math.ceil(m / _SIDE) * math.ceil(n / _SIDE) <= processors,
        transposed=transposed,
        out_rows="strided" if output.stride(1) != 1 else "aligned" if rows_aligned(output) else "contiguous",
        tensor_alpha=tensor_alpha,
    )
    views = {name: _rows_of(operands["ab".index(name)]) for name in names} | {"output": View.of(output)}
    return GemmCall(signature, views | ({"alpha": View.contiguous(1)} if tensor_alpha else {}))


def describe_sizes(m: int, n: int, k: int, dtype: torch.dtype, processors: int) -> GemmCall:
    """A call on contiguous tensors."""
    a, b, output = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k), (m, n)))
    return describe_gemm(a, b, output, False, processors)


def _is_transposed(operand: Tensor) -> bool:
    return operand.stride(1) != 1 and operand.shape[1] > 1


def _rows_of(operand: Tensor) -> View:
    """torch leaves any stride on a dimension of one element."""
    return View(tuple(operand.shape), (operand.stride(0) if len(operand) > 1 else 0, 1))


def expand_gemm(target: Target, signature: GemmSignature) -> GemmConfig:
    """The config that the selected routine proposes."""
    forced, blueprint = Implementation(), Blueprint()
    unwidened = [] if signature.rows in (1, 4) else unwidened_precisions(target, signature, forced)
    request = make_request(target, signature, next(iter(unwidened), None))
    routine = select(request, forced, blueprint, operator="gemm")
    proposals = list(routine.propose(request, forced, blueprint))
    return first_valid(proposals, lambda proposal: _expand(request, signature, routine.name, proposal))


def _expand(request: Request, signature: GemmSignature, routine: str, proposal: Proposal) -> GemmConfig:
    chosen, stage = proposal.components, ProductStage.of(request, signature, proposal)
    if chosen.memory is None or chosen.schedule is None or chosen.batch is None:
        raise InvalidConfig(f"routine: {routine} must propose a memory, a schedule and a batch.")
    needed = chosen.memory.expand_config(request, stage.streams)
    needed += stage.output_memory.bytes if stage.output_memory else 0
    if needed > request.target.shared_bytes:
        raise Unavailable(
            f"routine: the stages of {routine} need {needed} bytes of shared memory; {request.target} has "
            f"{request.target.shared_bytes}. Propose less depth, or fewer buffers."
        )
    return GemmConfig(
        request=request,
        signature=signature,
        routine=routine,
        stage=stage,
        memory=chosen.memory,
        schedule=chosen.schedule,
        schedule_config=chosen.schedule.expand_config(request, chosen.memory, stage.planes),
        batch=chosen.batch,
    )


def _kernels(target: Target, signature: GemmSignature) -> list[Kernel]:
    return gemm_kernels(expand_gemm(target, signature))


def plan_gemm(a: Tensor, b: Tensor, output: Tensor, tensor_alpha: bool, executor: Executor) -> Plan:
    """The launch of a call on readable tensors. It takes alpha anew each time."""
    call = describe_gemm(a, b, output, tensor_alpha, executor.processors())
    options = {"numbers": ["alpha"], "flops": lambda x: 2 * x["a"].numel() * len(x["b"])}
    return plan_of(executor, _kernels, (call.signature,), call.views, {"alpha": 1.0}, a.device, **options)
