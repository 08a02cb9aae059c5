"""A score or mask function that Dynamo has traced, as a hook that captures nothing.

What it computes from captured tensors alone becomes part of the compiled graph, and reaches the hook as inputs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import fx

from attnkit.runtime.torch_private import without_autocast
from attnkit.traits import Input


class _Split(NamedTuple):
    outside: Callable[..., tuple[Any, ...]]
    """From what the function captures to its inputs."""
    inside: Callable[..., tuple[Any]]
    """From the coordinates and the inputs to the result."""
    shapes: list[list[int | None] | None]
    """Those of the inputs that are tensors, with None for a size that may change."""


_SPLITS: dict[str, _Split] = {}


def split(graph: fx.Graph, arity: int) -> str:
    """Divide a graph whose first inputs are a hook's arguments, and name it. Equal graphs get one name."""
    *nodes, output = graph.nodes
    given = [node for node in nodes if node.op == "placeholder"]
    inner = dict.fromkeys(given[:arity])
    for node in nodes:
        if not inner.keys().isdisjoint(node.all_input_nodes):
            inner[node] = None
    inputs = [x for x in nodes if x not in inner and any(user in inner or user is output for user in x.users)]
    # A node with no arguments and no users switches gradients on or off, which both parts must obey.
    switches = {node for node in nodes if not node.users and not node.all_input_nodes}
    result = output.args[0][0] if isinstance(output.args[0], tuple | list) else output.args[0]
    outside = _function(given[arity:], (node for node in nodes if node not in inner), inputs)
    inside = _function([*given[:arity], *inputs], (x for x in nodes if x in inner or x in switches), [result])
    values = [node.meta["example_value"] for node in inputs]
    shapes = [
        [size if type(size) is int else None for size in x.shape] if isinstance(x, torch.Tensor) else None
        for x in values
    ]
    name = hashlib.sha256(repr((outside.code, inside.code, shapes)).encode()).hexdigest()
    _SPLITS.setdefault(name, _Split(outside.forward, inside.forward, shapes))
    return name


def _function(given: Sequence[fx.Node], nodes: Iterable[fx.Node], results: Sequence[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    made = {node: graph.placeholder(f"given_{place}") for place, node in enumerate(given)}
    for node in nodes:
        if node not in made and node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(made[node] for node in results))
    return fx.GraphModule({}, graph)


def inputs_of_subgraph(name: str, *captured: Any) -> tuple[Any, ...]:
    """The node that stands for the part outside the kernel."""
    with without_autocast():
        return _SPLITS[name].outside(*captured)


def named_inputs(role: str, values: Iterable[Any]) -> dict[str, Any]:
    """A hook's inputs, as a call takes them."""
    return {f"{role}_{place}": each for place, each in enumerate(values)}


@attrs.frozen
class SubgraphHook:
    """The part inside the kernel."""

    name: str
    role: str

    @property
    def inputs(self) -> dict[str, Input]:
        return {name: Input(name) for name in named_inputs(self.role, _SPLITS[self.name].shapes)}

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        _, inside, shapes = _SPLITS[self.name]
        # Dynamo guards the sizes that it has fixed, and a sum along a row needs to know its length.
        fixed = [
            x._resized([own if n is None else n for n, own in zip(shape, x.shape, strict=True)]) if shape else x
            for x, shape in zip(inputs.values(), shapes, strict=True)
        ]
        return inside(*arguments, *fixed)[0]
