"""Attention as a module and as a function."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from attnkit._errors import AttnkitError, InvalidConfig, InvalidInput, Unavailable
from attnkit.blueprint import Blueprint, Config
from attnkit.blueprint.blueprint import hooks_of
from attnkit.blueprint.expansion import expand
from attnkit.components import Causal
from attnkit.components.kernels.forward import forward_kernels
from attnkit.dsl import Kernel
from attnkit.ops.captures import Captures, Hooks
from attnkit.ops.forward import find_plan, forward_views, specialise, with_contiguous_rows
from attnkit.ops.modes import override
from attnkit.ops.problem import Problem, call_of
from attnkit.ops.program import Program, emit
from attnkit.targets import Target, get_target

_NO_INPUTS: Mapping[str, Any] = {}


@attrs.frozen
class Support:
    """Whether a target can run a problem. It is true or false in a condition."""

    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


class Attention(torch.nn.Module):
    """Fused attention for a blueprint. It takes a `Blueprint`, a blueprint's fields, or one with fields to replace.

    Scores, masks, readers and writers that are modules become submodules.
    """

    def __init__(self, blueprint: Blueprint | None = None, /, **fields: Any) -> None:
        super().__init__()
        if blueprint is not None and not isinstance(blueprint, Blueprint):
            raise InvalidConfig(f"expected a Blueprint; got {blueprint!r}. For a file, use Blueprint.load.")
        known = [name for name in attrs.fields_dict(Blueprint) if not name.startswith("_")]
        for name in fields.keys() - known:
            raise InvalidConfig(f"{name}: a blueprint has no such field. It has {', '.join(known)}.")
        self._blueprint = attrs.evolve(blueprint or Blueprint(), **fields)
        self._hooks = Hooks(self._blueprint)
        modules = [
            each for each in (*hooks_of(self._blueprint), self._blueprint.state) if isinstance(each, torch.nn.Module)
        ]
        if modules:
            self.components = torch.nn.ModuleList(dict.fromkeys(modules))

    @property
    def blueprint(self) -> Blueprint:
        """What it computes."""
        return self._blueprint

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        inputs: Mapping[str, Any] | None = None,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Attend over [batch, heads, seq, dim] tensors; fewer heads in k and v mean grouped queries.

        Returns the output, or with `return_lse` also the natural log of each row's sum, as [batch, heads, seq].
        """
        q, k, v = with_contiguous_rows(q, k, v)
        if inputs is None:
            inputs = _NO_INPUTS
        elif not isinstance(inputs, Mapping):
            raise InvalidInput(
                f"inputs: expected a mapping from names to tensors or numbers; got {type(inputs).__name__}."
            )
        plan, others = find_plan(self._blueprint, self._hooks.snapshot(), q, k, v, inputs, scale, return_lse)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v, *others)):
            raise Unavailable("a tensor requires a gradient, and attention has no backward pass. Use torch.no_grad().")
        output, lse = plan.run(q, k, v, others)
        return (output, lse) if return_lse else output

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
        signature = call_of(_problem(problem, fields), self._blueprint).signature
        specialise(self._blueprint, self._hooks.snapshot(), signature, torch.empty(0, device=device).device)

    def emit(self, target: str | Target, problem: Problem | None = None, /, **fields: Any) -> Program:
        """The source of a problem's kernels, for any target. A persistent kernel's `grid` is for one processor."""
        call, roots = call_of(_problem(problem, fields), self._blueprint), self._hooks.snapshot().roots
        config: Config = expand(self._blueprint, get_target(target), call.signature)
        captures = Captures(roots[0].device if roots else torch.device("cpu"))
        with captures.tracing(roots):
            kernels: list[Kernel] = forward_kernels(config)
        return emit(config, kernels, forward_views(call, captures.tensors(roots) or {}, True), call.scalars, 1)

    def extra_repr(self) -> str:
        given = attrs.asdict(
            self._blueprint,
            recurse=False,
            filter=lambda field, value: field.repr is True and bool(value is not None and value != ()),
        )
        return ", ".join(f"{name}={value!r}" for name, value in given.items())


def _problem(problem: Problem | None, fields: Mapping[str, Any]) -> Problem:
    try:
        return Problem(**fields) if problem is None else attrs.evolve(problem, **fields)
    except TypeError as error:
        raise InvalidInput(
            f"expected a Problem, or its fields, of which head_dim and dtype are required: {error}"
        ) from None


@functools.cache
def _standard(causal: bool) -> Attention:
    return Attention(mask=Causal() if causal else None)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention; see `Attention.forward`. A causal mask lines the last query up with the last key."""
    return _standard(bool(causal)).forward(q, k, v, scale=scale, return_lse=return_lse)
