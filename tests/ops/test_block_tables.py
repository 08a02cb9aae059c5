import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit import dsl
from attnkit.components import SlidingWindow, Softcap
from attnkit.layout import Axis, register
from attnkit.ops.plan import mask_tables as block_tables
from attnkit.runtime import interpreter
from attnkit.runtime.executor import Binding, Geometry
from attnkit.targets import DType, get_target
from attnkit.testing import assert_accurate

PREDICATES = [
    lambda x, y: x == y,
    lambda x, y: (x != y) & (x - y < 3),
    lambda x, y: ~(abs(x - y) <= 2) | (y > 4),
    lambda x, y: torch.minimum(x, y) + y >= torch.maximum(-x, y),
    lambda x, y: x * y < 5,
]
EDGES = st.lists(st.integers(-5, 5) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=3, max_size=3)


def run_verdict(predicate, rows, columns):
    target, out = get_target("cpu"), torch.zeros(2, dtype=torch.int32)
    with dsl.kernel("verdict", target, 1) as kernel:
        x, y = (dsl.Tensor(name, DType.int32, [3]).load(dsl.iota(Axis(name, [register(3)]))) for name in "xy")
        for index, answer in enumerate(dsl.verdict(predicate(x, y))):
            dsl.Tensor("out", DType.int32, [2], writable=True).store(answer, index)
    tensors = {"x": rows, "y": columns, "out": out}
    views = {name: Geometry(index, tuple(t.shape), (1,)) for index, (name, t) in enumerate(tensors.items())}
    interpreter.executor(target).load(kernel).bind(Binding(views, {}, 1, 1))([t.data_ptr() for t in tensors.values()])
    return out.tolist()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(PREDICATES), EDGES, EDGES)
def test_a_verdict_never_contradicts_its_predicate(predicate, rows, columns):
    rows, columns = (torch.tensor(each, dtype=torch.int32) for each in (rows, columns))
    may, must = run_verdict(predicate, rows, columns)
    truth = predicate(rows[:, None], columns)
    assert may >= truth.any()
    assert must <= truth.all()


@pytest.mark.parametrize(("columns", "expected"), [([4, 4, 4], [1, 1]), ([4, 5, 5], [1, 0]), ([5, 6, 7], [0, 0])])
def test_documents_are_settled_from_the_edges_of_a_block(columns, expected):
    edges = (torch.tensor(each, dtype=torch.int32) for each in ([4, 4, 4], columns))
    assert run_verdict(PREDICATES[0], *edges) == expected


def same_document(b, h, q_idx, kv_idx, *, documents):
    return documents[q_idx] == documents[kv_idx]


@pytest.fixture
def tensors():
    return [each.requires_grad_() for each in torch.randn(3, 1, 2, 200, 16, generator=torch.manual_seed(0))]


def test_layers_share_one_table_for_each_pass(tensors):
    layers = [ak.Attention(mask=same_document), ak.Attention(mask=same_document, score=Softcap(5.0))]
    inputs, results = {"documents": torch.arange(200) // 70}, []
    for context in (contextlib.nullcontext(), ak.reuse_block_tables()):
        with ak.interpret(), context:
            tables = block_tables.kept_tables.get()
            out = sum(layer(*tensors, inputs=inputs) for layer in layers)
        results.append((out, *torch.autograd.grad(out.square().sum(), tensors)))
    assert len(tables) == 2  # one for held queries, and one for held keys
    assert all(map(torch.equal, *results))


def test_a_kept_table_is_used_in_place_of_a_new_one(tensors):
    attend, inputs = ak.Attention(mask=same_document), {"documents": torch.arange(200) // 70}
    with ak.interpret(), ak.reuse_block_tables(), torch.no_grad():
        assert attend(*tensors, inputs=inputs).any()
        (table,) = block_tables.kept_tables.get().values()
        table.zero_()
        assert not attend(*tensors, inputs=inputs).any()


def test_a_changed_or_replaced_tensor_gets_a_new_table(tensors):
    attend, documents = ak.Attention(mask=same_document), torch.arange(200) // 20
    with ak.interpret(), ak.reuse_block_tables(), torch.no_grad():
        for change in (
            lambda: documents,
            documents.zero_,
            lambda: torch.arange(200) // 90,
            lambda: torch.arange(200) % 2,
        ):
            inputs = {"documents": change()}
            assert_accurate(attend(*tensors, inputs=inputs), attend, *tensors, inputs=inputs)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1300])
def test_runs_of_blocks_are_dismissed_only_where_they_are_empty(window):
    """A run is 1024 keys long. Two far tokens share a document, alone in theirs."""
    documents = torch.arange(3200) // 450
    documents[[2047, 3199]], documents[[1024, 2048]] = 0, 99
    q, k, v = torch.randn(3, 1, 1, 3200, 16, generator=torch.manual_seed(0))
    attend = ak.Attention(mask=SlidingWindow(window) & same_document if window else same_document)
    assert_accurate(attend(q, k, v, inputs={"documents": documents}), attend, q, k, v, inputs={"documents": documents})
