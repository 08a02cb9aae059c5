"""The block of memory that the threads of one launch share: a header of 32-bit fields, then the kernel's arguments."""

NEXT_CUBE = 0
CUBES = 4
STATUS = 8
"""0, one more than the number of a check that failed, or `OUT_OF_MEMORY`."""
LOCK = 12
ARGUMENTS = 16

OUT_OF_MEMORY = -1
