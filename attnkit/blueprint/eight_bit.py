"""Decides which of the two products multiply 8-bit codes as they are stored."""

from __future__ import annotations

from attnkit._errors import InvalidConfig, Unavailable
from attnkit.blueprint.blueprint import Blueprint
from attnkit.targets import DType, Target
from attnkit.traits import HookMembers, Precision, Request, Signature, StateMembers

_PRODUCTS = {"key": ("query", "key"), "value": ("weights", "value")}


def query_format(blueprint: Blueprint, signature: Signature) -> str | None:
    """The 8-bit format in which the queries are stored, or to which they may be rounded."""
    return signature.query.format if signature.query else HookMembers.of(blueprint.query_reader).rounds_to


def eight_bit_precision(blueprint: Blueprint, target: Target, signature: Signature, forced: Precision) -> Precision:
    """The open roles that can be held in 8 bits. Quantised queries are what asks for that."""
    roles: dict[str, DType] = {}
    for streamed, operands in _PRODUCTS.items():
        stored = signature.stored(streamed)
        if query_format(blueprint, signature) and stored and all(getattr(forced, role) is None for role in operands):
            dtype = DType.of(stored.format)
            if _objection(blueprint, target, signature, streamed, dtype) is None:
                roles |= dict.fromkeys(operands, dtype)
    return Precision(**roles)


def check_eight_bit(blueprint: Blueprint, request: Request) -> None:
    """Refuse an 8-bit role that cannot be honoured."""
    for streamed, operands in _PRODUCTS.items():
        for role in operands:
            dtype = request.dtype(role)
            if dtype.bytes == 1 and (why := _objection(blueprint, request.target, request.signature, streamed, dtype)):
                error = InvalidConfig if request.target.multiplies(dtype) else Unavailable
                raise error(f"precision.{role}: {why}. Leave it out, and the codes are widened before they multiply.")


def _objection(blueprint: Blueprint, target: Target, signature: Signature, streamed: str, dtype: DType) -> str | None:
    if not target.multiplies(dtype):
        return f"{target} has no matrix instruction for {dtype}"
    if signature.ranked_heads:
        return "top_k has no 8-bit products"
    if signature.few_queries:
        return "memory sets the pace of decoding, which has no 8-bit products"
    for role in ("query", "key") if streamed == "key" else ("value",):
        stored, block = signature.stored(role), HookMembers.of(getattr(blueprint, f"{role}_reader")).gain_block
        if role == "query" and stored is None and query_format(blueprint, signature) == dtype.name:
            continue
        if stored is None or stored.format != dtype.name:
            return f"the {role} is stored as {stored.format if stored else signature.dtype}, not as {dtype}"
        if block is None:
            return f"the {role}'s reader does more than multiply"
        if block[1] is not None and (role != "value" or block[0] is not None):
            return f"the {role}'s scales vary along {'both tokens and ' * (role == 'value')}columns"
    if streamed == "value" and not dtype.is_float:
        return "weights cannot be integers"
    if streamed == "value" and blueprint.state is not None and not StateMembers.of(blueprint.state).bounds_weights:
        return f"{blueprint.state!r} does not keep its weights within an 8-bit float's range"
    return None
