"""Into how many splits a sequence's keys are cut. Costs count the steps of one cube."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnkit import dsl
from attnkit.components.kernels.forward.shapes import Shape
from attnkit.dsl import Tile
from attnkit.layout import Axis, register
from attnkit.targets import DType, Feature

FINEST = 7
"""The most jobs of split sequences, for each cube that the chip holds."""
_MOST_SPLITS = 128
_JOB, _SPLIT = 2.0, 1.5
"""The cost of starting and ending any job, and the further cost of storing and merging a partial result."""
_MERGE, _FINE_STEPS = 6, 16
"""The cost of the kernel that merges, and the fewest steps of a job that is split only to even out the rounds."""
_READING = 1.5
"""A wide step's keys take this much longer to read from memory than to multiply."""
_NOMINAL_PROCESSORS = 128
_LEVELS = Axis("level", [register(4)])


class Measure(NamedTuple):
    """What some sequences ask of a tile shape."""

    q_len: Tile
    tiles: Tile
    """Of all heads."""
    typical: Tile
    """The steps of the middle tile."""
    longest: Tile


class Pace:
    """A tile shape on the chip."""

    def __init__(self, shape: Shape, group: Tile) -> None:
        config, self._blocks, self._group = shape.config, shape.blocks, group
        target, launch, self._signature = config.request.target, config.schedule_config, config.request.signature
        self._resident, self._least = launch.resident_cubes, 2 if self._signature.few_queries else 4
        self.cubes = dsl.processors() * launch.resident_cubes
        """As many as keep it busy."""
        by_registers = target.processor_registers // (launch.planes * target.plane_size * target.unit_registers)
        self._held = dsl.processors() * max(min(target.shared_bytes // config.shared_bytes, by_registers), 1)
        self._held = dsl.maximum(self._held, self.cubes)
        alike = self._signature.keys == "dense" and not self._signature.selected
        self._small = target.vendor == "nvidia" and self._signature.few_queries and launch.planes <= 2 and alike
        overlaps = shape.border is not None and Feature.OVERLAPPED_LAUNCH in target.features
        self._fills_in, self._makes_room = shape.fills_in, overlaps and not shape.fills_in
        self.forced = dsl.scalar("num_splits", DType.int32, low=0) if self._signature.splits else dsl.as_tile(1)
        """The caller's number of splits, or zero."""

    @property
    def finest(self) -> Tile:
        """The most jobs that a batch's split sequences have, unless they are batch-invariant."""
        return FINEST * self.cubes + 1

    @property
    def room(self) -> dsl.Value:
        """The most that one has. If it is batch-invariant, the size of the device has no say."""
        return _NOMINAL_PROCESSORS * self._resident if self._signature.invariant else self.finest

    def limited(self, wanted: dsl.Value, steps: Tile, q_len: Tile) -> Tile:
        """The wanted splits of so many steps, or as many as are worth their cost, or the caller's."""
        least: dsl.Value = self._least
        if self._signature.invariant:  # it may have much company, so partial results must be a small part of its bytes
            rows = dsl.minimum(dsl.minimum(q_len, self._blocks.rows) * self._group, self._blocks.rows)
            least = 4 + 32 * rows // self._blocks.columns
        useful = dsl.maximum(dsl.minimum(dsl.minimum(wanted, steps // least), _MOST_SPLITS), 1)
        return dsl.where(self.forced > 0, self.forced, useful)

    def even(self, tiles: Tile, steps: Tile) -> Tile:
        """The splits of equal tiles: as many as fill the chip once, since a second round starts as the first drains.

        Where that would leave the memory idle for long, small cubes take so many that the last round matters little.
        """
        once = dsl.maximum(self.cubes // tiles, 1)
        if not self._small:
            return once
        jobs, enough = tiles * once, dsl.processors() * (self._resident + 5) // 4  # fewer fall behind the memory
        last = dsl.minimum(self.cubes - 1 - (jobs - 1) % self._held, self.cubes // 2)
        idle = dsl.where(jobs > self._held, last, enough - jobs)
        lost = (idle - jobs // 16).to(DType.int64) * (steps // once)
        fine = dsl.minimum(dsl.ceil_div(FINEST * self.cubes // 2, tiles), steps // _FINE_STEPS)
        return dsl.maximum(once, dsl.where(lost > _MERGE * self.cubes, fine, 1))

    def splits(self, measure: Measure, rate: Tile) -> Tile:
        """Each sequence's, at `rate` jobs for each step. A batch-invariant one has those that would suit it alone."""
        wanted = dsl.minimum(measure.typical.to(DType.float32) * rate, _MOST_SPLITS).to(DType.int32)
        if self._signature.invariant:
            wanted = self.room // dsl.maximum(measure.tiles, 1)
        return dsl.nonnegative(self.limited(wanted, measure.typical, measure.q_len))

    def rate(self, fineness: Tile, steps: Tile) -> Tile:
        """That at which so many steps make `fineness` jobs for each cube. An exact quotient must not round down."""
        return (fineness * self.cubes).to(DType.float32) * (1 + 2**-18) / _rough(dsl.maximum(steps, 1.0))

    def rounds(self, jobs: Tile) -> Tile:
        """How long equal jobs take, in multiples of one's cost. Cubes beyond those that keep it busy slow the rest."""
        rest = jobs % self._held
        return _rough(jobs + dsl.where(rest > 0, dsl.maximum(self.cubes - rest, 0), 0)) / self.cubes

    def crowding(self, jobs: Tile) -> Tile:
        """How much longer each takes for that. Cubes that fill in crowd onto the first processors to fall free."""
        together = self._held if self._fills_in else dsl.maximum(dsl.minimum(jobs, self._held), self.cubes)
        return _rough(together) / self.cubes

    def filled_in(self, steps: Tile) -> dsl.Value:
        """How long the other shape, which would take so many of this one's steps, keeps idle processors in use."""
        return _rough(steps * _READING) / self.cubes if self._makes_room else 0.0


def _rough(value: Tile) -> Tile:
    """A float that is divided approximately, which takes a tenth of the instructions."""
    return dsl.Variable.of("rough", value.to(DType.float32)).get()


def job_cost(steps: Tile, splits: Tile) -> Tile:
    """That of one split of so many steps."""
    return _rough(steps) / splits.to(DType.float32) + dsl.where(splits > 1, _JOB + _SPLIT, _JOB)


class Forecast:
    """Lower bounds on the time that a batch takes, for several ways to cut it, if jobs are dealt longest first.

    It is at least the mean load, and the longest job. And jobs above any level of cost take whole rounds.
    """

    def __init__(self, pace: Pace, steps: Tile, ways: Axis, sequences: Axis) -> None:
        self._pace, self._sequences = pace, sequences
        self._level = _rough(steps) / pace.cubes * 0.55 * dsl.exp2(dsl.iota(_LEVELS).to(DType.float32) * math.log2(0.6))
        zero = dsl.full(0, DType.float32, ways, sequences)
        self._total, self._longest = dsl.Variable.of("total", zero), dsl.Variable.of("longest", zero)
        self._jobs = dsl.Variable.of("jobs", dsl.full(0, DType.int32, ways, sequences))
        self._above = dsl.Variable.of("above", dsl.full(0, DType.int32, _LEVELS, ways, sequences))
        self._least = dsl.Variable.of("least", dsl.full(2.0**60, DType.float32, _LEVELS, ways, sequences))

    def add(self, measure: Measure, splits: Tile) -> None:
        """Count some sequences."""
        jobs, cost = measure.tiles * splits, job_cost(measure.typical, splits)
        self._total.set(self._total.get() + jobs.to(DType.float32) * cost)
        self._longest.set(dsl.maximum(self._longest.get(), dsl.where(jobs > 0, job_cost(measure.longest, splits), 0)))
        self._jobs.set(self._jobs.get() + jobs)
        above = (cost >= self._level) & (jobs > 0)
        self._above.set(self._above.get() + dsl.where(above, jobs, 0))
        self._least.set(dsl.where(above, dsl.minimum(self._least.get(), cost), self._least.get()))

    def finish(self, others: Tile) -> tuple[Tile, Tile]:
        """Each way's time, and its longest job. `others` are the steps of the sequences that this shape leaves."""
        pace, along = self._pace, self._sequences
        mean = _rough(dsl.reduce_sum(self._total.get(), along)) / pace.cubes + pace.filled_in(others)
        longest = dsl.reduce_max(self._longest.get(), along)
        alone = longest * pace.crowding(dsl.reduce_sum(self._jobs.get(), along))
        by_level = pace.rounds(dsl.nonnegative(dsl.reduce_sum(self._above.get(), along)))
        by_level = by_level * dsl.reduce_min(self._least.get(), along)
        return dsl.maximum(dsl.maximum(mean, alone), dsl.reduce_max(by_level, _LEVELS)), longest
