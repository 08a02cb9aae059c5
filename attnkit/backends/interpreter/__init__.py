"""The reference interpreter: runs tile IR, traced for any target, on whole logical tiles in NumPy.

It is as unforgiving as hardware is allowed to be, so that a kernel that passes here does not rely on luck.
"""

from attnkit.backends.interpreter.memory import GlobalTensor
from attnkit.backends.interpreter.program import Arguments, Program

__all__ = ["Arguments", "GlobalTensor", "Program"]
