"""Whole calls, with every feature drawn together. `calls.check` runs one."""

import os

import attrs
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from attnkit import components as c
from attnkit.blueprint import Implementation

from . import hooks
from . import strategies as s

SHARDS = int(os.environ.get("ATTNKIT_TEST_SHARDS", 1))
HEADS = st.sampled_from([64, 16, 32, 40, 128, 24, 5, 96, 20])
_WIDE_HEADS = st.sampled_from([(288, 288), (512, 512), (512, 64), (96, 400), (640, 640)])
CODES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8, torch.uint8]
_FAITHFUL = [s.contiguous, s.tokens_first, s.packed, s.in_a_cache, s.every_second_column, s.misaligned]
_REPEATING = [s.shared_by_the_batch, s.shared_by_the_heads]


@attrs.frozen(kw_only=True)
class Case:
    """A failure prints its case, which `calls.check` can run again."""

    variant: dict
    """The fields of a blueprint that say what to compute."""
    dtype: torch.dtype
    kv_heads: int
    group: int
    head: int
    value: int
    q_lengths: tuple
    kv_lengths: tuple
    layouts: tuple
    packed: bool = False
    """Whether the queries are, and with no cache the keys too."""
    padding: int = 0
    """Packed tokens past the last offset."""
    page_size: int | None = None
    """Zero for a cache with no table, and None for no cache."""
    page_layout: str = "NHD"
    codes: torch.dtype | None = None
    latent: bool = False
    """Whether v is a view of k."""
    selected: int | None = None
    """The places of each list."""
    block: int = 0
    """That of a `Selected`, or zero for plain lists."""
    groups: int = 1
    num_splits: int | None = None
    batch_invariant: bool = False
    scale: float | None = None
    dropout: float = 0.0
    trains: bool = False
    deterministic: bool = False
    frozen: tuple = ()
    """Those of "q", "k", "v" and "inputs" that need no gradient."""
    captures: bool = False
    """Whether score functions capture the tensors that sequences share."""
    repeated: bool = False
    """Whether it is a second call that is checked, which goes straight to the first one's plan."""
    as_if_large: bool = False
    """Whether to lower the limits from which long calls get kernels of their own."""
    processors: int | None = None
    forward: Implementation | None = None
    backward: Implementation | None = None

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def dense(self):
        return not self.packed and self.page_size is None


def rotation(columns, interleaved=False):
    """Its tables are named by their width."""
    return c.Rotary(columns, interleaved=interleaved, cos=f"cos_{columns // 2}", sin=f"sin_{columns // 2}")


def _one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


def _readers(head):
    rotary = st.builds(rotation, st.sampled_from([min(head // 2 * 2, 128), 4]), interleaved=st.booleans())
    functions = st.sampled_from([hooks.smeared, *hooks.LOOKING_BACK])
    return st.sampled_from([0, 1, 1, 2]).flatmap(
        lambda count: st.lists(rotary | functions, min_size=count, max_size=count, unique_by=type)
    )


@st.composite
def _dequantise(draw, name, codes, head, latent):
    per = draw(st.sampled_from(["tensor", "head", "sequence", "token"]))
    return c.Dequantise(
        f"{name}_scale",
        offset=f"{name}_zero" if codes is torch.uint8 else None,
        per=per,
        token_group=draw(st.sampled_from([1, 16])) if per == "token" else 1,
        column_group=draw(st.sampled_from([None, None, 8])),
        bits=draw(st.sampled_from([8, 4, 2])) if codes is torch.uint8 and head % 4 == 0 and not latent else 8,
    )


def _lengths(draw, packed, ragged_keys, longest):
    count = draw(st.integers(1, 3 if ragged_keys else 2))
    few, many = st.integers(0 if packed else 1, 4), s.lengths(5, longest)
    queries = draw(st.sampled_from([many, few, few | many]))
    keys = s.lengths(0 if ragged_keys else 1, longest)
    return [
        tuple(draw(each) for _ in range(count)) if ragged else (draw(each),) * count
        for each, ragged in ((queries, packed), (keys, ragged_keys))
    ]


@st.composite
def cases(draw, backend, *, trains=None, forces=True, longest=300):
    """Calls that the defaults must accept. What is forced may be refused."""
    dtype, packed = draw(st.sampled_from(backend.dtypes)), draw(st.booleans())
    trains = draw(st.booleans()) if trains is None else trains
    page_size = None if trains else draw(st.sampled_from([None, None, 16, 0, 1, 7, 64, 256]))
    codes = None if trains else draw(s.sometimes(st.sampled_from(CODES), 3))
    head, variant = draw(HEADS), draw(s.variants)
    value = draw(st.just(head) | HEADS)
    if backend.target.vendor == "nvidia" and draw(_one_in(8)):
        head, value = draw(_WIDE_HEADS)
    latent = value <= head and draw(_one_in(4))
    if wide := latent and not trains and dtype.itemsize == 2 and draw(st.booleans()):
        head, value = draw(st.sampled_from([(320, 256), (576, 512)]))
    # A reader keeps a tensor from the copy engines, so most cases have none.
    readers = draw(_one_in(3))
    for role, name, size in (("query", "q", head), ("key", "k", head), ("value", "v", value)):
        decoding = [draw(_dequantise(name, codes, size, latent))] if codes and role != "query" else []
        variant[f"{role}_reader"] = decoding + (draw(_readers(size)) if readers else [])

    forward, backward = (
        draw(s.sometimes(s.implementations(backend.target, dtype, back), 3)) if forces and trains >= back else None
        for back in (False, True)
    )
    # Register tiles are small, so a long problem would take the interpreter thousands of steps.
    small = any(each and not isinstance(each.tile, c.MatrixTile) for each in (forward, backward))
    small |= trains and backend.target.vendor == "cpu"
    longest = min(longest, 300 if not backend.interpreted else 40 if small else 140 if trains else 200)
    block = draw(s.sometimes(st.sampled_from([0, 0, 1, 3, 16, 40, 64, 160]), 4))
    selected = None if block is None else draw(st.sampled_from([20, 1, 70] if block < 4 else [3, 1, 2, 5]))
    kv_heads = draw(st.sampled_from([1, 2]))
    group = draw(st.sampled_from([1, 2, 3, 16 // kv_heads] if selected or wide else [1, 2, 3]))
    q_lengths, kv_lengths = _lengths(draw, packed, packed or page_size is not None, longest)
    groups = draw(st.sampled_from([1, kv_heads, group, kv_heads * group])) if block else 1
    if selected or wide:  # each query then has a tile for each group
        q_lengths = tuple(min(each, max((9 if backend.interpreted else 20) // groups, 1)) for each in q_lengths)
    layouts = _FAITHFUL + (_REPEATING if not packed and page_size is None else [])
    drops = type(variant["state"]) is c.Softmax
    return Case(
        variant=variant,
        dtype=dtype,
        kv_heads=kv_heads,
        group=group,
        head=head,
        value=value,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        layouts=draw(st.tuples(*[st.just(s.contiguous) | st.sampled_from(layouts)] * 3)),
        packed=packed,
        padding=draw(st.sampled_from([0, 3, 40])) if packed else 0,
        page_size=page_size,
        page_layout=draw(st.sampled_from(["NHD", "HND"])),
        codes=codes,
        latent=latent,
        selected=selected,
        block=block or 0,
        groups=groups,
        num_splits=draw(s.sometimes(st.sampled_from([1, 2, 5]), 3)) if max(q_lengths) < 70 else None,
        batch_invariant=draw(_one_in(4)),
        scale=draw(st.sampled_from([None, None, None, 0.3, -0.1])),
        dropout=draw(st.sampled_from([0.0, 0.0, 0.25])) if drops else 0.0,
        trains=trains,
        deterministic=trains and draw(st.booleans()),
        frozen=draw(st.sampled_from([(), (), (), ("q",), ("k", "v"), ("q", "k"), ("inputs",)])) if trains else (),
        captures=draw(_one_in(3)),
        repeated=draw(_one_in(3)),
        as_if_large=draw(st.booleans()),
        processors=draw(st.sampled_from([None, 2, 12])),
        forward=forward,
        backward=backward,
    )


def for_each_draw(strategy, backend, shard, examples, check):
    """Each example compiles kernels, which makes shrinking too slow. Shards let workers compile side by side."""

    @seed(f"{backend.name} {shard}")
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(strategy)
    def agrees(case):
        check(case, backend)

    agrees()
