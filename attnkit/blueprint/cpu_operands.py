"""Decides where a CPU multiplies bfloat16 as it is, instead of widening it."""

from __future__ import annotations

from attnkit.blueprint.blueprint import Implementation
from attnkit.targets import Target
from attnkit.traits import Precision, Signature, TileMembers


def unwidened_precisions(target: Target, signature: Signature, forced: Implementation) -> list[Precision]:
    """What to try first where a matrix instruction is asked for, or would be quicker than FMA.

    A partitioner or a tiling that is forced with no tile is meant for FMA, which every CPU has.
    """
    usable = [each for each in target.instructions if each.dtype is signature.dtype]
    if target.vendor != "cpu" or not usable:
        return []
    passes = forced, forced.backward or forced
    asked = any(TileMembers.of(each.tile).matrix_instruction for each in passes)
    free = not any(each.tile or each.partitioner or each.tiling or each.precision for each in passes)
    # With the fewest rows, FMA keeps pace with memory, and need not transpose the values.
    quicker = not usable[0].slow and (signature.group_rows > 4 or not signature.few_queries)
    return [Precision(key=signature.dtype, value=signature.dtype)] if asked or (free and quicker) else []
