import operator

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from attnkit import dsl
from attnkit.dsl.bounds import ORDINARY_SIZE
from attnkit.targets import DType
from tests.dsl.harness import traced

# Each operation on tiles, and on int32 tensors.
OPERATIONS = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "and_", "xor", "lshift", "rshift")},
    "min": (dsl.minimum, torch.minimum),
    "max": (dsl.maximum, torch.maximum),
    "floordiv": (lambda a, b: a // dsl.maximum(b, 1), lambda a, b: a // b.clamp(min=1)),
    "mod": (lambda a, b: a % dsl.maximum(b, 1), lambda a, b: a % b.clamp(min=1)),
    "abs": (lambda a, b: abs(a),) * 2,
    "neg": (lambda a, b: -a,) * 2,
    "select": (lambda a, b: torch.where(a < b, b, a + 1),) * 2,
    "count": (lambda a, b: (a <= b).int(),) * 2,
    "narrow": (lambda a, b: a.to(torch.uint8).int() + b.to(torch.int8),) * 2,
    "wide": (lambda a, b: (a.long() * b).int(),) * 2,
}
LEAVES = st.sampled_from(["iota", "position", "data", 0, 1, -1, 3, 31, 1000, 4096, 2**23, 2**30, -(2**31)])
EXPRESSIONS = st.recursive(
    LEAVES, lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner), max_leaves=8
)
POSITIONS = torch.tensor([0, 1, 2, 77, 5000, ORDINARY_SIZE], dtype=torch.int32).repeat(6)
DATA = torch.tensor([-(2**31), -5, 0, 9, 2**30, 2**31 - 1], dtype=torch.int32).repeat_interleave(6)


def evaluate(expression, leaves, side):
    if not isinstance(expression, tuple):
        return leaves(expression)
    name, *operands = expression
    return OPERATIONS[name][side](*(evaluate(operand, leaves, side) for operand in operands))


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(EXPRESSIONS)
@example(("mul", ("add", ("mul", "position", 1000), "iota"), 1000))
@example(("abs", "data", 0))
@example(("add", ("max", "data", 0), 1))
@example(("mul", ("max", "position", 2**23), 4096))
def test_values_lie_within_their_bounds_and_folding_changes_none(expression):
    nodes = []

    def function(position, data):
        named = {"iota": dsl.iota(data.axes[0]), "position": dsl.nonnegative(position), "data": data}
        result = evaluate(expression, lambda leaf: named[leaf] if leaf in named else dsl.full(leaf, DType.int32), 0)
        nodes.append(result._node)
        return result

    named = {"iota": torch.arange(36, dtype=torch.int32), "position": POSITIONS, "data": DATA}
    expected = evaluate(expression, lambda leaf: named[leaf] if leaf in named else torch.full_like(DATA, leaf), 1)
    assert torch.equal(traced(function, POSITIONS, DATA), expected)
    assert nodes[0].low <= expected.min().item() and expected.max().item() <= nodes[0].high


def test_index_arithmetic_is_known_not_to_be_negative():
    def function(x, table):
        tile = dsl.cube_index() // table.size(0) % dsl.ceil_div(table.size(0), 128)
        index = tile * 128 + dsl.iota(x.axes[0])
        assert dsl.known(index * 2 + 1 >= 0) is True
        return x

    traced(function, torch.ones(4), table=torch.ones(3))
