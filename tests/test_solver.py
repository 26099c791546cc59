"""The solver of `refine`, and the gradients that steer it, against plain definitions."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from kernel_oracle import BY_FORMAT

from qconvert.checkpoint.read import open_checkpoint
from qconvert.formats.base import Arguments, Grid
from qconvert.formats.schemes import INT8, parse_scheme, scheme_for
from qconvert.formats.weight import decode, encode
from qconvert.methods.refine import solver
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.gradient_stats import GradientStats
from qconvert.methods.refine.hessian import Hessian
from qconvert.methods.refine.matrix import column_metric, round_matrices, round_parts
from qconvert.methods.refine.smoothing import balance, searched
from qconvert.methods.refine.solver import BANDS, RowMetric
from qconvert.models.layout import Linear
from qconvert.models.roles import ATTENTION, MLP, Role
from qconvert.runtime.gradients import backward
from qconvert.runtime.linear import linears_in
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.spread.workers import Pipeline
from qconvert.runtime.weights import Weights

WHOLE_NUMBERS = Grid(torch.round, lambda tiles, *_: torch.ones_like(tiles[:, :1, None]), None)


def problem(rows, columns):
    torch.manual_seed(0)
    inputs = torch.randn(400, 12) @ torch.randn(12, columns) + torch.randn(400, columns)
    metric = RowMetric(torch.rand(rows) + 0.5, torch.randn(rows, 6))
    return 5 * torch.randn(rows, columns), inputs.T @ inputs / 400, metric


def factorize(hessian, group):
    return solver.factorize(hessian[None], group)


def alone(metric):
    return metric and RowMetric(metric.diagonal[None], metric.factor[None])


def solve(weight, grid, columns, metric):
    return solver.solve(weight[None], grid, columns, alone(metric))


def round_matrix(scheme, weight, columns, metric):
    return round_matrices(scheme, weight[None], columns, alone(metric))


def dense(metric):
    return metric.diagonal.diag() + metric.factor @ metric.factor.T


def plain_gptq(weight, hessian):
    """Each column in turn; the rest move to the least-squares optimum."""
    weight, left = weight.double().clone(), hessian.diagonal().argsort(descending=True).tolist()
    while left:
        inverse = hessian.double()[left][:, left].inverse()[0]
        error = weight[:, left[0]] - weight[:, left[0]].round()
        weight[:, left] -= error[:, None] * inverse / inverse[0]
        left.pop(0)
    return weight.round().float()


def test_without_a_row_metric_it_is_gptq():
    weight, hessian, _ = problem(40, 48)
    codes, _ = solve(weight, WHOLE_NUMBERS, factorize(hessian, 0), None)
    assert torch.equal(codes, plain_gptq(weight, hessian))


def test_each_band_aims_at_the_optimum_given_those_before():
    weight, hessian, metric = problem(8 * BANDS, 48)
    codes, _ = solve(weight, WHOLE_NUMBERS, factorize(hessian, 0), metric)
    whole = dense(metric).double()
    order, expected = whole.diagonal().argsort(descending=True), weight.clone()
    for start in range(0, len(order), 8):
        done, free = order[:start], order[start:]
        errors = (weight - expected)[done].double()
        moves = torch.linalg.solve(whole[free][:, free], whole[free][:, done] @ errors)
        expected[free[:8]] = plain_gptq(weight[free[:8]] + moves[:8], hessian)
    assert torch.equal(codes, expected)


@pytest.mark.parametrize("storage", ["int8", "fp8", "fp8-block", "nvfp4"])
def test_each_side_lowers_the_loss_in_each_format(storage):
    columns = 160 if storage == "nvfp4" else 150
    weight, hessian, metric = problem(203, 160)
    weight[:, columns:] = hessian[columns:, :columns] = hessian[:columns, columns:] = 0
    weight, factors = weight[:, :columns], factorize(hessian, BY_FORMAT[storage].searched_group)

    def loss(rounded):
        error = decode(rounded) - weight
        return (dense(metric) @ error * (error @ hessian[:columns, :columns])).sum()

    one, both = (
        loss(round_matrix(BY_FORMAT[storage], weight, factors, rows)) for rows in (None, metric)
    )
    assert both < 0.5 * one < 0.25 * loss(encode(BY_FORMAT[storage], weight))


def integers(bits, group, symmetric=True):
    strategy = "group" if group else "channel"
    return scheme_for(Arguments("int", bits, strategy, group, symmetric=symmetric), None)


@pytest.mark.parametrize("group", [32, 64])
def test_a_wide_group_is_gptq_too(group):
    weight, hessian, _ = problem(24, group)
    codes, _ = solve(weight, WHOLE_NUMBERS, factorize(hessian, group), None)
    assert torch.equal(codes, plain_gptq(weight, hessian))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (4, 0), (8, 64), (8, 0)])
def test_integers_gain_from_the_search_and_fit_any_kernel(bits, group, symmetric):
    scheme, half = integers(bits, group, symmetric), 2 ** (bits - 1)
    weight, hessian, metric = problem(72, 256)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 9, weight[2] * 1e-6
    metric.factor[:3] = 0  # as for padding
    found = round_matrix(scheme, weight, factorize(hessian, group), metric)
    nearest = encode(scheme, weight)

    def loss(values):
        return (dense(metric) @ (values - weight) * ((values - weight) @ hessian)).sum()

    assert loss(decode(found)) < 0.2 * loss(decode(nearest))
    assert found.scale.shape == nearest.scale.shape and not decode(found)[0].any()
    assert found.scale.min() > 0
    assert torch.equal(found.scale.bfloat16().half().float(), found.scale)
    assert (found.zero_point is None) == symmetric
    for values in (found.codes, *[found.zero_point] * (not symmetric)):
        assert -half <= values.min().item() <= values.max().item() < half


def test_a_singular_hessian_gives_way_to_nearest_rounding():
    weight, hessian, _ = problem(24, 16)
    columns = solver.factorize(torch.stack([torch.ones(16, 16), hessian, hessian * torch.nan]), 0)
    assert columns.is_singular == [True, False, True]
    codes, _ = solver.solve(weight.expand(3, -1, -1), WHOLE_NUMBERS, columns, None)
    expected = weight.round(), plain_gptq(weight, hessian), weight.round()
    assert torch.equal(codes, torch.cat(expected))


@pytest.mark.parametrize(
    "name",
    [
        *("nvfp4", "mxfp4", "int8", "int8-tensor", "fp8-dynamic", "fp8-tensor-static"),
        *("fp8-block", "w4a16-g32-asym", "w8a16-channel-asym"),
    ],
)
def test_a_batch_gives_each_matrix_its_own_result(name):
    torch.manual_seed(0)
    scheme, heights = parse_scheme(name), [128, 128] if name == "fp8-block" else [70, 65]
    rows, sizes = sum(heights), torch.tensor([1, 30, 0.02])[:, None, None]
    weight, tokens = torch.randn(3, rows, 96) * sizes, torch.randn(3, 50, 96) * torch.rand(3, 1, 96)
    diagonal, factor = torch.rand(3, rows) + 0.5, torch.randn(3, rows, 4)

    def decoded(which):
        columns = column_metric(tokens[which].mT @ tokens[which], None, 96, scheme)
        metric = RowMetric(diagonal[which], factor[which])
        parts = round_parts(scheme, weight[which], heights, columns, metric)
        divisors = parts[0].global_scale
        if divisors is not None:
            parts = [replace(x, global_scale=torch.ones(1)) for x in parts]
        values = torch.cat(
            [decode(x).view(-1, n, 96) for x, n in zip(parts, heights, strict=True)], 1
        )
        return values if divisors is None else values / divisors[:, None, None]

    together, apart = decoded(slice(3)), torch.cat([decoded(slice(x, x + 1)) for x in range(3)])
    # A batched product may round otherwise, which can tip a code and those that follow from it.
    assert together.isclose(apart).float().mean((1, 2)).min() > 0.98
    assert ((together - weight) / sizes).square().mean((1, 2)).max() < 0.05


def test_moments_do_not_depend_on_when_they_are_added_up():
    torch.manual_seed(0)
    tokens = torch.randn(9000, 16).sign() * torch.linspace(1, 4, 16).bfloat16()
    moments, deferred = Hessian(), Hessian()
    for at, sample in enumerate(tokens.split(500)):
        moments.add(sample[None])
        deferred.add(sample[None], may_defer=at < 12)
    mean = moments.mean()
    assert torch.equal(mean, deferred.mean())
    torch.testing.assert_close(mean, tokens.T @ tokens / 9000, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_gradients_predict_the_kl_of_a_small_change(family, model_of, family_of, tmp_path):
    from transformers import AutoModelForCausalLM

    every_expert = {"num_experts_per_tok": 12}  # no gradient foresees a change of route
    folder = family_of(family, text=every_expert) if family == "mixtral" else model_of(family)
    name, samples = "model.layers.0.self_attn.o_proj", [tiny.sample_ids(64, x) for x in range(12)]
    machine, gradients = Machine((torch.device("cpu"),)), []
    model = Model(Weights(open_checkpoint(folder)), torch.float32, machine)
    for linear in linears_in(model.network):
        linear.on_gradient = lambda x, _, found, __: x == name and gradients.append(found)
    traced = SimpleNamespace(model=model, after_block=lambda *_: iter([{}, None]))
    backward(Pipeline(traced, None, 1), samples, tmp_path, "test", lambda *_: None, 256)
    noise = 1e-4
    predicted = torch.cat(gradients, 1).square().sum(2).mean() * noise**2 / 2

    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )
    with torch.no_grad():
        before = plain(torch.tensor(samples)).logits.double().log_softmax(2)
        layer = plain.get_submodule(name)
        layer.register_forward_hook(lambda _, __, y: y + noise * torch.randn_like(y))
        after = plain(torch.tensor(samples)).logits.double().log_softmax(2)
    measured = (before.exp() * (before - after)).sum(2).mean()
    assert predicted.item() == pytest.approx(measured.item(), rel=0.15)
    assert not list(tmp_path.iterdir())


def test_int8_keeps_the_body_of_a_sink_that_an_mlp_reads():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(1024, 64), torch.randn(1024, 96)
    inputs[::512] *= 0.01
    inputs[::512, 5] = 30
    weight = torch.randn(96, 64)
    trace = GradientStats(
        [], inputs.bfloat16(), gradients.bfloat16(), (gradients @ weight).square().sum(0)
    )

    def lead(path):
        role = Role(MLP, "rows", "mlp") if "mlp" in path else Role(ATTENTION, "rows", "queries")
        reader = Linear(path, None, 0, path, role, 96, 64)
        site = FoldSite("norm", 64, "norm", (reader,))
        search = balance(site, INT8, [trace], lambda _: weight, lambda: torch.ones(64))
        other = replace(search, start=search.start.flip(0))
        (fold,), (_, in_batch) = searched([search], 0), searched([other, search], 1 << 30)
        torch.testing.assert_close(in_batch.factors, fold.factors, rtol=1e-3, atol=0)
        return fold.factors[5] / fold.factors.median()

    assert lead("mlp.up_proj") > 1.3 * lead("self_attn.v_proj")
