"""Dropout from a counter-based generator, so that every kernel draws the same bits for the same score.

Two neighbouring queries by two neighbouring keys share a hash. Whichever side a kernel holds, a unit of a GPU has
neighbours along the other, so each of its hashes serves two scores.
"""

from typing import Any

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Site

_STEPS = (0x9E3779B1, 0x85EBCA77), (0xC2B2AE3D, 0x27D4EB2E)
"""Of two counters, for a query and for a key. The determinant is odd, so no two scores have the same pair."""
_MULTIPLIER = 0x915F77F5
"""Of a congruential generator, whose first four draws from the hash decide the four scores."""


def _mix(x: Tile, salt: dsl.Value) -> Tile:
    """Two rounds of multiply and fold (the constants are Wellons's lowbias32), with a salt between them."""
    x = (x ^ x >> 16) * _word(0x7FEB352D)
    x = (x ^ x >> 15 ^ salt) * _word(0x846CA68B)
    return x ^ x >> 16


def _word(value: dsl.Value) -> Tile:
    return dsl.full(value % 2**32, DType.uint32) if isinstance(value, int) else dsl.as_tile(value).to(DType.uint32)


def kept(site: Site, probability: float) -> Tile:
    """Which weights survive. The call's seed is a tensor, so that a captured graph can draw a new one."""
    return kept_by(dsl.Tensor("seed", DType.int64, [1]).load(0), site.b, site.h, site.q_idx, site.kv_idx, probability)


def kept_by(seed: Tile, b: dsl.Value, h: dsl.Value, q_idx: Any, kv_idx: Any, probability: float) -> Tile:
    """The same, for any seed."""
    low, high = _word(seed), _word(seed >> 32)
    stream = _mix(_mix(low + _word(b), high) + _word(h), low)
    starts = stream, _mix(_mix(high + _word(h), low) + _word(b), stream)
    (top, down), (left, across) = (dsl.aligned_parts(index, 2) for index in (q_idx, kv_idx))

    def counter(start: Tile, by_query: int, by_key: int) -> Tile:
        corner = start + _word(top // 2) * _word(by_query) + _word(left // 2) * _word(by_key)
        return (corner + _word(down // 2) * _word(by_query) + _word(across // 2) * _word(by_key)).to(DType.int64)

    product = counter(starts[0], *_STEPS[0]) * counter(starts[1], *_STEPS[1])
    draws = dsl.where(down % 2 == 0, _word(1), _word(_MULTIPLIER**2))
    draws = draws * dsl.where(across % 2 == 0, _word(_MULTIPLIER), _word(_MULTIPLIER**2))
    bits = (_word(product) ^ _word(product >> 32)) * draws
    return (bits >= _word(min(round(probability * 2**32), 2**32 - 1))) & (probability < 1)


def boost(probability: float) -> float:
    """What the survivors are multiplied by."""
    return 1 / (1 - probability) if probability < 1 else 0.0
