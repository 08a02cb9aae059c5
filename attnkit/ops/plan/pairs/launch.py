"""Runs a program on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import attrs
import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.totals import BINS
from attnkit.components.kernels.sweep.kernel import Passes
from attnkit.dsl.ir import TensorSpec
from attnkit.dsl.pairs import Program
from attnkit.ops.call.arrangement import Arrangement, check_values
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.describe import describe_call
from attnkit.ops.call.storage import materialised
from attnkit.ops.call.views import View, layout, like_queries, row_facts
from attnkit.ops.modes import choose_executor, running_on
from attnkit.ops.plan.backward import value_of_total
from attnkit.ops.plan.launches import Plan
from attnkit.ops.plan.pairs.loaded import Programs
from attnkit.ops.plan.selections import sorted_lists
from attnkit.runtime.executor import Executor
from attnkit.runtime.torch_private import profiled

Tensors = Mapping[str, Tensor]


@attrs.frozen(kw_only=True, eq=False)
class PairCall:
    """All of a call but its tensors. Its derivatives share it."""

    programs: Programs
    blueprint: Callable[[], Blueprint]
    """Asked only what inputs it takes."""
    arrangement: Arrangement
    """Its indices are only named here."""
    numbers: Mapping[str, Any]
    executor: Executor | None
    reproducible: bool
    recorded: MutableMapping[Hashable, Any] | None = None
    """For a call that must pass through the dispatcher: where what graphs name is kept alive."""

    def arranged(self, tensors: Tensors) -> Arrangement:
        return self.arrangement._replace(indices={name: tensors[name] for name in self.arrangement.indices})


def shape_of(program: Program, name: str, tensors: Tensors) -> tuple[int, ...]:
    """That of one of a program's outputs, or of what it keeps."""
    origin = program.graph.origins.get(name, name)
    if origin in tensors:
        return tuple(tensors[origin].shape)
    spec, (outer, heads, queries, _) = program.outputs.get(name), tensors["query"].shape
    of_keys, _, keys, _ = tensors["key"].shape
    if "kv_lens" in tensors:
        of_keys = tensors["kv_lens"].shape[0]
    if "block_table" in tensors:
        keys = keys * tensors["block_table"].shape[1]
    if origin == "weights":
        return outer, heads, queries, keys
    leading = (of_keys, heads, keys) if origin.startswith("key_statistic") else (outer, heads, queries)
    return (*leading, *(size or 0 for size in spec.shape[3:])) if spec else leading


def empty_result(program: Program, name: str, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    """Rows of a matrix lie as those of the tensor that it goes with, so that the caller's reshape is free."""
    shape, like = shape_of(program, name, tensors), tensors.get(program.graph.origins.get(name, name), tensors["query"])
    if name in program.outputs and program.outputs[name].unit_stride:
        return like.new_empty_strided(*like_queries(View(shape, like.stride()), shape[3]), dtype=dtype)
    return tensors["query"].new_empty(shape, dtype=dtype)


def written_by(program: Program, passes: Passes, tensors: Tensors, reproducible: bool) -> dict[str, Tensor]:
    """Meta tensors for its outputs and for what it keeps, as its kernels write them."""
    written, meta = {}, {name: each.to("meta") for name, each in tensors.items()}
    for name, dtype in [*((name, x.dtype) for name, x in program.outputs.items()), *passes.kept.items()]:
        like = written[name] = empty_result(program, name, meta, getattr(torch, dtype.name))
        if name in passes.summed:
            bins, wide = ((BINS,), "int64") if reproducible else ((), program.graph.dtype.name)
            written[name] = like.new_empty((*like.shape, *bins), dtype=getattr(torch, wide))
    return written


def broadcast_views(program: Program, tensors: Tensors, call: Call) -> dict[str, View]:
    """An input, and whatever goes with it, is broadcast as its component asks."""

    def view(name: str, tensor: Tensor) -> View:
        origin = program.graph.origins.get(name, name)
        if not origin.startswith("input_"):
            return View.of(tensor)
        return View.of(tensor.expand((*call.views[origin].shape, *tensor.shape[tensors[origin].ndim :])))

    return {name: view(name, tensor) for name, tensor in tensors.items()}


def _readable(tensor: Tensor, spec: TensorSpec | None) -> Tensor:
    """As kernels were promised that it is."""
    tensor = materialised(tensor)  # type: ignore[assignment]
    if spec is None or not spec.unit_stride:
        return tensor
    fits = tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    if fits and tensor.ndim == 4:
        boundary, narrow = row_facts(View.of(tensor), tensor.data_ptr(), tensor.itemsize)
        fits = narrow and boundary >= spec.alignment * tensor.itemsize
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def run(call: PairCall, program: Program, given: Tensors) -> list[Tensor]:
    """Its outputs, and then what it keeps."""
    device, specs = given["query"].device, program.graph.builder.kernel.tensors
    tensors = {name: _readable(tensor, specs.get(name)) for name, tensor in given.items()}
    if "selected" in tensors:
        tensors["selected"] = sorted_lists(tensors["selected"], call.arrangement.block > 0)
    with running_on(call.executor):
        executor = choose_executor(device)
    key = program, call.reproducible, executor, torch.get_num_threads(), *tensors, *map(layout, tensors.values())
    plans, key = call.programs.plans, (*key, *call.numbers)
    plan = plans.get(key) or plans.keep(key, _PairPlan(call, program, tensors, executor))
    if not program.order:
        check_values(call.arranged(given), tensors["query"], tensors["key"])
    with profiled("attnkit::pairs"):
        return plan.run(tensors, [*call.numbers.values()])


class _PairPlan:
    """All that one shape of call needs."""

    def __init__(self, call: PairCall, program: Program, tensors: Tensors, executor: Executor) -> None:
        q, self._program = tensors["query"], program
        for name, tensor in tensors.items():
            if tensor.device != q.device:
                raise InvalidInput(f"{name}: it is on {tensor.device}, but q is on {q.device}. Move it with .to().")
        named = {**tensors, **call.numbers}
        inputs = {name.removeprefix("input_"): value for name, value in named.items() if name.startswith("input_")}
        arguments = q, tensors["key"], tensors["value"], inputs, call.numbers.get("scale")
        described = describe_call(call.blueprint(), *arguments, CallOptions(), call.arranged(tensors))
        passes, runnable = call.programs.loaded(program, tuple(tensors), call.reproducible, executor)
        written = written_by(program, passes, tensors, call.reproducible)
        sparse = [name for name in written if program.graph.origins.get(name, name) == "weights"]
        self._results = [(View.of(x), x.dtype, name in (*passes.summed, *sparse)) for name, x in written.items()]
        """Each one's layout, its dtype while kernels write it, and whether it starts as zeros."""
        views = broadcast_views(program, {**tensors, **written}, described)
        self._dtypes = [getattr(torch, each.dtype.name) for each in program.outputs.values()]
        self._summed = [place for place, name in enumerate(program.outputs) if name in passes.summed]
        self._plan = Plan(runnable, views, described.scalars, q.device, [*call.numbers])

    def run(self, tensors: Tensors, numbers: list[Any]) -> list[Tensor]:
        q = tensors["query"]
        results = [q.new_empty_strided(*view, dtype=dtype) for view, dtype, _ in self._results]
        for result, (*_, zeroed) in zip(results, self._results, strict=True):
            if zeroed or not q.shape[1]:
                result.zero_()
        if q.shape[1]:  # kernels take each head of k to have at least one of q
            self._plan.run([*tensors.values(), *results], numbers)
        for place in self._summed:
            name, total = [*self._program.outputs][place], value_of_total(results[place])
            results[place] = empty_result(self._program, name, tensors, self._dtypes[place]).copy_(total)
        return results
