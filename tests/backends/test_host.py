import pytest

from attnkit import dsl
from attnkit.backends.host import host_function
from attnkit.targets import DType, get_target


def cubes(formula):
    with dsl.kernel("sized", get_target("gfx942"), 1) as kernel:
        dsl.launch(formula(dsl.Tensor("q", DType.float32, [None, None]), dsl.scalar("n", DType.int32)))
    return kernel.cubes


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        (lambda q, n: dsl.ceil_div(q.size(1), 64) * q.size(0), 12),
        (lambda q, n: dsl.minimum(q.size(1) - (n - 1), dsl.processors()), 80),
        (lambda q, n: dsl.where(n < 9, -n % 4, 2), 1),
        (lambda q, n: dsl.sqrt(q.size(1) / n), 5),
        (lambda q, n: 5, 5),
    ],
)
def test_a_launch_size_is_computed(formula, value):
    assert host_function(cubes(formula))({"q": (3, 200)}, {"n": 7}, 80) == value


def test_a_count_too_large_for_int32_does_not_wrap():
    assert host_function(cubes(lambda q, n: q.size(0) * q.size(1)))({"q": (2**20, 2**20)}, {}, 1) == 2**40
