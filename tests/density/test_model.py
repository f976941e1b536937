"""A trained `Density`. Its tests share one shape of table, so the flow compiles once."""

import copy
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hk_ode import Density
from hk_ode.density import flow, training

BOUNDS = {"price": (0, None)}


def draw(count, seed):
    """Two modes, whose distance depends on the context. Also returns the true log-density."""
    rng = np.random.default_rng(seed)
    gap = rng.uniform(1, 2, count)
    shift = rng.normal(gap * rng.choice([-1, 1], count), 0.4)
    price = rng.lognormal(shift**2 / 4, 0.3)
    modes = np.logaddexp(*stats.norm.logpdf(shift, [gap, -gap], 0.4)) - np.log(2)
    exact = modes + stats.lognorm.logpdf(price, 0.3, scale=np.exp(shift**2 / 4))
    return pd.DataFrame({"shift": shift, "price": price}), pd.Series(gap, name="gap"), exact


@pytest.fixture(scope="module", autouse=True)
def _small_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "choose_network", lambda columns: flow.Network(24, 2))
        yield


@pytest.fixture(scope="module")
def model(_small_network):
    return Density(BOUNDS).fit(*draw(5000, 0)[:2], steps=800)


def test_it_learns_the_true_density(model):
    table, gap, exact = draw(2000, 1)
    assert -0.02 < np.mean(exact - model.log_prob(table, context=gap)) < 0.08


def test_the_density_integrates_to_one_and_is_that_of_the_samples(model):
    shift, log_price = np.meshgrid(np.arange(-4, 4, 0.1), np.arange(-2, 5, 0.1))
    grid = np.stack([shift.ravel(), np.exp(log_price.ravel())], 1)
    mass = np.exp(model.log_prob(grid, context=1.8)) * grid[:, 1] * 0.1**2
    assert_allclose(mass.sum(), 1, atol=5e-3)
    samples = model.sample(8000, context=1.8)
    assert_allclose(np.log(samples.price).mean(), mass @ log_price.ravel(), atol=0.02)
    assert_allclose(samples["shift"].abs().mean(), mass @ abs(grid[:, 0]), atol=0.02)


def test_a_bad_row_spoils_no_other(model):
    table, gap, _ = draw(20, 1)
    clean = model.log_prob(table, context=gap)
    table[:6] = [[np.nan, 1], [0, -1], [np.inf, 1], [1e300, 1e-300], [0, 0], [0, 1]]
    gap[5:7] = np.nan, 1e30
    scores = model.log_prob(table, context=gap)
    assert_array_equal(scores[[0, 1, 2, 5]], [np.nan, -np.inf, -np.inf, np.nan])
    assert np.isfinite(scores[[3, 4, 6]]).all()
    assert_allclose(scores[7:], clean[7:], atol=0.02)


def test_other_numbers_of_rows_compile_nothing(model):
    model.log_prob(model.sample(1, context=1), context=1)
    before = flow._log_prob._cache_size(), flow._from_noise._cache_size()
    model.log_prob(model.sample(300, context=1), context=1)
    assert before == (flow._log_prob._cache_size(), flow._from_noise._cache_size())


def test_seeds_fix_the_fit_and_the_samples():
    a, b = (Density(BOUNDS).fit(*draw(2000, 0)[:2], steps=100) for _ in range(2))
    assert a._fitted.params and a.sample(5, context=1).equals(b.sample(5, context=1))
    assert not a.sample(5, context=1).equals(a.sample(5, seed=1, context=1))


def test_normal_data_stop_early_and_get_no_flow(rng, capsys):
    x = rng.normal(size=(500, 3))
    assert not Density().fit(x[:, :2], x[:, 2], steps=10**5)._fitted.params
    assert int(re.findall(r"Step ([\d,]+)", capsys.readouterr().err)[-1].replace(",", "")) < 3000


def test_minutes_bound_the_clock(monkeypatch):
    """This clock moves on by a second whenever it is read."""
    ticks = iter(range(10**6))
    monkeypatch.setattr(training, "monotonic", lambda: next(ticks))
    assert Density(BOUNDS).fit(*draw(2000, 0)[:2], minutes=4)._fitted.params
    assert 230 < next(ticks) <= 242


def test_an_interruption_keeps_the_earlier_model_or_else_the_best_so_far(model, monkeypatch):
    train = training.train

    def interrupted(*args):
        for report in train(*args):
            yield report
            if report.params:
                raise KeyboardInterrupt

    monkeypatch.setattr(training, "train", interrupted)
    old, new = copy.copy(model), Density(BOUNDS)
    for each in old, new:
        with pytest.raises(KeyboardInterrupt):
            each.fit(*draw(2000, 2)[:2])
    with pytest.raises(ValueError, match="constant"):
        old.fit(np.ones(100))
    assert old.sample(5, context=1).equals(model.sample(5, context=1))
    assert new._fitted.params


def test_a_saved_model_is_the_same(model, tmp_path):
    model.save(tmp_path / "model")
    assert Density.load(tmp_path / "model").sample(9, context=1).equals(model.sample(9, context=1))


def test_a_file_of_format_1_gives_its_densities():
    """The stored file holds the `model` of this module. Never regenerate it."""
    model = Density.load(Path(__file__).with_name("format_1.npz"))
    table = pd.DataFrame({"price": [1.5, 2.0, 0.7], "shift": [1.2, -1.9, 0.1]})
    scores = model.log_prob(table, context=[1.1, 1.8, 1.5])
    assert_allclose(scores, [-0.7206, -1.2927, -6.1501], atol=0.01)
