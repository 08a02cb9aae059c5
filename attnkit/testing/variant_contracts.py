"""The contracts of what says what to compute: scores, masks, readers, writers and running states."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from attnkit.blueprint.blueprint import has_lse
from attnkit.ops.attention import Attention
from attnkit.ops.modes import interpret
from attnkit.testing import hook_kernels
from attnkit.testing.accuracy import assert_accurate, assert_accurate_gradients
from attnkit.testing.dense import reference, widened
from attnkit.testing.subject import Shape, Subject, assert_same

_LARGE_SCORE = 200
_MOST_KEYS = 256
"""The widest one-hot values that every target takes."""
_STATE_KEYS = 12
_PRECISIONS = (("cpu", torch.float32), ("sm_90", torch.float16), ("sm_90", torch.bfloat16))


def stays_in_bounds(subject: Subject) -> None:
    """A hook indexes its tensors in range, and gives no NaN for finite values, at any lengths."""
    blueprint, harness, hook = subject.blueprint, subject.harness, subject.component

    def test(shape: Shape) -> None:
        (q, k, _), square = subject.operands(shape, torch.float32), shape._replace(keys=shape.queries)
        if blueprint.mask is not None:
            result = harness.mask(hook, *shape[2:], batch=shape.batch, heads=shape.heads, inputs=subject.inputs(shape))
        elif blueprint.score:
            result = harness.score(hook, subject.randn(*shape) * 4, inputs=subject.inputs(shape))
        elif blueprint.writer:
            result = harness.writer(hook, subject.operands(square, torch.float32)[2], inputs=subject.inputs(square))
        elif blueprint.query_reader:
            result = harness.reader(hook, q, role="query", inputs=subject.inputs(square))
        else:
            result = harness.reader(hook, k, inputs=subject.inputs(shape._replace(queries=shape.keys)))
        if result.isnan().any():
            raise AssertionError(f"it gives NaN at {result.isnan().nonzero()[0].tolist()} of {list(result.shape)}.")

    subject.for_all_shapes(test)


def blocks_agree_with_the_predicate(subject: Subject) -> None:
    """A kernel skips the blocks that it takes for empty, and does not mask those that it takes for full."""
    attend, device = Attention(subject.blueprint), subject.launcher.device

    def test(shape: Shape) -> None:
        batch, heads, queries, keys = shape
        inputs = subject.launcher.placed(subject.inputs(shape))
        predicate = subject.harness.mask(subject.component, queries, keys, batch=batch, heads=heads, inputs=inputs)
        # With equal scores and one-hot values, the output shows which keys each query met.
        q, k = (torch.zeros(batch, heads, n, 16, dtype=torch.bfloat16, device=device) for n in (queries, keys))
        v = torch.eye(keys, _MOST_KEYS, dtype=torch.bfloat16, device=device).expand(batch, heads, -1, -1)
        with subject.launcher.running():
            met = attend(q, k, v, inputs=inputs)[..., :keys].cpu() > 0
        if not torch.equal(met, predicate):
            place = (met != predicate).nonzero()[0].tolist()
            fate = (
                "shows a key whose block is skipped" if predicate[*place] else "hides a key of a block taken for full"
            )
            raise AssertionError(
                f"at {place} of {list(shape)}, the predicate {fate}. Does its int32 arithmetic overflow?"
            )

    subject.for_all_shapes(test, _MOST_KEYS, examples=4)


def gradients_match_finite_differences(subject: Subject) -> None:
    """In float64, and so in the CPU's interpreter, along a random direction for each tensor."""
    attend, with_lse = Attention(subject.blueprint), has_lse(subject.blueprint)

    def test(shape: Shape) -> None:
        inputs = {name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in subject.inputs(shape).items()}
        values = dict(zip("qkv", subject.operands(shape, torch.float64), strict=True))
        values |= {f"inputs[{name!r}]": x for name, x in widened(inputs).items()}
        varied = [name for name, x in values.items() if isinstance(x, Tensor) and x.is_floating_point()]
        upstream = subject.randn(*shape[:3], subject.problem.value_dim + 1, dtype=torch.float64)

        def loss(**changed: Tensor) -> Tensor:
            q, k, v, *others = {**values, **changed}.values()
            with interpret():
                result = attend(q, k, v, inputs=dict(zip(inputs, others, strict=True)), return_lse=with_lse)
            joined = torch.cat([result[0], result[1].nan_to_num(neginf=0)[..., None]], -1) if with_lse else result
            return (joined * upstream[..., : joined.shape[-1]]).sum()

        leaves = {name: values[name].clone().requires_grad_() for name in varied}
        for name, gradient in zip(
            varied, torch.autograd.grad(loss(**leaves), list(leaves.values()), materialize_grads=True), strict=True
        ):
            direction = subject.randn(*gradient.shape, dtype=torch.float64)
            derived, size = (gradient * direction).sum().item(), (gradient * direction).norm().item()
            # The short step keeps clear of kinks, and the long one of any rounding to float32.
            measured = []
            for step in (1e-6, 1e-3):
                ahead, behind = (loss(**{name: values[name] + sign * step * direction}).item() for sign in (1, -1))
                measured.append((ahead - behind) / (2 * step))
                if abs(measured[-1] - derived) <= 1e-3 * size + 1e-5 * upstream.norm():
                    break
            else:
                raise AssertionError(
                    f"along a random direction, the gradient of {name} is {derived:.6g}, but finite differences give "
                    f"{measured[0]:.6g}. If it detaches a value on purpose, pass gradients=False."
                )

    subject.for_all_shapes(test, longest=9, examples=2)


Weigh = Callable[..., tuple[Tensor, Tensor | None]]


def _for_all_scores(subject: Subject, test: Callable[[Weigh, Tensor, int, int], None]) -> None:
    """Run `test(weigh, visible, cut, later cut)` on small scores and on large, with some keys and one row hidden."""
    keys = min(subject.problem.kv_len, _STATE_KEYS)
    shape = Shape(subject.problem.batch, subject.problem.heads, min(subject.problem.q_len, 5), keys)

    def run(case: tuple[float, int, int]) -> None:
        spread, *cuts = case
        scores, inputs = subject.randn(*shape) * spread, subject.inputs(shape)
        visible = subject.randn(*shape) > -0.7
        visible[0, 0, 0] = False

        def weigh(tile: int = keys, runs: Any = keys, unit: float = 1.0) -> tuple[Tensor, Tensor | None]:
            return hook_kernels.run_state(
                subject.launcher, subject.component, scores, visible, tile, runs, inputs, unit
            )

        test(weigh, visible, min(cuts), max(cuts))

    subject.generator.manual_seed(0)
    run((30.0, keys // 3, keys - keys // 3))
    if not subject.compiled:
        subject.for_all(st.tuples(st.sampled_from([2.0, 30.0]), st.integers(0, keys), st.integers(0, keys)), run, 4)


def _assert_same_results(
    actual: tuple[Tensor, Tensor | None], expected: tuple[Tensor, Tensor | None], how: str, other: str
) -> None:
    assert_same(actual[0], expected[0], f"the weight {how}", f"the weight {other}")
    if actual[1] is not None and expected[1] is not None:
        assert_same(actual[1], expected[1], f"the LSE {how}", f"the LSE {other}")


def hidden_keys_get_no_weight(subject: Subject) -> None:
    """Their scores may hold anything, and a row may have nothing else."""

    def test(weigh: Weigh, visible: Tensor, *_: int) -> None:
        weights, _lse = weigh()
        wrong = torch.where(visible, ~weights.isfinite(), weights != 0)
        if wrong.any():
            place = wrong.nonzero()[0].tolist()
            kind = "visible" if visible[*place] else "hidden"
            raise AssertionError(
                f"the {kind} key at {place} has the weight {weights[*place].item()}. Hidden scores are NaN here: "
                "pass what depends on them through scores.hide, and guard divisions by an empty row's total."
            )

    _for_all_scores(subject, test)


def is_independent_of_chunking(subject: Subject) -> None:
    """Kernels cut the keys into tiles of any size."""

    def test(weigh: Weigh, _: Tensor, cut: int, __: int) -> None:
        tile = math.ceil(cut / 2) + 1
        _assert_same_results(weigh(tile=tile), weigh(), f"in tiles of {tile} keys", "in one tile")

    _for_all_scores(subject, test)


def respects_the_unit(subject: Subject) -> None:
    """Scores arrive divided by `rows.unit`."""

    def test(weigh: Weigh, *_: Any) -> None:
        _assert_same_results(weigh(unit=0.25), weigh(), "where rows.unit is 1/4", "where it is 1")

    _for_all_scores(subject, test)


def merges_associatively(subject: Subject) -> None:
    """Three runs of keys, any of which may be empty, give what one does, whichever two are merged first."""

    def test(weigh: Weigh, visible: Tensor, cut: int, later: int) -> None:
        a, b, c, whole = cut, later - cut, visible.shape[3] - later, weigh()
        for runs in (((a, b), c), (a, (b, c))):
            _assert_same_results(weigh(runs=runs), whole, f"after merging runs of {runs} keys", "of one run")

    _for_all_scores(subject, test)


def attends_at_every_precision(subject: Subject, *, gradients: bool = False) -> None:
    """The CPU keeps weights in 32 bits. GPUs round them to 16, set `rows.coarse`, and may give hopeful scores."""
    attend, problem, head = Attention(subject.blueprint), subject.problem, 128
    # sm_90 is hopeful at this head size, from the second tile of keys. Given inputs may fit only the problem's keys.
    shape = Shape(1, problem.heads, min(problem.q_len, 20), problem.kv_len if problem.inputs else 3 * head)
    subject.generator.manual_seed(0)
    inputs = {name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in subject.inputs(shape).items()}
    for (target, dtype), spread in itertools.product(_PRECISIONS, (1,) if gradients else (1, 8)):
        q, k, v = (subject.randn(*shape[:2], n, head, dtype=dtype) for n in (shape.queries, shape.keys, shape.keys))
        q, k, v = (x.requires_grad_(gradients) for x in (q * spread, k, v))
        if not reference(attend, q, k, v, inputs=inputs)[0].to(dtype).isfinite().all():
            continue  # no kernel could store the result
        with interpret(target), torch.set_grad_enabled(gradients):
            out = attend(q, k, v, inputs=inputs)
        try:
            (assert_accurate_gradients if gradients else assert_accurate)(out, attend, q, k, v, inputs=inputs)
        except AssertionError as error:
            raise AssertionError(f"as {target} rounds {dtype}, with scores of about {spread}, {error}") from error


def survives_large_scores(subject: Subject) -> None:
    """Of either sign, and so large that their exponentials leave float32, though not float64."""
    attend, shape = Attention(subject.blueprint), Shape(1, subject.problem.heads, 5, min(subject.problem.kv_len, 70))
    subject.generator.manual_seed(0)
    inputs = {name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in subject.inputs(shape).items()}
    for offset in (_LARGE_SCORE, -_LARGE_SCORE):
        q, k, v = subject.operands(shape, torch.float32)
        q[..., 0], k[..., 0] = offset, q.shape[3] ** 0.5
        if not reference(attend, q, k, v, inputs=inputs)[0].float().isinf().any():  # no kernel could store that
            with interpret(), torch.no_grad():
                out = attend(q, k, v, inputs=inputs)
            exact = reference(attend, q, k, v, inputs=inputs)[0].float()
            try:
                assert_same(out, exact, "the output", "float64's", tolerance=1e-2)
            except AssertionError as error:
                raise AssertionError(f"with scores near {offset}, {error} Subtract the row's maximum first.") from error


def trains_at_every_precision(subject: Subject) -> None:
    """So it is in the backward pass."""
    attends_at_every_precision(subject, gradients=True)
