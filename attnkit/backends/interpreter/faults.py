"""Undefined contents, and the error for a kernel that misbehaves."""

from collections.abc import Sequence

import numpy as np

from attnkit._errors import LaunchError
from attnkit.dsl.evaluate import convert, numpy_dtype
from attnkit.dsl.ir import Node
from attnkit.targets import DType


def line_of(node: Node) -> str:
    """The place where a node was traced."""
    return f"{node.origin.file}:{node.origin.line}, in {node.origin.function}"


def fault(node: Node, message: str) -> LaunchError:
    """An error that points at the line that traced a node."""
    return LaunchError(f"{line_of(node)}: {message}")


def garbage(shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Contents that show when they are used: NaN, or an index far out of range."""
    kind = numpy_dtype(dtype)
    value = convert(np.nan, dtype) if dtype.is_float else np.iinfo(kind).max // 3 if dtype.is_integer else True
    return np.full(shape, value, kind)
