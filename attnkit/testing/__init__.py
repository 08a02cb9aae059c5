"""The kit for testing attention variants and components."""

from attnkit.testing.accuracy import Accuracy, assert_accurate, assert_accurate_gradients
from attnkit.testing.dense import reference

__all__ = ["Accuracy", "assert_accurate", "assert_accurate_gradients", "reference"]
