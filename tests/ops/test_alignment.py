import warnings

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal

pytestmark = pytest.mark.filterwarnings("error")


def attend(fields, queries, keys):
    with ak.interpret():
        return ak.Attention(**fields)(torch.ones(1, 1, queries, 8), *torch.ones(2, 1, 1, keys, 8))


@pytest.mark.parametrize(
    "fields",
    [{"mask": lambda b, h, i, j: (i >= j) & (j < 91)}, {"score": lambda s, b, h, i, j: s - 0.37 * (i.float() - j)}],
)
def test_comparing_indices_warns_once_when_lengths_differ(fields):
    attend(fields, 7, 7)
    with pytest.warns(UserWarning, match="q_pos"):
        attend(fields, 6, 9)
    with warnings.catch_warnings(record=True) as caught:
        attend(fields, 6, 11)
    assert not caught


@pytest.mark.parametrize(
    "mask", [Causal(align="start"), lambda b, h, i, j, *, q_pos: j <= q_pos, lambda b, h, i, j: (i < 9) & (j < 9)]
)
def test_aligned_and_unrelated_indices_do_not_warn(mask):
    assert attend({"mask": mask}, 6, 9).eq(1).all()
