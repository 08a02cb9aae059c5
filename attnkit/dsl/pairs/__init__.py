"""Programs over the visible (query, key) pairs: traced once, differentiated at will, and cut into sweeps."""

from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import KEY, PAIRS, QUERY, ROWS, Domain, Graph, Operand, Term
from attnkit.dsl.pairs.patterns import (
    exponent_of,
    is_mixture,
    is_proportional,
    is_same,
    softmax_in,
    stabilised,
    without_nan,
)
from attnkit.dsl.pairs.planner import schedule
from attnkit.dsl.pairs.program import Program
from attnkit.dsl.pairs.replay import Predicate, Replay
from attnkit.dsl.pairs.shifts import shifted
from attnkit.dsl.pairs.sweep import Addend, Search, Sweep

__all__ = [
    "KEY",
    "PAIRS",
    "QUERY",
    "ROWS",
    "Addend",
    "Domain",
    "Graph",
    "Node",
    "Operand",
    "Predicate",
    "Program",
    "Replay",
    "Search",
    "Sweep",
    "Term",
    "exponent_of",
    "is_mixture",
    "is_proportional",
    "is_same",
    "schedule",
    "shifted",
    "softmax_in",
    "stabilised",
    "without_nan",
]
