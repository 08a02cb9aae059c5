import pytest
import torch

from attnkit import dsl
from attnkit._errors import InvalidInput, TraceError
from attnkit.dsl.ir import ancestors
from tests.dsl.harness import operations, traced

TABLE = torch.arange(12.0).view(3, 4) / 4
RATES = torch.tensor([0.5, -1.0, 2.0, 0.25])
INDEX = torch.tensor([0, 2, -1, -3])


def indexing(function, index=INDEX, valid=lambda i: True, **tensors):
    def wrapped(i, **declared):
        with dsl.valid_where(lambda: valid(i)):
            return function(i, **{name: dsl.Indexed(tensor) for name, tensor in declared.items()})

    return traced(wrapped, index, **tensors)


@pytest.mark.parametrize(
    "function",
    [
        lambda i, t, r, s: t[i, i],
        lambda i, t, r, s: t[1][i] + t[-1, i.int()] + t[i.short().int(), -2],
        lambda i, t, r, s: t[:, 1][i] + t[..., 2][i] + t.T[3, i],
        lambda i, t, r, s: r[t.shape[0] - 1 + i // 3] + r[r.size(0) - 1],
        lambda i, t, r, s: s * i + (i - s) + torch.exp(s) / -s,
        lambda i, t, r, s: torch.exp(r)[i] + (-r)[i] + (2 / r.abs())[i] + (r**2)[i],
        lambda i, t, r, s: (t * r - s)[i, 1] + (r[0] * t)[i, 2] + torch.where(r > 0, t, 0.5)[2, i],
        lambda i, t, r, s: (r.unsqueeze(1) * r)[i, 1] + r.long()[i].to(t.dtype),
    ],
)
def test_indexing_means_what_it_does_in_torch(function):
    tensors = {"t": TABLE, "r": RATES, "s": torch.tensor(1.5)}
    torch.testing.assert_close(indexing(function, **tensors), function(INDEX, **tensors))


@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**40)])
def test_an_index_out_of_range_raises_where_it_is_valid_and_is_clamped_elsewhere(index):
    indices = torch.tensor([1, index])
    with pytest.raises(InvalidInput, match=r"test_indexed.py:\d+.*out of range for 'r'"):
        indexing(lambda i, r: r[i], indices, r=RATES)
    clamped = indexing(lambda i, r: r[i], indices, lambda i: i == 1, r=RATES)
    assert clamped[0] == -1.0 and clamped[1] in RATES


def test_an_empty_tensor_is_never_read():
    assert not indexing(lambda i, t: t[1, i], valid=lambda i: False, t=torch.ones(2, 0)).any()


def test_conditions_nest_and_may_index_tensors_themselves():
    def function(i, visible, r):
        with dsl.valid_where(lambda: visible[i]):
            return r[i]

    tensors = {"visible": torch.tensor([True, True, False]), "r": RATES[:2]}
    assert indexing(function, torch.arange(5), lambda i: i < 3, **tensors)[:2].tolist() == [0.5, -1.0]
    with pytest.raises(InvalidInput, match="'visible'"):
        indexing(function, torch.arange(5), lambda i: i < 4, **tensors)


def test_an_index_that_is_known_to_be_in_range_costs_nothing():
    def function(x, u):
        with dsl.valid_where(lambda: pytest.fail("the condition was traced")):
            assert operations(dsl.Indexed(dsl.Tensor("t", x.dtype, [4]))[dsl.iota(x.axes[0])]) == []
        assert operations(dsl.Indexed(u)[dsl.iota(x.axes[0]).long()]) == ["min"]
        return x

    traced(function, RATES, u=RATES)


def test_shapes_that_do_not_broadcast_are_refused():
    with pytest.raises(InvalidInput, match="do not broadcast"):
        indexing(lambda i, t, r: (t * r)[0, 0], t=TABLE, r=RATES[:2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda i, t: t[i, i, i], "has 2 dimensions, but is indexed with 3"),
        (lambda i, t: dsl.exp(t[i]), "1 more dimension to index"),
        (lambda i, t: t[i / 2, 0], r"Convert with .long\(\)"),
        (lambda i, t: t[i > 0, 0], "must be integers; got bool"),
        (lambda i, t: t[i, None], "Reshape it before the call"),
        (lambda i, t: t[i].sum(), "do this before the call"),
        (lambda i, t: len(t), r"Write .shape\[0\]"),
    ],
)
def test_a_misuse_is_explained(mistake, message):
    with pytest.raises(TraceError, match=message):
        indexing(mistake, t=TABLE)


def test_a_wide_index_is_clamped_in_32_bits():
    def function(i, r):
        element = dsl.Indexed(r)[i]
        assert {node.dtype.bytes for node in ancestors([element._node]) if node.op in ("min", "max")} == {4}
        return element

    assert torch.equal(traced(function, INDEX, r=RATES), RATES[INDEX])
