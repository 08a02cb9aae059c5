"""A value that stands for a tensor, and makes it only for code that computes with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BINARY = ("add", "sub", "mul", "truediv", "and", "or", "xor")
_OPERATORS = (
    *(side + name for name in _BINARY for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem", "iter"),
)


class LazyTensor:
    """Its shape, dtype and device cost nothing. Any other attribute, operator or torch function builds the tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any, build: Callable[[], Tensor]) -> None:
        self.shape, self.ndim, self.dtype, self.device, self.build = shape, len(shape), dtype, device, build
        self.tensor: Tensor | None = None
        """Once it has been built. It may have been written to since."""

    def dense(self) -> Tensor:
        if self.tensor is None:
            self.tensor = self.build()
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_built(args), **{name: _built(each) for name, each in (kwargs or {}).items()})


def _built(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_built(each) for each in value])
    return value.dense() if isinstance(value, LazyTensor) else value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.dense(), name)(*_built(others))


for _name in _OPERATORS:
    setattr(LazyTensor, f"__{_name}__", _forwarded(f"__{_name}__"))
