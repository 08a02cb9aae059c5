"""The tile language. Python runs at compile time; operations on tiles are traced into a kernel."""

# What is imported but not listed serves attnkit's own kernels, and is no part of the public interface.
# ruff: noqa: F401

from attnkit.dsl import torch_dispatch  # it gives tiles torch's functions
from attnkit.dsl.bins import Bins, number_among
from attnkit.dsl.checks import Requirement, check, enforce, failed, postponed, valid_where
from attnkit.dsl.composite import watch
from attnkit.dsl.control import (
    Prologue,
    Turns,
    Variable,
    barrier,
    by_strips,
    discarded,
    interleave,
    keep_order,
    loop,
    opaque,
    padded,
    plane_count,
    read_ahead,
    resident_cubes,
    role,
    when,
)
from attnkit.dsl.counters import Counters, Queue
from attnkit.dsl.credits import Credits, Share, at_coordinates, extremes, vanishes_with
from attnkit.dsl.derivatives import Load, loads_behind, vjp
from attnkit.dsl.edges import Edges
from attnkit.dsl.functions import (
    Value,
    aligned_parts,
    bitcast,
    ceil_div,
    cos,
    divide,
    exp,
    exp2,
    factor,
    floor,
    full,
    iota,
    known,
    log,
    log2,
    maximum,
    minimum,
    nearest,
    nonnegative,
    rsqrt,
    sin,
    sqrt,
    tanh,
    where,
    widen_float8,
)
from attnkit.dsl.hoisting import Timing, hoisting
from attnkit.dsl.in_flight import InFlight
from attnkit.dsl.indexed import Indexed
from attnkit.dsl.ir import Kernel
from attnkit.dsl.lookups import Lookup, indexed_by, serving_lookups, standing_for
from attnkit.dsl.plateaus import Plateau, levelled, on_plateau, plateaus
from attnkit.dsl.products import Pending, product
from attnkit.dsl.ranges import verdict
from attnkit.dsl.reductions import any_in_plane, fold_plane, reduce_max, reduce_min, reduce_sum, running_sum
from attnkit.dsl.shared import Shared, SharedBuffer, Signal, commit_copies, shared_bytes_left, wait_copies
from attnkit.dsl.shifts import column_shifts, shift_between
from attnkit.dsl.sides import ends, may_wrap, regrouped, rows_within, sides, summed
from attnkit.dsl.solving import Intervals, depends_on, intervals, is_same, loaded_types, symbol
from attnkit.dsl.special import log1p, sigmoid, softplus
from attnkit.dsl.tensor import Tensor, prefetch
from attnkit.dsl.terms import CLASSES, SQUARES, Terms, Varies, fetches, is_on_lines
from attnkit.dsl.tile import Tile, as_tile
from attnkit.dsl.tracing import cube_count, cube_index, kernel, launch, processors, scalar, target, wait_for_leader

__all__ = [
    "Counters",
    "Pending",
    "Queue",
    "Shared",
    "SharedBuffer",
    "Signal",
    "Tensor",
    "Tile",
    "Turns",
    "Value",
    "Variable",
    "any_in_plane",
    "barrier",
    "bitcast",
    "ceil_div",
    "check",
    "commit_copies",
    "cos",
    "cube_count",
    "cube_index",
    "exp",
    "exp2",
    "floor",
    "full",
    "interleave",
    "iota",
    "keep_order",
    "known",
    "log",
    "log1p",
    "log2",
    "loop",
    "maximum",
    "minimum",
    "nonnegative",
    "plane_count",
    "prefetch",
    "processors",
    "product",
    "read_ahead",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "resident_cubes",
    "role",
    "rsqrt",
    "running_sum",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
    "target",
    "vjp",
    "wait_copies",
    "wait_for_leader",
    "watch",
    "when",
    "where",
]
