"""Sees that a Transformers model which is given a registered name calls it, and tells the user if it would not."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation import continuous_batching

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.compat._model_layers import REGISTERED, Registered, adapt, calls_sdpa, dispatches, offer_classes


class _Part(NamedTuple):
    """The modules of a model that share a config."""

    config: PreTrainedConfig
    name: str | None
    """The implementation that was asked of them."""
    modules: list[torch.nn.Module]

    @property
    def obeys(self) -> bool:
        layers: set[type] = set(map(type, self.modules))
        return self.config._attn_implementation == self.name and any(dispatches(x) or calls_sdpa(x) for x in layers)

    @property
    def attends(self) -> bool:
        names = (type(each).__name__ for each in self.modules)
        return any("Attention" in name or "Attn" in name for name in names)


def guard(name: str, blueprint: Blueprint) -> None:
    """Check each model that is given this name from now on. Transformers has no hook for it, so methods are wrapped."""
    if not REGISTERED:
        _wrap_models()
        _admit_to_continuous_batching()
    REGISTERED[name] = Registered.of(blueprint)


def _wrap_models() -> None:
    start, finish, switch = PreTrainedModel.__init__, PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation

    @functools.wraps(start)
    def init(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        for name in REGISTERED:
            offer_classes(type(self), name)

    @functools.wraps(finish)
    def post_init(self: PreTrainedModel) -> None:
        finish(self)
        if not _is_submodel(self):
            _check(self, _parts(self, None))

    @functools.wraps(switch)
    def set_attn_implementation(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        parts = _parts(self, dict(_requests(self.config, attn_implementation)))
        before = [(part.config, part.config._attn_implementation) for part in parts]
        switch(self, attn_implementation, *args, **kwargs)
        try:
            _check(self, parts)
        except Unavailable:
            for config, name in before:
                config._attn_implementation_internal = name
            raise

    PreTrainedModel.__init__ = init  # type: ignore[method-assign]
    PreTrainedModel.post_init = post_init  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = set_attn_implementation  # type: ignore[method-assign]


def _admit_to_continuous_batching() -> None:
    """The manager knows only Transformers' own names. It gives any other packed sequences and no mask, as flash's."""
    manager: Any = continuous_batching.ContinuousBatchingManager
    if (switch := getattr(manager, "switch_to_cb_friendly_attn", None)) is None:  # older versions rename the model's
        return

    @functools.wraps(switch)
    def admit(self: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if (name := model.config._attn_implementation) not in REGISTERED:
            switch(self, model, *args, **kwargs)
        elif not model._supports_flash_attn:
            raise Unavailable(
                f"attn_implementation: continuous batching gives {name!r} no mask, and {type(model).__name__} does not "
                "declare that it runs without one. Use generate."
            )

    manager.switch_to_cb_friendly_attn = admit


def _is_submodel(model: PreTrainedModel) -> bool:
    """Whether another model's constructor is building this one. A tower with no attention is no fault of the whole."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False


def _requests(config: PreTrainedConfig, request: Any) -> Iterator[tuple[int, str | None]]:
    """What an `attn_implementation` asks of a config and of each sub-config, by their ids."""
    keyed = isinstance(request, dict)
    yield id(config), request.get("") if keyed else request
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            yield from _requests(inner, request.get(key) if keyed else request)


def _parts(model: PreTrainedModel, requests: Mapping[int, str | None] | None) -> list[_Part]:
    """With no `requests`, each part is asked for what its config says."""
    parts: dict[int, _Part] = {}

    def visit(module: torch.nn.Module, config: PreTrainedConfig, name: str | None) -> None:
        if isinstance(own := getattr(module, "config", None), PreTrainedConfig):
            config, name = own, own._attn_implementation if requests is None else requests.get(id(own), name)
        parts.setdefault(id(config), _Part(config, name, [])).modules.append(module)
        for child in module.children():
            visit(child, config, name)

    visit(model, model.config, None)
    return list(parts.values())


def _check(model: PreTrainedModel, parts: list[_Part]) -> None:
    for name, known in REGISTERED.items():
        asked, varies = [part for part in parts if part.name == name], known.variant is not None
        if asked and not any(part.obeys for part in asked):
            message = (
                f"attn_implementation: {type(model).__name__} would never call {name!r}, because no layer that was "
                'given the name takes it from the AttentionInterface. Use "eager", or another model.'
            )
            if varies:
                raise Unavailable(message)
            warnings.warn(f"{message} It keeps its own attention.", stacklevel=3)
        for part in asked:
            for layer in part.modules:
                adapt(layer, part.config)
            if varies and part.attends and not part.obeys:
                raise Unavailable(
                    f"attn_implementation: the {type(part.modules[0]).__name__} in {type(model).__name__} has "
                    f"attention of its own, and would ignore the blueprint of {name!r}. Give the name to the other "
                    f"parts alone, in a dict by sub-config: {', '.join(model.config.sub_configs)}."
                )
