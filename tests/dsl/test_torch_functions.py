"""Each function is run twice, on tiles and on tensors, and so is its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F

from attnkit import dsl
from attnkit._errors import TraceError
from tests.dsl.harness import captured, operations, traced

ORDINARY = [-30.0, -6.0, -3.0, -2.5, -1.0, -0.75, -0.3, -1e-9, 0.0, 1e-9, 0.1, 0.5, 1.0, 1.5, 2.0, 3.0, 6.0, 19.0, 25.0]
EXTREME = [-math.inf, -1e30, -800.0, -95.0, 95.0, 800.0, 1e30, math.inf, math.nan]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = named(
    torch,
    """abs neg sign square reciprocal floor ceil trunc round frac exp exp2 expm1 log log2 log10 log1p logit
    sqrt rsqrt sin cos tan atan sinh cosh tanh asinh atanh erf sigmoid relu isnan isinf isfinite isposinf isneginf
    signbit logical_not nan_to_num zeros_like ones_like clone detach""",
)
UNARY |= named(F, """logsigmoid softplus softsign relu6 leaky_relu hardtanh hardswish elu celu selu silu mish gelu""")
UNARY |= {
    "expit": torch.special.expit,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 2.0, 5.0),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "module": torch.nn.LeakyReLU(0.25),
    "clamp": lambda x: x.clamp(-1, max=2.0),
    "clamp_min": lambda x: torch.clamp_min(x, 0),
    "crossed_clamp": lambda x: torch.clip(input=x, min=2, max=1),
    "masked_fill": lambda x: x.masked_fill(x > 1, -math.inf),
    "where_method": lambda x: x.where(x > 0, 3.0),
    "full_like": lambda x: x * torch.full_like(x, 0.1),
    "new_ones": lambda x: x.new_ones((), dtype=torch.bool) & (x > x.new_zeros(())),
    "softcap": lambda x: 50 * torch.tanh(x / 50),
    "base_two": lambda x: 2**x,
    "base_half": lambda x: torch.pow(0.5, x),
    **{f"power_{n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 17)},
}
BINARY = named(
    torch,
    """add sub rsub mul div maximum minimum max min pow logaddexp xlogy lt le gt ge eq ne logical_and
    logical_or logical_xor""",
)
BINARY |= {
    "alpha": lambda x, y: torch.add(x, y, alpha=2),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "lerp": lambda x, y: torch.lerp(x, y, 0.75),
    "where": lambda x, y: torch.where(x > y, x, y * 2),
    "clamp": lambda x, y: x.clamp(min=y),
}
DIVISIONS = {
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


def assert_matches(actual, expected):
    if not expected.is_floating_point():
        return torch.testing.assert_close(actual, expected)
    # An exponential turns the rounding of an argument near 90, or 700, into that many roundings of its result.
    rtol, atol = {torch.float64: (1e-13, 1e-15), torch.float32: (1e-5, 5e-7), torch.bfloat16: (2**-7, 1e-6)}[
        expected.dtype
    ]
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).t().contiguous()


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_value_matches_torch(name):
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        x = torch.tensor(ORDINARY + EXTREME, dtype=dtype)
        # torch's own gelu and mish of an infinity depend on the vector width.
        x = x[~x.isinf()] if name in ("gelu", "mish") else x
        assert_matches(traced(UNARY[name], x), UNARY[name](x))


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_values_matches_torch(name):
    for dtype in (torch.float64, torch.float32):
        x, y = pairs(ORDINARY + EXTREME, dtype)
        assert_matches(traced(BINARY[name], x, y), BINARY[name](x, y))


@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float32, torch.float64])
def test_division_rounds_as_torch_does(name, dtype):
    x, y = pairs([-7, -4, -1, 1, 2, 6, *([0.1, -0.3, 2.5, math.inf] if dtype.is_floating_point else [])], dtype)
    assert_matches(traced(DIVISIONS[name], x, y), DIVISIONS[name](x, y))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.floor, torch.ceil, torch.round, torch.sign, torch.relu, torch.exp, torch.sigmoid, torch.isinf),
        lambda n: n.clamp(-2, 3) + n.clamp(max=0.5),
        lambda n: n**3 + 2 ** n.abs() + torch.pow(n, n.abs()),
        lambda n: torch.min(n, -n) * torch.bitwise_xor(n, 5).bitwise_not(),
        lambda n: (n / 3).long() + n.bool().int() + n.to(torch.int8).to(device="cpu", dtype=torch.int16),
    ],
)
def test_functions_of_integers_match_torch(function):
    n = torch.arange(-6, 7, dtype=torch.int32)
    assert_matches(traced(function, n), function(n))


def assert_gradients_match(function, *values):
    leaves = [value.clone().requires_grad_() for value in values]
    output, cotangent = function(*leaves), torch.linspace(1, 2, len(values[0]), dtype=torch.float64)
    expected = [torch.zeros_like(cotangent)] * len(values)
    if output.requires_grad:
        expected = torch.autograd.grad(output, leaves, cotangent)

    def gradients(g, *tiles):
        return [g * 0 if each is None else each for each in dsl.vjp([function(*tiles)], [g], tiles)]

    for ours, theirs in zip(traced(gradients, cotangent, *values), expected, strict=True):
        defined = output.isfinite() & theirs.isfinite()
        torch.testing.assert_close(ours[defined], theirs[defined], rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", UNARY)
def test_the_gradient_of_a_function_of_one_value_matches_torch(name):
    assert_gradients_match(UNARY[name], torch.tensor([*ORDINARY, -800.0, 800.0], dtype=torch.float64))


@pytest.mark.parametrize("name", [*BINARY, "remainder", "fmod"])
def test_the_gradient_of_a_function_of_two_values_matches_torch(name):
    assert_gradients_match((BINARY | DIVISIONS)[name], *pairs([-3.0, -0.75, 0.0, 0.5, 1.0, 2.0, 700.0], torch.float64))


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1, lambda x: F.softplus(torch.log(x))])
def test_small_results_keep_their_relative_accuracy(function):
    x = torch.logspace(-12, 0, 50)
    torch.testing.assert_close(traced(function, x), function(x.double()).float(), rtol=5e-6, atol=0)


@pytest.mark.parametrize(("exact", "ratio"), [(16, 8), (8, 16), (32, 4), (16, 64)])
def test_logarithmic_buckets_have_torchs_edges(exact, ratio):
    def bucket(n):
        return (torch.log(n / exact) / math.log(ratio) * exact).long()

    n = torch.arange(1, 100_001, dtype=torch.int32)
    assert torch.equal(traced(bucket, n), bucket(n))


def test_the_sigmoid_of_a_scaled_score_is_one_exponential_and_one_division():
    def function(x):
        y = torch.sigmoid(dsl.Variable.of("product", x).get() * 0.125)
        assert operations(y) == ["mul", "exp2", "add", "div"]
        return y

    assert_matches(traced(function, torch.tensor(ORDINARY)), torch.sigmoid(torch.tensor(ORDINARY) / 8))


def test_a_tiles_dtype_and_device_serve_as_torchs():
    table = torch.arange(4, dtype=torch.float16)

    def function(x, i):
        assert x.dtype == torch.float32 and torch.int32 == i.dtype and x.dtype != torch.float16
        offset = torch.tensor(0.5, dtype=x.dtype, device=x.device)
        return table.to(x.dtype)[i] + table[i].to(x.dtype) + table[i].type_as(x) + table[1].to(x) + offset

    assert captured(function, torch.ones(2), torch.tensor([3, 0], dtype=torch.int32)).tolist() == [10.5, 1.5]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x: x if x > 0 else -x, "torch.where"),
        (lambda x: max(x, 0), "torch.maximum"),
        (lambda x: math.exp(x), r"torch.exp\(x\)"),
        (lambda x: float(x), r"x.float\(\)"),
        (lambda x: int(x), r"x.int\(\)"),
        (lambda x: [1, 2][x.int()], "index a tensor"),
        (lambda x: x.item(), "use it as it is"),
        (lambda x: x.sum(), "running state"),
        (lambda x: x.max(), "running state"),
        (lambda x: torch.max(x, dim=-1), "running state"),
        (lambda x: F.softmax(x, -1), "running state"),
        (lambda x: torch.lgamma(x), "lgamma is not supported"),
        (lambda x: torch.stack([x, x]), "stack is not supported"),
        (lambda x: x.clamp_(0), r"x = x.clamp\("),
        (lambda x: x[:, None], "one element"),
        (lambda x: x.to(torch.complex64), "cannot compute in"),
        (lambda x: torch.finfo(x.dtype).min, "-math.inf"),
        (lambda x: x.clamp(0, 1, 2), "does not take these arguments"),
    ],
)
def test_a_mistake_points_at_its_line_and_says_what_to_write(mistake, advice):
    with pytest.raises(TraceError, match=rf"^\S*test_torch_functions.py:{mistake.__code__.co_firstlineno}, .*{advice}"):
        captured(mistake, torch.ones(2))
