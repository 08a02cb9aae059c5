"""The implementations that tuning may try, and which of them lie next to each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint, Config, Implementation, Proposal, forms
from attnkit.blueprint.backward import without_planes
from attnkit.blueprint.blueprint import forced_for, overlay
from attnkit.blueprint.expansion import expand, settle_tiling
from attnkit.blueprint.registry import kinds
from attnkit.blueprint.routine import routines
from attnkit.blueprint.selection import objection
from attnkit.components import MatrixTile
from attnkit.traits import Request, Sizes, TileMembers, Tiling

_PIPELINE = ("memory", "schedule", "batch")
_COMPONENTS = ("tile", "partitioner", "stage", *_PIPELINE)
_COLUMNS = (16, 32, 48, 64, 80, 96, 128, 192, 256)
_PLANES = (1, 2, 4, 8, 12, 16)
_COUNTS = {"buffers": (1, 2, 3), "resident_cubes": (1, 2, 3)}


@attrs.frozen
class Space:
    """Whatever `blueprint` forces stays as it is. A point is a `Proposal`, whose sizes survive a change of tile."""

    blueprint: Blueprint
    request: Request
    unseen: tuple[str, ...]
    """The traits whose effect the judge cannot see, and which are therefore left as they are."""

    @property
    def _fixed(self) -> Implementation:
        return forced_for(self.blueprint, self.request.target.name)

    def point(self, config: Config) -> Proposal:
        """Where a config lies."""
        components = {name: getattr(config.implementation, name) for name in _COMPONENTS}
        components["partitioner"] = without_planes(components["partitioner"])
        sizes, planes = config.stage_config.elements_in_partition, config.stage_config.planes
        return Proposal(
            components=Implementation(**components), rows=sizes.seq_q or 1, columns=sizes.seq_kv or 1, planes=planes
        )

    def starts(self, first: Config) -> Iterator[Proposal]:
        """`first`, and the first proposal of each routine that fits. Any of them can keep its batch order."""
        yield self.point(first)
        kept: dict[str, Any] = {"batch": first.batch} if "batch" in self.unseen else {}
        for routine in routines("attention"):
            if objection(routine, self.request, self._fixed, self.blueprint) is None:
                for point in list(routine.propose(self.request, self._fixed, self.blueprint))[:1]:
                    yield point.replace(**kept)

    def neighbours(self, point: Proposal) -> Iterator[Proposal]:
        """The points that differ in one choice; small changes of size come first."""
        sizes = [("columns", each) for each in _COLUMNS] + [("planes", each) for each in _PLANES]
        sizes += [("rows", point.rows * 2), ("rows", max(point.rows // 2, 1))]

        def distance(change: tuple[str, int]) -> float:
            return max(change[1] / getattr(point, change[0]), getattr(point, change[0]) / change[1])

        changes: list[dict[str, Any]] = [dict([each]) for each in sorted(sizes, key=distance) if distance(each) <= 2]
        changes.append({"rows": point.rows * 2, "planes": max(point.planes // 2, 1)})
        for name in (each for each in _COMPONENTS if each not in self.unseen):
            changes += [{name: each} for each in self._alternatives(name, getattr(point.components, name))]
        return (point.replace(**change) for change in changes)

    def _alternatives(self, trait: str, component: Any) -> Iterator[Any]:
        if TileMembers.of(component).matrix_instruction:
            usable = (each for each in self.request.target.instructions if each.dtype is self.request.dtype("key"))
            yield from (MatrixTile(each.name) for each in usable)
        for key, field in forms.fields_of(type(component), trait).items() if attrs.has(type(component)) else ():
            values: tuple[Any, ...] = (True, False) if field.form == forms.Scalar(bool) else _COUNTS.get(key, ())
            if isinstance(field.form, forms.Choice):
                values = tuple(option for _, option in field.form.options)
            for value in values:
                with contextlib.suppress(ValueError):  # the component's own validator says that it is no option
                    yield attrs.evolve(component, **{key: value})
        if trait in _PIPELINE:
            for other in kinds(trait).values():
                fields = forms.fields_of(other, trait).values()
                if other is not type(component) and all(field.default is not forms.REQUIRED for field in fields):
                    yield other()

    def table(self, point: Proposal) -> Implementation:
        """What must be added to the blueprint to force a point."""
        fixed, signature = self._fixed, self.request.signature
        widths = (signature.head_dim, signature.value_dim)
        tiling = settle_tiling(self.request, overlay(fixed, point.components), point, widths)[2]
        partition = Sizes(seq_q=tiling.partition.seq_q, seq_kv=tiling.partition.seq_kv)
        free = {name: getattr(point.components, name) for name in _COMPONENTS if getattr(fixed, name) is None}
        return Implementation(**free, tiling=Tiling(partition=partition, stage=tiling.stage))

    def config(self, table: Implementation) -> Config:
        """The config under a table. Raises if it is invalid, or over a budget."""
        target, tables = self.request.target, dict(self.blueprint.target)
        tables[target.name] = overlay(table, tables.get(target.name, Implementation()))
        config = expand(attrs.evolve(self.blueprint, target=tables), target, self.request.signature)
        stage = config.stage_config
        units = stage.planes * target.plane_size * config.schedule_config.resident_cubes
        budget = min(target.unit_registers, target.processor_registers // units)
        needed = stage.queries.registers * (stage.keys.registers + stage.value.registers)
        if needed > budget:
            raise Unavailable(f"tiling: the scores and the output need {needed} registers a unit, of {budget}.")
        return config
