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

_TARGETS = ("gfx942", "gfx950", "gfx90a", "gfx1100", "gfx1201")
_LOOP_HEAD_DIM = 128


def counts(settings: Settings) -> Iterator[Row]:
    """Registers, spills and occupancy, of a pass's worst kernel; and the forward loop at head size 128 with no mask."""
    cases = (_TARGETS[:2], (128,), (False,)) if settings.tiny else (_TARGETS, (128, 64), (False, True))
    with ThreadPoolExecutor() as pool:
        yield from pool.map(lambda case: _row(*case), itertools.product((False, True), *cases))


def _row(backward: bool, target: str, head_dim: int, causal: bool) -> Row:
    row = Row(f"{target} {'backward' if backward else 'forward'} d{head_dim} {'causal' if causal else 'full'}")
    with row.attempt(OURS):
        attend = ak.Attention(mask=Causal() if causal else None)
        program = attend.emit(target, head_dim=head_dim, dtype=torch.bfloat16, backward=backward)
        program = program.backward or program
        resources = [kernel.compile().resources for kernel in program.kernels]
        row.figures = {
            "registers": max(each.registers for each in resources),
            "spills": max(each.spills for each in resources),
            "scratch bytes": max(each.scratch_bytes for each in resources),
            "waves a SIMD": min(each.occupancy for each in resources if each.occupancy is not None),
        }
        if head_dim == _LOOP_HEAD_DIM and not causal and not backward:
            mix = loop_mix(program.compile().assembly)
            row.figures |= {
                "vector": mix.vector,
                "matrix": mix.matrix,
                "LDS": mix.shared,
                "global": mix.global_memory,
                "barriers": mix.barrier,
            }
    return row
