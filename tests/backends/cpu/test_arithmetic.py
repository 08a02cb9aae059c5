import math
import operator

import numpy as np
import pytest
import torch

from attnkit import dsl
from attnkit.dsl.tile import apply
from attnkit.layout import Axis, lane, register


def mapped(lanes, functions):
    """A kernel whose cubes apply each function to one vector of `x`, and of `y` if there is one."""

    def body(out, **inputs):
        index = dsl.cube_index() * lanes + dsl.iota(Axis("i", [lane(lanes)]))
        operands = [tensor.load(index, bounded=[0]) for tensor in inputs.values()]
        for row, function in enumerate(functions):
            out.store(function(*operands), row, index, bounded=[1])

    return body


def evaluate(machine, names, x):
    out = x.new_empty(len(names), len(x))
    body = mapped(machine.lanes, [lambda x, name=name: apply(name, x) for name in names])
    machine.run(body, -(-len(x) // machine.lanes), out=out, x=x)
    return out


REFERENCES = {
    "exp2": np.exp2,
    "log2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_are_within_two_units_in_the_last_place(machine, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.exp2(torch.linspace(math.log2(limits.tiny) - 20, math.log2(limits.max) - 1e-3, 4000).double())
    spans = [torch.randn(8000, dtype=torch.float64) * spread for spread in (1, 4, 100, 1e6)]
    x = torch.cat([sizes, -sizes, *spans]).to(dtype)
    for (name, reference), actual in zip(REFERENCES.items(), evaluate(machine, REFERENCES, x).numpy(), strict=True):
        with np.errstate(all="ignore"):
            exact = reference(x.numpy().astype(np.longdouble))
            rounded = exact.astype(actual.dtype)
        normal = np.isfinite(rounded) & (np.abs(rounded) >= limits.tiny)
        error = np.abs(actual[normal] - exact[normal]) / np.spacing(np.abs(rounded[normal]))
        assert error.max() <= 2, name
        np.testing.assert_allclose(actual[~normal], rounded[~normal], rtol=0, atol=limits.tiny, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_treat_special_values_as_torch_does(machine, dtype):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0], dtype=dtype)
    expected = torch.stack([getattr(torch, name)(x) for name in REFERENCES])
    torch.testing.assert_close(evaluate(machine, REFERENCES, x), expected, rtol=0, atol=0, equal_nan=True)


def test_exp2_is_exact_at_integers_and_never_subnormal(host):
    x = torch.arange(-160, 140, 0.25)
    (result,) = evaluate(host, ["exp2"], x)
    assert torch.equal(result[::4], torch.where(x < -126, 0, torch.exp2(x.double())).float()[::4])
    assert ((result == 0) == (x < -126)).all()
    assert (result.isinf() == (x >= 128)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_floats_widen_exactly_and_round_to_nearest_even(machine, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(1, 2**16)
    machine.run(mapped(machine.lanes, [operator.pos]), 2**16 // machine.lanes, out=wide, x=every)
    torch.testing.assert_close(wide[0], every.float(), rtol=0, atol=0, equal_nan=True)
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    extremes = torch.tensor([65519.9, 65520, 1e30, 3.4e38, -1e-40])
    x = torch.cat([wide[0], ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), extremes])
    narrow = torch.empty(1, len(x), dtype=dtype)
    machine.run(mapped(machine.lanes, [operator.pos]), -(-len(x) // machine.lanes), out=narrow, x=x)
    torch.testing.assert_close(narrow[0], x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
def test_integers_behave_as_in_python(machine, dtype):
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.max, -70, -7, -2, -1, 1, 3, 7, 31, 32, 64, 1000003])
    x, y = (column.to(dtype) for column in torch.cartesian_prod(edges, edges).T.contiguous())
    y = torch.where(y.long() == 0, 5, y.long()).to(dtype)
    names = ["add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "le", "eq", "ne", "and", "or", "xor"]
    functions = [lambda x, y, name=name: apply(name, x, y) for name in (*names, "shl", "shr")]
    functions += [lambda x, y: x // 7, lambda x, y: x % 8, lambda x, y: abs(x), lambda x, y: -x, lambda x, y: ~x]
    functions += [lambda x, y: x.to("uint8"), lambda x, y: x.to("int16"), lambda x, y: x.to("bool")]
    functions += [lambda x, y: (x.to("float64") / 4).to("int64")]
    out = torch.zeros(len(functions), len(x), dtype=torch.int64)
    machine.agrees(mapped(machine.lanes, functions), -(-len(x) // machine.lanes), out=out, x=x, y=y)


def test_dividing_by_zero_does_not_trap(host):
    def body(out, x):
        for index in (0, dsl.iota(Axis("i", [lane(4), register(2)]))):
            value = x.load(index)
            for each in (value, value.to("int32"), value.to("uint32")):
                out.store((each + 5) // each * each + (each + 5) % each * each, index)

    out = torch.ones(8, dtype=torch.int64)
    host.run(body, out=out, x=torch.zeros(8, dtype=torch.int64))
    assert not out.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_operations_are_correctly_rounded(machine, dtype):
    x, y = torch.randn(2, 64, dtype=dtype) * 5
    x[:8] = torch.arange(8) - 3.5
    functions = [lambda x, y, name=name: apply(name, x, y) for name in ("add", "sub", "mul", "div", "min", "max", "le")]
    functions += [lambda x, y, name=name: apply(name, x) for name in ("neg", "abs", "floor", "round", "sqrt")]
    functions += [lambda x, y: x * y + x, lambda x, y: x.to("int32"), lambda x, y: dsl.where(x < y, x, 2)]
    machine.agrees(mapped(machine.lanes, functions), 64 // machine.lanes, out=x.new_zeros(len(functions), 64), x=x, y=y)
