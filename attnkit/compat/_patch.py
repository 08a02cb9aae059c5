"""Routes a model's calls of `scaled_dot_product_attention` through attnkit."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attnkit._errors import InvalidConfig, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.compat import sdpa
from attnkit.compat._options import attention_for
from attnkit.ops.attention import Attention
from attnkit.runtime.torch_private import HigherOrderOperator, in_custom_function

_IN_GRAPHS: dict[str, tuple[Blueprint | None, int]] = {}
"""The blueprints that compiled graphs apply, by name, and how many calls Dynamo has traced with each."""


@contextlib.contextmanager
def patch(blueprint: Blueprint | None = None, *, inputs: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Within the block, this thread's calls of PyTorch's `scaled_dot_product_attention` apply a variant in attnkit.

    Each call keeps its own mask, scale and dropout. `inputs` are the blueprint's run-time inputs.
    It raises at the end if the block made no such call.
    """
    router = Router(blueprint, dict(inputs or {}))
    with router:
        yield
    if not router.used:
        raise Unavailable(
            "patch: the block never called scaled_dot_product_attention, so nothing was replaced. Switch the model to "
            "it: fused_attn in timm, need_weights=False in nn.MultiheadAttention, the default processors in diffusers."
        )


class Router(TorchFunctionMode):
    """The mode behind `patch`. It is `used` once it has routed a call."""

    def __init__(self, blueprint: Blueprint | None, inputs: dict[str, Any], name: str | None = None) -> None:
        super().__init__()
        if blueprint is not None and (not isinstance(blueprint, Blueprint) or blueprint.dropout):
            raise InvalidConfig(
                "patch: expected a Blueprint with no dropout, since each call has its own. "
                "For a file, use Blueprint.load."
            )
        self.blueprint, self.inputs, self.used = blueprint, inputs, False
        self._name = name or _name_of(blueprint)
        self._built: dict[Any, Attention] = {}
        self._may_train = torch.compiler.is_dynamo_compiling() or (torch.is_grad_enabled() and not in_custom_function())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is _SDPA or function is _OPERATOR or function is _OVERLOAD:
            self.used = True
            return sdpa.attend_with(self._attention, self.inputs, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            if isinstance(function, HigherOrderOperator):
                return self._with_subgraphs(function, args, kwargs)
            if function is torch.Tensor.unflatten:  # Dynamo cannot follow the method under a mode
                function = torch.unflatten
        for outer, opened in _OPENED:
            if function is outer:
                with self:
                    return opened(*args, **kwargs)
        return function(*args, **kwargs)

    def _with_subgraphs(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo traces a checkpoint or a branch with this mode off, and lets it change nothing outside itself."""
        from attnkit.ops.compiled.dynamo import at_compile_time, under_mode

        def routed(body: Any) -> Callable[..., Any]:
            return lambda *args, **kwargs: under_mode(
                Router(self.blueprint, self.inputs, self._name), body, args, kwargs
            )

        before = at_compile_time(_traced_calls, self.blueprint)
        result = operator(*[routed(each) if callable(each) else each for each in args], **kwargs)
        if at_compile_time(_traced_calls, self.blueprint) != before:
            self.used = True
        return result

    def _attention(self, *options: Any) -> Attention:
        if torch.compiler.is_dynamo_compiling():
            from attnkit.ops.compiled.dynamo import at_compile_time

            at_compile_time(_note_call, self.blueprint)
            return attention_for(_build_named, self._name, *options)
        if self.blueprint is None:
            return sdpa.plain_attention(*options)
        if self._may_train and in_custom_function():
            raise Unavailable(
                "patch: this call is inside a torch.autograd.Function, whose backward pass would not apply the "
                "variant. Checkpoint with use_reentrant=False, or enter the patch within that function."
            )
        if options not in self._built:
            self._built[options] = sdpa.build(*options, variant=self.blueprint)
        return self._built[options]


def _name_of(blueprint: Blueprint | None) -> str:
    return "plain" if blueprint is None else str(id(blueprint))


def _note_call(blueprint: Blueprint | None) -> None:
    _IN_GRAPHS[_name_of(blueprint)] = blueprint, _traced_calls(blueprint) + 1


def _traced_calls(blueprint: Blueprint | None) -> int:
    return _IN_GRAPHS.get(_name_of(blueprint), (None, 0))[1]


def _build_named(name: str, *options: Any) -> Attention:
    return sdpa.build(*options, variant=_IN_GRAPHS[name][0])


def _opened(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that does not hand itself to modes, so that they see its own calls."""
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    scope |= dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda tensors: False)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_SDPA, _OPERATOR = functional.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention
_OVERLOAD = _OPERATOR.default
# A mode is off while it handles a function. These attend within, the last three when they recompute a checkpoint.
_OUTER = functional.multi_head_attention_forward, torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
_OPENED = tuple((each, _opened(each)) for each in _OUTER)
