"""Median times of calls that take turns."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

from attnkit.cli.bench.settings import Settings

Call = Callable[[], object]
Timer = Callable[[], list[float]]
"""Takes one turn, and returns the seconds of each call in it."""

_ROUNDS = 6
_GPU_TURN_SECONDS = 0.015
_CPU_TURN_SECONDS = 0.1
_REST_SECONDS = 0.025  # A GPU slows as it heats, and a CPU peer's idle threads spin for a while.
_MOST_CALLS = 30
_FLUSH_BYTES = 256 << 20  # More than any L2 cache, and as much as MI300X's last level.
_HOST_CALLS = 200  # Few enough that the device's queue never fills and blocks the host.


def median_seconds(calls: Mapping[str, Call], settings: Settings) -> dict[str, float]:
    """The time that each call, already warm, keeps the device busy."""
    if settings.gpu:
        cache = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=settings.device)
        return _take_turns({name: _gpu_timer(call, cache.zero_) for name, call in calls.items()}, settings)
    return _take_turns({name: _cpu_timer(call) for name, call in calls.items()}, settings)


def median_host_seconds(calls: Mapping[str, Call], settings: Settings, count: int = _HOST_CALLS) -> dict[str, float]:
    """The time until each call returns, over turns of `count` calls."""

    def timer(call: Call) -> Timer:
        def turn() -> list[float]:
            settings.synchronize()
            return [_host_seconds(call) for _ in range(count)]

        return turn

    return _take_turns({name: timer(call) for name, call in calls.items()}, settings)


def _take_turns(timers: Mapping[str, Timer], settings: Settings) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for name in _turns(list(timers), 1 if settings.tiny else _ROUNDS):
        time.sleep(_REST_SECONDS)
        samples[name] += timers[name]()
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts with another contender, so that none always has the coolest chip."""
    return (names[(start + place) % len(names)] for start in range(rounds) for place in range(len(names)))


def _host_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _calls_in(turn: float, each: float) -> int:
    return min(_MOST_CALLS, math.ceil(turn / each))


def _cpu_timer(call: Call) -> Timer:
    count = _calls_in(_CPU_TURN_SECONDS, _host_seconds(call))
    return lambda: [_host_seconds(call) for _ in range(count)]


def _gpu_timer(call: Call, flush: Call) -> Timer:
    _launch(call, flush, count=1, lead=0)  # The allocator settles here, and not in the estimates.
    flush_seconds = min(_launch(flush, flush, count=3, lead=4)[0])
    (device_seconds,), host_seconds = _launch(call, flush, count=1, lead=4)
    count = _calls_in(_GPU_TURN_SECONDS, device_seconds)
    # The device works through these flushes while the host queues the whole turn, so it never waits for a launch.
    lead = math.ceil(1.5 * count * host_seconds / flush_seconds)
    return lambda: _launch(call, flush, count, lead)[0]


def _launch(call: Call, flush: Call, count: int, lead: int) -> tuple[list[float], float]:
    """The device's seconds for each call, and the host's for queueing them all."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for _ in range(lead):
        flush()
    began = time.perf_counter()
    for start, end in events:
        flush()
        start.record()
        call()
        end.record()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in events], queued - began
