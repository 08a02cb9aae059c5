import itertools
import operator

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from attnkit import dsl
from attnkit._errors import TraceError
from attnkit.targets import DType
from tests.dsl.harness import TARGET, operations, traced

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
ARITHMETIC = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
COMPARISONS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)


@st.composite
def vectors(draw, dtypes):
    dtype = draw(st.sampled_from(dtypes))
    if dtype.is_floating_point:
        elements = st.integers(-800, 800).map(lambda n: n / 8)
    else:
        elements = st.integers(-40, 40) | st.integers(-(2**63), 2**63 - 1)
    return torch.tensor(draw(st.lists(elements, min_size=6, max_size=6))).to(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_types_promote_as_in_torch():
    with dsl.kernel("promotion", TARGET, 1):
        for a, b in itertools.product(DTYPES, repeat=2):
            x, y = (dsl.Variable("x", DType.of(dtype)).get() for dtype in (a, b))
            assert (x * y).dtype is dsl.where(x > y, x, y).dtype is DType.of(torch.promote_types(a, b))


@seeded
@given(st.sampled_from(ARITHMETIC + COMPARISONS), vectors(INTEGERS + FLOATS), vectors(INTEGERS + FLOATS))
def test_operators_on_two_tiles_mean_what_they_do_in_torch(function, x, y):
    if function in (operator.floordiv, operator.mod):
        # Exact float remainders need a quotient that the type can hold; torch traps on the least integer over -1.
        x = x.clamp(0 if x.dtype is torch.uint8 else -100, 100) if y.is_floating_point() else x
        y = y.masked_fill((y == 0) | (y == -1), 3)
        assume(torch.promote_types(x.dtype, y.dtype) not in (torch.float16, torch.bfloat16))
    assert_same(traced(function, x, y), function(x, y))


@seeded
@given(st.sampled_from(BITWISE), vectors(INTEGERS), vectors(INTEGERS))
def test_bitwise_operators_and_shifts_by_any_count_mean_what_they_do_in_torch(function, x, y):
    assert_same(traced(function, x, y), function(x, y))


@seeded
@given(st.sampled_from(ARITHMETIC + COMPARISONS), vectors([torch.int32, torch.int64, torch.float64]), st.data())
def test_python_numbers_promote_only_to_a_higher_kind(function, x, data):
    number = data.draw(st.sampled_from([1, 2, -3, 7, 0.5, -4.0]))
    x = x.clamp(-1000, 1000).masked_fill(x == 0, 5)
    assert_same(traced(lambda tile: function(tile, number), x), function(x, number))
    reflected = function(torch.full_like(x, number, dtype=torch.result_type(x, number)), x)
    assert_same(traced(lambda tile: function(number, tile), x), reflected)


def test_a_number_is_rounded_to_a_narrow_type_before_it_is_compared():
    assert traced(lambda x: x == 0.1, torch.tensor([0.1, 0.2], dtype=torch.bfloat16)).tolist() == [True, False]


def test_arithmetic_that_changes_nothing_is_not_traced():
    def function(x):
        i = dsl.iota(x.axes[0])
        assert operations((x + 0) * 1, dsl.where(i < 4, i % 4, 9), dsl.maximum(i, 0) // 1) == []
        assert operations(i << 2) == ["shl"]
        return x

    traced(function, torch.ones(4))


@pytest.mark.parametrize(("first", "second"), [(1e30, 1e30), (1e-30, 1e-30)])
def test_factors_of_a_loose_value_are_not_merged_into_an_overflow(first, second):
    x = torch.tensor([0.0, 1 / first])
    assert_same(traced(lambda tile: dsl.Variable.of("loose", tile).get() * first * second, x), x * first * second)


@pytest.mark.parametrize(
    ("mistake", "message"), [(lambda x: x > 0 & x, "parentheses"), (lambda x: -(x > 0), "Use \\^ or ~")]
)
def test_what_torch_refuses_is_refused(mistake, message):
    with pytest.raises(TraceError, match=message):
        traced(mistake, torch.ones(2))
