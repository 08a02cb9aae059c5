"""The kit for testing attention variants and components."""

from attnkit.testing.accuracy import Accuracy, assert_accurate, assert_accurate_gradients
from attnkit.testing.contracts import check
from attnkit.testing.dense import reference
from attnkit.testing.harness import Harness

__all__ = ["Accuracy", "Harness", "assert_accurate", "assert_accurate_gradients", "check", "reference"]
