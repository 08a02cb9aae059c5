"""Dead-code removal."""

from collections import defaultdict

from attnkit.dsl import ir
from attnkit.dsl.ir import Node


def remove_dead_code(kernel: ir.Kernel) -> None:
    """Resolve constant branches, and drop what no effect depends on: values, variables and empty regions."""
    kernel.body = _resolve_branches(kernel.body)
    writes: dict[Node, list[Node]] = defaultdict(list)
    parents: dict[Node, Node] = {}
    pending = []
    for node in ir.walk(kernel.body):
        parents.update(dict.fromkeys(node.body, node))
        if node.op == "assign":
            writes[node.args[0]].append(node)
        elif node.op not in ir.VALUES and node.op not in ("variable", "loop", "when"):
            pending.append(node)
    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += [*node.args, *writes[node], *([parents[node]] if node in parents else [])]
    kernel.body = _keep(kernel.body, live)


def _resolve_branches(body: list[Node]) -> list[Node]:
    resolved = []
    for node in body:
        node.body = _resolve_branches(node.body)
        if node.op != "when" or node.args[0].op != "const":
            resolved.append(node)
        elif node.args[0].attrs["value"]:
            resolved += node.body
    return resolved


def _keep(body: list[Node], live: set[Node]) -> list[Node]:
    for node in body:
        node.body = _keep(node.body, live)
    return [node for node in body if node in live]
