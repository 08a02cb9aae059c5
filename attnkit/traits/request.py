"""What a component is told when it expands its config."""

from __future__ import annotations

import math
from typing import Literal

import attrs

from attnkit.targets import DType, Target
from attnkit.traits.tiling import Precision


@attrs.frozen
class InputSpec:
    """A run-time input as a kernel sees it."""

    name: str
    dtype: DType
    ndim: int | None
    """None for a Python number."""
    repeats: tuple[int, ...] = ()
    """Dimensions along which it is known to have one value, as a padding mask has along the queries."""
    spoilable: bool = False


@attrs.frozen
class Stored:
    """How a tensor lies in memory, where that is not in the call's own dtype."""

    format: str
    """The name of its torch dtype."""
    columns: int

    @property
    def dtype(self) -> DType:
        """What a kernel loads. An 8-bit float is decoded from its bits."""
        return DType.int8 if self.format.startswith("float8") else DType.of(self.format)


@attrs.frozen
class Selection:
    """What the lists of a call with `selected` keys are like."""

    block: int = 1
    """The keys for which one entry stands."""
    heads: int = 1
    """How many neighbouring query heads have both their lists and their keys in common."""
    as_sets: bool = False
    """Whether a repeated entry counts once. Kernels are then given each list in rising order, without repeats."""
    by_blocks: bool = False
    """Whether a forward job takes one block for many queries, each place of a list being a split of its row."""


@attrs.frozen(kw_only=True, cache_hash=True)
class Signature:
    """All that a kernel knows of a call. Lengths and counts are not here, so new ones need no new kernel."""

    dtype: DType
    """The queries' and the output's. With quantised queries, the output's alone."""
    head_dim: int
    value_dim: int
    aligned: bool = True
    """Whether every row from which tiles are copied starts on a 16-byte boundary."""
    grain: int = 0
    """If some of the caller's rows do not, the elements that still divide the address of each."""
    narrow: bool = True
    """Whether the rows of one tile lie within 2 GiB."""
    positive_scale: bool = True
    """Whether the scale lies between 2⁻²⁰ and 2²⁰, so that it can be folded into an exponent."""
    few_queries: bool = False
    """Whether the tile is the narrow one of decoding: at most four queries a sequence, on average. It may be more
    on the CPU, or where a GPU's wide tile is slow."""
    mixed: bool = False
    """Whether a second kernel, with the other tile, takes the sequences that suit it."""
    splits: bool = False
    """Whether keys may be split among cubes."""
    invariant: bool = False
    """Whether a sequence's splits must follow from its own lengths alone."""
    group_rows: int = 0
    """With few queries on the CPU, the rows of a tile that a group's heads can fill: 1 to 64, or 0 for 4."""
    many_queries: bool = False
    """On a CPU with a matrix instruction for the dtype, whether sequences have enough for a larger tile."""
    whole_heads: bool = False
    """In training on the CPU, whether the batch's heads of keys divide well among the threads."""
    few_key_tiles: bool = False
    """In training on a GPU, whether tiles of keys are so few and so long that several cubes should share each."""
    short_jobs: bool = False
    """On Hopper, whether padding and each job's start and end would take much of a large tile's time."""
    few_keys: bool = False
    """On Hopper, whether a sequence has so few that the backward pass, and a head above 192, want small cubes."""
    queries: Literal["dense", "packed"] = "dense"
    keys: Literal["dense", "packed", "paged", "cached"] = "dense"
    """A cache with no page table is "cached"."""
    page_size: int = 0
    chosen_rows: bool = False
    """Whether each sequence is told its row of the block table, or with no table its page."""
    wide_indices: tuple[str, ...] = ()
    """The names of the offsets, lengths and tables that are int64."""
    selected: bool = False
    """Whether each query has a list of the keys that it sees."""
    selection: Selection = Selection()
    ranked_heads: int = 0
    """For `top_k`, how many heads' scores are summed. The output is then lists of keys."""
    shared_values: bool = False
    """Whether the values are the first columns of the keys."""
    query: Stored | None = None
    key: Stored | None = None
    value: Stored | None = None
    output: Stored | None = None
    dropout: bool = False
    """Whether the blueprint's dropout is applied."""
    inputs: tuple[InputSpec, ...] = ()
    read_ahead: tuple[str, ...] = ()
    """Those of "query", "key" and "value" that a pass of their own reads into a workspace, in the call's dtype."""

    tiled_pairs: bool = False
    """Whether hooks' tensors of pairs may be read in tiles, for which the launcher must look at their strides."""
    pairs: tuple[DType, ...] = ()
    """The types of those tiles that stage memory may bring in for the scores."""
    irregular: bool = False
    """On Hopper, whether the mask is no band, and so needs a table."""
    fetches: int = 0
    """The registers that each score's other operands take: one for a term on a line, and two for any other lookup."""
    fewest_fetches: int = 0
    """The same in aligned tiles, where an image's offsets follow diagonals, and if tables have few classes."""

    @property
    def pair_streams(self) -> list[str]:
        """The names of their streams."""
        return [f"pairs_{number}" for number in range(len(self.pairs))]

    @property
    def for_any_strides(self) -> Signature:
        """The same call, for kernels that assume nothing of how hooks' tensors lie."""
        inputs = tuple(attrs.evolve(each, repeats=()) for each in self.inputs)
        return attrs.evolve(self, tiled_pairs=False, pairs=(), inputs=inputs)

    @property
    def in_place(self) -> Signature:
        """The same call, as that pass sees it."""
        return attrs.evolve(self, read_ahead=(), aligned=self.aligned and not self.grain) if self.read_ahead else self

    @property
    def realigned(self) -> bool:
        """Whether the tensors are read ahead, and the output's gradient too, so that their rows are aligned."""
        return self.aligned and self.grain > 0

    def stored(self, name: str) -> Stored | None:
        """How the tensor that a kernel reads or writes under this name is stored, if specially."""
        forms = {"query": self.query, "key": self.key, "value": self.value, "output": self.output}
        return None if name in self.read_ahead else forms.get(name)

    def page_run(self, tokens: int) -> int:
        """The longest run that divides both a page and a tile of so many keys, and is a power of two."""
        common = math.gcd(self.page_size, tokens)
        return common & -common

    @property
    def alignment(self) -> int:
        """The elements that divide the address of every row of the caller's."""
        return self.grain or (16 // self.dtype.bytes if self.aligned else 1)


@attrs.frozen(kw_only=True, cache_hash=True)
class GemmSignature(Signature):
    """All that a kernel knows of alpha · A · Bᵀ. To a tile, A's rows are queries, B's are keys, and a step is a head.

    `aligned` and `narrow` speak of A and B. Sizes are only classed, so new ones choose among a few kernels.
    """

    head_dim: int = 64
    value_dim: int = 64
    out_dtype: DType
    rows: Literal[1, 4, 16, 64] | None = None
    """The least of these that A's rows do not exceed, if any."""
    share: Literal[4096, 16384, 32768] | None = None
    """Likewise for the result's elements to a processor: tiles that large take one round. The least, with few rows."""
    split: bool = False
    """Whether the sums are so few and so long that several cubes should be able to share each."""
    transposed: tuple[bool, bool] = (False, False)
    """Whether the columns of A, and of B, are contiguous instead of the rows."""
    out_rows: Literal["aligned", "contiguous", "strided"] = "aligned"
    tensor_alpha: bool = False
    """Whether alpha is read from memory."""


@attrs.frozen(kw_only=True)
class Request:
    """The target, the call and the dtypes for which a kernel is wanted."""

    target: Target
    signature: Signature
    precision: Precision
    deterministic: bool = False
    """Whether sums that several cubes add to must be reproducible."""

    def dtype(self, role: str) -> DType:
        """The dtype of a role of `Precision`."""
        return DType.of(getattr(self.precision, role))

    def coded(self, role: str) -> bool:
        """Whether the 8-bit codes of queries, keys or values are multiplied as they are, and scaled afterwards."""
        return role in ("query", "key", "value") and self.dtype(role).bytes == 1

    def rounded(self, role: str) -> bool:
        """Whether those codes are not stored, so that the kernel makes them. Only the queries' can be."""
        return self.coded(role) and self.signature.stored(role) is None
