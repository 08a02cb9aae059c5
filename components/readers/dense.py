"""Addressing of [batch, heads, tokens, columns] tensors."""

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Signature


class DenseSequences:
    """The tensors of one call, by role. Every sequence has the same lengths."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._tensors: dict[str, dsl.Tensor] = {}
        query, key = self.declare("query", signature.head_dim), self.declare("key", signature.head_dim)
        self.declare("value", signature.value_dim)
        self.batches, self.heads, self.longest_query = (query.size(dim) for dim in range(3))
        self.kv_heads, self.longest_key = key.size(1), key.size(2)
        self.group = dsl.scalar("group", DType.int32, low=1)

    def declare(self, name: str, columns: int, *, writable: bool = False) -> dsl.Tensor:
        """Add a tensor that is laid out as the queries or the keys are."""
        signature = self._signature
        self._tensors[name] = dsl.Tensor(
            name,
            signature.dtype,
            (None, None, None, columns),
            unit_stride=True,
            alignment=signature.alignment,
            narrow=signature.narrow,
            writable=writable,
        )
        return self._tensors[name]

    def declare_workspace(self, name: str, columns: int) -> None:
        """Add a workspace with a row for each query."""
        shape, signature = (self.batches, self.heads, self.longest_query, columns), self._signature
        self._tensors[name] = dsl.Tensor.workspace(name, signature.dtype, shape, alignment=signature.alignment)

    def extent(self, role: str) -> tuple[Tile, Tile]:
        """The heads of a tensor, and its longest sequence."""
        return (self.kv_heads, self.longest_key) if role in ("key", "value") else (self.heads, self.longest_query)

    def lengths(self, b: Tile) -> tuple[Tile, Tile]:
        """A sequence's queries and keys."""
        return self.longest_query, self.longest_key

    def load(self, name: str, b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        """Read; zero outside the sequence or the head."""
        inside = (token >= 0) & (column >= 0)
        return self._tensors[name].load(b, h, token, column, where=inside, bounded=(2, 3))

    def store(
        self, name: str, value: Tile, b: Tile, h: Tile, token: Tile, column: Tile, where: dsl.Value = True
    ) -> None:
        """Write what lies inside the sequence and the head."""
        self._tensors[name].store(value, b, h, token, column, where=where, bounded=(2, 3))
