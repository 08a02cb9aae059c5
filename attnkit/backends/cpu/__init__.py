"""Lowers a kernel to explicit vector LLVM IR.

A lane is a SIMD lane, and register digits become loops over tiles in a scratch arena. `rewrite` gives every memory
access one form, `plan` decides which values need no storage, `schedule` fuses the rest into loop nests, and
`printer` writes those out.
"""

from attnkit.backends.cpu.printer import print_kernel

__all__ = ["print_kernel"]
