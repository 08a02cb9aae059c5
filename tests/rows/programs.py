"""Random calls that are more than one softmax, or are differentiated otherwise than once in reverse."""

import attrs
import torch
from hypothesis import strategies as st

import attnkit as ak
from tests.ops.cases import Case, cases
from tests.ops.strategies import sometimes

from .derivatives import WAYS


def written_out(score, row, b, h):
    logit = score / (h + 1)
    terms = torch.exp(logit - row.max(logit))
    return terms / row.sum(terms)


def unshifted(score, row):
    return score.exp() / row.sum(score.exp())


def quiet(score, row, b, h, q_idx, kv_idx, *, sinks):
    terms = torch.exp(score / 2) * (kv_idx % 3)
    return terms / (row.sum(terms) + sinks[h].exp())


def standardised(score, row):
    centred = score - row.mean(score)
    return row.softmax(centred * torch.rsqrt(row.mean(centred**2) + 0.1))


def sparsemax(score, row):
    score = score - row.max(score).detach()
    return torch.relu(score - row.solve(lambda t: row.sum(torch.relu(score - t)) - 1, -2, 0))


def counted(score, row, b, h, q_idx, *, gate):
    return row.softmax(score - gate[b, h, q_idx].sigmoid() * row.cumsum(score.sigmoid(), reverse=True) / 8)


def from_the_start(score, row):
    return score.sigmoid() / (1 + row.cumsum(score.sigmoid()))


def spread_out(score, row, b, h, *, rate):
    return (score - row.min(score)) * rate[h] / (1 + row.max(score) - row.min(score)) / row.sum(1)


def sunk(score, row, b, h, q_idx, kv_idx, *, sinks):
    return row.softmax(score) * torch.sigmoid(row.logsumexp(score) - sinks[h]) * (1 + kv_idx % 2)


def differential(scores, row, b, h, *, rate):
    return row.softmax(scores[0]) - rate[h].tanh() / 2 * row.softmax(scores[1])


def multiplied(scores, b, h, q_idx, kv_idx):
    return scores[0] * scores[1].sigmoid()


def nearer(scores, b, h, q_idx, kv_idx, *, q_pos):
    return torch.where(q_pos - kv_idx < 20, scores[0], scores[1])


def summed(scores, b, h, q_idx, kv_idx):
    return scores[0] + scores[1]


def distance(weight, score, b, h, q_idx, kv_idx, *, q_pos):
    return weight * (q_pos - kv_idx) / 16


def gated_square(weight, score, b, h, q_idx, kv_idx, *, gate):
    return (weight * gate[b, h, kv_idx]) ** 2


def _by_remainder(size):
    return {"bucket": lambda b, h, q_idx, kv_idx: (kv_idx // 3 + q_idx + h) % size, "size": size}


OF_WEIGHTS = {
    "distance": ak.RowSum(distance),
    "squares": ak.RowSum(gated_square),
    "mass": ak.KeySum(),
    "key_squares": ak.KeySum(gated_square),
    "few_buckets": ak.RowSum(**_by_remainder(3)),
    "many_buckets": ak.RowSum(**_by_remainder(19)),
    "key_buckets": ak.KeySum(**_by_remainder(2)),
}
OF_SCORES = {
    "top": ak.RowMax(),
    "tops": ak.RowMax(**_by_remainder(2)),
    "mean": ak.RowSum(lambda weight, score: weight * score),
    "key_scores": ak.KeySum("score"),
}
STATISTICS = OF_WEIGHTS | OF_SCORES | {"entropy": ak.RowSum("entropy")}
_ROW_PROGRAMS = [written_out, unshifted, quiet, standardised, counted, from_the_start, spread_out, sunk, sparsemax]


@attrs.frozen(kw_only=True)
class ProgramCase:
    """A failure prints it, and `test_random_programs.check` can run it again."""

    case: Case
    statistics: tuple = ()
    """Their names."""
    second: int = 0
    """How many of the head's last columns are a product of their own."""
    single: tuple = (False, False)
    """Whether that product takes only the first head of the queries, and of the keys."""
    way: str = "output"
    """One of `WAYS`."""


@st.composite
def program_cases(draw, backend):
    """The defaults must accept them all."""
    trains = draw(st.sampled_from([True, True, False]))
    case = draw(cases(backend, trains=trains, forces=False, longest=70 if backend.interpreted else 200))
    variant, second = dict(case.variant), 0
    variant["state"] = draw(sometimes(st.sampled_from(_ROW_PROGRAMS))) or variant["state"]
    if not (case.codes or variant["query_reader"] or variant["key_reader"]) and draw(st.integers(0, 2)) == 1:
        second = draw(st.sampled_from([case.head // 2, 3, min(8, case.head - 1)]))
        joined = draw(st.sampled_from([multiplied, nearer, summed, None]))
        variant |= {"score": [joined, *variant["score"]]} if joined else {"score": [], "state": differential}
    names = [*OF_WEIGHTS, *(OF_SCORES if variant["state"] is not differential else ())]
    names += ["entropy"] * (variant["state"] in (written_out, standardised, ak.components.Softmax()))
    statistics = draw(sometimes(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))) or ()
    variant["statistics"] = {name: STATISTICS[name] for name in statistics}
    if trains and ({"top", "tops"} & {*statistics} or variant["state"] is spread_out) and case.dtype.itemsize == 2:
        case = attrs.evolve(case, dtype=torch.float32)  # in 16 bits, another key may have the maximum and its slope
    way = draw(st.sampled_from([*WAYS] if trains else ["output", "output", "vmap"]))
    return ProgramCase(
        case=attrs.evolve(case, variant=variant, num_splits=None, dropout=draw(st.sampled_from([0, 0, 0.25]))),
        statistics=tuple(statistics),
        second=second,
        single=draw(st.tuples(st.booleans(), st.booleans())),
        way=way,
    )
