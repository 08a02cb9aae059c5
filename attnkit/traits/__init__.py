"""One Protocol for each kind of component, and the records that pass between them."""

# What is imported but not listed serves attnkit's own kernels, and is no part of the public interface.
# ruff: noqa: F401

from attnkit._errors import AttnkitError, InvalidConfig, Unavailable
from attnkit.traits.batch import Batch, Extent, Work
from attnkit.traits.defaults import (
    BatchMembers,
    BufferMembers,
    GradientMembers,
    HookMembers,
    JobMembers,
    MemoryMembers,
    PartitionerMembers,
    ScheduleMembers,
    StateMembers,
    TileMembers,
)
from attnkit.traits.gradient import (
    DifferentiableState,
    Gradient,
    GradientAttention,
    GradientConfig,
    Pass,
    Pullback,
    StreamedGradient,
)
from attnkit.traits.hooks import Mask, MaskFunction, Reader, Score, Site, Writer, inputs_taken_by, leaves
from attnkit.traits.inputs import SPOILT, AtLeast, CallSizes, Input, OneOr, Shapes, Size
from attnkit.traits.messages import brief
from attnkit.traits.pipeline import Buffers, Job, Phase, Read, Schedule, ScheduleConfig, StageMemory, Step, Stream
from attnkit.traits.request import GemmSignature, InputSpec, Request, Selection, Signature, Stored
from attnkit.traits.row import KeySum, Row, RowMax, RowSum, Statistic
from attnkit.traits.stage import Shortcut, StageAttention, StageConfig, StageWork
from attnkit.traits.state import Fields, Observation, Rows, RunningState, Scores, Summary
from attnkit.traits.tile import PartitionConfig, Partitioner, TileAttention, TileConfig
from attnkit.traits.tiling import Precision, Sizes, Tiling

__all__ = [
    "AtLeast",
    "Batch",
    "BatchMembers",
    "BufferMembers",
    "Buffers",
    "CallSizes",
    "DifferentiableState",
    "Extent",
    "Fields",
    "GemmSignature",
    "Gradient",
    "GradientAttention",
    "GradientConfig",
    "GradientMembers",
    "HookMembers",
    "Input",
    "InvalidConfig",
    "Job",
    "JobMembers",
    "Mask",
    "MaskFunction",
    "MemoryMembers",
    "Observation",
    "OneOr",
    "PartitionConfig",
    "Partitioner",
    "PartitionerMembers",
    "Pass",
    "Phase",
    "Precision",
    "Pullback",
    "Read",
    "Reader",
    "Request",
    "Row",
    "Rows",
    "RunningState",
    "Schedule",
    "ScheduleConfig",
    "ScheduleMembers",
    "Score",
    "Scores",
    "Selection",
    "Shapes",
    "Shortcut",
    "Signature",
    "Site",
    "Sizes",
    "StageAttention",
    "StageConfig",
    "StageMemory",
    "StageWork",
    "StateMembers",
    "Statistic",
    "Step",
    "Stored",
    "Stream",
    "StreamedGradient",
    "Summary",
    "TileAttention",
    "TileConfig",
    "TileMembers",
    "Tiling",
    "Unavailable",
    "Work",
    "Writer",
]
