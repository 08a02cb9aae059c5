"""Hardware as data: element types, plane sizes, budgets, and matrix and copy instructions."""

from attnkit.targets.catalog import get_target, target_names
from attnkit.targets.dtypes import DType
from attnkit.targets.target import Feature, MatrixInstruction, Target

__all__ = ["DType", "Feature", "MatrixInstruction", "Target", "get_target", "target_names"]
