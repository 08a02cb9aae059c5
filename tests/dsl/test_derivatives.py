import pytest
import torch
import torch.nn.functional as F

from attnkit import dsl
from attnkit._errors import TraceError
from attnkit.targets import DType
from tests.dsl.harness import TARGET, along, declare, operations, run, traced

X = torch.linspace(-2, 2, 9, dtype=torch.float64)


def loose(tile):
    return dsl.Variable.of("product", tile).get()


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s * 3 + s * s.detach() - 1,
        lambda s: torch.log(F.gelu(s * 2) + 1) / (2 + torch.sin(s)),
        lambda s: (s * 2).float().double() + s.long() + (s > 0),
        lambda s: s + (s.round() - s).detach(),
    ],
)
def test_a_watched_value_gets_its_whole_gradient_despite_fusion(function):
    def gradient(x):
        score = dsl.watch(loose(x) * 0.5)
        return dsl.vjp([function(score)], [1.0], [score])[0]

    score = (X * 0.5).requires_grad_()
    torch.testing.assert_close(
        traced(gradient, X), torch.autograd.grad(function(score).sum(), score)[0], rtol=1e-12, atol=0
    )


@pytest.mark.parametrize(
    ("function", "work"),
    [
        (lambda s, bias: s + bias, []),
        (lambda s, bias: s - 0.25 * bias, []),
        (lambda s, bias: torch.exp(s), ["mul"]),
        (lambda s, bias: torch.sigmoid(s), ["sub", "mul", "mul"]),
        (lambda s, bias: 50 * torch.tanh(s / 50), ["neg", "fma", "mul"]),
    ],
)
def test_a_gradient_reuses_the_forward_values(function, work):
    def gradient(x, bias, g):
        score = dsl.watch(loose(x))
        output = function(score, bias)
        (result,) = dsl.vjp([output], [g], [score])
        assert operations(output, result)[len(operations(output)) :] == work
        return result

    traced(gradient, *[X.float()] * 3)


@pytest.mark.parametrize("function", [torch.sigmoid, F.softplus, F.logsigmoid, F.elu, F.silu, F.mish, torch.atan])
def test_the_untaken_side_of_a_function_gives_no_nan(function):
    x = torch.tensor([-1e30, -200.0, 0.0, 200.0, 1e30])
    assert traced(lambda tile: dsl.vjp([function(tile)], [1.0], [tile])[0], x).isfinite().all()


def test_gradients_stop_at_detach_and_at_other_watched_values():
    def gradients(x, y):
        inner = dsl.watch(x * 2)
        to_inner, to_x, to_y = dsl.vjp([inner * x + y.detach() + dsl.floor(y)], [1.0], [inner, x, y])
        assert to_y is None
        return to_inner, to_x

    assert [each.tolist() for each in traced(gradients, X, X)] == [X.tolist(), (2 * X).tolist()]


def test_a_gradient_through_a_reduction_is_refused():
    with pytest.raises(TraceError, match=r"test_derivatives.py.*through a reduction"):
        traced(lambda x: dsl.vjp([x - dsl.reduce_max(x, "i")], [1.0], [x]), X)


def test_gradients_of_loads_can_be_scattered_to_their_tensors():
    def function(i, j, gates, table, slope):
        return torch.tanh(gates[i] - gates[j]) * slope + table[(i - j).abs().clamp(max=2)] + table[0].detach()

    tensors = {"gates": X[:5].clone(), "table": X[:3].bfloat16(), "slope": X[1].clone()}
    sums = {f"d{name}": torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in tensors.items()}
    with dsl.kernel("scatter", TARGET, 1) as kernel:
        indexed = {name: dsl.Indexed(declare(name, tensor)) for name, tensor in tensors.items()}
        output = function(dsl.iota(along("i", 5)), dsl.iota(along("j", 4)), **indexed)
        loads = dsl.loads_behind([output])
        assert sorted(load.tensor for load in loads) == ["gates", "gates", "slope", "table"]
        gradients = dsl.vjp([output], [dsl.full(1, DType.float64)], [load.value for load in loads])
        for (name, _, indices, mask), gradient in zip(loads, gradients, strict=True):
            declare(f"d{name}", sums[f"d{name}"], True).atomic_add(gradient, *indices, where=mask)
    run(kernel, **tensors, **sums)
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    function(torch.arange(5)[:, None], torch.arange(4), **leaves).sum().backward()
    torch.testing.assert_close(sums, {f"d{name}": leaf.grad for name, leaf in leaves.items()}, rtol=1e-12, atol=1e-14)
