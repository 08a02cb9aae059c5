"""Calls that are more than the usual kernels compute: row programs, statistics, several products, transforms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import has_lse, row_program_of
from attnkit.components import Softmax
from attnkit.components.kernels.sweep.logits import Logits
from attnkit.components.kernels.sweep.mixtures import Mixer
from attnkit.components.kernels.sweep.trace import Asked
from attnkit.components.state.tallying import Tallying
from attnkit.dsl.pairs import Program
from attnkit.ops.call.arrangement import Arrangement, arrange, repacked
from attnkit.ops.call.inputs import as_inputs
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan.autograd import is_reproducible, is_wrapped
from attnkit.ops.plan.hook_trace import identify
from attnkit.ops.plan.pairs.call import Operands, pair_call, results_of
from attnkit.ops.plan.pairs.function import Shortcut
from attnkit.ops.plan.pairs.launch import Tensors
from attnkit.ops.plan.pairs.loaded import Programs, programs_of
from attnkit.runtime.torch_private import without_dispatch_modes

Usual = Callable[[Hooks, Operands, bool], Sequence[Any]]
"""Runs the usual kernels on one product, and gives the output and, if it is asked for, the LSE."""


class Wishes(NamedTuple):
    """What a call is to return, in this order."""

    output: bool = True
    lse: bool = False
    statistics: bool = False
    weights: bool = False


class Graphs(NamedTuple):
    """How a call that passes through the dispatcher differs."""

    state: Any
    """The `HookState` that graphs know the hooks by."""
    captured: Sequence[Tensor]
    """What stands for the tensors that the hooks can reach."""


def operands_of(q: Any, k: Any, v: Any, inputs: Any, scale: Any, options: Sequence[Any]) -> Operands:
    """`options` are the further arguments of `arrange`. Without `v`, the first keys stand for it."""
    queries, keys = ([*x] if isinstance(x, (tuple, list)) else [x] for x in (q, k))  # Dynamo 2.9 has no |
    if not len(queries) == len(keys) > 0:
        raise InvalidInput(f"q, k: expected as many of each, one for each product; got {len(queries)} and {len(keys)}.")
    arranged = [arrange((a, b, keys[0] if v is None else v), *options) for a, b in zip(queries, keys, strict=True)]
    queries, keys = [each[0] for each in arranged], [each[1] for each in arranged]
    return Operands(queries, keys, arranged[0][2], dict(as_inputs(inputs)), scale, arranged[0][3])


def call_by_pairs(
    hooks: Hooks, training: bool, operands: Operands, wishes: Wishes, usual: Usual, graphs: Graphs | None = None
) -> dict[str, Any]:
    """The results, by the names of `Wishes`, with four dimensions. The usual kernels find whatever they can."""
    if wishes.statistics and not hooks.blueprint.statistics:
        raise InvalidInput("return_statistics: this attention has none. Give it `statistics={...}`.")
    call = _Call(hooks, training, operands, graphs)
    quick = call.usual_hooks() if wishes.output else None
    if quick is None or is_wrapped([*call.tensors.values(), *call.captured]):
        operands = operands.checked()
        if len(operands.queries) > 1 and wishes == Wishes() and (output := call.mixed(operands, usual)) is not None:
            return {"output": output}
        return call.evaluate(wishes, *call.shortcut(quick, wishes, usual))
    if not wishes.statistics:
        return dict(zip(("output", "lse"), usual(quick, operands, wishes.lse), strict=False))
    with_lse, wished = has_lse(quick.blueprint), Wishes(output=False, statistics=True)
    traced = call.programs(wished, with_lse)[0].traced
    tallied = with_lse and traced.tallies and traced.is_softmax
    output, *rest = usual(_derived(quick, _tallying) if tallied else quick, operands, with_lse or wishes.lse)
    if not with_lse:
        return {"output": output} | call.evaluate(wished, False, None)
    lse, *tallies = rest[0].tensor_split(1 + tallied * len(traced.program.outputs))
    known = dict(zip(traced.program.outputs, (each.detach() for each in tallies), strict=False))
    call.tensors["known_lse"] = lse.detach()
    return {"output": output, "lse": lse} | call.evaluate(wished, True, Shortcut(lambda _: known) if known else None)


class _Call:
    def __init__(self, hooks: Hooks, training: bool, operands: Operands, graphs: Graphs | None) -> None:
        self._hooks, self._training, self._graphs, self._seen = hooks, training, graphs, hooks.snapshot()
        self._operands = operands._replace(arrangement=_without_extras(operands.arrangement)).checked()
        self.tensors, self.captured = self._operands.named()[0], graphs.captured if graphs else self._seen.tensors
        self._kind = None if graphs else (training, self._operands.kind())
        self._found: dict[tuple[Wishes, bool], tuple[Programs, Sequence[Tensor]]] = {}

    def programs(self, wishes: Wishes, hinted: bool) -> tuple[Programs, Sequence[Tensor]]:
        """Those for these results, and the tensors that their hooks capture."""
        if (wishes, hinted) in self._found:
            return self._found[wishes, hinted]
        hooks, graphs, key = self._hooks, self._graphs, (wishes, hinted, self._kind)
        if graphs or (setting := hooks.derived.get(key)) is None:
            setting = self._operands.setting(hooks.blueprint, self._training, Asked(**wishes._asdict(), hinted=hinted))
            hooks.derived.keep(key, setting)
        with without_dispatch_modes():
            if graphs:
                known = graphs.state.narrow_to(hooks, setting, len(graphs.captured))
            else:
                known = identify(hooks.blueprint, self._seen, setting)
            found = programs_of(hooks.blueprint, known, setting), graphs.captured if graphs else known.tensors
        return self._found.setdefault((wishes, hinted), found)

    def usual_hooks(self) -> Hooks | None:
        """The same attention as the usual kernels take it, if they can."""
        if len(self._operands.queries) > 1:
            return None
        if self._hooks.row_program is None:
            return self._hooks
        is_softmax = self.programs(Wishes(output=False), False)[0].traced.is_softmax
        return as_softmax(self._hooks) if is_softmax else None

    def mixed(self, operands: Operands, usual: Usual) -> Tensor | None:
        """The output of a sum of softmaxes, each by the usual kernels. The last adds the others as it writes."""
        if self._hooks.row_program is None or is_wrapped([*self.tensors.values(), *self.captured]):
            return None
        pairs = [(operands.queries[n], operands.keys[n]) for n in self.programs(Wishes(), False)[0].traced.mixes]
        heads = operands.queries[0].shape[1], operands.value.shape[1]
        if not pairs or any((q.shape[1], k.shape[1]) != heads for q, k in pairs):
            return None
        outputs: dict[str, Tensor] = {}
        for number, (q, k) in enumerate(pairs):
            earlier = outputs if number == len(pairs) - 1 else None
            names = None if earlier is None else tuple(earlier)
            part = _Part(len(operands.queries), number, names, operands.arrangement.queries == "packed")
            own = operands._replace(queries=[q], keys=[k], inputs={**operands.inputs, **(earlier or {})})
            outputs[f"output_of_softmax_{number}"] = output = usual(_derived(self._hooks, part), own, False)[0]
        return output

    def shortcut(self, quick: Hooks | None, wishes: Wishes, usual: Usual) -> tuple[bool, Shortcut | None]:
        """The usual kernels, beneath a transform; and whether they leave an LSE. They would find captured tensors
        still wrapped, and draw their own seed."""
        blueprint, seen = self._hooks.blueprint, self._seen
        if quick is None or seen.tensors or seen.opaque or wishes.statistics or self._graphs:
            return False, None
        if blueprint.writer is not None or (self._training and blueprint.dropout):
            return False, None
        with_lse = has_lse(quick.blueprint)
        return with_lse, _Usually(quick, self._operands, usual, with_lse).shortcut()

    def evaluate(self, wishes: Wishes, hinted: bool, shortcut: Shortcut | None) -> dict[str, Any]:
        (programs, captured), blueprint = self.programs(wishes, hinted), self._hooks.blueprint
        state = self._graphs.state if self._graphs else None
        holder = (lambda: blueprint) if state is None else lambda: state.holder().blueprint
        call = pair_call(programs, holder, self._operands, is_reproducible(blueprint), state and state.recorded)
        return results_of(call, self.tensors | programs.captures.tensors(captured), shortcut)


def _without_extras(arrangement: Arrangement) -> Arrangement:
    """Without what only the usual kernels take."""
    return Arrangement(*arrangement[:2], block=arrangement.block, indices=arrangement.indices, check=arrangement.check)


def _derived(hooks: Hooks, change: Callable[[Blueprint], Blueprint]) -> Hooks:
    return hooks.derived.get(change) or hooks.derived.keep(change, Hooks(change(hooks.blueprint)))


def as_softmax(hooks: Hooks) -> Hooks:
    """The same attention with no row program, if that is known to be a softmax."""
    return _derived(hooks, _as_softmax)


def _as_softmax(blueprint: Blueprint) -> Blueprint:
    return attrs.evolve(blueprint, score=(*blueprint.score, Logits(row_program_of(blueprint))), state=None)


@attrs.frozen
class _Part:
    """Makes the blueprint of one softmax of a sum. The last has the names of the `earlier` ones' outputs."""

    products: int
    number: int
    earlier: tuple[str, ...] | None
    packed: bool

    def __call__(self, blueprint: Blueprint) -> Blueprint:
        program = row_program_of(blueprint)
        writer = None if self.earlier is None else Mixer(program, self.products, self.earlier, self.packed)
        return attrs.evolve(blueprint, score=Logits(program, self.products, self.number), state=None, writer=writer)


def _tallying(blueprint: Blueprint) -> Blueprint:
    return attrs.evolve(blueprint, state=Tallying(blueprint.state or Softmax(), blueprint.statistics))


class _Usually:
    """The usual kernels, on the plain tensors that lie beneath a transform's."""

    def __init__(self, hooks: Hooks, operands: Operands, usual: Usual, has_lse: bool) -> None:
        self._hooks, self._key, self._usual, self._has_lse = hooks, hooks.snapshot().key, usual, has_lse
        inputs = {name: None if isinstance(each, Tensor) else each for name, each in operands.inputs.items()}
        self._operands = operands._replace(queries=(), keys=(), value=torch.empty(0), inputs=inputs)
        """Without the tensors, which only autograd may keep."""

    def shortcut(self) -> Shortcut:
        return Shortcut(self._forward, ("known_lse",) * self._has_lse, self._back)

    def _forward(self, tensors: Tensors) -> dict[str, Tensor]:
        output, *rest = self._usual(self._hooks, self._operands.with_tensors(tensors), self._has_lse)
        return {"output": output} | ({"lse": rest[0], "known_lse": rest[0].detach().clone()} if self._has_lse else {})

    def _back(self, pullback: Program, given: frozenset[str]) -> Shortcut | None:
        def run(tensors: Tensors) -> dict[str, Tensor]:
            names = [name.removeprefix("d0_") for name in pullback.outputs]
            leaves = {name: each.detach().requires_grad_(name in names) for name, each in tensors.items()}
            with torch.enable_grad():
                results = self._forward(leaves)
            outputs, upstream = [results[name] for name in given], [tensors[f"d0_{name}"] for name in given]
            found = torch.autograd.grad(outputs, [leaves[name] for name in names], upstream, materialize_grads=True)
            return dict(zip(pullback.outputs, found, strict=True))

        return Shortcut(run) if self._hooks.snapshot().key == self._key else None


def in_order(found: Mapping[str, Any], wishes: Wishes, arrangement: Arrangement, statistics: Sequence[Any]) -> Any:
    """A call's results as it returns them: packed tokens first, and one alone not in a tuple."""
    results = {name: found[name] for name, wished in zip(Wishes._fields, wishes, strict=True) if wished}
    for name in results.keys() - {"statistics"} if arrangement.queries == "packed" else ():
        results[name] = repacked(results[name])
    if wishes.statistics:
        packed = [(arrangement.keys if x.kind == "key_sum" else arrangement.queries) == "packed" for x in statistics]
        pairs = zip(results["statistics"].items(), packed, strict=True)
        results["statistics"] = {name: repacked(each) if is_packed else each for (name, each), is_packed in pairs}
    return tuple(results.values()) if len(results) > 1 else next(iter(results.values()))
