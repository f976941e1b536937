"""Each method keeps the contract of `Method`, at the level of one step.

The loop and the backward pass know a method only by that contract, so their own tests need not be
repeated for each. A new method gets an entry in `METHODS`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode._methods import tableaux
from hk_ode._methods.adams import PredictorCorrector
from hk_ode._methods.base import Method, Segment, StepCotangent
from hk_ode._methods.dop853 import Dop853
from hk_ode._methods.runge_kutta import ExplicitRungeKutta

# Each with the order of its dense output.
METHODS = {
    "Euler": (ExplicitRungeKutta(tableaux.EULER), 1),
    "Midpoint": (ExplicitRungeKutta(tableaux.MIDPOINT), 2),
    "RK4": (ExplicitRungeKutta(tableaux.RK4), 3),
    "Bosh3": (ExplicitRungeKutta(tableaux.BOSH3), 3),
    "Dopri5": (ExplicitRungeKutta(tableaux.DOPRI5), 4),
    "Tsit5": (ExplicitRungeKutta(tableaux.TSIT5), 4),
    "Tsit5, unrolled": (ExplicitRungeKutta(tableaux.TSIT5, restarts=True, unroll=True), 4),
    "Dopri8": (Dop853(), 7),
    "Adams": (PredictorCorrector(), 3),
}
every_method = pytest.mark.parametrize("name", METHODS)
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("x64")]

LANES = 32  # Enough to be unrolled.
T = np.linspace(0.2, 2.2, LANES)


def field(y, t, a=1.0):
    """It is neither linear nor autonomous."""
    return a * y**2 * jnp.cos(t)[:, None]


def exact(t):
    return 1 / (np.array([[2.0, 3.0]]) - jnp.sin(t)[:, None])


def assert_close(got, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-10, 1e-12), got, expected)


@every_method
def test_a_step_its_dense_output_and_its_error_estimate_have_their_orders(name):
    method, dense_order = METHODS[name]

    @jax.jit
    def errors(h):
        memory = method.start(field, exact(T), T).memory
        for t in [T + n * h for n in range(8 if method.traits.multistep else 1)]:
            end, memory, dense, estimate = method.step(field, exact(t), memory, t, h + 0 * t)
        within = method.interpolant(Segment(t, h + 0 * t, exact(t), dense)).at(t + 0.3 * h)
        errors = end - exact(t + h), within - exact(t + 0.3 * h), estimate and estimate.error
        return jax.tree.map(jnp.linalg.norm, errors), estimate and estimate.order

    h = 1e-6 ** (1 / (method.traits.order + 1))  # Errors stay well above rounding.
    (coarse, claimed), (fine, _) = errors(h), errors(h / 2)
    step, dense, estimate = jax.tree.map(lambda a, b: np.log2(a / b), coarse, fine)
    assert step > method.traits.order + 0.7
    assert dense > dense_order + 0.7
    if estimate is not None:
        assert_allclose(claimed, method.traits.order)
        # Dopri8 also estimates the error of its dense output, by one of an order less.
        assert estimate == pytest.approx(method.traits.order - (name == "Dopri8"), abs=0.3)


@every_method
def test_a_step_that_meets_nan_shows_it(name):
    """NaN shows in the error estimate or, if there is none, in the state at the step's end."""
    method, h = METHODS[name][0], np.full(LANES, 0.3)

    @jax.jit
    def noticed(edge):
        def broken(y, t):
            return jnp.where((t >= T + edge)[:, None], jnp.nan, field(y, t))

        result = method.step(broken, exact(T), method.start(broken, exact(T), T).memory, T, h)
        return jnp.isnan(result.y if result.estimate is None else result.estimate.error).all()

    assert noticed(0.0) and not noticed(0.31)
    assert noticed(0.1) or method.traits.order == 1


@every_method
def test_dense_output_joins_the_ends_and_evaluations_are_counted(name):
    method, calls, h = METHODS[name][0], [], np.full(LANES, 0.3)

    def counted(y, t):
        jax.debug.callback(lambda: calls.append("evaluation"))
        return field(y, t)

    @jax.jit
    def ends(y):
        memory = method.restart(counted, y, method.blank_memory(y, T), T)
        end, _, dense, _ = method.step(counted, y, memory, T, h)
        path = method.interpolant(Segment(T, h, y, dense))
        return (path.at(T), path.at(T + h)), (y, end)

    assert_close(*ends(exact(T)))
    jax.effects_barrier()
    assert len(calls) == method.traits.restart_evals + method.traits.evals


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("tableau", [tableaux.DOPRI5, tableaux.TSIT5], ids=["Dopri5", "Tsit5"])
def test_large_weights_add_no_rounding_error_to_a_constant_slope(tableau, unroll):
    def fall(y, t):
        return jnp.stack([y[:, 1], -jnp.ones_like(t)], 1)

    method = ExplicitRungeKutta(tableau, unroll=unroll)
    y, h = jnp.zeros((LANES, 2), "float32"), jnp.asarray(T, "float32")
    end, _, stages, _ = method.step(fall, y, method.start(fall, y, h).memory, h, h)
    assert_allclose(stages[:, :, 0], -np.outer(h, tableau.c), rtol=1.2e-7)
    assert_allclose(end[:, 1], -h, rtol=0)


@every_method
def test_a_restart_and_a_step_of_length_0_each_serve_as_a_start(name):
    method, h = METHODS[name][0], np.full(LANES, 0.3)

    @jax.jit
    def results(y):
        fresh = method.start(field, y, T).memory
        used = method.step(field, 2 * y, fresh, T, h).memory
        empty = method.step(field, y, method.blank_memory(y, T), T, 0 * h)
        memories = fresh, method.restart(field, y, used, T), empty.memory
        return empty.y, [method.step(field, y, memory, T, h).y for memory in memories]

    unmoved, (started, *others) = results(exact(T))
    assert_close([unmoved, *others], [exact(T), started, started])


@pytest.mark.parametrize("name", [n for n in METHODS if not METHODS[n][0].differentiates_memory])
def test_a_methods_own_transpose_is_that_of_jax(name):
    """The method treats its memory as a function of the state, so JAX also transposes `start`."""
    method, rng = METHODS[name][0], np.random.default_rng(0)
    at = Segment(T, np.linspace(0, 0.5, LANES), exact(T), None)

    def field_vjp(fn, x):
        value, vjp = jax.vjp(lambda a, x: fn(lambda y, t: field(y, t, a), x), 1.0, x)
        return value, lambda bar, total: (vjp(bar)[1], total + vjp(bar)[0])

    def step(field, at):
        memory = method.start(field, at.y, at.t).memory
        result = method.step(field, at.y, memory, at.t, at.h)
        return result.y, result.dense

    @jax.jit
    def both(at):
        (end, dense), vjp = field_vjp(step, at)
        y_bar, dense_bar = jax.tree.map(lambda x: rng.normal(size=x.shape), (end, dense))
        saved = method.save(method.start(field, at.y, at.t).memory, dense)
        own_dense, pull_back = method.linearize(field_vjp, at._replace(data=saved))
        bar = Segment(0 * at.t, 0 * at.h, 0 * at.y, jnp.asarray(dense_bar))
        own = pull_back(StepCotangent(y_bar, None, bar, True), 0.0)
        return (own_dense, own), (dense, vjp((y_bar, dense_bar), 0.0))

    assert type(method).linearize is not Method.linearize
    assert_close(*both(at))
