"""How wide a global access can be."""

import numpy as np

from attnkit.dsl import ir
from attnkit.dsl.bounds import power_of_two_dividing
from attnkit.dsl.evaluate import static_value
from attnkit.layout import Axis


def contiguous_run(node: ir.Node, axis: Axis) -> int:
    """The longest run along `axis` that is contiguous in memory and masked as one.

    Runs are powers of two, and start at multiples of their length, as their addresses do.
    """
    tensor: ir.TensorSpec = node.attrs["tensor"]
    access = ir.Access.of(node)
    if not tensor.unit_stride or any(axis in offset.axes for offset in access.offsets[:-1]):
        return 1
    along = [mask for mask in access.masks if axis in mask.axes]
    limited = [mask for mask in along if _is_limit(mask, axis)]
    varying = [access.offsets[-1], *_sources([mask for mask in along if mask not in limited], axis)]
    if not all(each.static and each.axes == (axis,) for each in varying):
        return 1
    columns, *masks = (static_value(each, [axis]) for each in varying)
    run = min([axis.size & -axis.size, *(power_of_two_dividing(mask.args[1]) for mask in limited)])
    run = min(run, tensor.alignment & -tensor.alignment, power_of_two_dividing(access.starts[-1]))
    while run > 1:
        runs = columns.reshape(-1, run)
        fits = (np.diff(runs) == 1).all() and not (runs[:, 0] % run).any()
        if fits and all((mask.reshape(-1, run) == mask[::run, None]).all() for mask in masks):
            break
        run //= 2
    return run


def _is_limit(mask: ir.Node, axis: Axis) -> bool:
    """Whether it holds below a run-time coordinate of the axis, and so throughout or nowhere in a run dividing that."""
    if mask.op != "lt" or mask.static:
        return False
    coordinate, limit = mask.args
    return coordinate.op == "iota" and coordinate.axes == (axis,) and not limit.axes


def _sources(masks: list[ir.Node], axis: Axis) -> set[ir.Node]:
    """All that makes masks vary along an axis: where these are the same throughout a run, so are the masks."""
    reached = set(masks)
    for node in reversed(ir.ancestors(masks)):
        if node in reached and node.op in ir.ELEMENTWISE and not (node.static and node.axes == (axis,)):
            reached.remove(node)
            reached.update(arg for arg in node.args if axis in arg.axes)
    return reached
