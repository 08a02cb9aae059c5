"""Reads named tensors from .safetensors, .npz and .pt files, running none of a file's code."""

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from attnkit._errors import InvalidInput


def _npz(path: Path) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) for name, array in arrays.items()}


def _pt(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds something other than tensors and numbers, or is damaged") from None


_READERS: dict[str, Callable[[Path], Any]] = {".safetensors": load_file, ".npz": _npz, ".pt": _pt, ".pth": _pt}


def read_tensors(path: Path) -> dict[str, Any]:
    """The tensors and numbers of a file, which holds q, k and v."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InvalidInput(f"{path}: expected a .safetensors, .npz or .pt file.")
    if not path.is_file():
        raise InvalidInput(f"{path}: there is no such file.")
    try:
        contents = reader(path)
    except Exception as error:  # each library has its own errors for a damaged file
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise InvalidInput(f"{path}: cannot read it as {path.suffix}: {reason}.") from None
    if not isinstance(contents, Mapping):
        raise InvalidInput(f"{path}: expected a dictionary with q, k and v; got a {type(contents).__name__}.")
    for name in "qkv":
        if name not in contents:
            held = ", ".join(map(repr, list(contents)[:8])) + ", ..." * (len(contents) > 8)
            raise InvalidInput(f"{path}: it has no tensor {name!r}; it holds {held or 'nothing'}. Save q, k and v.")
    return {str(name): x.detach() if isinstance(x, torch.Tensor) else x for name, x in contents.items()}
