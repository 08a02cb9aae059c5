"""Checks an implementation, and says what it costs: by timing it, or by an estimate where its GPU is absent."""

from __future__ import annotations

import contextlib
import math
from typing import ClassVar, NamedTuple

import attrs
import torch

from attnkit._errors import LaunchError, Unavailable
from attnkit.blueprint import Config, Implementation
from attnkit.cli.measure import attending, choose_device, inaccuracy, warm_times
from attnkit.cli.passes import Passes
from attnkit.cli.printing import duration
from attnkit.cli.static_report import kernel_report
from attnkit.cli.workload import Tensors, Workload
from attnkit.dsl import ir
from attnkit.ops import modes
from attnkit.runtime.devices import executor_for
from attnkit.targets import Target

_CHECKED_LENGTHS = (300, 333)
"""Queries and keys: enough for several tiles of each, and a multiple of none."""
_NOISE = 0.02


class Cost(NamedTuple):
    """Lower is better."""

    rank: tuple[float, ...]
    text: str


class Trial(NamedTuple):
    """An implementation that was compiled, under the table that forces it."""

    table: Implementation
    config: Config
    cost: Cost


def judge_for(workload: Workload, target: Target) -> Judge:
    """A judge that times, if this machine has the target."""
    device = choose_device("cpu" if target.vendor == "cpu" else None)
    if executor_for(device).target.name == target.name:
        return _Timing(device, workload.tensors().to(device), _sample(workload).to(device))
    return _Estimating(target, workload, _sample(workload))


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
        output = attending(config.blueprint, sample)()
    failure = inaccuracy(output, config.blueprint, sample)
    if failure is not None:
        raise LaunchError(f"wrong result: {failure}")


@attrs.frozen
class _Timing:
    unseen: ClassVar[tuple[str, ...]] = ()
    device: torch.device
    tensors: Tensors
    sample: Tensors

    @property
    def method(self) -> str:
        return f"timed on {torch.cuda.get_device_name(self.device) if self.device.type == 'cuda' else 'this CPU'}"

    def assess(self, config: Config, best: Trial | None) -> tuple[Cost, bool]:
        _verify(config, self.sample, contextlib.nullcontext())
        # Clocks and load drift during a search, so the champion is timed again beside each challenger.
        rivals = [config] if best is None else [config, best.config]
        seconds, *others = warm_times([attending(each.blueprint, self.tensors) for each in rivals], self.device)
        text = duration(seconds) + "".join(f", against {duration(each)}" for each in others)
        return Cost((seconds,), text), all(seconds < each * (1 - _NOISE) for each in others)


@attrs.frozen
class _Estimating:
    """The issue model ranks AMD's loops of matrix instructions. Other kernels have only their traffic to go by."""

    target: Target
    workload: Workload
    sample: Tensors

    @property
    def unseen(self) -> tuple[str, ...]:
        return ("batch",) if self.target.costs else ("memory", "schedule", "batch")

    @property
    def method(self) -> str:
        basis = "the issue model" if self.target.costs else "static counts"
        return f"ranked by {basis}, not timed, as this machine has no {self.target}"

    def assess(self, config: Config, best: Trial | None) -> tuple[Cost, bool]:
        cost = self._cost(config)
        # A model is no finer than a timing, so its cycles too must be clearly fewer.
        *faults, cycles, traffic = cost.rank
        better = best is None or (*faults, cycles / (1 - _NOISE), traffic) < best.cost.rank
        if better:
            _verify(
                config, self.sample, (modes.simulate if self.target.vendor == "amd" else modes.interpret)(self.target)
            )
        return cost, better

    def _cost(self, config: Config) -> Cost:
        """The kind of product; spills; bank conflicts, which the model leaves out; its cycles; traffic."""
        problem, stage = self.workload.problem, config.stage_config
        passes = Passes.trace(config.blueprint, problem, self.target).passes["forward"]
        kernel = next(each.kernel for each in passes if each.products)
        report, rows = kernel_report(kernel), stage.queries.size
        if "not_compiled" in report:
            raise Unavailable(report["not_compiled"])
        padding, width = -(-problem.q_len // rows) * rows / problem.q_len, stage.head.size + stage.value.size
        # A step's keys and values are fetched once for the stage, and read once by each partition.
        token_bytes = width * config.request.dtype("key").bytes
        traffic = token_bytes * (1 / rows + 1 / (stage.elements_in_partition.seq_q or 1)) * padding
        text = f"{report['registers']} registers, {report['spills']} spills, {traffic:.3g} bytes a score"
        cycles, conflict = math.inf, 1
        if model := report["model"]:
            cycles = width * padding / model["useful"]
            conflict = max((each["degree"] for each in report["bank_conflicts"] if each["in_loop"]), default=1)
            text += f", {model['useful']:.0%} useful, limited by {model['limit']}"
            text += f", {conflict}-way bank conflicts" * (conflict > 1)
        return Cost((_slowness(kernel), report["spills"], conflict, cycles, traffic), text)


Judge = _Timing | _Estimating
"""`assess` gives a cost and whether it beats the best so far, or raises `LaunchError` if the results are wrong.
`unseen` names the traits whose effect it cannot see, and `method` tells the user how it ranks."""


def _slowness(kernel: ir.Kernel) -> int:
    """Of its best product: wgmma, another matrix instruction, or none."""
    instructions = (node.attrs["product"].instruction for node in ir.walk(kernel.body) if node.op == "product")
    return min((0 if each.asynchronous else 1 for each in instructions if each), default=2)
