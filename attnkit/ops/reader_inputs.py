"""Checks the shapes of readers' inputs, such as scales. A GPU would clamp a wrong index, and say nothing."""

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.ops.call import Call
from attnkit.traits.hooks import stacked


def check_reader_inputs(blueprint: Blueprint, call: Call) -> None:
    """Refuse an input that differs from what a reader's `input_shapes` asks for."""
    for role in ("query", "key", "value"):
        for reader in stacked(getattr(blueprint, f"{role}_reader")):
            wanted = reader.input_shapes(_sizes(call, role)) if hasattr(reader, "input_shapes") else {}
            for name, sizes in wanted.items():
                shape = call.views[f"input_{name}"].shape if f"input_{name}" in call.views else ()
                if len(shape) != len(sizes) or any(
                    b not in (a, None) for a, b in zip(shape, sizes.values(), strict=True)
                ):
                    listed = ", ".join(dim if size is None else f"{dim}: {size}" for dim, size in sizes.items())
                    expected = f"[{listed}]" if sizes else "one number"
                    raise InvalidInput(
                        f"inputs[{name!r}]: for this {role}, {reader!r} takes {expected}; "
                        f"got the shape {list(shape)}. Reshape it, or change the reader."
                    )


def _sizes(call: Call, role: str) -> dict[str, int | None]:
    signature, (outer, heads, tokens, _) = call.signature, call.views[role].shape
    dense = (signature.queries if role == "query" else signature.keys) == "dense"
    cached = role != "query" and signature.keys in ("paged", "cached")
    return {
        "batch": outer if dense else None,
        "heads": heads,
        "tokens": tokens if dense else None,
        "slots": outer * tokens if cached else tokens,
        "columns": signature.value_dim if role == "value" else signature.head_dim,
    }
