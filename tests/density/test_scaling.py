"""The density before any flow is trained: bounds, grids and scaling, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hk_ode import Density


@pytest.mark.parametrize(
    ("truth", "bounds"),
    [
        (stats.norm(1.7e15, 1e3), None),
        (stats.norm(0, 1e-200), None),
        (stats.norm(0, 1e200), None),
        (stats.cauchy(), None),
        (stats.lognorm(2), None),
        (stats.lognorm(2), {0: (0, None)}),
        (stats.expon(), {0: (0, None)}),
        (stats.weibull_max(1), {0: (None, 0)}),
        (stats.beta(2, 5), {0: (0, 1)}),
    ],
)
def test_one_column_of_any_scale_and_tail(truth, bounds, rng, untrained):
    model, new = untrained(truth.rvs(2000, rng), bounds=bounds), truth.rvs(20_000, rng)
    assert -0.01 < np.mean(truth.logpdf(new) - model.log_prob(new)) < 0.08
    assert stats.kstest(model.sample(5000)[:, 0], truth.cdf).statistic < 0.06


@pytest.mark.parametrize(("rows", "columns"), [(500, 5), (500, 50)])
def test_small_normal_tables_do_as_well_as_a_normal_fit(rows, columns, rng, untrained):
    x, new = np.split(rng.normal(size=(5000, columns)) @ rng.normal(size=(columns,) * 2), [rows])
    plain = stats.multivariate_normal(x.mean(0), np.cov(x.T)).logpdf(new)
    assert np.mean(untrained(x).log_prob(new) - plain) > -0.01


def test_timestamps_that_differ_by_little_are_decorrelated(rng, untrained):
    start, length = stats.norm(1.7e9, 1e7), stats.norm(5, 0.1)
    x = np.stack([start.rvs(2000, rng), length.rvs(2000, rng)], 1)
    exact = start.logpdf(x[:, 0]) + length.logpdf(x[:, 1])
    assert abs(np.mean(untrained(x.cumsum(1)).log_prob(x.cumsum(1)) - exact)) < 0.02


def test_outliers_leave_the_other_rows_their_density(rng, untrained, capsys):
    truth = stats.multivariate_normal([0, 0], [[1, 0.99], [0.99, 1]])
    x, new = truth.rvs(1000, rng), truth.rvs(5000, rng)
    x[:4] = [[1e12, 1e12], [-9999, 0], [0, 1e300], [3, -3]]
    model = untrained(x)
    assert np.mean(truth.logpdf(new) - model.log_prob(new)) < 0.05
    assert np.isfinite(model.log_prob(x)).all()
    assert "4 row(s) lie far from the rest" in capsys.readouterr().err


def test_a_context_may_be_boolean_and_collinear(rng, untrained):
    label = rng.integers(3, size=1000)
    x, context = rng.normal(100.0 * label), pd.get_dummies(label)
    scores = untrained(x, context).log_prob(x, context=context)
    assert abs(np.mean(scores - stats.norm.logpdf(x, 100 * label))) < 0.02


def test_a_product_of_positive_columns_is_refused(rng):
    x = rng.lognormal(size=(100, 2))
    with pytest.raises(ValueError, match="Column 2 is collinear"):
        Density(dict.fromkeys(range(3), (0, None))).fit(np.c_[x, x.prod(1)])


def test_a_grid_is_found_and_reported(frame, untrained, capsys):
    frame = frame.assign(a=frame.a.round(1).astype("float32"), b=(frame.b * 4).round() * 5)
    frame.loc[:3, "b"] = frame.b.mean()
    untrained(frame)
    notes = capsys.readouterr().err
    assert "'a' is taken to lie on a grid of step 0.1," in notes
    assert "'b' is taken to lie on a grid of step 5," in notes and "'c'" not in notes


def test_counts_get_the_probability_of_their_cells(rng, untrained):
    truth, counts = stats.binom(8, 0.5), np.arange(9)
    model = untrained(truth.rvs(5000, rng))
    assert_allclose(np.exp(model.log_prob(counts)), truth.pmf(counts), atol=0.02)


def test_a_count_on_its_bound_keeps_the_inner_half_of_its_cell(rng, untrained):
    model = untrained(rng.poisson(3, 5000), bounds={0: (0, None)})
    assert model.sample(5000).min() > 0
    assert_allclose(*model.log_prob([0, 0.25]))


def test_many_zeros_give_no_astronomical_samples(rng, untrained):
    x = rng.lognormal(size=3000) * (rng.random(3000) < 0.3)
    assert untrained(x, bounds={0: (0, None)}).sample(10_000).max() < 1e7


def test_values_on_a_bound_are_spread_inwards(rng, untrained, capsys):
    x = np.r_[0, 1, rng.uniform(size=500)]
    scores = untrained(x, bounds={0: (0, 1)}).log_prob([0, 1, 0.5, -1e-9, 1.1])
    assert "is on its bound, 1.0, in 1 row(s)" in capsys.readouterr().err
    assert_allclose(scores[:3], 0, atol=5)
    assert_array_equal(scores[3:], -np.inf)


@pytest.mark.parametrize(("truth", "high"), [(stats.expon(), None), (stats.uniform(), 1)])
def test_the_density_stays_moderate_at_a_bound_that_no_row_was_on(truth, high, rng, untrained):
    scores = untrained(truth.rvs(2000, rng), bounds={0: (0, high)}).log_prob([0, 1e-30, -1e-30])
    assert scores[0] == scores[1] and abs(scores[0] - truth.logpdf(0)) < 5 and scores[2] == -np.inf


def test_two_warps_give_no_astronomical_samples(rng, untrained):
    labels = rng.choice(3, 4000, p=[0.6, 0.36, 0.04])
    model = untrained(100 * (labels == 1) + rng.normal(size=4000), labels)
    assert np.abs(model.sample(4000, context=[2])).max() < 1e9


def test_columns_that_vary_seldom_or_little_are_not_taken_for_collinear(rng, untrained):
    flag = np.arange(300_000) == 7
    table = np.column_stack([1e7 + rng.integers(3, size=len(flag)), flag])
    assert_allclose(untrained(table).sample(4000).mean(0), [1e7 + 1, 0], rtol=0, atol=0.1)


def test_an_uneven_grid_has_the_step_that_most_rows_have(rng, untrained, capsys):
    untrained(rng.choice([0, 0.1, 0.5, 10, 20, 30], 2000, p=[0.4, 0.3, 0.2, 0.04, 0.03, 0.03]))
    assert "step 0.1," in capsys.readouterr().err


def test_a_stray_row_costs_tens_of_nats_and_the_tails_keep_the_integral(rng, untrained):
    model = untrained(rng.normal(size=2000))
    assert -100 < model.log_prob([200.0])[0] < -30
    scaling, x = model._fitted.scaling, np.array([[-200.0], [9.0], [0.5]])
    z, above, below = (scaling.forward(x + step, x[:, :0]) for step in (0, 1e-5, -1e-5))
    assert_allclose(scaling.log_det(x, z), np.log((above - below)[:, 0] / 2e-5), atol=1e-6)
    assert_allclose(scaling.inverse(z, x[:, :0]), x)
