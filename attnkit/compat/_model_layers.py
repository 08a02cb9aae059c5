"""Reads from a Transformers layer's code how it attends, and adapts those that go around the attention interface."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import hooks_of, inputs_of
from attnkit.compat._patch import Router
from attnkit.ops.attention import Attention


class Registered(NamedTuple):
    """What a name stands for."""

    variant: Blueprint | None
    """None if its blueprint computes nothing but a model's own attention."""
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, blueprint: Blueprint) -> Registered:
        settings = (blueprint.state, blueprint.scale, blueprint.dropout or None, *hooks_of(blueprint))
        return cls(blueprint if any(each is not None for each in settings) else None, tuple(inputs_of(blueprint)))


REGISTERED: dict[str, Registered] = {}
BOOLEAN_MASKS: set[type] = set()
"""The configs of models whose attention negates its mask, and so works with SDPA's mask but not with eager's."""


def _members(layer: type) -> Iterator[Any]:
    """A class's members, and the globals that its functions name, and so on."""
    bases = (base for base in layer.__mro__ if base not in PreTrainedModel.__mro__)
    pending, seen = [member for base in bases for member in vars(base).values()], set()
    while pending:
        yield (member := pending.pop())
        if isinstance(member, staticmethod | classmethod):
            pending.append(member.__func__)
        elif inspect.isfunction(member) and member not in seen:
            seen.add(member)
            pending += [getattr(member, "__wrapped__", None), *map(member.__globals__.get, _names(member.__code__))]


def _names(code: Any) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _strings(function: Any) -> set[str]:
    """Those in its code, the names of the keywords that it passes among them."""
    groups = (each if isinstance(each, tuple) else (each,) for each in inspect.unwrap(function).__code__.co_consts)
    return {each for group in groups for each in group if isinstance(each, str)}


def _functions(layer: type) -> list[Any]:
    return [*filter(inspect.isfunction, _members(layer))]


@functools.cache
def dispatches(layer: type) -> bool:
    """Whether a class looks attention up in an `AttentionInterface`."""
    named = {name for each in _functions(layer) for name in _names(each.__code__)}
    return bool(named & {"ALL_ATTENTION_FUNCTIONS", "get_interface"}) or any(
        isinstance(each, AttentionInterface) for each in _members(layer)
    )


@functools.cache
def calls_sdpa(layer: type) -> bool:
    """Whether a class calls PyTorch's function by itself."""
    named = (name for each in _functions(layer) for name in _names(each.__code__))
    return "scaled_dot_product_attention" in named and not dispatches(layer)


@functools.cache
def _keywords(layer: type) -> set[str]:
    found = set()
    for each in _functions(layer):
        if each.__name__.endswith("eager_attention_forward"):
            found |= {*inspect.signature(each).parameters, *_strings(each)}
        elif "." in each.__qualname__:
            found |= _strings(each)
    return found


@torch.compiler.assume_constant_result
def is_for_attention(layer: type, keyword: str) -> bool:
    """Whether a layer or its eager attention names a keyword. Models hand every other down to every layer as well."""
    return keyword in _keywords(layer) or not dispatches(layer)


@functools.cache
def _models_beside(layer: type) -> list[type[PreTrainedModel]]:
    found = (each for each in vars(sys.modules.get(layer.__module__, sys)).values() if isinstance(each, type))
    return [each for each in found if issubclass(each, PreTrainedModel) and each.__module__ == layer.__module__]


@torch.compiler.assume_constant_result
def knows_its_causality(layer: type) -> bool:
    """Eager attention never reads `is_causal`, so in a model that has no other attention it may well be wrong."""
    models = _models_beside(layer)
    return not models or any(each._supports_sdpa or each._supports_flash_attn for each in models)


@torch.compiler.assume_constant_result
def is_model_layer(layer: type) -> bool:
    """Whether it is a layer of a model, and not a module that someone hands to the attention function directly."""
    return dispatches(layer)


@torch.compiler.assume_constant_result
def weighs_before_sinks(layer: type) -> bool:
    """Whether its eager attention applies sinks to the output alone, from the LSE, so that its weights sum to one."""
    eager = (each for each in _functions(layer) if each.__name__.endswith("eager_attention_forward"))
    return any("logsumexp" in each.__code__.co_names for each in eager)


def offer_classes(model: type, name: str) -> None:
    """Some models pick their layer's class from a dict by implementation. A registered name gets SDPA's, or eager's."""
    for base in model.__mro__:
        for key, table in vars(sys.modules.get(base.__module__, sys)).items():
            if key.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(name, table.get("sdpa", table["eager"]))


def adapt(layer: torch.nn.Module, config: PreTrainedConfig) -> None:
    """Route a layer that needs it, for as long as its config has a registered name."""
    kind: Any = type(layer)
    if _negates(kind):
        BOOLEAN_MASKS.add(type(config))
    adapters = (calls_sdpa, _routed), (_expects_a_kernel, _as_if_eager), (_keeps_output_attentions, _with_weights)
    if "forward" not in vars(layer) and (adapter := next((each for test, each in adapters if test(kind)), None)):
        layer.forward = functools.partial(adapter, layer, config)


@functools.cache
def _negates(layer: type) -> bool:
    return dispatches(layer) and any("logical_not" in each.__code__.co_names for each in _functions(layer))


def _routed(layer: Any, config: PreTrainedConfig, /, *args: Any, **kwargs: Any) -> Any:
    known = REGISTERED.get(config._attn_implementation)
    if known is None:
        return type(layer).forward(layer, *args, **kwargs)
    inputs = {name: getattr(layer, name) for name in known.inputs if hasattr(layer, name)}
    router = (_Weighing if _wants_weights(type(layer), args, kwargs) else Router)(known.variant, inputs)
    with router:
        result = type(layer).forward(layer, *args, **kwargs)
    if known.variant is not None and not router.used:
        raise Unavailable(
            f"attn_implementation: this {type(layer).__name__} did not call scaled_dot_product_attention, and so "
            f"ignored the blueprint of {config._attn_implementation!r}. Switch it to its fused attention."
        )
    if isinstance(router, _Weighing) and isinstance(result, tuple) and result[-1] is None:
        return *result[:-1], router.weights
    return result


class _Weighing(Router):
    """It keeps the weights of its last call."""

    weights: torch.Tensor | None = None

    def _attention(self, *options: Any) -> Any:
        return types.SimpleNamespace(forward=functools.partial(self._forward, super()._attention(*options)))

    def _forward(self, attend: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **call: Any) -> Any:
        self.weights = attend.weights(q, k, **call).to(q.dtype)
        return attend.forward(q, k, v, **call)


@torch.compiler.assume_constant_result
def _place_of_output_attentions(layer: Any) -> int:
    """Among the arguments that follow `self`, or -1."""
    return _parameters(layer).index("output_attentions") - 1 if "output_attentions" in _parameters(layer) else -1


@functools.cache
def _parameters(layer: Any) -> list[str]:
    return [*inspect.signature(layer.forward).parameters] if inspect.isfunction(layer.forward) else []


def _wants_weights(layer: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    place = _place_of_output_attentions(layer)
    return place >= 0 and bool(args[place] if place < len(args) else kwargs.get("output_attentions"))


@functools.cache
def _keeps_output_attentions(layer: Any) -> bool:
    """Whether it takes that keyword for itself, and hands only the others to the attention interface."""
    if not {"output_attentions", "kwargs"} <= {*_parameters(layer)}:
        return False
    named = {*_names(inspect.unwrap(layer.forward).__code__)}
    return "ALL_ATTENTION_FUNCTIONS" in named and "output_attentions" not in _strings(layer.forward)


def _with_weights(layer: Any, config: PreTrainedConfig, /, *args: Any, **kwargs: Any) -> Any:
    if _wants_weights(type(layer), args, kwargs) and config._attn_implementation in REGISTERED:
        kwargs["attnkit_weights"] = True
    return type(layer).forward(layer, *args, **kwargs)


@functools.cache
def _expects_a_kernel(layer: Any) -> bool:
    """Whether it takes any name but these two for its own sparse kernel, and then drops its mask, padding and all."""
    return inspect.isfunction(layer.forward) and {"eager", "sdpa"} <= _strings(layer.forward) and not dispatches(layer)


def _as_if_eager(layer: Any, config: PreTrainedConfig, /, *args: Any, **kwargs: Any) -> Any:
    if config._attn_implementation in REGISTERED:
        layer = copy.copy(layer)
        layer.config = copy.copy(config)
        layer.config._attn_implementation_internal = "eager"
    return type(layer).forward(layer, *args, **kwargs)
