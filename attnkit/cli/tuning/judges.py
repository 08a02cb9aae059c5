"""Checks an implementation, and says what it costs: by timing it, or by static counts where its GPU is absent."""

from __future__ import annotations

import contextlib
from typing import ClassVar, NamedTuple, Protocol

import attrs
import torch

from attnkit._errors import InvalidInput, LaunchError
from attnkit.blueprint import Config
from attnkit.cli.measure import choose_device, inaccuracy, inference, warm_times
from attnkit.cli.printing import duration
from attnkit.cli.workload import Tensors, Workload
from attnkit.ops import modes
from attnkit.ops.attention import Attention
from attnkit.runtime.devices import executor_for
from attnkit.runtime.loop_mix import loop_mix
from attnkit.targets import Target

_CHECKED_LENGTHS = (300, 333)
"""Queries and keys: enough for several tiles of each, and a multiple of none."""
_NOISE = 0.02
_PRODUCTS = ("wgmma.", "mma.sync", "v_mfma", "v_wmma")
"""Matrix instructions, each vendor's fastest first."""


class Cost(NamedTuple):
    """Lower is better."""

    rank: tuple[float, ...]
    text: str


class Champion(NamedTuple):
    """The best so far."""

    config: Config
    cost: Cost


class Judge(Protocol):
    """Raises `LaunchError` for an implementation whose results are wrong."""

    timed: ClassVar[bool]

    @property
    def method(self) -> str:
        """How it ranks, for the user."""

    def assess(self, config: Config, best: Champion | None) -> tuple[Cost, bool]:
        """The cost, and whether it beats the best so far."""


def judge_for(workload: Workload, target: Target) -> Judge:
    """A judge that times, if this machine has the target."""
    device = choose_device("cpu" if target.vendor == "cpu" else None)
    if executor_for(device).target.name == target.name:
        return _Timing(device, workload.tensors().to(device), _sample(workload).to(device))
    return _Counting(target, workload, _sample(workload))


def _sample(workload: Workload) -> Tensors:
    """A small problem that selects the same kernel. Tensors from a file are used as they are."""
    if workload.given:
        return workload.tensors()
    problem = workload.problem
    q_len, kv_len = map(min, (problem.q_len, problem.kv_len), _CHECKED_LENGTHS)
    small = attrs.evolve(problem, batch=1, heads=2, kv_heads=1, q_len=q_len, kv_len=kv_len)
    return attrs.evolve(workload, problem=small).tensors()


def _verify(config: Config, sample: Tensors, mode: contextlib.AbstractContextManager[None]) -> None:
    with mode:
        output = inference(config.blueprint, sample)()
    failure = inaccuracy(output, config.blueprint, sample)
    if failure is not None:
        raise LaunchError(f"wrong result: {failure}")


@attrs.frozen
class _Timing:
    timed: ClassVar[bool] = True
    device: torch.device
    tensors: Tensors
    sample: Tensors

    @property
    def method(self) -> str:
        return f"timed on {torch.cuda.get_device_name(self.device) if self.device.type == 'cuda' else 'this CPU'}"

    def assess(self, config: Config, best: Champion | None) -> tuple[Cost, bool]:
        _verify(config, self.sample, contextlib.nullcontext())
        # Clocks and load drift during a search, so the champion is timed again beside each challenger.
        rivals = [config] if best is None else [config, best.config]
        seconds, *others = warm_times([inference(each.blueprint, self.tensors) for each in rivals], self.device)
        text = duration(seconds) + "".join(f", against {duration(each)}" for each in others)
        return Cost((seconds,), text), all(seconds < each * (1 - _NOISE) for each in others)


@attrs.frozen
class _Counting:
    timed: ClassVar[bool] = False
    target: Target
    workload: Workload
    sample: Tensors

    @property
    def method(self) -> str:
        return f"ranked by static counts, not timed, as this machine has no {self.target}"

    def assess(self, config: Config, best: Champion | None) -> tuple[Cost, bool]:
        cost = self._count(config)
        better = best is None or cost.rank < best.cost.rank
        if better:
            _verify(
                config, self.sample, (modes.simulate if self.target.vendor == "amd" else modes.interpret)(self.target)
            )
        return cost, better

    def _count(self, config: Config) -> Cost:
        """The kind of product; spills; whether two planes hide each other's waits; instructions; traffic."""
        problem, stage = self.workload.problem, config.stage_config
        compiled = Attention(config.blueprint).emit(self.target, problem).compile()
        resources, rows = compiled.resources, stage.queries.size
        padding = -(-problem.q_len // rows) * rows / problem.q_len
        # A step's keys and values are fetched once for the stage, and read once by each partition.
        token_bytes = (stage.head.size + stage.value.size) * config.request.dtype("key").bytes
        traffic = token_bytes * (1 / rows + 1 / (stage.elements_in_partition.seq_q or 1)) * padding
        text = f"{resources.registers} registers, {resources.spills} spills, {traffic:.3g} bytes a score"
        instructions = float("inf")
        if self.target.vendor == "amd":
            # Only a softmax loop of matrix instructions, at head size 128, can be counted.
            with contextlib.suppress(InvalidInput):
                mix = loop_mix(compiled.assembly)
                instructions = (mix.vector + mix.shared + mix.scratch + mix.global_memory + mix.barrier) * padding
                text += f", {instructions:.0f} instructions beside the products"
        alone = resources.occupancy is not None and resources.occupancy < 2
        product = next((rank for rank, name in enumerate(_PRODUCTS) if name in compiled.assembly), len(_PRODUCTS))
        return Cost((product, resources.spills, alone, instructions, traffic), text + ", one wave a SIMD" * alone)
