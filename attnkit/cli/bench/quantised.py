"""Attention on 8-bit matrix instructions, with and without the time to quantise, beside unquantised peers."""

import functools
from collections.abc import Iterator

from attnkit.cli.bench import reference
from attnkit.cli.bench.contest import race, warm_calls
from attnkit.cli.bench.peers import all_peers
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Tensors
from attnkit.cli.bench.throughput import ours
from attnkit.cli.bench.timing import Call
from attnkit.ops.quantisation.quantiser import values_of
from attnkit.ops.quantisation.sage import prepare, sage_attention

_MODES = ("all_fp8", "qk_int8", "qk_int8_pv_fp8")
_BLOCK = 128
_FP8_WEIGHTS_LIMIT = 5e-2


def quantised(settings: Settings) -> Iterator[Row]:
    """Each result is checked against float64 attention over the same codes and scales."""
    shape = settings.shapes.variant
    for mode in _MODES:
        for causal in (False, True):
            row = Row(f"{shape} {mode} {'causal' if causal else 'full'}", mode)
            tensors = settings.tensors(shape, row.case, training=False)
            formula = reference.Formula(mask=reference.causal if causal else None)
            calls: dict[str, Call] = {}
            with row.attempt(OURS):
                given = prepare(*tensors[:3], mode, _BLOCK)
                q, k, v = map(values_of, given)
                exact = Tensors(q, k, v, tensors.upstream)
                limit = _FP8_WEIGHTS_LIMIT if settings.gpu and "fp8" in mode else None
                for name, operands in (OURS, given), ("with quantising", tensors[:3]):
                    call = functools.partial(sage_attention, *operands, mode=mode, block=_BLOCK, causal=causal)
                    reference.check(formula, exact, [call()], limit=limit)
                    calls[name] = call
            unquantised = [ours(causal, name="unquantised"), *all_peers(settings, causal)]
            calls |= warm_calls(row, unquantised, tensors, backward=False)
            yield race(row, calls, settings, functools.partial(settings.rate, formula.flops(shape, settings.device)))
