"""What the compiler makes of the AMD kernels. Nothing is run, so no AMD GPU is needed."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

import attnkit as ak
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings
from attnkit.components import Causal
from attnkit.runtime.loop_mix import loop_mix

_TARGETS = ("gfx942", "gfx950")
_LOOP_HEAD_DIM = 128


def counts(settings: Settings) -> Iterator[Row]:
    """Registers, spills and occupancy; and the steady-state loop at head size 128 with no mask."""
    head_dims, masks = ((128,), (False,)) if settings.tiny else ((128, 64), (False, True))
    with ThreadPoolExecutor() as pool:
        yield from pool.map(lambda case: _row(*case), itertools.product(_TARGETS, head_dims, masks))


def _row(target: str, head_dim: int, causal: bool) -> Row:
    row = Row(f"{target} forward d{head_dim} {'causal' if causal else 'full'}")
    with row.attempt(OURS):
        attend = ak.Attention(mask=Causal() if causal else None)
        compiled = attend.emit(target, head_dim=head_dim, dtype=torch.bfloat16).compile()
        resources = compiled.resources
        assert resources.occupancy is not None
        row.figures = {
            "registers": resources.registers,
            "spills": resources.spills,
            "scratch bytes": resources.scratch_bytes,
            "waves a SIMD": resources.occupancy,
        }
        if head_dim == _LOOP_HEAD_DIM and not causal:
            mix = loop_mix(compiled.assembly)
            row.figures |= {
                "vector": mix.vector,
                "matrix": mix.matrix,
                "LDS": mix.shared,
                "global": mix.global_memory,
                "barriers": mix.barrier,
            }
    return row
