"""The problem that a command's options describe, and tensors for it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import attrs
import torch

from attnkit._errors import InvalidConfig, InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.cli.options import Shape
from attnkit.cli.tensor_files import read_tensors
from attnkit.ops.call.tensors import check_tensors, result_dtype
from attnkit.ops.problem import Problem, call_of
from attnkit.targets import DType, Target
from attnkit.traits import HookMembers, Input

_LARGEST_RANDOM = 2**32
"""Elements of one random tensor."""


@attrs.frozen
class Tensors:
    """The arguments of one call."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    inputs: dict[str, Any]

    def to(self, device: torch.device) -> Tensors:
        inputs = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in self.inputs.items()}
        return Tensors(self.q.to(device), self.k.to(device), self.v.to(device), inputs)

    def tracked(self) -> Tensors:
        """The same, with every floating tensor requiring its gradient."""
        inputs = {name: _tracked(x) for name, x in self.inputs.items()}
        return Tensors(_tracked(self.q), _tracked(self.k), _tracked(self.v), inputs)


@attrs.frozen
class Workload:
    """A blueprint's problem, and whichever of its tensors a file gave."""

    blueprint: Blueprint
    problem: Problem
    given: dict[str, Any]

    @classmethod
    def of(cls, blueprint: Blueprint, shape: Shape, target: Target, *, heads: int = 8, length: int = 1024) -> Workload:
        """`heads` and `length` apply where the options leave them open."""
        sizes = {name: size for name, size in dataclasses.asdict(shape).items() if isinstance(size, int)}
        dtype, given, quantised = _dtype(shape.dtype), {}, {}
        if shape.input is None:
            usual = {"head_dim": 128, "heads": math.lcm(heads, shape.kv_heads or 1), "q_len": shape.kv_len or length}
            sizes, dtype = usual | sizes, dtype or (torch.float32 if target.vendor == "cpu" else torch.bfloat16)
        elif sizes:
            raise InvalidInput(f"--{next(iter(sizes)).replace('_', '-')}: --input fixes the shape. Leave one out.")
        else:
            given = read_tensors(shape.input)
            if dtype is not None:
                given |= {name: given[name].to(dtype) for name in "qkv" if getattr(given[name], "itemsize", 1) > 1}
            q, k, v = (given[name] for name in "qkv")
            try:
                check_tensors(q, k, v)
            except InvalidInput as error:
                raise InvalidInput(f"{shape.input}: {error}") from None
            sizes = dict(zip(("batch", "heads", "q_len", "head_dim"), q.shape, strict=True))
            packing = HookMembers.of(blueprint.value_reader).columns_per_element
            sizes |= {"kv_heads": k.shape[1], "kv_len": k.shape[2], "value_dim": v.shape[3] * packing}
            dtype = result_dtype(q, k, v)
            if any(each.itemsize == 1 for each in (q, k, v)):
                quantised = {"q_dtype": q.dtype, "kv_dtype": k.dtype, "value_dtype": v.dtype}
        wanted = inputs_of(blueprint)
        for name, each in wanted.items():
            if each.required and each.dims is None and name not in given:
                raise InvalidInput(
                    f"the run-time input {name!r} declares no shape, so it cannot be made up. "
                    "Save it beside q, k and v, and pass the file with --input."
                )
        fields: dict[str, Any] = {
            **sizes,
            **quantised,
            "inputs": {name: given[name] for name in wanted if name in given},
        }
        problem = Problem(dtype=dtype, **fields)
        call_of(problem, blueprint)
        return cls(blueprint, problem, given)

    @property
    def random_inputs(self) -> dict[str, Input]:
        """The run-time inputs that are made up."""
        return {name: each for name, each in inputs_of(self.blueprint).items() if each.dims and name not in self.given}

    def with_gradients(self) -> Problem:
        """The problem of training, in which every floating input needs its gradient too."""
        made_up = {name: torch.zeros(()) for name, each in self.random_inputs.items() if each.kind != "bool"}
        inputs = {name: _tracked(x) for name, x in (made_up | dict(self.problem.inputs)).items()}
        return attrs.evolve(self.problem, backward=True, inputs=inputs)

    @property
    def unused(self) -> list[str]:
        """What the file holds that the blueprint does not take."""
        return [name for name in self.given if name not in ("q", "k", "v", *self.problem.inputs)]

    def tensors(self, seed: int = 0) -> Tensors:
        """What the file gave, and seeded random values for the rest, on the CPU."""
        problem, generator = self.problem, torch.Generator().manual_seed(seed)

        def random(*shape: int, normal: bool = True) -> torch.Tensor:
            if math.prod(shape) > _LARGEST_RANDOM:
                raise Unavailable(f"a random tensor has at most 2^32 elements; got {list(shape)}. Use a smaller shape.")
            return (torch.randn if normal else torch.rand)(shape, generator=generator)

        shapes = {
            "q": (problem.heads, problem.q_len, problem.head_dim),
            "k": (problem.kv_heads, problem.kv_len, problem.head_dim),
            "v": (problem.kv_heads, problem.kv_len, problem.value_dim),
        }
        q, k, v = (
            self.given[name] if self.given else random(problem.batch, *shape).to(problem.dtype)
            for name, shape in shapes.items()
        )
        sizes = {"batch": problem.batch, "heads": problem.heads, "queries": problem.q_len, "keys": problem.kv_len}
        inputs = dict(problem.inputs)
        for name, each in self.random_inputs.items():
            dims = each.dims or ()
            # A whole matrix for every head would dwarf q, k and v, so those inputs are broadcast.
            shared = ("batch", "heads") if "queries" in dims and "keys" in dims else ()
            values = random(*(1 if dim in shared else sizes[dim] for dim in dims), normal=False)
            inputs[name] = values < 0.75 if each.kind == "bool" else values
        return Tensors(q, k, v, inputs)

    def record(self) -> dict[str, Any]:
        """The problem, as plain data."""
        names = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "value_dim")
        return {"dtype": DType.of(self.problem.dtype).name, **{name: getattr(self.problem, name) for name in names}}

    def __str__(self) -> str:
        return (
            "{dtype}, batch {batch}, {heads}/{kv_heads} heads, {q_len} x {kv_len} tokens, "
            "head size {head_dim}/{value_dim}".format(**self.record())
        )


def _tracked(value: Any) -> Any:
    return value.detach().requires_grad_() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _dtype(name: str | None) -> torch.dtype | None:
    if name is None:
        return None
    try:
        if DType.of(name).is_float and DType.of(name).bytes > 1:
            return getattr(torch, DType.of(name).name)
    except InvalidConfig:
        pass
    raise InvalidInput(f"--dtype: expected float16, bfloat16, float32 or float64; got {name!r}.")
