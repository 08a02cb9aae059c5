"""What happens to a row once it has seen its last key, in whichever kernel that is."""

import math

from attnkit import dsl
from attnkit.components.kernels.common.dropout import boost
from attnkit.components.kernels.common.pairs import by_rows
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers import float8
from attnkit.dsl import Tile
from attnkit.traits import Fields, Rows, RunningState, Site


def close_rows(variant: Variant, state: RunningState, rows: Rows, fields: Fields) -> Tile | None:
    """Finish the state and store what it leaves. The result is what the output must be multiplied by, if anything."""
    site, sequences = rows.site, variant.sequences
    with dsl.valid_where(lambda: (site.q_idx < site.q_len) & sequences.exists(site.b)), dsl.postponed() as required:
        summary = state.finish(rows, fields)
    passed = dsl.enforce(required)
    # A caller that does not want one of these, or the output before its writer, passes a tensor with no rows.
    for name, value in {"lse": summary.lse, **{f"saved_{name}": x for name, x in summary.saved.items()}}.items():
        if value is not None:
            tensor = _of_rows(variant, name)
            sequences.write(tensor, "query", dsl.where(passed, value, math.nan), site.b, site.h, site.q_idx)
    for number, value in enumerate(summary.tallies, 1):
        outer, row = sequences.place("query", site.b, site.q_idx)
        outer, own = outer + number * sequences.shape("query")[0], sequences.holds("query", site.b, site.q_idx)
        _of_rows(variant, "lse").store(dsl.where(passed, value, math.nan), outer, site.h, row, where=own, bounded=(2,))
    if summary.factor is None and not variant.dropout and not required:
        return None
    factor = (rows.full(1) if summary.factor is None else summary.factor) * boost(variant.dropout)
    return dsl.where(passed, factor, math.nan)


def _of_rows(variant: Variant, name: str) -> dsl.Tensor:
    return dsl.Tensor(name, variant.dtype, [None] * 3, unit_stride=True, writable=True)


def store_output(variant: Variant, site: Site, tile: Tile, column: Tile) -> None:
    """Store finished rows, through the writer."""
    sequences, at, stored = variant.sequences, (site.b, site.h, site.q_idx, column), variant.request.signature.output
    with by_rows(variant.request, site.q_idx, column):
        result = variant.written(site, tile, site.q_idx, column)
    if stored is not None:
        result = float8.encode(
            dsl.as_tile(result / dsl.scalar("out_scale", variant.dtype)).to("float32"), stored.format
        )
    sequences.store("output", result, *at)
    if variant.has_writer and stored is None:
        sequences.store("attended", tile, *at)
