"""Attention as a module and as a function."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from attnkit._errors import AttnkitError, InvalidConfig, InvalidInput
from attnkit.blueprint import Blueprint, files
from attnkit.blueprint.blueprint import BLUEPRINT
from attnkit.components import Causal
from attnkit.ops.by_pairs import Wishes
from attnkit.ops.captures.closures import copy_closures
from attnkit.ops.captures.hooks import Hooks, replaced
from attnkit.ops.eager import eager_call, eager_call_by_pairs
from attnkit.ops.modes import choose_executor, override
from attnkit.ops.pair_problems import PairProblem
from attnkit.ops.plan.autograd import is_reproducible
from attnkit.ops.plan.hook_trace import Setting, identify
from attnkit.ops.plan.program import Program, TracedProblem
from attnkit.ops.plan.specialised import specialise
from attnkit.ops.problem import Problem, call_of, wanted_gradients
from attnkit.ops.sequences import Packed, Paged, Selected
from attnkit.ops.warm import Repeater, repeater
from attnkit.runtime.torch_private import break_graph, children_of, in_export, outside_graphs
from attnkit.targets import Target, get_target

_FIELDS = [name for name in attrs.fields_dict(Blueprint) if not name.startswith("_")]


@attrs.frozen
class Support:
    """Whether a target can run a problem. It is true or false in a condition."""

    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


class Attention(torch.nn.Module):
    """Fused attention for a blueprint. It takes a `Blueprint`, a blueprint's fields, or one with fields to replace.

    Scores, masks, readers, writers and states that are modules become submodules, under `components`. Those can be
    replaced, and the blueprint or any of its fields assigned, as in `attend.dropout = 0.0`.
    """

    def __init__(self, blueprint: Blueprint | None = None, /, **fields: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            break_graph("build an Attention outside the compiled function.")
            torch.compiler.disable(Attention.__init__)(self, blueprint, **fields)
            return
        super().__init__()
        for name in fields.keys() - _FIELDS:
            raise InvalidConfig(f"{name}: a blueprint has no such field. It has {', '.join(_FIELDS)}.")
        self._adopt(Blueprint() if blueprint is None else blueprint, fields)

    @property
    def blueprint(self) -> Blueprint:
        """What it computes."""
        return self._current_hooks().blueprint

    def _adopt(self, blueprint: Blueprint, fields: Mapping[str, Any]) -> None:
        if not isinstance(blueprint, Blueprint):
            raise InvalidConfig(f"expected a Blueprint; got {blueprint!r}. For a file, use Blueprint.load.")
        self._hooks = Hooks(attrs.evolve(blueprint, **fields))
        if self._hooks.modules != self._submodules():
            self.components = torch.nn.ModuleList(self._hooks.modules)

    def _submodules(self) -> list[Any]:
        held = self._modules.get("components")
        return [] if held is None else children_of(held)

    def _current_hooks(self) -> Hooks:
        """Libraries swap submodules in many ways, so each call looks whether the blueprint has to follow."""
        hooks = self._hooks
        if self._modules or hooks.modules:
            present = self._submodules()
            if present != hooks.modules:
                if len(present) != len(hooks.modules) or None in present:
                    raise InvalidConfig(
                        f"components: the blueprint has places for {len(hooks.modules)} modules, which can be replaced "
                        "but not added to or removed. Assign `score`, `mask` or another field instead."
                    )
                swaps = {id(old): new for old, new in zip(hooks.modules, present, strict=True)}
                self._adopt(replaced(hooks.blueprint, swaps), {})
        return self._hooks

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS or name == "blueprint":
            if torch.compiler.is_dynamo_compiling():
                break_graph("change an Attention outside the compiled function.")
            self._assign(name, value)
        elif name in _OF_A_CALL and type(self) is Attention:
            raise InvalidConfig(f"{name}: assigning this would have no effect. Pass it to the call, or assign `mask`.")
        else:
            super().__setattr__(name, value)

    @outside_graphs
    def _assign(self, name: str, value: Any) -> None:
        self._adopt(*((value, {}) if name == "blueprint" else (self.blueprint, {name: value})))

    def __deepcopy__(self, memo: dict[int, Any]) -> Attention:
        twin = memo[id(self)] = type(self).__new__(type(self))
        copy_closures(self._current_hooks(), memo)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def forward(
        self,
        q: torch.Tensor | Sequence[torch.Tensor],
        k: torch.Tensor | Sequence[torch.Tensor],
        v: torch.Tensor,
        *,
        inputs: Mapping[str, Any] | None = None,
        scale: float | None = None,
        return_lse: bool = False,
        return_statistics: bool = False,
        sequences: Packed | Paged | None = None,
        selected: Selected | torch.Tensor | None = None,
        num_splits: int | None = None,
        batch_invariant: bool = False,
        out: torch.Tensor | None = None,
        out_scale: float | None = None,
        workspace: torch.Tensor | None = None,
    ) -> Any:
        """Attend over [batch, heads, seq, dim] tensors; fewer heads in k and v mean grouped queries.

        Returns the output, or with `return_lse` also the natural log of each row's sum, shaped as the output's rows.
        With `return_statistics`, a dictionary of the blueprint's statistics comes last. Tuples of queries and of keys
        give several products.

        `sequences` describes packed or paged tensors. `selected` lists the only keys, or blocks of them,
        that each query sees. `num_splits` forces how many cubes share a row's keys; `batch_invariant` gives a sequence
        the same bits in any batch. `out` receives the output, divided by `out_scale` if it is an 8-bit float.
        `workspace` is scratch memory to use in place of a fresh allocation.
        """
        plain = not batch_invariant and sequences is selected is num_splits is out is out_scale is workspace is None
        options = sequences, selected, num_splits, batch_invariant, out, out_scale, workspace
        if return_statistics or type(q) in (tuple, list) or self._hooks.row_program is not None:
            wishes = Wishes(lse=bool(return_lse), statistics=bool(return_statistics))
            return self._by_pairs((q, k, v), inputs, scale, wishes, options)
        # The flag is set for an eager call too, if another thread is compiling.
        if torch.compiler.is_compiling():
            from attnkit.ops.compiled import dynamo  # importing Dynamo takes seconds

            if in_export() and (text := dynamo.at_compile_time(_text_of, self)) is not None:
                from attnkit.ops.exported import exported_call

                return exported_call(text, self.training, q, k, v, inputs, scale, return_lse, options)
            if torch.compiler.is_dynamo_compiling():
                return dynamo.compiled_call(self, (q, k, v), inputs, scale, return_lse, options)
        hooks = self._current_hooks()
        return eager_call(hooks, self.training, q, k, v, inputs, scale, return_lse, None if plain else options)

    def weights(
        self,
        q: torch.Tensor | Sequence[torch.Tensor],
        k: torch.Tensor | Sequence[torch.Tensor],
        *,
        inputs: Mapping[str, Any] | None = None,
        scale: float | None = None,
        sequences: Packed | Paged | None = None,
    ) -> torch.Tensor:
        """The weights themselves, before dropout, as [batch, heads, queries, keys]; zero where a key is hidden.

        Packed queries give [total, heads, keys]. Packed keys are counted as they lie, and cached ones within their
        sequence, up to the most that its table has room for.
        """
        options = sequences, None, None, False, None, None, None
        return self._by_pairs((q, k, None), inputs, scale, Wishes(output=False, weights=True), options)

    def _by_pairs(self, tensors: tuple[Any, Any, Any], inputs: Any, scale: Any, wishes: Wishes, options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from attnkit.ops.compiled import dynamo

            return dynamo.compiled_call_by_pairs(self, tensors, inputs, scale, wishes, options)
        return eager_call_by_pairs(self._current_hooks(), self.training, *tensors, inputs, scale, wishes, options)

    def _drops(self) -> bool:
        return self.training and self.blueprint.dropout > 0

    @property
    @outside_graphs
    def _observed(self) -> tuple[Any, ...]:
        """What a compiled graph's guards and inputs read."""
        from attnkit.ops.compiled.hook_states import observe

        state, captured = observe(self._current_hooks())
        return state.name, *captured

    def supports(self, target: str | Target, problem: Problem | None = None, /, **fields: Any) -> Support:
        """Whether a target can run a problem, given whole or by its fields. Nothing is compiled."""
        problem = _problem(problem, fields)
        try:
            config = self.emit(target, problem).config
        except AttnkitError as error:
            return Support(False, str(error))
        return Support(True, f"the routine {config.routine!r} serves it")

    def prepare(
        self, problem: Problem | None = None, /, *, device: torch.device | str | None = None, **fields: Any
    ) -> None:
        """Compile and load a problem's kernels now, on `device`, or else on the current GPU if there is one."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() and override.get() is None else "cpu"
        problem, hooks, device = _problem(problem, fields), self._current_hooks(), torch.empty(0, device=device).device
        executor = choose_executor(device)
        if hooks.row_program is not None:
            by_pairs = PairProblem(hooks, problem, executor.target, device, self._drops())
            if by_pairs.usual is None:
                return by_pairs.load(executor)
            hooks = by_pairs.usual
        blueprint = hooks.blueprint
        call = call_of(problem, blueprint, self._drops(), executor.target, executor.processors())
        seen = identify(blueprint, hooks.snapshot(), Setting(call.signature, executor.target, device))
        specialised = specialise(blueprint, seen, call, device)
        if problem.backward:
            wanted = wanted_gradients(problem, specialised.captures.tensors(seen.tensors))
            specialised.backward(blueprint, seen.tensors, wanted, is_reproducible(blueprint), call).load()
        specialised.forward.load()

    def emit(self, target: str | Target, problem: Problem | None = None, /, **fields: Any) -> Program:
        """The source of a problem's kernels, for any target. A persistent kernel's `grid` is for one processor."""
        problem, hooks, chip = _problem(problem, fields), self._current_hooks(), get_target(target)
        if hooks.row_program is not None:
            by_pairs = PairProblem(hooks, problem, chip, None, self._drops())
            if by_pairs.usual is None:
                return by_pairs.emitted()
            hooks = by_pairs.usual
        return TracedProblem(hooks, problem, chip, self._drops()).program()

    def extra_repr(self) -> str:
        given = attrs.asdict(
            self._hooks.blueprint,
            recurse=False,
            filter=lambda field, value: field.repr is True and bool(value is not None and value != ()),
        )
        return ", ".join(f"{name}={value!r}" for name, value in given.items())


# `out` and `workspace` are left free, as names that a model may well give to a layer or a buffer.
_OF_A_CALL = {"causal", *(Attention.forward.__kwdefaults__ or ())} - {"out", "workspace"}
for _name in _FIELDS:
    setattr(Attention, _name, property(operator.attrgetter(f"blueprint.{_name}")))


def repeater_of(attention: Attention, q: Any, k: Any, v: Any, scale: Any) -> Repeater | None:
    """The quickest way to repeat a call that has just been made, for the owner of an attention that never changes."""
    hooks = attention._current_hooks()
    if hooks.row_program is not None:
        return None
    return repeater(hooks.blueprint, hooks.snapshot(), attention.training, q, k, v, scale)


def _text_of(attention: Attention) -> str | None:
    """Its blueprint as a file would hold it, if one can."""
    try:
        return files.text_of(BLUEPRINT, attention.blueprint)
    except InvalidConfig:
        return None


def _problem(problem: Problem | None, fields: Mapping[str, Any]) -> Problem:
    try:
        return Problem(**fields) if problem is None else attrs.evolve(problem, **fields)
    except TypeError as error:
        raise InvalidInput(
            f"expected a Problem, or its fields, of which head_dim and dtype are required: {error}"
        ) from None


_PLAIN, _CAUSAL = Attention(), Attention(mask=Causal())


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention over [batch, heads, seq, dim] tensors; fewer heads in k and v mean grouped queries.

    `causal` lines the last query up with the last key. `scale` is one over the square root of the head size, if None.
    Returns the output, or with `return_lse` also each row's log-sum-exp. For any other variant, use `Attention`.
    """
    return (_CAUSAL if causal else _PLAIN).forward(q, k, v, scale=scale, return_lse=return_lse)
