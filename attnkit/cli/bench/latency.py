"""The time of first calls, in new processes with an empty kernel cache, and the host's time for a warm call."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import attrs
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit as ak
from attnkit.cli.bench.contest import Contender, warm_calls
from attnkit.cli.bench.reference import Formula, causal
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape
from attnkit.cli.bench.throughput import ours
from attnkit.cli.bench.timing import median_host_seconds
from attnkit.cli.measure import elapsed
from attnkit.targets import DType

_FIRST_KERNEL = Shape(1, 1, 1, 16, 64)
_NEW_KERNEL = Shape(1, 2, 2, 256, 128)
_ROW_MARK = "row: "  # Libraries may print too.
_START = f"""
import json, sys, time, torch
q = torch.randn(1, 1, 16, 64, device=sys.argv[2], dtype=getattr(torch, sys.argv[3]))
start = time.perf_counter()
import attnkit
attnkit.attention(q, q, q).cpu()
figures = {{{OURS!r}: time.perf_counter() - start}}
print({_ROW_MARK!r} + json.dumps(dict(case="import and first call from the disk cache, s", figures=figures)))
"""
"""This module imports attnkit, and so cannot time that."""


def latency(settings: Settings) -> Iterator[Row]:
    """The processes share a new cache: the first fills it, and the others read it."""
    with tempfile.TemporaryDirectory(prefix="attnkit-bench-") as cache:
        for program in (["-m", __name__, "empty"], ["-m", __name__, "filled"], ["-c", _START, "filled"]):
            process = subprocess.run(
                [sys.executable, *program, str(settings.device), DType.of(settings.dtype).name],
                env={**os.environ, "ATTNKIT_CACHE_DIR": cache},
                capture_output=True,
                text=True,
            )
            for line in process.stdout.splitlines():
                if line.startswith(_ROW_MARK):
                    yield Row(**json.loads(line.removeprefix(_ROW_MARK)))
            if process.returncode:
                raise RuntimeError(f"the measuring process ended with {process.returncode}: {process.stderr[-200:]}")


def _measure(stage: str, settings: Settings) -> Iterator[Row]:
    # The first kernel also pays for importing and starting the compilers.
    ours(causal=False).results(settings.tensors(_FIRST_KERNEL, "first", training=False), backward=False)
    if stage == "empty":
        yield _first_call("first call of a new kernel, s", ours(causal=True), False, settings)
        variant = Contender(OURS, ak.Attention(score=_damped, mask=causal), Formula(_damped, causal))
        yield _first_call("first forward and backward of a new variant, s", variant, True, settings)
    else:
        yield _first_call("first call from the disk cache, s", ours(causal=True), False, settings)
        yield _warm_call(settings)


def _damped(
    score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor
) -> torch.Tensor:
    return 20 * torch.tanh(score / 20) - 0.01 * (q_idx - kv_idx)


def _first_call(case: str, contender: Contender, backward: bool, settings: Settings) -> Row:
    row, tensors = Row(case), settings.tensors(_NEW_KERNEL, case, training=backward)
    with row.attempt(OURS):
        results: list[torch.Tensor] = []
        seconds = elapsed(lambda: results.extend(contender.results(tensors, backward)), settings.device)
        # A first call cannot be checked beforehand, so a wrong one's time is withheld instead.
        contender.verify(tensors, results)
        row.figures[OURS] = seconds
    return row


def _warm_call(settings: Settings) -> Row:
    row, tensors = Row("host time of a warm call, µs"), settings.tensors(_FIRST_KERNEL, "warm", training=False)
    contenders = [Contender(OURS, ak.attention, Formula()), Contender("SDPA", scaled_dot_product_attention)]
    seconds = median_host_seconds(warm_calls(row, contenders, tensors, backward=False), settings)
    row.figures = {name: each * 1e6 for name, each in seconds.items()}
    return row.compared()


if __name__ == "__main__":
    for measured in _measure(sys.argv[1], Settings(torch.device(sys.argv[2]), dtype=getattr(torch, sys.argv[3]))):
        print(_ROW_MARK + json.dumps(attrs.asdict(measured)), flush=True)
