"""What lies outside the problem reaches no hook's index check, no output and no gradient."""

import math

import torch

import attnkit as ak
from attnkit.components import SlidingWindow, Softmax
from tests.ops.calls import check
from tests.ops.cases import Case, rotation
from tests.ops.hooks import gated, smeared
from tests.ops.strategies import contiguous
from tests.serving.batches import indices, on


@on("interpret-cpu", "gpu")
def test_nan_in_padding_and_before_the_window_stays_out_of_the_gradients_of_hooks(family):
    readers = {"query_reader": [rotation(16)], "key_reader": [smeared], "value_reader": [rotation(4)]}
    variant = {"mask": SlidingWindow(4), "state": Softmax(sinks=True), "writer": gated, **readers}
    sizes = {"kv_heads": 1, "group": 2, "head": 16, "value": 16, "q_lengths": (9, 6), "kv_lengths": (20, 6)}
    options = {"dtype": torch.bfloat16, "layouts": (contiguous,) * 3, "packed": True, "padding": 30, "trains": True}
    check(Case(variant=variant, **sizes, **options), family)


@on("interpret-cpu")
def test_a_writer_leaves_the_padding_of_a_split_decoding_step_zero(family):
    q, cache = torch.ones(4, 1, 8).index_fill(0, torch.tensor([2, 3]), math.nan), torch.ones(2, 9, 1, 8)
    attend = ak.Attention(writer=lambda value, b, h, token, column, *, shift: value + shift[b])
    paged = ak.Paged(None, indices([9, 5], "cpu"), indices([0, 1, 2], "cpu"))
    out = attend(q, cache, cache, sequences=paged, inputs={"shift": torch.tensor([1.0, 2.0])}, num_splits=2)
    torch.testing.assert_close(out[:, 0, 0], torch.tensor([2.0, 3, 0, 0]))
