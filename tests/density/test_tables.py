"""The tables that `Density` accepts, and its errors for the others."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import Density


def with_cell(frame, value, dtype=float):
    frame = frame.astype({"b": dtype})
    frame.loc[7, "b"] = value
    return frame


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: with_cell(f, np.nan), "'b'.* missing or infinite.* row 7"),
        (lambda f: with_cell(f, -np.inf), "'b'.* missing or infinite.* row 7"),
        (lambda f: with_cell(f, pd.NA, "Float64"), "'b'.* missing or infinite.* row 7"),
        (lambda f: with_cell(f, pd.NA, object), "'b'.* missing or infinite.* row 7"),
        (lambda f: with_cell(f, "n/a", object), "'b'.* 'n/a' in row 7.*to_numeric"),
        (lambda f: with_cell(f, "n/a", object).to_numpy().tolist(), "Column 1.* 'n/a' in row 7"),
        (lambda f: np.ma.masked_invalid(with_cell(f, np.inf).values), "Column 1.* missing"),
        (lambda f: f.assign(b=f.b.astype(str)), "'b'.* not a real number"),
        (lambda f: f.assign(b=f.b * 1j), "'b'.* not a real number"),
        (lambda f: f.assign(b=f.b > 0), "'b'.* Boolean"),
        (lambda f: f.assign(b=f.b.round().astype("category")), "'b'.* categorical"),
        (lambda f: f.assign(b=pd.date_range("2020", periods=200, tz="UTC")), "'b'.* dates"),
        (lambda f: f.assign(b=2.5), "'b'.* constant"),
        (lambda f: f.assign(c=3 * f.a - f.b + 1e9), "'c' is collinear"),
        (lambda f: f.assign(c=f.a + f.b).astype("float32"), "'c' is collinear"),
        (lambda f: f.set_axis(["a", "b", "a"], axis=1), "several columns named 'a'"),
        (lambda f: f.rename(columns={"a": pd.Timestamp(0)}), "Rename it"),
        (lambda f: f[:10], "at least 26"),
        (lambda f: f[:0], "0 rows"),
        (lambda f: np.zeros((3, 257)), "1 to 256 columns"),
        (lambda f: np.broadcast_to(0.0, (10**8, 3)), "250,000,000 cells"),
        (lambda f: np.zeros((30, 2, 2)), "Reshape"),
        (lambda f: dict(f), "not this dict"),
        (lambda f: "table.csv", "not this str"),
    ],
)
def test_a_bad_table_is_refused(frame, spoil, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Density().fit(spoil(frame))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: Density({"d": (0, 1)}).fit(f), r"bounds for \['d'\]"),
        (lambda f: Density({"b": (0, None)}).fit(f), "'b' is outside its bounds"),
        (lambda f: Density({"b": (1, 0)}), "'b' must be a pair"),
        (lambda f: Density({"b": 0}), "'b' must be a pair"),
        (lambda f: Density((0, 1)), "must map columns"),
        (lambda f: Density().fit(f[["a"]], f.b[1:]), "200 rows, but the context has 199"),
        (lambda f: Density().fit(f[["a"]], f.b[::-1]), "different indices"),
        (lambda f: Density().fit(f, 2 * f.b), "'b' is collinear.* the context"),
        (lambda f: Density().fit(f.a, with_cell(f, np.nan).b), "'b' of the context is missing"),
        (lambda f: Density().fit(f, minutes=0), "minutes must be"),
        (lambda f: Density().fit(f, steps=1.5), "steps must be"),
        (lambda f: Density().log_prob(f), "not fitted"),
        (lambda f: Density().sample(1), "not fitted"),
        (lambda f: Density().save("unfitted"), "not fitted"),
    ],
)
def test_a_bad_call_is_refused(frame, call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(frame)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, f: m.log_prob(f[["a"]], context=f), r"lacks the column\(s\) \['b'\]"),
        (lambda m, f: m.log_prob(f.values, context=f), r"shape \(200, 3\).* 2 column"),
        (lambda m, f: m.log_prob(f), "Pass context="),
        (lambda m, f: m.log_prob(f, context=f[:5]), "context has 5"),
        (lambda m, f: m.sample(3), "Pass context="),
        (lambda m, f: m.sample(3, context=f), "one row for all 3"),
        (lambda m, f: m.sample(3, context=np.nan), "'c' of the context has a missing"),
        (lambda m, f: m.sample(-1, context=0), "n must be"),
    ],
)
def test_a_fitted_model_refuses_what_does_not_match(frame, untrained, call, message):
    with pytest.raises(ValueError, match=message):
        call(untrained(frame[["a", "b"]], frame.c), frame)


def test_an_unexpected_context_is_refused(frame, untrained):
    with pytest.raises(ValueError, match="fitted without a context"):
        untrained(frame).log_prob(frame, context=frame)


def test_frames_are_matched_by_name_and_arrays_by_position(frame, untrained):
    model, frame = untrained(frame), frame[::-1]
    scores = model.log_prob(frame)
    assert scores.index.equals(frame.index)
    assert model.log_prob(frame[["c", "a", "b"]].assign(note="text")).equals(scores)
    assert_array_equal(model.log_prob(frame.to_numpy()), scores)
    for row in frame.iloc[0][::-1], frame.iloc[0].tolist():
        assert_allclose(model.log_prob(row), scores[:1])
    assert list(model.sample(0).columns) == ["a", "b", "c"] and model.log_prob(frame[:0]).empty


def test_a_vector_is_one_column(rng, untrained):
    x = rng.normal(size=100)
    model = untrained(x)
    assert_array_equal(model.log_prob(x), untrained(x[:, None]).log_prob(x[:, None]))
    assert isinstance(model.sample(4), np.ndarray) and model.sample(4).shape == (4, 1)


def test_a_series_without_a_name_fits_any_column(frame, untrained):
    model = untrained(frame.a)
    assert model.log_prob(frame.a.rename(None)).equals(model.log_prob(frame))


def test_one_row_of_context_serves_all(frame, untrained):
    model = untrained(frame.a, frame[["b", "c"]])
    each = pd.DataFrame({"c": 2.0, "b": 1.0}, index=list("xyz"))
    samples = model.sample(3, context=each)
    assert list(samples.index) == list("xyz")
    assert_allclose(model.sample(3, context=[1, 2]), samples)
    assert_allclose(model.log_prob(samples, context=[1, 2]), model.log_prob(samples, context=each))


def test_the_library_imports_without_the_extra_and_names_it():
    program = (
        "import sys; sys.modules.update(optax=None, pandas=None, tqdm=None)\n"
        "import hk_ode; hk_ode.Density()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[fit]"' in result.stderr.splitlines()[-1]
