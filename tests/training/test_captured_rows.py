"""What a hook may do with a whole row of a captured tensor, and with a function that has its own backward."""

import pytest
import torch

import attnkit as ak

from .dense import assert_same, leaves, problem, scores_of

pytestmark = pytest.mark.usefixtures("interpreted")

ROWS = {
    "slices": lambda row: row[1:][::2][-1] + row[-4:-1].sum() + row[2:99:2].mean() + row[-99:1][0],
    "extremes": lambda row: row.amax() + 2 * row.min() + row.clamp(max=-9).amin() + (row - row.detach()).max(),
    "logsumexp": lambda row: row.logsumexp(0),
    "norm": lambda row: row.norm() + (row * 0).norm(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_sliced_and_reduced_as_in_torch(name):
    (q, k, v), (table,), of_row = problem(3, 7), leaves((7, 5)), ROWS[name]
    out = ak.Attention(score=lambda s, b, h, i, j: s * of_row(torch.ops.aten.index(table, [j])))(q, k, v)
    expected = (scores_of(q, k) * torch.stack([*map(of_row, table)])).softmax(-1) @ v
    assert_same(out, expected, [q, table])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_a_custom_function_serves_inference_and_never_borrows_a_plain_backward_pass():
    tensors, reverse = problem(3, 7), False
    attend = ak.Attention(score=lambda s, b, h, i, j: (Reversed.apply(s) if reverse else s) * 2)
    expected, reverse = attend(*tensors), True
    with torch.no_grad():
        torch.testing.assert_close(attend(*tensors), expected)
    with pytest.raises(ak.TraceError, match="backward would be ignored"):
        attend(*tensors)
