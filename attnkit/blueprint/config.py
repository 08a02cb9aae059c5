"""The result of expansion."""

from __future__ import annotations

import attrs

from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.traits import (
    Batch,
    Request,
    RunningState,
    Schedule,
    ScheduleConfig,
    StageAttention,
    StageConfig,
    StageMemory,
)


@attrs.frozen(kw_only=True)
class Config:
    """Everything that shapes a kernel, settled and hashable."""

    blueprint: Blueprint
    request: Request
    routine: str
    implementation: Implementation
    """Complete. Forcing it gives this config again."""
    state: RunningState
    stage: StageAttention
    stage_config: StageConfig
    memory: StageMemory
    schedule: Schedule
    schedule_config: ScheduleConfig
    batch: Batch
    shared_bytes: int
