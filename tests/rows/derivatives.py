"""Ways to differentiate and map a function, from some tensors to a tuple of them. Each gives a list of tensors."""

import torch
from torch.autograd import forward_ad


def _noise(tensors, seed):
    """The same in any dtype."""
    generator = torch.Generator().manual_seed(seed)
    return tuple((torch.randn(x.shape, generator=generator) * 16).round().div(16).to(x) for x in tensors)


def _loss(function):
    """It is not linear, so upstream gradients have derivatives too."""

    def loss(*tensors):
        results = function(*tensors)
        return sum((torch.asinh(x.double()) * w).sum() for x, w in zip(results, _noise(results, 1), strict=True))

    return loss


def _leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def _apart(tensors):
    """torch lays a tangent out as its tensor is, so no elements may overlap."""
    return tuple(x.clone() for x in tensors)


def _grad(outputs, leaves, upstream, **options):
    pairs = [(x, w) for x, w in zip(outputs, upstream, strict=True) if x.requires_grad]
    if not pairs:
        return [*map(torch.zeros_like, leaves)]
    return torch.autograd.grad([x for x, _ in pairs], leaves, [w for _, w in pairs], materialize_grads=True, **options)


def output(function, tensors):
    with torch.no_grad():
        return function(*tensors)


def gradient(function, tensors):
    results = function(*(leaves := _leaves(tensors)))
    return [*results, *_grad(results, leaves, _noise(results, 1))]


def second(function, tensors):
    results = function(*(leaves := _leaves(tensors)))
    upstream = [w / (1 + x.double() ** 2).sqrt().to(w) for x, w in zip(results, _noise(results, 1), strict=True)]
    first = _grad(results, leaves, upstream, create_graph=True)
    return [*first, *_grad(first, leaves, _noise(leaves, 2))]


def tangent(function, tensors):
    results = function(*(leaves := _leaves(tensors)))
    first = _grad(results, leaves, upstream := _leaves(map(torch.zeros_like, results)), create_graph=True)
    return [*results, *_grad(first, upstream, _noise(leaves, 2))]


def func_vjp(function, tensors):
    results, pull = torch.func.vjp(function, *tensors)
    return [*results, *pull(_noise(results, 1))]


def func_jvp(function, tensors):
    results, tangents = torch.func.jvp(function, _apart(tensors), _noise(tensors, 2))
    return [*results, *tangents]


def dual(function, tensors):
    with forward_ad.dual_level():
        duals = function(*map(forward_ad.make_dual, _apart(tensors), _noise(tensors, 2)))
        results, tangents = zip(*map(forward_ad.unpack_dual, duals), strict=True)
    return [*results, *(torch.zeros_like(x) if t is None else t for x, t in zip(results, tangents, strict=True))]


def jvp_of_grad(function, tensors):
    slopes = torch.func.grad(_loss(function), tuple(range(len(tensors))))
    first, moved = torch.func.jvp(slopes, _apart(tensors), _noise(tensors, 2))
    return [*first, *moved]


def _samples(tensors):
    """Two of the first tensor and of the last."""
    return [torch.stack([x, -x], 1) if place in (0, len(tensors) - 1) else None for place, x in enumerate(tensors)]


def _mapped(way):
    def mapped(function, tensors):
        samples = _samples(tensors)
        dims = tuple(None if each is None else 1 for each in samples)
        given = [x if each is None else each for x, each in zip(tensors, samples, strict=True)]
        return torch.vmap(lambda *x: tuple(way(function, x)), dims, randomness="same")(*given)

    return mapped


def _looped(way):
    def looped(function, tensors):
        pairs = [*zip(tensors, _samples(tensors), strict=True)]
        found = [way(function, [x if each is None else each[:, n] for x, each in pairs]) for n in range(2)]
        return [*map(torch.stack, zip(*found, strict=True))]

    return looped


def batched(function, tensors):
    results = function(*(leaves := _leaves(tensors)))
    found = _grad(results, leaves, [torch.stack([w, w * w]) for w in _noise(results, 1)], is_grads_batched=True)
    return [each.expand(2, *x.shape) for each, x in zip(found, leaves, strict=True)]


def one_by_one(function, tensors):
    results = function(*(leaves := _leaves(tensors)))
    found = [_grad(results, leaves, [w**n for w in _noise(results, 1)], retain_graph=True) for n in (1, 2)]
    return [*map(torch.stack, zip(*found, strict=True))]


WAYS = {
    "gradient": (gradient, gradient),
    "second": (second, second),
    "jvp": (func_jvp, tangent),
    "dual": (dual, tangent),
    "vjp": (func_vjp, gradient),
    "jvp of grad": (jvp_of_grad, second),
    "vmap": (_mapped(output), _looped(output)),
    "vmap of vjp": (_mapped(func_vjp), _looped(gradient)),
    "batched": (batched, one_by_one),
    "output": (output, output),
}
"""Each with an equal that needs only reverse mode, for a dense formula."""
