"""The hooks that random variants are made of, and an input for each of their keywords."""

import torch

_HASHED = 2003


def same_document(b, h, q_idx, kv_idx, *, q_pos, documents):
    return (q_pos >= 0) & (documents[b, q_pos.clamp(min=0)] == documents[b, kv_idx])


def dilated(b, h, q_idx, kv_idx, *, q_pos):
    return (q_pos - kv_idx) % (h + 2) == 0


def prefix(b, h, q_idx, kv_idx, *, prefix):
    return kv_idx < prefix


def allowed_to_head(b, h, q_idx, kv_idx, *, allowed):
    return allowed[h, kv_idx, q_idx]


def related(b, h, q_idx, kv_idx, *, relations):
    return relations[b, q_idx, kv_idx] != h % 4


def in_blocks(b, h, q_idx, kv_idx, *, allowed):
    return allowed[0, q_idx // 48, kv_idx // 40]


MASKS = [same_document, dilated, prefix, allowed_to_head, related, in_blocks]


def decay(score, b, h, q_idx, kv_idx, *, q_pos, rate):
    return score - torch.abs(rate[h]) * torch.log1p((q_pos - kv_idx).abs().to(score.dtype))


def by_key(score, b, h, q_idx, kv_idx, *, gate):
    return score + torch.nn.functional.logsigmoid(gate[b, h, kv_idx])


def by_query(score, b, h, q_idx, kv_idx, *, gate):
    return score * (1 + gate[b, h, q_idx].tanh() / 2)


def forgetting(score, b, h, q_idx, kv_idx, *, q_pos, kept):
    return score + (kept[b, h, q_pos.clamp(min=0)] - kept[b, h, kv_idx]).sin()


def by_distance(score, b, h, q_idx, kv_idx, *, q_pos, distances):
    return score + distances[h, q_pos - kv_idx]


def by_bucket(score, b, h, q_idx, kv_idx, *, q_pos, buckets):
    return score + buckets[((kv_idx - q_pos) // 3).clamp(-10, 10) + 10, h].to(score.dtype).sigmoid()


def by_type(score, b, h, q_idx, kv_idx, *, types, buckets):
    return score + buckets[types[b, kv_idx], h] * buckets[types[b, q_idx] + 4, h]


def by_two_types(score, b, h, q_idx, kv_idx, *, types, grid):
    return score + grid[types[b, q_idx], types[b, kv_idx]]


def by_offset(score, b, h, q_idx, kv_idx, *, grid):
    return score + grid[(q_idx // 8 - kv_idx // 8).clamp(-7, 7), q_idx % 8 - kv_idx % 8]


def by_hash(score, b, h, q_idx, kv_idx, *, hashed):
    return score + hashed[(q_idx * 40503 + kv_idx) % _HASHED]


def by_pair(score, b, h, q_idx, kv_idx, *, pairs):
    return score * pairs[h, q_idx, kv_idx].tanh() + pairs[0, kv_idx, q_idx]


def by_relation(score, b, h, q_idx, kv_idx, *, relations, buckets):
    return score + buckets[relations[b, q_idx, kv_idx], h]


SCORES = [decay, by_key, by_query, forgetting, by_distance, by_bucket, by_type, by_two_types, by_offset, by_hash]
SCORES += [by_pair, by_relation]


def smeared(load, b, h, token, column, *, gains):
    return load(token, column) * gains[b, column] + load(token, column + 1) / 2


def convolved(load, b, h, token, column, *, taps):
    return load(token, column) + (load(token - 1, column) * taps[0, h] + load(token - 2, column) * taps[1, h]).tanh()


def scattered(load, b, h, token, column):
    return load(token, column) - load(token // 2, column // 2) / 2


LOOKING_BACK = [convolved, scattered]
"""Readers that load other tokens than their own."""


def gated(value, b, h, token, column, *, gate):
    return torch.tanh(value) * gate[b, h, token] + 0.25


def gated_by_element(value, b, h, token, column, *, gates):
    return value * gates[b, h, token, column].to(value.dtype).sigmoid()


def shared_inputs(randn, heads, longest, dtype):
    """Those that all sequences share, for the standard components too. Each is made when it is called."""
    wide = torch.promote_types(dtype, torch.float32)
    makers = {
        "slopes": lambda: randn(heads).abs() / 8,
        "sinks": lambda: randn(heads, dtype=wide) * 3,
        "rate": lambda: randn(heads, dtype=wide),
        "prefix": lambda: longest // 3,
        "new_token_bias": lambda: randn(3, 3),
        "allowed": lambda: randn(heads, longest, longest) > -0.5,
        "distances": lambda: randn(heads, 2 * longest, dtype=wide),
        "buckets": lambda: randn(21, heads, dtype=wide),
        "grid": lambda: randn(15, 15, dtype=wide),
        "hashed": lambda: randn(_HASHED, dtype=wide),
        "pairs": lambda: randn(heads, longest, longest, dtype=wide),
        "taps": lambda: randn(2, heads, dtype=wide) / 2,
    }
    for pairs in range(1, 65):
        makers[f"cos_{pairs}"] = lambda pairs=pairs: randn(longest, pairs).cos()
        makers[f"sin_{pairs}"] = lambda pairs=pairs: randn(longest, pairs).sin()
    return makers


def own_inputs(randn, q, k, columns, longest):
    """The same for those of one dense problem. Their first dimension is the batch."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    wide = torch.promote_types(q.dtype, torch.float32)
    return {
        "bias": lambda: randn(batch, heads, queries, keys, dtype=q.dtype),
        "key_bias": lambda: randn(batch, 1, 1, keys, dtype=wide),
        "mask": lambda: randn(batch, 1, queries, keys) > 0,
        "key_mask": lambda: randn(batch, 1, 1, keys) > -1,
        "documents": lambda: (randn(batch, keys) > 2).cumsum(1),
        "types": lambda: (randn(batch, longest) * 2).long() % 4,
        "relations": lambda: (randn(batch, queries, keys) * 2).int() % 4,
        "gate": lambda: randn(batch, heads, longest, dtype=wide),
        "kept": lambda: randn(batch, heads, longest, dtype=wide),
        "gates": lambda: randn(batch, heads, queries, columns, dtype=q.dtype),
        "gains": lambda: randn(batch, max(q.shape[3], columns)) / 4 + 0.75,
    }
