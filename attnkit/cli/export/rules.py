"""Integer expressions as a manifest stores them: a number, or a list of an operation and its operands."""

from typing import Any

from attnkit._errors import Unavailable
from attnkit.dsl.ir import Node
from attnkit.targets import DType

Rule = int | list[Any]

# Launchers that users have copied know these and no others, so any other operation must be rewritten in them.
_OPERATIONS = {"add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "le", "eq", "ne", "and", "or", "xor"}
_OPERATIONS |= {"shl", "shr", "select"}


def size(tensor: str, dim: int) -> Rule:
    return ["size", tensor, dim]


def tensors_in(rule: Rule | None) -> list[str]:
    """The tensors that a rule reads."""
    if not isinstance(rule, list) or rule[0] == "scalar":
        return []
    return [rule[1]] if rule[0] in ("size", "stride") else [name for each in rule[1:] for name in tensors_in(each)]


def rule_of(node: Node) -> Rule:
    """What the host computes for this node."""
    if not node.dtype.is_float:
        operands = [rule_of(arg) for arg in node.args]
        match node.op:
            case "const":
                return int(node.attrs["value"])
            case "size":
                return size(node.attrs["tensor"].name, node.attrs["dim"])
            case "scalar":
                return ["scalar", node.attrs["name"]]
            case "cast" if node.dtype is DType.bool:
                return ["ne", operands[0], 0]
            case "cast" | "identity" | "detach":
                return operands[0]
            case "neg":
                return ["sub", 0, operands[0]]
            case "abs":
                return ["max", operands[0], ["sub", 0, operands[0]]]
            case "not":
                return ["xor", operands[0], 1 if node.dtype is DType.bool else -1]
            case op if op == "processors" or op in _OPERATIONS:
                return [op, *operands]
    raise Unavailable(
        f"a manifest's grids and workspaces take integer arithmetic only; got {node.op} in {node.dtype}, from "
        f"{node.origin.function}. Compute it from integers."
    )
