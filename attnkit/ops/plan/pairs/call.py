"""From a call's arguments to its programs, and from their outputs to its results."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.backward import refuse_inference_tensors
from attnkit.components.kernels.sweep.trace import Asked, Further, statistic_name
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.cpu_fit import fitted_to
from attnkit.ops.call.describe import scale_kind, selection_of
from attnkit.ops.call.inputs import input_kinds
from attnkit.ops.call.tensors import autocast, check_tensors
from attnkit.ops.modes import override
from attnkit.ops.plan.forward import draw_seed
from attnkit.ops.plan.hook_trace import Setting, setting_of
from attnkit.ops.plan.pairs.function import Shortcut, evaluate
from attnkit.ops.plan.pairs.launch import PairCall
from attnkit.ops.plan.pairs.loaded import Programs
from attnkit.ops.sequences import wide_indices


class Operands(NamedTuple):
    """A call's arguments, with four dimensions in each tensor."""

    queries: Sequence[Tensor]
    keys: Sequence[Tensor]
    """One of each for each product."""
    value: Tensor
    inputs: Mapping[str, Any]
    scale: Any
    arrangement: Arrangement

    def checked(self) -> Operands:
        """The same, under autocast."""
        queries, keys, value = [*map(_lowered, self.queries)], [*map(_lowered, self.keys)], _lowered(self.value)
        check_tensors(queries[0], keys[0], value, self.arrangement)
        self = self._replace(queries=queries, keys=keys, value=value)
        for number, pair in enumerate(zip(self.queries[1:], self.keys[1:], strict=True), 1):
            for name, own, first in zip("qk", pair, (self.queries[0], self.keys[0]), strict=True):
                alike = isinstance(own, Tensor) and own.ndim == 4 and own.dtype == self.queries[0].dtype
                alike = alike and own.shape[::2] == first.shape[::2] and own.shape[3] == pair[0].shape[3] > 0
                if not alike or not own.shape[1] or queries[0].shape[1] % own.shape[1]:
                    got = f"{own.dtype} of shape {list(own.shape)}" if isinstance(own, Tensor) else type(own).__name__
                    raise InvalidInput(
                        f"{name}[{number}]: expected q[0]'s dtype, {name}[0]'s batch and length, heads that divide "
                        f"q[0]'s, and one head size for q[{number}] and k[{number}]; got {got} as kernels see it."
                    )
        arrangement = self.arrangement
        unserved = {"num_splits": (arrangement.num_splits or 1) > 1}
        unserved |= {name: getattr(arrangement, name) is not None for name in ("out", "out_scale", "workspace")}
        for name in (name for name, given in unserved.items() if given):
            raise Unavailable(
                f"{name}: row programs, statistics, several products, transforms and further derivatives do not take "
                "it. Leave it out."
            )
        return self

    def kind(self) -> Hashable:
        """All that `setting` depends on, of tensors that are not symbolic."""
        q, k, arrangement = self.queries[0], self.keys[0], self.arrangement
        rows = [(x.dtype, x.shape[3], x.shape[1] == q.shape[1]) for x in (*self.queries, *self.keys, self.value)]
        indices = [(name, each.dtype) for name, each in arrangement.indices.items()]
        page, scale = arrangement.keys == "paged" and k.shape[2], self.scale is None or scale_kind(self.scale)
        selection = selection_of(q, self.keys, arrangement)
        inputs = input_kinds(self.inputs)
        return q.device, override.get(), *rows, *inputs, *indices, *arrangement[:2], page, scale, selection

    def setting(self, blueprint: Blueprint, training: bool, asked: Asked) -> Setting:
        """That of any call like this one, whatever its lengths. Tensors that are not aligned are copied to be."""
        q, k, arrangement = self.queries[0], self.keys[0], self.arrangement
        further = tuple(
            Further(int(a.shape[3]), (bool(a.shape[1] != q.shape[1]), bool(b.shape[1] != q.shape[1])))
            for a, b in zip(self.queries[1:], self.keys[1:], strict=True)
        )
        own_scales = bool(further) and self.scale is None and blueprint.scale is None
        asked = attrs.evolve(asked, grouped=bool(k.shape[1] != q.shape[1]), further=further, own_scales=own_scales)
        setting = setting_of(blueprint, (q, k, self.value), self.inputs, self.scale, training and asked.output)
        signature = attrs.evolve(
            setting.signature.for_any_strides,
            aligned=setting.signature.aligned and not any(each.head_dim * q.itemsize % 16 for each in further),
            grain=0,
            queries=arrangement.queries,
            keys=arrangement.keys,
            page_size=max(int(k.shape[2]), 1) if arrangement.keys == "paged" else 0,
            chosen_rows="rows" in arrangement.indices,
            wide_indices=wide_indices(arrangement.indices),
            shared_values=False,
            read_ahead=(),
        )
        if "selected" in arrangement.indices:
            selection = selection_of(q, self.keys, arrangement)
            signature = attrs.evolve(signature, selected=True, selection=selection, few_queries=True)
            signature = fitted_to(setting.target, 1, Call(signature, {}, {}, CallOptions()), even=False).signature
        return setting._replace(signature=signature, asked=asked)

    def named(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the numbers, by their names in kernels."""
        named = {"query": self.queries[0], "key": self.keys[0], "value": self.value}
        for number, pair in enumerate(zip(self.queries[1:], self.keys[1:], strict=True), 1):
            named[f"query{number}"], named[f"key{number}"] = pair
        named |= {f"input_{name}": self.inputs[name] for name in sorted(self.inputs)}
        named |= {**self.arrangement.indices, **({} if self.scale is None else {"scale": self.scale})}
        tensors = {name: each for name, each in named.items() if isinstance(each, Tensor)}
        return tensors, {name: each for name, each in named.items() if name not in tensors}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Operands:
        """The same call of one product, on other tensors of those names."""
        inputs = {name: tensors.get(f"input_{name}", each) for name, each in self.inputs.items()}
        arrangement = self.arrangement._replace(indices={name: tensors[name] for name in self.arrangement.indices})
        return Operands([tensors["query"]], [tensors["key"]], tensors["value"], inputs, self.scale, arrangement)


def _lowered(tensor: Any) -> Any:
    return autocast(tensor) if isinstance(tensor, Tensor) else tensor


def pair_call(
    programs: Programs,
    blueprint: Callable[[], Blueprint],
    operands: Operands,
    reproducible: bool,
    recorded: MutableMapping[Hashable, Any] | None = None,
) -> PairCall:
    names: Any = dict.fromkeys(operands.arrangement.indices)
    return PairCall(
        programs=programs,
        blueprint=blueprint,
        arrangement=operands.arrangement._replace(indices=names, block=int(operands.arrangement.block)),
        numbers=operands.named()[1],
        executor=override.get(),
        reproducible=reproducible,
        recorded=recorded,
    )


def results_of(call: PairCall, tensors: dict[str, Tensor], shortcut: Shortcut | None = None) -> dict[str, Any]:
    """What was asked for, by the names "output", "lse", "statistics" and "weights". Packed tokens are not yet first."""
    traced, signature = call.programs.traced, call.programs.traced.request.signature
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values()):
        refuse_inference_tensors(signature)
    if signature.dropout and "seed" not in tensors:
        tensors = {**tensors, "seed": draw_seed(tensors["query"].device)}
    found: dict[str, Any] = evaluate(call, traced.program, tensors, shortcut)
    if traced.writer is not None:
        found |= evaluate(call, traced.writer, {**tensors, "attended": found["attended"]})
    if traced.asked.statistics:
        listed = enumerate(call.blueprint().statistics)
        found["statistics"] = {each.name: found[statistic_name(number, each)] for number, each in listed}
    return found
