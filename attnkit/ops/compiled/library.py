"""The operators that stand for attention in a graph, or while something watches PyTorch. Other calls bypass them.

They are pure but for `out`: the dropout seed, and what hooks compute from captured tensors, are nodes of the graph.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.types import Number

from attnkit._errors import Unavailable
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.call.describe import lists_view
from attnkit.ops.call.flops import count_flops
from attnkit.ops.call.tensors import result_dtype
from attnkit.ops.call.views import View, like_queries
from attnkit.ops.compiled.graph_calls import CALLS, GraphCall
from attnkit.ops.plan.autograd import final
from attnkit.ops.plan.backward import run_backward
from attnkit.ops.watchers import counts_flops, keep_alive, show
from attnkit.traits import Selection

_Numbers = Sequence[Number] | None
"""None if there are none, because torch cannot save an empty list of them. Nor can it infer such a schema."""
_CALL = "str name, Tensor[] operands, Scalar[]? numbers"


@torch.library.custom_op("attnkit::attention", mutates_args=(), schema=f"({_CALL}, Tensor? seed) -> Tensor[]")
def attention(name: str, operands: list[Tensor], numbers: _Numbers, seed: Tensor | None) -> list[Tensor]:
    """The output, the LSE if it is wanted, and what the backward pass needs besides."""
    call = CALLS[name]
    (plan, backward, _), arguments = call.plan(operands, numbers)
    output, lse, kept = plan.run(arguments, seed)
    if backward is not None:  # which may run after the module has gone
        keep_alive(output.untyped_storage(), call)
    by_name = {"output": output, "lse": lse, **dict(zip(plan.specialised.saved, kept, strict=False))}
    return [each for result in call.results if (each := by_name[result]) is not None]


def _attention_shapes(name: str, operands: list[Tensor], *rest: Any) -> list[Tensor]:
    call, q = CALLS[name], operands[0]
    if ranking := Arrangement(*call.arrangement).ranking:
        return [q.new_empty_strided(*lists_view(q, operands[1], *ranking), dtype=torch.int32)]
    rows = like_queries(View.of(q), call.spec.request.signature.value_dim)
    return [
        q.new_empty_strided(*rows, dtype=result_dtype(*operands[:3]))
        if result in ("output", "attended")
        else q.new_empty(
            (q.shape[0] * (1 + call.spec.tallies * (result == "lse")), *q.shape[1:3]), dtype=call.spec.wide
        )
        for result in call.results
    ]


attention.register_fake(_attention_shapes)


@torch.library.custom_op(
    "attnkit::attention_into", mutates_args=("out",), schema=f"({_CALL}, Tensor? seed, Tensor(a!) out) -> Tensor"
)
def attention_into(name: str, operands: list[Tensor], numbers: _Numbers, seed: Tensor | None, out: Tensor) -> Tensor:
    """Write the output to `out`, and return the LSE, or an empty tensor if that is not wanted."""
    (plan, _, _), arguments = CALLS[name].plan(operands, numbers, out)
    lse = plan.run(arguments, seed, out)[1]
    return out.new_empty(0) if lse is None else lse


@attention_into.register_fake
def _lse_shape(name: str, operands: list[Tensor], numbers: Any, seed: Any, out: Tensor) -> Tensor:
    return _attention_shapes(name, operands)[1] if CALLS[name].options.lse else out.new_empty(0)


@torch.library.custom_op(
    "attnkit::attention_backward",
    mutates_args=(),
    schema=f"({_CALL}, Tensor[] results, Tensor? d_output, Tensor? d_lse) -> Tensor[]",
)
def attention_backward(
    name: str,
    operands: list[Tensor],
    numbers: _Numbers,
    results: list[Tensor],
    d_output: Tensor | None,
    d_lse: Tensor | None,
) -> list[Tensor]:
    """The gradients of the operands that want them. `results` are the output, what was kept, and any seed."""
    call = CALLS[name]
    operands = [*(each if each.stride(3) == 1 else each.contiguous() for each in operands[:3]), *operands[3:]]
    (plan, backward, names), arguments = call.plan(operands, numbers)
    assert backward is not None
    by_name = dict(zip(("output", *call.spec.saved, "seed"), results, strict=False))
    results = [plan.restore(each, by_name[each]) for each in plan.saved_order[len(plan.operands) :]]
    found = dict(zip(plan.operands, run_backward(plan, backward, arguments, results, d_output, d_lse), strict=True))
    return [
        _as_promised(found[names[place]], operands[place], view)
        for place, view in _gradient_views(call, operands).items()
    ]


@attention_backward.register_fake
def _gradient_shapes(name: str, operands: list[Tensor], *rest: Any) -> list[Tensor]:
    return [operands[place].new_empty_strided(*view) for place, view in _gradient_views(CALLS[name], operands).items()]


def _gradient_views(call: GraphCall, operands: Sequence[Tensor]) -> dict[int, View]:
    return {
        place: like_queries(View.of(each), each.shape[3]) if place < 3 else View.contiguous(*each.shape)
        for place, each in enumerate(operands)
        if call.wanted[place]
    }


def _as_promised(gradient: Tensor | None, operand: Tensor, view: View) -> Tensor:
    """The graph was laid out before it was known which gradients are zero, or come by way of a reader."""
    if gradient is not None and gradient.stride() == view.strides and gradient.dtype is operand.dtype:
        return gradient
    promised = operand.new_empty_strided(*view)
    return promised.zero_() if gradient is None else promised.copy_(gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    name, operands, ctx.numbers, seed = inputs
    ctx.call = CALLS[name]
    required = {name for name, each in zip(ctx.call.names, operands, strict=False) if each.requires_grad}
    ctx.unforeseen = sorted(required - ctx.call.required)
    kept = output[1 + ctx.call.options.lse :]
    ctx.mark_non_differentiable(*kept)
    ctx.save_for_backward(*operands, output[0], *kept, *([] if seed is None else [seed]))


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    if ctx.unforeseen:
        raise Unavailable(
            f"{', '.join(ctx.unforeseen)}: this graph was traced without their gradients. Trace or export it again, "
            "from tensors that require a gradient."
        )
    call, saved = ctx.call, list(ctx.saved_tensors)
    operands, results = saved[: len(call.wanted)], saved[len(call.wanted) :]
    d_output, d_lse = upstream[0], upstream[1] if call.options.lse else None
    show(call)
    with torch.no_grad():
        found = (
            attention_backward(call.name, operands, ctx.numbers, results, d_output, d_lse) if any(call.wanted) else []
        )
    gradients = iter(final(found, (*operands, d_output, d_lse)))
    return None, [next(gradients) if each else None for each in call.wanted], None, None


attention.register_autograd(_differentiate, setup_context=_save)


@counts_flops(torch.ops.attnkit.attention)
@counts_flops(torch.ops.attnkit.attention_into)
def _flops(name: str, operands: list[Tensor], *rest: Any, backward: bool = False) -> int:
    call = CALLS[name]
    selection = Selection(block=max(Arrangement(*call.arrangement).block, 1))
    return count_flops(
        attrs.evolve(call.spec.request.signature, selection=selection),
        backward,
        dict(zip(call.names, operands, strict=False)),
    )


@counts_flops(torch.ops.attnkit.attention_backward)
def _backward_flops(*arguments: Any) -> int:
    return _flops(*arguments, backward=True)
