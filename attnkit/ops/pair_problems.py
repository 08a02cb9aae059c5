"""`emit`, `supports` and `prepare` for a row program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs
import torch

from attnkit.blueprint.expansion import expand
from attnkit.components.kernels.sweep.trace import Asked
from attnkit.dsl import pairs
from attnkit.ops.by_pairs import as_softmax
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan.autograd import is_reproducible
from attnkit.ops.plan.hook_trace import identify
from attnkit.ops.plan.pairs.call import Operands
from attnkit.ops.plan.pairs.launch import Tensors, broadcast_views, empty_result, written_by
from attnkit.ops.plan.pairs.loaded import programs_of
from attnkit.ops.plan.program import Program, emit
from attnkit.ops.problem import Problem, arguments_of, call_of, wanted_gradients
from attnkit.runtime.executor import Executor
from attnkit.targets import DType, Target


class PairProblem:
    """`usual` is the same attention for the usual kernels, if its row program is a softmax."""

    def __init__(
        self, hooks: Hooks, problem: Problem, target: Target, device: torch.device | None, dropout: bool
    ) -> None:
        self._blueprint, self._problem, seen = hooks.blueprint, problem, hooks.snapshot()
        q, k, v, inputs, arrangement = arguments_of(problem, self._blueprint)
        operands = Operands([q], [k], v, inputs, problem.scale, arrangement).checked()
        device = device or (seen.tensors[0].device if seen.tensors else torch.device("cpu"))
        setting = operands.setting(self._blueprint, dropout, Asked(output=True))._replace(target=target, device=device)
        seen = identify(self._blueprint, seen, setting)
        self._programs = programs_of(self._blueprint, seen, setting)
        self.usual = as_softmax(hooks) if self._programs.traced.is_softmax else None
        captured = self._programs.captures.tensors(seen.tensors)
        self._wanted, self._reproducible = wanted_gradients(problem, captured), is_reproducible(self._blueprint)
        self._tensors = operands.named()[0] | {name: each.to("meta") for name, each in captured.items()}
        self._tensors |= {"seed": q.new_empty(1, dtype=torch.int64)} if dropout else {}

    def _steps(self) -> Iterator[tuple[pairs.Program, Tensors]]:
        """Each program in turn, with the tensors that a call would give it."""

        def empty(program: pairs.Program, given: Tensors, dtypes: Mapping[str, DType]) -> Tensors:
            return {name: empty_result(program, name, given, getattr(torch, x.name)) for name, x in dtypes.items()}

        tensors, forward = self._tensors, []
        for program in filter(None, (self._programs.traced.program, self._programs.traced.writer)):
            yield program, tensors
            outputs = empty(program, tensors, {name: each.dtype for name, each in program.outputs.items()})
            kept = empty(program, tensors, self._programs.kept(program, tuple(tensors)))
            forward.append((program, {**tensors, **kept}, outputs))
            tensors = {**tensors, **outputs}
        for program, given, outputs in reversed(forward) if self._problem.backward else ():
            pullback = program.pullback(frozenset(outputs), frozenset(given.keys() & {*self._wanted, "attended"}))
            yield pullback, given | {program.gradient_of(name): each for name, each in outputs.items()}

    def load(self, executor: Executor) -> None:
        for program, tensors in self._steps():
            self._programs.loaded(program, tuple(tensors), self._reproducible, executor)

    def emitted(self) -> Program:
        request, call = self._programs.traced.request, call_of(self._problem, self._blueprint)
        config = expand(attrs.evolve(self._blueprint, state=None), request.target, request.signature)
        found: list[Program] = []
        for program, tensors in self._steps():
            passes = self._programs.passes(program, tensors, self._reproducible)
            views = broadcast_views(
                program, {**tensors, **written_by(program, passes, tensors, self._reproducible)}, call
            )
            own = emit(config, passes.passes, views, call.scalars, 1)
            if len(found) > program.order:
                before = found.pop()
                own = Program(config, before.kernels + own.kernels, max(before.workspace_bytes, own.workspace_bytes))
            found.append(own)
        return attrs.evolve(found[0], backward=found[1] if self._problem.backward else None)
