"""Runs a case, with NaN wherever the rules allow it, and holds each sequence to float64."""

import contextlib
import contextvars
import functools
import math
from unittest import mock

import attrs
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.blueprint.blueprint import inputs_of
from attnkit.ops.modes import override
from attnkit.ops.recent import Recent
from attnkit.testing import assert_accurate, assert_accurate_gradients
from attnkit.traits import Input
from attnkit.traits.hooks import All, keywords
from tests.serving.batches import Pages, junk, offsets, pack, same_bits, unpack

from . import hooks

_MOST_KEYS = 320
_LOWERED = {
    "components.kernels.masks.classifier": {"LONG": 0, "MOST_ENTRIES": 3, "RUN": 2},
    "components.kernels.masks.summaries": {"RUN": 2},
    "ops.call.tiles": {
        **dict.fromkeys(("LEAST_GATHERED", "LEAST_PACKED", "LEAST_REALIGNED"), 0),
        **{"_LONG_JOB": 16, "_VERY_LONG_JOB": 64, "_SHORT_WALK": 64},
    },
    "ops.call.short_jobs": {"LEAST_JOBS": 0},
}
_CACHES = ["ops.plan.forward._PLANS", "ops.plan.specialised._KNOWN", "ops.plan.pairs.loaded._KNOWN"]


class Drawn:
    """A case's tensors: as the dense problems that it stands for, and as one call."""

    def __init__(self, case, backend):
        torch.manual_seed(0)
        self.case, self.backend, self.parts = case, backend, _parts(case, backend)
        self.reference = ak.Blueprint(**case.variant)
        self.shared, self.own = _inputs(case, backend, self.reference, self.parts)
        self.inputs = self.shared | {name: _stacked([each[name] for each in self.own]) for name in self.own[0]}
        self.call = _call(case, backend, self.parts)
        self.options = {"scale": case.scale, "num_splits": case.num_splits, "batch_invariant": case.batch_invariant}
        self.lists, self.extras = [], [{} for _ in self.parts]
        """Each problem's selection, and the inputs that only its reference takes."""
        if case.selected:
            self.lists, masks = _selection(case, backend)
            self.call["selected"], self.extras = _selected(case, self.lists), [{"chosen": each} for each in masks]
            masks = [c.TensorMask("chosen"), *_members(self.reference.mask)]
            self.reference = attrs.evolve(self.reference, mask=masks)

    def attention(self, inputs):
        """The module, and those of the inputs that it has not captured."""
        case, variant = self.case, dict(self.case.variant)
        if case.captures:
            shared = {name: inputs[name] for name in self.shared}
            variant["score"] = [_capturing(each, shared) for each in variant["score"]]
        forced = attrs.asdict(case.forward, recurse=False) if case.forward else {}
        forced |= {"backward": case.backward, "deterministic": case.deterministic, "dropout": case.dropout}
        attend = self.backend.attention(case.dtype, **variant, **{name: x for name, x in forced.items() if x})
        return attend, {name: inputs[name] for name in inputs_of(attend.blueprint)}

    def survivors(self):
        """What dropout multiplies each problem's weights by. With the identity for V, the CPU's kernel shows it."""
        sizes, rate = (len(self.case.q_lengths), self.case.heads), self.case.dropout
        q, k = (torch.zeros(*sizes, tokens, 1) for tokens in (max(*self.case.q_lengths, 5), _MOST_KEYS))
        v = torch.eye(_MOST_KEYS).expand(*sizes, -1, -1)
        kept = contextvars.Context().run(ak.Attention(dropout=rate), q, k, v) != 0
        return (kept.double() / (1 - rate)).to(self.backend.device).split(len(self.parts[0][0]))

    def split(self, result):
        """Each problem's rows."""
        if result is None:
            return [None] * len(self.parts)
        return unpack(result, self.case.q_lengths) if self.case.packed else result.chunk(len(self.parts))


@contextlib.contextmanager
def circumstances(case):
    """Fix the dropout seed, and set the case's limits and processors."""
    with contextlib.ExitStack() as stack:

        def patch(name, value):
            stack.enter_context(mock.patch(f"attnkit.{name}", value))

        for module in "ops.plan.forward", "ops.plan.pairs.call":
            patch(f"{module}.draw_seed", lambda device: torch.tensor([7], device=device))
        for module, limits in _LOWERED.items() if case.as_if_large else ():
            for name, limit in limits.items():
                patch(f"{module}.{name}", limit)
        for cache in _CACHES if case.as_if_large or case.processors else ():
            patch(cache, Recent(64))
        patch("ops.warm._CHECKED", Recent(64))
        if case.processors and (executor := override.get()):
            stack.enter_context(mock.patch.object(type(executor), "processors", lambda _: case.processors))
        elif case.processors:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(case.processors, 3))
        yield


def check(case, backend):
    with circumstances(case):
        _check(case, Drawn(case, backend))


def _check(case, drawn):
    (attend, inputs), reference, extras = drawn.attention(drawn.inputs), drawn.reference, drawn.extras
    has_lse = attend.blueprint.state.has_lse
    result = attend(**drawn.call, inputs=inputs, return_lse=has_lse, **drawn.options)
    if case.repeated:
        result = attend(**drawn.call, inputs=inputs, return_lse=has_lse, **drawn.options)
    if case.dropout:
        reference = attrs.evolve(reference, state=_Thinned(**attrs.asdict(reference.state)))
        extras = [each | {"survivors": mask} for each, mask in zip(extras, drawn.survivors(), strict=True)]
    out, lse = result if has_lse else (result, None)
    results = drawn.split(out), drawn.split(lse)
    for tensors, own, extra, part, sums in zip(drawn.parts, drawn.own, extras, *results, strict=True):
        arguments = {"inputs": drawn.shared | own | extra, "scale": case.scale, "lse": sums}
        assert_accurate(part, reference, *tensors, **arguments)
        if case.trains:
            assert_accurate_gradients(part, reference, *tensors, **arguments)
    if case.padding:
        _check_padding(case, drawn.call, out, drawn.shared)
    if case.batch_invariant and len(drawn.parts) > 1 and not case.dropout:  # dropout follows the sequence's number
        _check_alone(drawn, results[0][-1])


def _check_alone(drawn, out):
    """The last sequence gets the same bits in a call of its own."""
    case = attrs.evolve(drawn.case, q_lengths=drawn.case.q_lengths[-1:], kv_lengths=drawn.case.kv_lengths[-1:])
    call = _call(case, drawn.backend, drawn.parts[-1:])
    call |= {"selected": _selected(case, drawn.lists[-1:])} if case.selected else {}
    attend, inputs = drawn.attention(drawn.shared | drawn.own[-1])
    result = attend(**call, inputs=inputs, return_lse=attend.blueprint.state.has_lse, **drawn.options)
    alone = result[0] if isinstance(result, tuple) else result
    assert same_bits(unpack(alone, case.q_lengths)[0] if case.packed else alone, out)


def _capturing(score, tensors):
    if score not in hooks.SCORES:
        return score
    return functools.partial(score, **{name: tensors[name] for name in keywords(score) if name in tensors})


def _check_padding(case, call, out, inputs):
    """Tokens past the last offset get zeros, and their upstream gradient goes nowhere."""
    assert not out[-case.padding :].any()
    if case.trains:
        sources = [x for x in (*call.values(), *inputs.values()) if getattr(x, "requires_grad", False)]
        upstream = torch.zeros_like(out)
        upstream[-case.padding :] = math.nan
        assert not any(each.any() for each in torch.autograd.grad(out, sources, upstream, materialize_grads=True))


def _members(mask):
    return [] if mask is None else list(mask.masks) if isinstance(mask, All) else [mask]


def _sizes(case):
    """The batch, queries and keys of each dense problem that the call stands for."""
    pairs = list(zip(case.q_lengths, case.kv_lengths, strict=True))
    return [(len(pairs), *pairs[0])] if case.dense else [(1, *pair) for pair in pairs]


def _parts(case, backend):
    """The q, k and v of each of those problems."""
    parts = []
    for batch, queries, keys in _sizes(case):
        counts = {"batch": batch, "heads": case.heads, "kv_heads": case.kv_heads}
        tensors = backend.tensors(queries, keys, **counts, head=case.head, value=case.value, dtype=case.dtype)
        q, k, v = (layout(x).clone() if case.dense else x for layout, x in zip(case.layouts, tensors, strict=True))
        if case.codes:
            k, v = (_coded(x, case.codes, case.variant[f"{role}_reader"][0]) for x, role in ((k, "key"), (v, "value")))
        # As a leaf, v would be apart from k in the reference and one with it in the kernel.
        named = {"q": q, "k": k, "v": k[..., : case.value].detach() if case.latent else v}
        parts.append([x.requires_grad_(case.trains and name not in case.frozen) for name, x in named.items()])
    return parts


def _coded(x, codes, reader):
    spread = (x[..., :: reader.columns_per_element].float() * 32).clamp(-127, 127)
    return (spread + 128 * (codes is torch.uint8)).to(codes)


def _inputs(case, backend, blueprint, parts):
    """The run-time inputs that all sequences share, and those of each problem."""
    longest, randn, wanted = max(*case.q_lengths, *case.kv_lengths, 1), backend.randn, inputs_of(blueprint)
    makers = [hooks.shared_inputs(randn, case.heads, longest, case.dtype)]
    makers += [hooks.own_inputs(randn, q, k, case.value, longest) for q, k, _ in parts]
    shared, *own = ({name: make() for name, make in each.items() if name in wanted} for each in makers)
    wide = torch.promote_types(case.dtype, torch.float32)
    for role, columns in (("key", case.head), ("value", case.value)) if case.codes else ():
        reader = case.variant[f"{role}_reader"][0]
        for each, (_, k, _) in zip(own, parts, strict=True):
            sizes = dict(zip(("batch", "heads", "tokens"), k.shape, strict=False), columns=columns)
            shape = reader.input_shapes(sizes)[reader.scale]
            holder = each if "batch" in shape else shared
            holder[reader.scale] = (randn(*shape.values(), dtype=wide).abs() / 4 + 1) * 4 / 2**reader.bits
            holder[reader.offset] = randn(*shape.values(), dtype=wide) / 4 - 2
    shared, *own = ({name: x for name, x in each.items() if name in wanted} for each in (shared, *own))
    for each in (x for given in (shared, *own) for x in given.values() if isinstance(x, torch.Tensor)):
        each.requires_grad_(case.trains and each.is_floating_point() and "inputs" not in case.frozen)
    return shared, own


def _stacked(tensors):
    """One input for the batch, from those of its sequences."""
    shape = [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]
    whole = torch.full([sum(map(len, tensors)), *shape[1:]], math.nan if tensors[0].is_floating_point() else 1)
    whole = whole.to(tensors[0])
    for place, x in zip(range(0, len(whole), shape[0]), tensors, strict=True):
        whole[(slice(place, place + shape[0]), *map(slice, x.shape[1:]))] = x
    return whole


def _forgotten(case, x, queries):
    """Keys or values, with junk before every query's window."""
    x, keys = x.detach().clone(), x.shape[2]
    readers = [*case.variant.get("key_reader", ()), *case.variant.get("value_reader", ())]
    for mask in [] if any(each in hooks.LOOKING_BACK for each in readers) else _members(case.variant["mask"]):
        reach = mask.size - 1 if isinstance(mask, c.SlidingWindow) else getattr(mask, "left", None)
        if reach is not None and mask.align == "end":
            older = x[:, :, : max(keys - queries - reach, 0)]
            older.copy_(junk(older.shape, older))
    return x


def _laid_out(layout, x):
    """The layouts surround a tensor with NaN, which codes cannot hold."""
    view = layout(x.double())
    memory = torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())
    memory = memory if x.is_floating_point() else memory.nan_to_num(127)
    return memory.to(x.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


class _Disguised(torch.autograd.Function):
    """Gives the kernel `shown`, and its gradient to `source`."""

    @staticmethod
    def forward(ctx, source, shown):
        return shown[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _call(case, backend, parts):
    """The tensors and the addressing."""
    device, call, pages = backend.device, {}, None
    if case.page_size is not None:
        size = case.page_size or max(case.kv_lengths) + 3
        pages = Pages(case.kv_lengths, size, device, case.page_layout, contiguous=not case.page_size)
        call["sequences"] = pages.paged(case.q_lengths if case.packed else None)
    elif case.packed:
        call["sequences"] = ak.Packed(offsets(case.q_lengths, device), offsets(case.kv_lengths, device))

    def joined(name, tensors, layout=lambda x: x):
        if pages and name != "q":
            order = (0, 2, 1, 3) if case.page_layout == "NHD" else (0, 1, 2, 3)
            return layout(pages.cache(tensors).permute(order)).permute(order)
        if not case.packed:
            return layout(torch.cat(tensors))
        padding = junk((1, tensors[0].shape[1], case.padding, tensors[0].shape[3]), tensors[0])
        return layout(pack([*tensors, padding]).transpose(0, 1)[None])[0].transpose(0, 1)

    for place, (name, layout) in enumerate(zip("qkv", case.layouts, strict=True)):
        tensors = [each[place] for each in parts]
        shown = [
            _forgotten(case, x, each[0].shape[2]) if place else x.detach()
            for x, each in zip(tensors, parts, strict=True)
        ]
        call[name] = joined(name, shown, lambda x, layout=layout: _laid_out(layout, x))
        if name == "v" and case.latent:
            call["v"] = call["k"].detach()[..., : case.value]
        if case.trains:
            call[name] = _Disguised.apply(joined(name, tensors), [call[name]])
    return call


def _selection(case, backend):
    """Each problem's lists, with unused places among them, and the same as its mask. Only blocks are listed twice."""
    lists, masks, size = [], [], max(case.block, 1)
    for batch, queries, keys in _sizes(case):
        shape, blocks = (batch, case.groups, queries), -(-keys // size)
        chosen = torch.rand(*shape, blocks + case.selected).topk(case.selected).indices
        chosen = torch.randint(blocks + 1, chosen.shape) if case.block else chosen
        chosen = chosen.masked_fill((chosen >= blocks) | (torch.rand(chosen.shape) < 0.1), -1).to(backend.device)
        lists.append(chosen if case.block % 2 else chosen.int())
        listed = (chosen[..., None] == torch.arange(keys, device=backend.device) // size).any(-2)
        masks.append(listed.repeat_interleave(case.heads // case.groups, 1))
    return lists, masks


def _selected(case, lists):
    padding = lists[0].new_zeros(1, case.groups, case.padding, case.selected)
    joined = pack([*lists, padding]) if case.packed else torch.cat(lists)
    return ak.Selected(joined, block=case.block) if case.block else joined[:, 0]


class _Thinned(c.Softmax):
    """For the reference: softmax under a given dropout mask."""

    def weights(self, rows, state, scores):
        (fields, weights), site = super().weights(rows, state, scores), rows.site
        kept = site.inputs["survivors"][site.b[..., 0], site.h[..., 0], site.q_idx[..., 0], : weights.shape[-1]]
        return fields, weights * kept.to(weights.dtype)

    @property
    def inputs(self):
        return super().inputs | {"survivors": Input("survivors")}
