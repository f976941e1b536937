"""A time that floats cannot resolve is refused if a function reads it, and harmless otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import Dopri5, Euler, Event, JaxDopri5, Jumps, SolveError, Status, odeint, solve

pytestmark = pytest.mark.unoptimized
STAMPS = 1_700_000_000 + np.int32([0, 600])


def fading(y, t):
    return jnp.exp(-(t - 1.7e9) / 60)


def steady(y, t):
    return 1.0


READERS = {
    "func": dict(func=fading),
    "condition": dict(events=Event(lambda y, t: t - 1.7e9 - 60)),
    "event's update": dict(events=Event(lambda y, t: y - 1, update=fading)),
    "update of the jumps": dict(jumps=Jumps(STAMPS[:1] + 60, lambda y, t, i: fading(y, t))),
}


@pytest.mark.parametrize("name", READERS)
def test_timestamps_are_refused_by_whatever_reads_them(name):
    def run(t):
        return solve(**{"func": steady, "y0": 0.0, "t": t, "solver": Euler(1), **READERS[name]})

    with pytest.raises(ValueError, match=rf"{name} depends on t.*are 128 apart.*from t\[0\]"):
        run(STAMPS)
    solution = jax.jit(run)(STAMPS)
    assert solution.status == Status.BAD_TIMES and np.isnan(solution.ys[1])


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=["jax", "native"])
def test_only_the_lane_with_timestamps_fails(solver):
    def lane(t):
        start = t[0].astype(float)
        return solve(lambda y, s: jnp.exp(-(s - start) / 60), 0.0, t, solver=solver)

    solution = jax.vmap(lane)(np.int32([STAMPS, [0, 600], [0, 10_000], [100, 101]]))
    assert_allclose(solution.ys[:, 1], [np.nan, 59.99728, 60, 0.991713], rtol=1e-5)
    with pytest.raises(SolveError, match=r"BAD_TIMES.*measure time from t\[0\]"):
        solution.check()


def test_timestamps_in_float64_are_right(x64):
    ys = odeint(fading, 0.0, STAMPS.astype(float), solver=Dopri5())
    assert_allclose(ys[1], 60 * -np.expm1(-10), rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["concrete", "traced"])
def test_functions_that_are_given_timestamps_and_ignore_them(wrap):
    def run(t):
        jumps = Jumps(t[:1] + 60, jax.jit(lambda y, t, i: y + jnp.array([5.0])[i]))
        return odeint(jax.jit(steady), 0.0, t, jumps=jumps, solver=Euler(1))

    assert_array_equal(wrap(run)(STAMPS), [0, 605])


@pytest.mark.parametrize("unit", [1e-9, 1e-12, 1e-18])
def test_timestamps_in_a_longer_unit_fail_too(unit):
    with pytest.raises(SolveError, match="cannot resolve"):
        odeint(lambda y, t: fading(y, t / unit) / unit, 0.0, STAMPS * unit, solver=Euler(1))


def test_a_short_span_at_an_ordinary_time_is_solved():
    def lane(t):
        return odeint(lambda y, t: jnp.cos(t), 1.0, t, solver=Euler(1))[1]

    t = np.float32([[1, 1.001], [0.5, np.nextafter(np.float32(0.5), 1)], [1000, 1000.001], [5, 5]])
    assert_allclose(jax.vmap(lane)(t), 1 + np.diff(np.sin(t.astype(float)))[:, 0], rtol=1e-6)


def test_jump_times_that_would_be_rounded_too_coarsely_are_refused():
    def run(t, times):
        return solve(steady, 0.0, t, jumps=Jumps(times), solver=Euler(1))

    with pytest.raises(ValueError, match=r"compared as float32.*from t\[0\]"):
        run(1e6 + np.array([0, 0.2]), np.float32([1e6 + 0.1]))
    assert jax.jit(run)(STAMPS, np.float32([1.7e9 + 256])).status == Status.BAD_TIMES
