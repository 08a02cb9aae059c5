"""The arguments that several commands share."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from attnkit._errors import InvalidInput


def import_modules(names: list[str] | None) -> list[str] | None:
    """Import what `--import` names: modules, which may lie in the working directory, or .py files."""
    for name in names or ():
        is_file = name.endswith(".py")
        if is_file and not Path(name).is_file():
            raise InvalidInput(f"--import {name}: there is no such file.")
        # Last on the path, so that a stray file beside the module cannot stand in for a library.
        sys.path.append(str(Path(name).resolve().parent if is_file else Path.cwd()))
        try:
            module = importlib.import_module(Path(name).stem if is_file else name)
        except Exception as error:
            raise InvalidInput(f"--import {name}: {type(error).__name__}: {error}") from None
        if is_file and Path(getattr(module, "__file__", None) or "").resolve() != Path(name).resolve():
            raise InvalidInput(f"--import {name}: another module is already called {module.__name__}. Rename the file.")
    return names


Source = Annotated[str, typer.Argument(metavar="BLUEPRINT", help="A TOML or JSON file, or a preset's name.")]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", callback=import_modules, help="A module or .py file that registers components."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Backward = Annotated[bool, typer.Option("--backward", help="Include the backward pass.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="The seed of random tensors.")]


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, max=2**30 - 1, metavar="N", help=text)


@dataclasses.dataclass(frozen=True)
class Shape:
    """The call that a command is about. None is left to the command."""

    input: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .safetensors, .npz or .pt file with q, k, v and run-time inputs."),
    ] = None
    dtype: Annotated[str | None, typer.Option(metavar="D", help="By default bfloat16, or float32 on the CPU.")] = None
    head_dim: Annotated[int | None, _count("The head size; 128 by default.")] = None
    value_dim: Annotated[int | None, _count("The values' head size, if it differs.")] = None
    batch: Annotated[int | None, _count("Sequences.")] = None
    heads: Annotated[int | None, _count("Query heads.")] = None
    kv_heads: Annotated[int | None, _count("Key and value heads, if they are fewer.")] = None
    q_len: Annotated[int | None, _count("Queries in a sequence.")] = None
    kv_len: Annotated[int | None, _count("Keys in a sequence, if they differ.")] = None


def with_shape(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command each field of `Shape` as an option, in place of its parameter `shape`; and `--import`."""
    options = inspect.signature(Shape).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "shape"]
    imports = inspect.Parameter("imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Imports)
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, imports, *options.values())]

    @functools.wraps(command)
    def wrapper(imports: Imports, **arguments: Any) -> None:
        command(shape=Shape(**{name: arguments.pop(name) for name in options}), **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
