"""A call's arguments as one text and two lists of tensors, which a graph can hold and a file can keep."""

from __future__ import annotations

import json
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.ops.sequences import Packed, Paged, Selected, Slots

_RECORDS = {kind.__name__: kind for kind in (Packed, Paged, Selected, Slots)}
_WITH_RECORDS = ("sequences", "selected")


def call_operator(name: str, arguments: Mapping[str, Any], written: Collection[str] = ()) -> Any:
    """Call `torch.ops.attnkit.<name>(text, read)`, with a further list if it writes to some arguments.

    `written` names those, a member of a mapping as `argument.key`.
    """
    for argument in _WITH_RECORDS:
        if isinstance(record := arguments.get(argument), (Packed, Paged, Selected, Slots)):
            fields = {name: getattr(record, name) for name in record.__dataclass_fields__}
            arguments = {**arguments, argument: (type(record).__name__, fields)}
    return call_encoded(name, arguments, written)


def call_encoded(name: str, arguments: Mapping[str, Any], written: Collection[str]) -> Any:
    """The same, for arguments that hold no object of attnkit's."""
    lists: dict[str, list[Tensor]] = {"read": [], "written": []}

    def encode(argument: str, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            return {"number": encode(argument, torch.ones((), dtype=dtype, device="cpu") * cast(float, value))}
        if isinstance(value, Tensor):
            lists[side := "written" if argument in written else "read"].append(value)
            return {side: len(lists[side]) - 1}
        if isinstance(value, Mapping):
            return {"named": {key: encode(f"{argument}.{key}", each) for key, each in value.items()}}
        if isinstance(value, list | tuple):
            return [encode(argument, each) for each in value]
        if value is None or isinstance(value, bool | str):
            return value
        if not isinstance(value, numbers.Real):
            raise InvalidInput(f"{argument}: expected tensors or numbers; got {type(value).__name__}.")
        return int(value) if isinstance(value, numbers.Integral) else float(value)

    text = json.dumps({argument: encode(argument, value) for argument, value in arguments.items()})
    return getattr(torch.ops.attnkit, name).default(text, lists["read"], *[lists["written"]] * bool(written))


def decoded(text: str, read: Sequence[Tensor], written: Sequence[Tensor] = (), fake: bool = False) -> dict[str, Any]:
    """The arguments that such an operator was called with. A number that a `fake` tensor holds is given as 1."""

    def decode(value: Any) -> Any:
        match value:
            case {"read": place}:
                return read[place]
            case {"written": place}:
                return written[place]
            case {"number": tensor}:
                held = decode(tensor)
                return held.item() if not fake else 1.0 if held.is_floating_point() else 1
            case {"named": members}:
                return {key: decode(each) for key, each in members.items()}
            case list():
                return [*map(decode, value)]
        return value

    arguments = decode({"named": json.loads(text)})
    for argument in _WITH_RECORDS:
        if isinstance(record := arguments.get(argument), list):
            arguments[argument] = _RECORDS[record[0]](**record[1])
    return arguments
