"""Random row programs, statistics, products and derivatives, on random calls, against whole matrices of float64."""

import functools
import math

import attrs
import pytest
import torch

from attnkit.blueprint.blueprint import has_lse
from attnkit.testing.dense import Dense, widened
from attnkit.traits.hooks import keywords
from tests.ops.calls import Drawn, circumstances
from tests.ops.cases import SHARDS, for_each_draw
from tests.serving.batches import unpack

from .derivatives import WAYS
from .formulas import TOLERANCES, spread
from .programs import differential, program_cases

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_any_combination_of_programs_and_derivatives_matches_float64(family, shard):
    for_each_draw(program_cases(family), family, shard, 5, check)


def check(program, backend):
    """As a whole, a result may have three times plain PyTorch's error, and a floor. A kink may fall on either side."""
    case, (way, equal) = program.case, WAYS[program.way]
    with circumstances(case):
        both = _Functions(program, backend)
        found = way(both.ours, both.tensors)
        plain = equal(functools.partial(both.formula, case.dtype), both.tensors)
        exact = equal(functools.partial(both.formula, torch.float64), [x.double() for x in both.tensors])
    for place, (ours, coarse, true) in enumerate(zip(found, plain, exact, strict=True)):
        assert ours.shape == true.shape and true.isfinite().all(), place
        tolerance = max(TOLERANCES[case.dtype], TOLERANCES[ours.dtype])
        allowed = 3 * (coarse - true).nan_to_num(0, 0, 0).norm() + tolerance * (true.norm() + true.numel() ** 0.5 / 8)
        assert (ours - true).norm() <= allowed, f"result {place}: {(ours - true).norm():.3g} of {true.norm():.3g}"


class _Functions:
    """The call and its formula, as functions of the call's own `tensors`. Those hold NaN where the rules allow it."""

    def __init__(self, program, backend):
        self._program, self._case, self._drawn = program, program.case, Drawn(program.case, backend)
        case, drawn = self._case, self._drawn
        self._all = {name: x.detach() if torch.is_tensor(x) else x for name, x in (drawn.call | drawn.inputs).items()}
        self._names = [name for name, x in (drawn.call | drawn.inputs).items() if getattr(x, "requires_grad", False)]
        self._names = self._names or ["q"]
        self.tensors = tuple(self._all[name] for name in self._names)
        self._has_lse = has_lse(drawn.reference)
        self._survivors = drawn.survivors() if case.dropout else None

    def ours(self, *tensors):
        named, program, case = self._all | dict(zip(self._names, tensors, strict=True)), self._program, self._case
        call, (attend, inputs) = {name: named[name] for name in self._drawn.call}, self._drawn.attention(named)
        of_keys = 2 if case.page_size is not None and case.page_layout == "NHD" else 1
        for name, single, dim in zip("qk", program.single, (1, of_keys), strict=True) if program.second else ():
            call[name] = self._halves(call[name], single, dim)
        wishes = {"return_lse": self._has_lse, "return_statistics": bool(program.statistics)}
        found = attend(**call, inputs=inputs, **wishes, **self._drawn.options)
        found = [*found] if isinstance(found, tuple) else [found]
        statistics = found.pop() if program.statistics else {}
        results = [self._drawn.split(each) for each in found]
        for each in attend.blueprint.statistics:
            results.append((self._of_keys if each.kind == "key_sum" else self._drawn.split)(statistics[each.name]))
        return _joined(results)

    def _halves(self, x, single, dim=1):
        first, second = x.split([x.shape[-1] - self._program.second, self._program.second], -1)
        return first, second.narrow(dim, 0, 1) if single else second

    def _of_keys(self, x):
        """Each problem's part of what is laid out as keys are, or as their statistics from a cache."""
        case = self._case
        if case.page_size is not None:
            return [x[b : b + 1, :, :length] for b, length in enumerate(case.kv_lengths)]
        return unpack(x, case.kv_lengths) if case.packed else [x]

    def formula(self, dtype, *tensors):
        drawn, found = self._drawn, []
        named = self._all | {name: x.nan_to_num(0) for name, x in zip(self._names, tensors, strict=True)}
        for number, (part, own) in enumerate(zip(drawn.parts, drawn.own, strict=True)):
            q, k, v = drawn.split(named["q"])[number], *(x.detach() for x in part[1:])
            if self._case.trains:
                k, v = (self._of_keys(named[name].nan_to_num(0))[number] for name in "kv")
            q, k, v = (x.to(dtype) if x.itemsize > 1 else x for x in (q, k, v))
            inputs = {name: named[name] for name in drawn.shared} | drawn.extras[number]
            for name, x in own.items():
                inputs[name] = named[name][(slice(number, number + len(x)), *map(slice, x.shape[1:]))]
            found.append(self._dense(q, k, v, widened(inputs) if dtype is torch.float64 else inputs, dtype, number))
        return _joined(zip(*found, strict=True))

    def _dense(self, q, k, v, inputs, dtype, number):
        blueprint, scale = self._drawn.reference, self._case.scale
        if self._program.second:
            (q, a), (k, b) = map(self._halves, (q, k), self._program.single)
            a, b = (spread(x, q.shape[1]).to(torch.promote_types(dtype, torch.float32)) for x in (a, b))
            inputs = inputs | {"further": a @ b.mT * (scale or a.shape[3] ** -0.5)}
            if blueprint.state is differential:
                blueprint = attrs.evolve(blueprint, state=_given_further(differential, 3))
            else:
                blueprint = attrs.evolve(blueprint, score=[_given_further(blueprint.score[0]), *blueprint.score[1:]])
        dense = Dense(blueprint, (q, k, v), inputs, scale, dtype)
        if not q.shape[2]:  # vmap takes no empty indices
            dense.blueprint = attrs.evolve(blueprint, mask=None)
        whole = tuple(slice(0, size) for size in q.shape[:3])
        piece, keys = dense.piece(whole), torch.arange(k.shape[2], device=k.device)
        out, site = piece.out, piece.site.at(kv_idx=keys)
        if self._survivors:
            weights = piece.weights * self._survivors[number][:, :, : q.shape[2], : k.shape[2]].to(piece.weights)
            out = dense.written(whole, weights @ piece.values)
        return [out, *[piece.lse] * self._has_lse, *(_statistic(each, piece, site) for each in blueprint.statistics)]


def _given_further(hook, positional=4):
    """A hook of two products, as one that finds the second in an input."""

    def of_one(score, *others, further, **named):
        return hook((score, further[others[-4:]]), *others[:positional], **named)

    of_one.inputs = keywords(hook)
    return of_one


def _statistic(statistic, piece, site):
    weights, coordinates = piece.weights, (site.b, site.h, site.q_idx, site.kv_idx)
    if callable(statistic.of):
        value = site.call(statistic.of, weights, piece.scores, *coordinates[: 4 * bool(keywords(statistic.of))])
    else:
        entropy = -weights * torch.where(weights > 0, weights, 1).log()
        value = {"weight": weights, "score": piece.scores, "entropy": entropy}[statistic.of]
    value, within = value[..., None], piece.visible[..., None]
    if statistic.size:
        within = within & (statistic.bucket(*coordinates)[..., None] == torch.arange(statistic.size).to(site.h))
    if statistic.kind == "row_max":  # of equal ones, the last key gets the gradient
        padded = torch.nn.functional.pad(torch.where(within, value, -math.inf).flip(3), (0, 0, 0, 1), value=-math.inf)
        return padded.max(3).values
    return torch.where(within, value, 0).sum(2 if statistic.kind == "key_sum" else 3)


def _joined(results):
    """Each result's parts as one vector. A number stands for the −∞ of a row with no key."""
    flat = (torch.cat([each.flatten() for each in parts]) for parts in results)
    return tuple(each.masked_fill(each == -math.inf, -7) for each in flat)
