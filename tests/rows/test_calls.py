"""Row programs and statistics on every kind of tensor, under torch.compile, and given what they cannot take."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnkit as ak
from attnkit import components as c
from attnkit.components.kernels.sweep.trace import Asked, Further
from attnkit.dsl.ir import walk
from attnkit.ops.plan.hook_trace import setting_of
from attnkit.ops.plan.pairs.loaded import Programs
from attnkit.testing import assert_accurate, assert_accurate_gradients, check, reference
from tests.rows.derivatives import second
from tests.rows.formulas import assert_agrees, assert_near, attention, combine, page, products, softmax
from tests.serving.batches import Batch, offsets, on, pack, same_bits, unpack

exact = on("interpret-cpu")
STATISTICS = {"top": ak.RowMax(), "mass": ak.KeySum()}


def squared(score, row):
    """Two passes, and a scan."""
    centred = (score - row.mean(score)) ** 2 + row.cumsum(score.sigmoid()) / 100
    return centred / (row.sum(centred) + 1)


def small(backend, queries=6, keys=11):
    return backend.tensors(queries, keys, batch=2, heads=2, kv_heads=1, head=4, dtype=torch.float64)


@on("interpret-sm_90", "gpu")
def test_packed_sequences_train_and_pages_serve(family):
    batch = Batch(family, [70, 0, 9, 3], [150, 5, 9, 0], heads=2, kv_heads=1, head=32)
    attend = ak.Attention(state=squared, mask=c.SlidingWindow(100), statistics=STATISTICS)
    leaves = [each.requires_grad_() for each in (*batch.q, *batch.k, *batch.v)]
    out, found = attend(**batch.packed(), return_statistics=True)
    for own, *tensors in zip(batch.split(out, packed=True), batch.q, batch.k, batch.v, strict=True):
        assert_accurate(own, attend, *tensors)
    assert_accurate_gradients(batch.split(out, packed=True)[0], attend, *leaves[::4])
    with torch.no_grad():
        served, again = attend(**batch.paged(), return_statistics=True)
        batch.verify(attend, served)
        weights = attend.weights(batch.q[0], batch.k[0]).float()
    torch.testing.assert_close(again["top"], found["top"])
    assert (found["top"][-3:] == -math.inf).all() and again["mass"].shape == (4, 2, 176)
    torch.testing.assert_close(
        pack([again["mass"][b : b + 1, :, :n] for b, n in enumerate(batch.kv_lengths)]), found["mass"]
    )
    assert_near(again["mass"][:1, :, :150], weights.sum(-2).double(), torch.bfloat16)


@exact
def test_tokens_past_the_last_offset_get_zeros(family, monkeypatch):
    allocate = torch.Tensor.new_empty_strided
    monkeypatch.setattr(torch.Tensor, "new_empty_strided", lambda *x, **named: allocate(*x, **named).fill_(math.nan))
    tensors, sequences = family.randn(3, 12, 2, 4, dtype=torch.float64).requires_grad_(), offsets([5, 3], "cpu")
    out = ak.Attention(state=page()["standardised"])(*tensors, sequences=ak.Packed(sequences, sequences))
    (gradient,) = torch.autograd.grad(out.square().sum(), tensors)
    assert (out[8:] == 0).all() and (gradient[:, 8:] == 0).all() and gradient[:, :8].abs().min() > 0


@exact
def test_nan_in_tokens_that_meet_none_spoils_no_gradient_of_a_reader(family):
    def squashed(load, b, h, token, column, *, gain):
        return (load(token, column) * gain[column]).tanh()

    def gradients(junk):
        q, k = (x.index_fill(0, torch.tensor(unseen), junk).requires_grad_() for x, unseen in tensors)
        sequences = ak.Packed(offsets([2], "cpu"), offsets([6], "cpu"))
        return torch.autograd.grad(attend(q, k, k, inputs={"gain": gain}, sequences=sequences).sum(), (q, k, gain))

    readers = {f"{role}_reader": squashed for role in ("query", "key", "value")}
    attend = ak.Attention(state=page()["standardised"], mask=c.SlidingWindow(3), **readers)
    tensors = (family.randn(3, 1, 4, dtype=torch.float64), [2]), (family.randn(7, 1, 4, dtype=torch.float64), [0, 6])
    gain = family.randn(4, dtype=torch.float64).requires_grad_()
    torch.testing.assert_close(gradients(math.nan), gradients(0))


@pytest.mark.slow(most=0)
@on("interpret-sm_90", "simulate-gfx942", "gpu")
@pytest.mark.parametrize(("head", "value"), [(1, 3), (72, 40), (256, 256)])
def test_any_head_size_mask_reader_and_writer(family, head, value):
    documents = (torch.arange(150) // 40).to(family.device)
    attend = ak.Attention(
        state=page()["standardised"],
        mask=lambda b, h, q_idx, kv_idx: documents[q_idx] == documents[kv_idx],
        value_reader=(lambda load, b, h, token, column: load(token, column).tanh()) if head == 72 else None,
        writer=(lambda out, b, h, token, column, *, gate: out * gate[h]) if head == 72 else None,
        deterministic=head == 72,
    )
    inputs = {"gate": family.randn(2).requires_grad_()} if head == 72 else None
    tensors = [each.requires_grad_() for each in family.tensors(150, kv_heads=1, head=head, value=value)]
    assert_accurate(out := attend(*tensors, inputs=inputs), attend, *tensors, inputs=inputs)
    assert_accurate_gradients(out, attend, *tensors, inputs=inputs)


@on("interpret-sm_90", "gpu")
def test_a_softmax_that_is_written_out_is_the_usual_one(family):
    def written(score, row, b, h, q_idx, kv_idx):
        logit = (score - slopes[h] * (q_idx - kv_idx)).tanh()
        terms = torch.exp(logit - row.max(logit))
        return terms / row.sum(terms)

    slopes, tensors = family.randn(2), family.tensors(70, head=32)
    usual = ak.Attention(score=lambda score, b, h, q_idx, kv_idx: (score - slopes[h] * (q_idx - kv_idx)).tanh())
    assert all(map(same_bits, *(each(*tensors, return_lse=True) for each in (ak.Attention(state=written), usual))))


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
def test_the_usual_kernels_keep_the_largest_score_and_sums_of_weights(family):
    batch = Batch(family, [1, 20, 2], [270, 40, 0], heads=1, kv_heads=1, head=128)
    statistics = {"top": ak.RowMax(), "mean": ak.RowSum(lambda weight, score, b, h, i, j: weight * (score + j / 100))}
    tallied, swept = (ak.Attention(mask=c.Causal(), statistics=statistics | more) for more in ({}, STATISTICS))
    for call in batch.packed(), batch.paged() | {"num_splits": 3}:
        out, lse, found = tallied(**call, return_lse=True, return_statistics=True)
        batch.verify(tallied, out, lse)
        expected = swept(**call, return_statistics=True)[1]
        torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-4, rtol=1e-4)


@exact
def test_those_have_gradients_and_so_has_the_output_beside_them(family):
    attend = ak.Attention(mask=c.Causal(), statistics={"mean": ak.RowSum(lambda weight, score: weight * score)})

    def ours(*tensors):
        out, found = attend(*tensors, return_statistics=True)
        return out + found["mean"][..., None]

    def formula(q, k, v):
        return attention(q, k, v) + (softmax(products(q, k)) * products(q, k)).sum(-1, keepdim=True)

    assert_agrees(ours, formula, *small(family))


@exact
def test_statistics_of_huge_scores_and_of_many_buckets(family):
    q, k, v = small(family, keys=40)
    bias = torch.zeros(6, 40, dtype=torch.float64).index_fill(0, torch.tensor([1]), torch.finfo(torch.float64).min)
    spread = ak.RowSum(bucket=lambda b, h, q_idx, kv_idx: kv_idx // 2, size=20)
    attend = ak.Attention(score=c.Bias(), mask=c.Causal(), statistics={"spread": spread})
    found = attend(q, k, v, inputs={"bias": bias}, return_statistics=True)[1]["spread"]
    torch.testing.assert_close(found, softmax(products(q, k) + bias).unflatten(-1, (20, 2)).sum(-1))


@on("cpu")
@pytest.mark.slow
def test_a_threshold_without_a_slope_is_found_by_bisection(family):
    def best_three(score, row, detach=True):
        threshold = row.solve(lambda t: row.sum(score >= t) - 3, row.min(score), row.max(score))
        return torch.where(score >= threshold.detach(), score, 0) if detach else score - threshold

    q, k, v = small(family, 11)
    scores = products(q, k).masked_fill(softmax(products(q, k)) == 0, -math.inf)
    kept = (scores >= scores.topk(3).values[..., 2:]) & scores.isfinite()
    torch.testing.assert_close(ak.Attention(state=best_three, mask=c.Causal()).weights(q, k), scores.where(kept, 0))
    out = ak.Attention(state=lambda score, row: best_three(score, row, False))(q.requires_grad_(), k, v)
    with pytest.raises(ak.TraceError, match=r"test_calls\.py.*no slope"):
        out.sum().backward()


@exact
def test_a_row_program_is_never_stale_and_its_backward_pass_sees_what_it_did(family):
    power, tensors = 2, [each.requires_grad_() for each in small(family)]
    attend = ak.Attention(state=lambda score, row: score**power / row.sum(1))
    before = attend(*tensors)
    power = 3
    assert_accurate(attend(*tensors), attend, *tensors)
    found = torch.autograd.grad(before.sum(), tensors)
    power = 2
    torch.testing.assert_close(found, torch.autograd.grad(attend(*tensors).sum(), tensors))


@pytest.mark.slow
@on("interpret-cpu", "gpu")
@pytest.mark.parametrize("state", [None, squared, lambda score, row: row.softmax(score * 2)])
def test_compiled_calls_agree_with_eager_ones(family, state):
    def gained(score, b, h, q_idx, kv_idx, *, shift):
        return score * gain[h] + shift

    def step(q, k, v, shift):
        out, found = attend(q, k, v, inputs={"shift": shift}, return_statistics=True)
        both = attend((q, q), (k, k), v, inputs={"shift": shift}) if state is None else out
        return (
            (out * both).sum()
            + found["top"].sum()
            + found["mass"].square().sum()
            + attend.weights(q, k, inputs={"shift": shift})[..., 0].sum()
        )

    gain = family.randn(2).requires_grad_()
    score = [lambda s, b, h, i, j: s[0] + s[1] if isinstance(s, tuple) else s, gained]
    attend = ak.Attention(score=score, state=state, mask=c.Causal(), statistics=STATISTICS)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="inductor" if family.large else "aot_eager")
    for length, shift in (20, 0.5), (33, 0.25):
        tensors = [each.requires_grad_() for each in family.tensors(length, kv_heads=1, head=16, dtype=torch.float32)]
        found, expected = (torch.autograd.grad(f(*tensors, shift), [*tensors, gain]) for f in (compiled, step))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@exact
def test_a_flop_counter_sees_the_products(family):
    with FlopCounterMode(display=False) as counter:
        ak.Attention(state=squared)(*small(family))
    assert counter.get_total_flops() == 2 * (2 * 2 * 6 * 11) * (4 + 4)


@pytest.mark.slow
@on("interpret-sm_90", "cpu", "gpu")
def test_a_product_that_a_tile_discards_is_skipped(family):
    def nearer(scores, b, h, q_idx, kv_idx):
        return torch.where(q_idx - kv_idx < 40, scores[0], scores[1])

    def formula(q, k, v, far):
        near = (torch.arange(300)[:, None] - torch.arange(300) < 40).to(q.device)
        return combine(softmax(torch.where(near, products(q, k), products(q, far))), v)

    attend, tensors = ak.Attention(score=nearer, mask=c.Causal()), family.tensors(300, heads=1, head=32)
    assert_agrees(lambda q, k, v, far: attend((q, q), (k, far), v), formula, *tensors, tensors[2].flip(2))
    asked = Asked(output=True, further=(Further(32, (False, False)),))
    setting = setting_of(attend.blueprint, tensors, {}, None, False)._replace(asked=asked)
    programs = Programs(attend.blueprint, [], setting)
    (sweep,) = programs.passes(programs.traced.program, (), False).passes
    assert sum(x.op == "when" and any(y.op == "product" for y in x.body) for x in walk(sweep.kernel.body)) == 2


def mixture(scores, row, b, h, q_idx, *, gate, q_token):
    gated = gate[q_token, h].sigmoid() * row.softmax(scores[0])
    return row.softmax(scores[1] * 2) / 2 - gated + row.softmax(-scores[1])


@pytest.mark.slow
@on("interpret-cpu", "interpret-sm_90", "gpu")
def test_a_sum_of_softmaxes_runs_on_the_usual_kernels(family, monkeypatch):
    dtype = torch.float64 if family.target.vendor == "cpu" else torch.bfloat16
    batch = Batch(family, [70, 0, 9], [150, 5, 9], heads=2, kv_heads=1, head=64, dtype=dtype)
    attend, gate = ak.Attention(state=mixture, mask=c.Causal()), family.randn(79, 2, dtype=dtype)

    packed = batch.packed()["sequences"]

    def ours(q, k, v, gate, sequences=packed):
        return attend(q.chunk(2, -1), k.chunk(2, -1), v, inputs={"gate": gate}, sequences=sequences)

    def of_one(q, k, v, gate):
        first, second = (products(a, b) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
        return combine(softmax(second * 2) / 2 - gate.sigmoid() * softmax(first) + softmax(-second), v)

    def formula(*tensors):
        lengths = batch.q_lengths, batch.kv_lengths, batch.kv_lengths, batch.q_lengths
        return pack([*map(of_one, *map(unpack, (*tensors[:3], tensors[3][..., None]), lengths))])

    monkeypatch.setattr(Programs, "passes", None)
    q, k, v = map(pack, (batch.q, batch.k, batch.v))
    assert_agrees(ours, formula, q, k, v, gate)
    assert_near(ours(**batch.paged(), gate=gate), formula(*(x.double() for x in (q, k, v, gate))), dtype)


@pytest.mark.slow(most=2)
@exact
@pytest.mark.parametrize(
    "weights",
    [
        lambda softmax, a, b, j: softmax(a) * softmax(b),
        lambda softmax, a, b, j: softmax(a) - softmax(b) * (j % 2),
        lambda softmax, a, b, j: softmax(a) - softmax(a + b),
        lambda softmax, a, b, j: softmax(a) - softmax(b) + 1,
        lambda softmax, a, b, j: softmax(a) - softmax(softmax(b)),
        lambda softmax, a, b, j: softmax(a * j) - softmax(b),
    ],
)
def test_what_only_resembles_such_a_sum_is_right_too(family, weights):
    q, k, v = small(family)
    attend = ak.Attention(state=lambda s, row, b, h, i, j: weights(row.softmax, *s, j))
    scores = (products(a, b) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    expected = combine(weights(lambda x: x.softmax(-1), *scores, torch.arange(11)), v)
    torch.testing.assert_close(attend(q.chunk(2, -1), k.chunk(2, -1), v), expected)


@pytest.mark.slow
@on("interpret-cpu", "gpu")
def test_such_a_sum_compiles_with_what_it_captures(family):
    def step(q, k, v):
        return attend(q.chunk(2, -1), k.chunk(2, -1), v).square().sum()

    share = family.randn(2).requires_grad_()
    attend = ak.Attention(state=lambda s, row, b, h: row.softmax(s[0]) - share[h] * row.softmax(s[1]))
    tensors = [each.requires_grad_() for each in family.tensors(20, heads=2, head=16, dtype=torch.float32)]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(*tensors), [*tensors, share]) for f in (compiled, step)))


@exact
def test_a_row_program_is_emitted_and_prepared(family, monkeypatch):
    attend = ak.Attention(state=squared, writer=lambda out, b, h, token, column: 2 * out)
    program = attend.emit("gfx942", head_dim=32, dtype=torch.bfloat16, backward=True)
    assert "mfma" in program.source and {each.role for each in program.backward.kernels} == {"prepare", "attend"}
    attend.prepare(head_dim=4, dtype=torch.float64, heads=2, kv_heads=1, backward=True)
    monkeypatch.setattr(Programs, "passes", None)
    attend(*(each.requires_grad_() for each in small(family))).sum().backward()


def test_named_statistics_are_saved(tmp_path):
    blueprint = ak.Blueprint(statistics={**STATISTICS, "entropy": ak.RowSum("entropy")})
    blueprint.save(tmp_path / "watched.toml")
    assert ak.Blueprint.load(tmp_path / "watched.toml") == blueprint


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_kit_catches_an_overflow_of_either_sign(sign):
    def naive(score, row):
        terms = torch.exp(score - (sign * row.max(score)).clamp(max=0) * sign)
        return terms / row.sum(terms)

    with pytest.raises(AssertionError, match=f"survives large scores.*near {sign * 200}"):
        check(naive)
    assert "trains accurately" in check(page()["standardised" if sign > 0 else "sparsemax"])


def _unshifted(score, row):
    return score.exp() / row.sum(score.exp())


def _gated(score, row, b, h, q_idx, kv_idx):
    terms = torch.exp(score) * (kv_idx % 2)
    return terms * (1 / (row.sum(terms) + 1))


def _picked(score, row):
    return torch.relu(score.exp() - 1) / (row.sum((score.exp() - 1).abs()) + 1e-6)


def _windowed(score, row, b, h, q_idx, kv_idx):
    terms = torch.where(kv_idx % 3 == 0, score.exp(), 0)
    return (terms / row.sum(terms)).square()


UNSHIFTED = {
    "softmax": _unshifted,
    "gated": _gated,
    "picked": _picked,
    "windowed": _windowed,
    "logarithm": lambda score, row: torch.exp(score - row.sum(score.exp()).log()),
    "norm": lambda score, row: (score / 2).exp() * torch.rsqrt(row.sum((score / 2).exp() * (score / 2).exp())),
}


@pytest.mark.slow(most=1)
@exact
@pytest.mark.parametrize("name", UNSHIFTED)
def test_sums_of_exponentials_get_their_shift(family, name):
    attend = ak.Attention(score=c.Bias(), state=UNSHIFTED[name], mask=c.Causal())
    tensors = [each.float() for each in small(family)]
    inputs = {"bias": torch.tensor([0.0, 150, -150, 0, 100, -100])[:, None].expand(6, 11)}

    found = second(lambda *x: [attend(*x, inputs=inputs)], tensors)
    expected = second(lambda *x: reference(attend, *x, inputs=inputs)[:1], [each.double() for each in tensors])
    for ours, true in zip(found, expected, strict=True):
        assert_near(ours, true, torch.float32)


@exact
def test_a_softmax_with_no_shift_is_the_usual_one(family):
    tensors = [each * 30 for each in small(family)]
    assert all(map(same_bits, *(ak.Attention(state=each)(*tensors, return_lse=True) for each in (_unshifted, None))))


@exact
def test_a_factor_of_zero_keeps_its_gradient_under_a_shift(family):
    def gated(score, row, b, h, q_idx, kv_idx, *, gate):
        return score * torch.log(1 + row.sum(score.exp() * gate[kv_idx]))

    attend, gate = ak.Attention(state=gated), torch.zeros(11, dtype=torch.float64, requires_grad=True)
    tensors = small(family)
    assert torch.autograd.gradcheck(lambda gate: attend(*tensors, inputs={"gate": gate}), gate, fast_mode=True)


@on("interpret-sm_90", "gpu")
def test_on_a_gpu_an_index_out_of_range_gives_nan_and_then_raises(family, unchecked):
    table = family.randn(60)
    attend = ak.Attention(state=lambda score, row, b, h, i, j: score * table[j] / row.sum(1), mask=c.Causal())
    assert attend(*family.tensors(60, head=32)).isfinite().all() and not unchecked.take()
    assert attend(*family.tensors(70, head=32))[:, :, 60:].isnan().all() and "out of range" in unchecked.take().pop()


@exact
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, k, v: ak.Attention()(q, k, v, return_statistics=True), ak.InvalidInput, "has none"),
        (lambda q, k, v: ak.Attention()((q, q), (k,), v), ak.InvalidInput, "as many"),
        (lambda q, k, v: ak.Attention()((q, q), (k, k[:, :, 1:]), v), ak.InvalidInput, r"k\[1\]"),
        (lambda q, k, v: ak.Attention(state=squared)((q, q), (k, k), v), ak.TraceError, "tuple of scores"),
        (lambda q, k, v: ak.Attention(state=squared)(q, k, v, return_lse=True), ak.Unavailable, "no LSE"),
        (lambda q, k, v: ak.Attention(state=squared)(q, k, v, num_splits=2), ak.Unavailable, "num_splits"),
        (lambda q, k, v: ak.Attention(state=lambda score: score)(q, k, v), ak.InvalidConfig, r"\(score, row\)"),
        (
            lambda q, k, v: ak.Attention(state=lambda s, row: row.solve(lambda t: s - t, 0, 1))(q, k, v),
            ak.TraceError,
            "test_calls.*each row",
        ),
        (
            lambda q, k, v: ak.Attention(statistics={"x": ak.RowSum(bucket=lambda b, h, i, j: j, size=3)})(
                q, k, v, return_statistics=True
            ),
            ak.InvalidInput,
            "from 0 to 2",
        ),
        (lambda q, k, v: ak.RowSum(size=3), ak.InvalidConfig, "bucket"),
    ],
)
def test_mistakes_are_named(family, call, error, message):
    with pytest.raises(error, match=message):
        call(*small(family))
