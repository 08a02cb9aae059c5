"""Three components for attnkit, written against its public interface."""

from attnkit_example.partitioner import InterleavedPartitioner
from attnkit_example.reader import SmearedKeys
from attnkit_example.tile import TeamTile

__all__ = ["InterleavedPartitioner", "SmearedKeys", "TeamTile"]
