"""The 16-bit matrix product."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from attnkit._errors import InvalidInput, Unavailable
from attnkit.ops.call.storage import materialised
from attnkit.ops.call.tensors import autocast
from attnkit.ops.matmul.plan import plan_gemm, readable
from attnkit.ops.modes import choose_executor, override, running_on
from attnkit.ops.plan.small_kernels import check_dense, planned
from attnkit.ops.watchers import counts_flops, needs_operator, show
from attnkit.runtime.torch_private import in_forward_ad
from attnkit.traits.widening import LONGEST_SEQUENCE

_HALVES = (torch.float16, torch.bfloat16)
_LARGEST_ALPHA = torch.finfo(torch.float32).max


def gemm(a: Tensor, b: Tensor, alpha: float | Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """`alpha * a @ b.T`, for `a` of [M, K] and `b` of [N, K], both float16 or both bfloat16.

    Sums are taken and scaled in float32, and rounded once to `out_dtype`: float16, bfloat16 or float32, and by default
    that of `a`. `alpha` is a number, or a tensor of one element on the same device, which the host never reads.
    """
    traced = torch.compiler.is_compiling() or needs_operator(a, b, alpha)
    if not (traced and isinstance(a, Tensor) and isinstance(b, Tensor)):
        _check_memory(a, b, alpha)
    a, b = autocast(a), autocast(b)
    out_dtype = a.dtype if out_dtype is None else out_dtype
    _check(a, b, alpha, out_dtype)
    if isinstance(alpha, Tensor):
        factor, number = alpha.to(torch.float32).reshape(()), 1.0
    else:
        factor, number = None, 1.0 if alpha is None else float(alpha)
    if traced and (torch.compiler.is_compiling() or not in_forward_ad()):
        show()
        return _operator(a, b, factor, number, out_dtype)
    tracked = a.requires_grad or b.requires_grad or (factor is not None and factor.requires_grad)
    if (tracked and torch.is_grad_enabled()) or in_forward_ad():
        return _Multiply.apply(a, b, factor, number, out_dtype)
    return _multiply(a, b, factor, number, out_dtype)


def _check_memory(a: Any, b: Any, alpha: Any) -> None:
    check_dense({"a": a, "b": b, "alpha": alpha} if isinstance(alpha, Tensor) else {"a": a, "b": b})


def _check(a: Tensor, b: Tensor, alpha: Any, out_dtype: Any) -> None:
    for name, operand, shape in (("a", a, "[M, K]"), ("b", b, "[N, K]")):
        if operand.ndim != 2:
            raise InvalidInput(f"{name}: expected {shape}; got {list(operand.shape)}. Add or merge dimensions.")
        if operand.dtype not in _HALVES:
            raise InvalidInput(f"{name}: expected float16 or bfloat16; got {operand.dtype}. Convert it with .to().")
    if a.dtype != b.dtype:
        raise InvalidInput(f"b: its dtype is {b.dtype}, but a's is {a.dtype}. Convert one with .to().")
    if a.shape[1] != b.shape[1]:
        raise InvalidInput(
            f"b: its rows have {b.shape[1]} elements, but a's have {a.shape[1]}. The product is a @ b.T, of [M, K] and "
            "[N, K]; for a @ b, pass b.T."
        )
    if out_dtype not in (*_HALVES, torch.float32):
        raise InvalidInput(f"out_dtype: expected torch.float16, torch.bfloat16 or torch.float32; got {out_dtype!r}.")
    if isinstance(alpha, Tensor):
        if alpha.numel() != 1 or alpha.is_complex():
            raise InvalidInput(
                f"alpha: expected one real element; got {alpha.dtype} of shape {list(alpha.shape)}. "
                "To scale rows or columns, multiply the result."
            )
    elif alpha is not None and not isinstance(alpha, numbers.Real):
        raise InvalidInput(f"alpha: expected a real number, a tensor of one element or None; got {alpha!r}.")
    elif alpha is not None and abs(float(alpha)) > _LARGEST_ALPHA:
        raise InvalidInput(f"alpha: it is applied in float32, which reaches {_LARGEST_ALPHA:.3g}; got {alpha}.")


def _multiply(a: Tensor, b: Tensor, factor: Tensor | None, number: float, out_dtype: torch.dtype) -> Tensor:
    """Alpha is `factor` if there is one, and else `number`."""
    if max(*a.shape, b.shape[0]) > LONGEST_SEQUENCE:
        raise Unavailable(
            f"a, b: sizes run up to {LONGEST_SEQUENCE}; got the shapes {list(a.shape)} and {list(b.shape)}. Split them."
        )
    a, b = readable(a), readable(b)
    output = torch.empty((a.shape[0], b.shape[0]), dtype=out_dtype, device=a.device)
    if not output.numel():
        choose_executor(a.device)  # which refuses a device that has no kernels
        return output
    plan = planned(
        ("gemm", factor is None, out_dtype), (a, b), functools.partial(plan_gemm, a, b, output, factor is not None)
    )
    plan.run([a, b, output] if factor is None else [a, b, output, factor], (number,))
    return output


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, factor, ctx.number, ctx.out_dtype = inputs
    ctx.executor = override.get()
    ctx.save_for_backward(a, b, factor)


def _differentiate(multiply: Callable[..., Tensor], ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is a GEMM in turn, and so has gradients too."""
    (a, b, factor), wanted = ctx.saved_tensors, ctx.needs_input_grad
    if a.dtype is torch.float16 and upstream.dtype is not torch.float16 and upstream.numel():
        unit = _float16_unit(upstream.detach())
        lowered, alpha = (upstream / unit).to(a.dtype), (unit * (ctx.number if factor is None else factor), 1.0)
    else:
        lowered, alpha = upstream.to(a.dtype), (factor, ctx.number)
    with running_on(ctx.executor):
        d_a = multiply(lowered, b.T, *alpha, a.dtype) if wanted[0] else None
        d_b = multiply(lowered.T, a.T, *alpha, a.dtype) if wanted[1] else None
        product = multiply(a, b, None, 1.0, torch.float32) if factor is not None and wanted[2] else None
    return d_a, d_b, None if product is None else (product * upstream).sum(), None, None


def _float16_unit(values: Tensor) -> Tensor:
    """The power of two that brings the largest finite value just under 2¹⁵, so that float16's range is used well."""
    largest = values.abs().nan_to_num_(nan=0.0, posinf=0.0).amax().float()
    return torch.where(largest > 0, torch.exp2((largest.log2().floor() - 14).clamp(min=-126)), 1.0)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _multiply(*inputs)
        _save(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3])
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(_Multiply.apply, ctx, cast(Tensor, materialised(upstream)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        (a, b, factor), (d_a, d_b, d_factor) = ctx.saved_tensors, map(materialised, tangents[:3])
        terms = [(d_a, b, factor), (a, d_b, factor), *([] if d_factor is None else [(a, b, d_factor)])]
        products = [_Multiply.apply(*term, ctx.number, torch.float32) for term in terms]
        return torch.stack(products).sum(0).to(ctx.out_dtype)


@torch.library.custom_op("attnkit::gemm", mutates_args=())
def _operator(a: Tensor, b: Tensor, factor: Tensor | None, number: float, out_dtype: torch.dtype) -> Tensor:
    """What stands for a call that is compiled or watched. Other calls do not pay for it."""
    _check_memory(a, b, factor)
    return _multiply(a, b, factor, number, out_dtype)


_operator.register_autograd(functools.partial(_differentiate, _operator), setup_context=_save)


@_operator.register_fake
def _shape(a: Tensor, b: Tensor, factor: Tensor | None, number: float, out_dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


@counts_flops(torch.ops.attnkit.gemm)
def _flops(a: Tensor, b: Tensor, *rest: Any) -> int:
    return 2 * a.numel() * b.shape[0]
