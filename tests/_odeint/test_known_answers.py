"""Solves with known answers, most of which the stock solver silently gets wrong."""

import collections
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Adams, Dopri5, JaxDopri5, Status, odeint, solve

TOL = dict(rtol=1e-5, atol=1e-5)
# The loop treats all methods alike, and `tests/_methods` tests each. So one solver stands for each
# way through the loop: a method's own gradient, JAX's gradient of its steps, and fixed steps.
NATIVE = [Dopri5(), Adams()]
ADAPTIVE = [JaxDopri5(), *NATIVE]
every_solver = pytest.mark.parametrize("solver", [*ADAPTIVE, RK4(200)], ids=repr)
adaptive = pytest.mark.parametrize("solver", ADAPTIVE, ids=repr)
each_loop = pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(20)], ids=repr)

# One compiled program serves all these fields.
FIELDS = {
    "decay": lambda y, t, a: -a * y,
    "square": lambda y, t, a: a * y**2,
    "root": lambda y, t, a: jnp.sqrt(1 - t) + 0 * y,
    "cubic": lambda y, t, a: -20 * (y**3 - a),
    "settle": lambda y, t, a: -5 * (y - a),
    "forced": lambda y, t, a: a * jnp.cos(t) * y,
}


@partial(jax.jit, static_argnums=0)
def _run(solver, case, y0, t, a, weights):
    def ys(y0, t, a):
        solution = solve(partial(lax.switch, case, FIELDS.values()), y0, t, a, solver=solver, **TOL)
        return solution.ys, solution

    _, pull, solution = jax.vjp(ys, y0, t, a, has_aux=True)
    return solution, pull(weights)


def run(solver, field, y0, t, a=1.0, weights=None):
    """The solution, and the gradient of a weighted sum of outputs with respect to `(y0, t, a)`."""
    weights = np.eye(len(t))[-1] if weights is None else weights
    numbers = (np.asarray(x, np.float32) for x in (y0, t, a, weights))
    return jax.device_get(_run(solver, list(FIELDS).index(field), *numbers))


def decay(y, t):
    return -y


@every_solver
@pytest.mark.core
def test_time_runs_backwards(solver):
    solution, (y0_bar, t_bar, a_bar) = run(solver, "decay", 1, [1, 0])
    assert solution.ok
    assert_allclose(solution.ys, [1, np.e], rtol=3e-4)
    assert_allclose([y0_bar, *t_bar, a_bar], [np.e, np.e, -np.e, np.e], rtol=1e-3)


@every_solver
def test_repeated_times_repeat_the_output(solver):
    weights, t = np.array([1, 2, 3, 4]), np.array([0, 0, 0.7, 0.7])
    solution, (y0_bar, t_bar, a_bar) = run(solver, "decay", 1, t, weights=weights)
    terms = weights * np.exp(-t)
    assert_allclose(solution.ys, [1, 1, 0.49659, 0.49659], rtol=3e-4)
    assert_allclose([y0_bar, a_bar], [terms.sum(), -terms @ t], rtol=1e-3)
    assert_allclose(t_bar, [terms[1:].sum(), *-terms[1:]], rtol=3e-3)


@every_solver
@pytest.mark.parametrize("t", [[0.5, 1, 1.1, 3], [3, 1.1, 1, -0.5], [1, 1, 1, 1], [2, 2]], ids=str)
@pytest.mark.core
def test_gradients_for_state_argument_and_every_time(solver, t):
    t, weights = np.array(t), np.array([1, -2, 3, 1])[: len(t)]
    solution, (y0_bar, t_bar, a_bar) = run(solver, "forced", 2, t, 0.7, weights)
    ys = 2 * np.exp(0.7 * (np.sin(t) - np.sin(t[0])))
    terms = weights * ys
    assert_allclose(solution.ys, ys, rtol=1e-3)
    expected = [terms.sum() / 2, terms @ (np.sin(t) - np.sin(t[0]))]
    assert_allclose([y0_bar, a_bar], expected, rtol=3e-3, atol=1e-3)
    assert_allclose(t_bar, 0.7 * np.cos(t) * [-terms[1:].sum(), *terms[1:]], rtol=5e-3, atol=5e-3)


@every_solver
@pytest.mark.parametrize(
    "t", [[0, 10, 1, 20], [0, 1, 2, 0], [0, np.inf], [-np.inf, 0], [0, np.nan, 1, 2]], ids=str
)
@pytest.mark.core
def test_bad_traced_times_fail_with_their_own_status(solver, t):
    solution, (y0_bar, _, a_bar) = run(solver, "decay", 1, t)
    assert solution.status == Status.BAD_TIMES
    assert np.isnan([*solution.ys[1:], y0_bar, a_bar]).all()


@every_solver
@pytest.mark.core
def test_outputs_before_a_blow_up_are_right_and_so_are_their_gradients(solver):
    t = [0, 0.25, 0.5, 2]
    solution, (y0_bar, t_bar, a_bar) = run(solver, "square", 1, t, weights=[0, 0, 1, 0])
    assert not solution.ok
    assert_allclose(solution.ys, [1, 4 / 3, 2, np.nan], rtol=3e-4)
    assert_allclose([y0_bar, a_bar, *t_bar], [4, 2, -4, 0, 4, 0], rtol=3e-3, atol=1e-2)
    y0_bar, _, a_bar = run(solver, "square", 1, t)[1]
    assert np.isnan([y0_bar, a_bar]).all()


@adaptive
def test_a_trial_step_outside_the_domain_is_retried_or_reported(solver):
    solution = solve(lambda y, t: -(y**1.5), 1.0, [0, 1000], rtol=1e-5, atol=1e-10, solver=solver)
    if solver == JaxDopri5() and not solution.ok:
        assert np.isnan(solution.ys[1])
    else:
        assert_allclose(solution.ys[1], 3.984e-6, rtol=1e-3)


@every_solver
@pytest.mark.parametrize("t", [[0, 1], [1, 0], [0.1, 1], [0, 0.3, 1, 1]], ids=str)
def test_func_is_not_evaluated_outside_the_span(solver, t):
    solution, (y0_bar, _, _) = run(solver, "root", 0, t)
    left = 1 - np.array(t)
    assert_allclose(solution.ys, 2 / 3 * (left[0] ** 1.5 - left**1.5), atol=2e-3)
    if solver != JaxDopri5() or not np.isnan(y0_bar).all():  # Its adjoint may report failure.
        assert_allclose(y0_bar, 1, rtol=1e-5)


@adaptive
def test_the_end_of_the_span_costs_no_accuracy(solver):
    for end in np.linspace(0.5, 1.5, 11):
        solution, (y0_bar, _, _) = run(solver, "forced", 1, [0, end])
        assert_allclose([solution.ys[1], y0_bar], np.exp(np.sin(end)), rtol=3e-4)


@every_solver
def test_large_traced_times_cost_no_accuracy(solver):
    ys = jax.jit(lambda t: odeint(decay, 1.0, t, solver=solver, **TOL))(np.float32([1e7, 1e7 + 1]))
    assert_allclose(ys[1], 0.36788, rtol=3e-4)


@each_loop
@pytest.mark.parametrize(
    "t",
    [
        [1e7, 1e7 + 1],
        [1.7e9, 1.7e9 + 1],
        np.array([1.7e9, 1.7e9 + 1]),
        np.array([17 * 10**17, 17 * 10**17 + 1]),
        [0, 1],
        (0, 1.0),
        range(2),
        np.array([3, 4], np.uint8),
        jnp.arange(2),
        [jnp.zeros(()), 1],
    ],
    ids=str,
)
def test_times_may_be_timestamps_lists_and_integers(solver, t):
    ys = odeint(decay, 1, t, solver=solver, **TOL)
    assert ys.dtype == jnp.float32
    assert_allclose(ys, [1, 0.36788], rtol=1e-4)


@each_loop
def test_a_single_time_returns_the_start(solver):
    assert_array_equal(odeint(decay, np.array([1, 2]), [5], solver=solver), [[1, 2]])
    assert jax.grad(lambda y: odeint(decay, y, [5.0], solver=solver)[0])(2.0) == 1


@every_solver
def test_a_stiff_problem_fails_promptly(solver):
    solution, (y0_bar, _, _) = run(solver, "decay", 1, [0, 1], 1e9)
    assert not solution.ok
    assert np.isnan([solution.ys[1], y0_bar]).all()


@every_solver
@pytest.mark.parametrize("y0, a", [(np.nan, 1), (np.inf, 1), (1, np.nan)])
@pytest.mark.core
def test_non_finite_input_is_reported(solver, y0, a):
    solution, _ = run(solver, "decay", y0, [0, 1], a)
    assert solution.status == Status.NON_FINITE
    assert np.isnan(solution.ys[1])


@pytest.mark.unoptimized
@each_loop
def test_args_may_be_integers_booleans_keys_and_python_values(solver):
    def loss(a, n, flag, key):
        def func(y, t, m, other_key, options):
            assert options == {"name": "text", "layers": None}
            noise = jax.random.uniform(key) + jax.random.uniform(other_key)
            return -jnp.where(flag, a, 2 * a) * (n + m).astype(a.dtype) * noise * y

        options = {"name": "text", "layers": None}
        return odeint(func, 1.0, [0, 1], n, key, options, solver=solver, **TOL)[1]

    n, flags, keys = np.array([1, 2]), np.array([True, False]), jax.random.split(jax.random.key(0))
    rate = np.where(flags, 1, 2) * 2 * n * 2 * np.array(jax.vmap(jax.random.uniform)(keys))
    grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0, 0)))(0.1, n, flags, keys)
    assert_allclose(grads, -rate * np.exp(-0.1 * rate), rtol=1e-3)


@pytest.mark.unoptimized
@each_loop
def test_a_state_may_mix_dtypes_and_have_empty_leaves(solver):
    y0 = {
        "coarse_field": jnp.ones(2),
        "complex": jnp.ones(2, jnp.complex64),
        "empty": jnp.ones((0, 3)),
        "half": jnp.ones(2, jnp.bfloat16),
    }

    def loss(a, y0):
        def func(y, t):
            dy = jax.tree.map(lambda y: -a.astype(y.dtype) * y, y)
            dy["coarse_field"] = dy["coarse_field"].astype(jnp.bfloat16)
            return {**dy, "complex": 1j * a.astype("complex64") * y["complex"]}

        ys = odeint(func, y0, [0, 1], solver=solver, rtol=1e-4, atol=1e-4)
        return sum(y[1].real.sum().astype("float32") for y in ys.values()), ys

    (a_bar, y0_bar), ys = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, y0)
    for name, y in y0.items():
        assert (ys[name].dtype, ys[name].shape) == (y.dtype, (2, *y.shape))
        expected = np.exp(1j if name == "complex" else -1)
        assert_allclose(np.asarray(ys[name][1], complex), expected, rtol=1e-2)
        assert_allclose(np.asarray(y0_bar[name], complex), expected, rtol=1e-2)
    assert_allclose(a_bar, -4 / np.e - 2 * np.sin(1), rtol=1e-2)


@each_loop
def test_a_bfloat16_state_keeps_precise_times(solver):
    def end(y0):
        return odeint(decay, y0, [1000.0, 1001.0], solver=solver)[1]

    value, grad = jax.jit(jax.value_and_grad(end))(jnp.ones((), jnp.bfloat16))
    assert value.dtype == grad.dtype == jnp.bfloat16
    assert_allclose([float(value), float(grad)], 1 / np.e, rtol=1e-2)


@each_loop
def test_an_empty_batch_has_a_zero_gradient(solver):
    def loss(a):
        ys = odeint(lambda y, t: a * y, jnp.ones((0, 3)), [0, 1], solver=solver)
        assert ys.shape == (2, 0, 3)
        return ys.sum()

    assert jax.jit(jax.grad(loss))(1.0) == 0


@every_solver
@pytest.mark.parametrize("scale", [1, 1e-4, 1e-8])
@pytest.mark.parametrize("rest", [0, 1])
def test_the_gradient_of_a_state_at_rest_scales_with_the_loss(solver, scale, rest):
    _, (y0_bar, _, a_bar) = run(solver, "settle", rest, [0, 1], rest, [0, scale])
    assert_allclose([y0_bar / scale, a_bar / scale], [np.exp(-5), 1 - np.exp(-5)], atol=3e-4)


@every_solver
def test_the_gradient_of_a_contracting_flow_is_right(solver):
    _, (_, _, a_bar) = run(solver, "cubic", 2, [0, 1])
    assert_allclose(a_bar, 1 / 3, rtol=1e-2)


@pytest.mark.parametrize("solver", NATIVE, ids=repr)
def test_a_large_leaf_does_not_loosen_a_small_one(solver):
    def func(y, t):
        return jnp.zeros_like(y[0]), 50 * jnp.cos(20 * t)

    def end(size):
        return odeint(func, (jnp.ones(size), 0.0), [0, 1], solver=solver, **TOL)[1][1]

    exact = 2.5 * np.sin(20)
    assert abs(end(1024) - exact) <= abs(end(0) - exact) + 1e-5 < 2e-3


@adaptive
def test_hmax_finds_a_narrow_pulse(solver):
    def pulse(y, t):
        return jnp.exp(-(((t - 7.3) / 0.01) ** 2)) / (0.01 * np.sqrt(np.pi))

    assert_allclose(odeint(pulse, 0.0, [0, 10], hmax=0.01, solver=solver, **TOL)[1], 1, rtol=1e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(200)], ids=repr)
def test_the_gradient_is_right_where_a_backward_solve_would_lose_the_state(solver):
    def loss(w):
        def func(y, t):
            return -w * jnp.tanh(y[0]), y[0] ** 2

        return odeint(func, (2.0, 0.0), [0, 1], solver=solver, **TOL)[1][1]

    grad = jax.jit(jax.grad(loss))(20.0)
    assert_allclose(grad, -0.007869, rtol=5e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
def test_float64_has_a_tighter_default_tolerance(solver, x64):
    ys = odeint(decay, 1.0, [0, 1], solver=solver)
    assert ys.dtype == jnp.float64
    assert_allclose(ys[1], np.exp(-1), rtol=1e-7)


@each_loop
@pytest.mark.unoptimized
def test_a_float32_state_stays_float32_when_float64_is_on(solver, x64):
    def end(y0, t, a):
        return odeint(lambda y, t: -a * y, y0, t, solver=solver)[2]

    step = jax.jit(jax.value_and_grad(end, (0, 1, 2)))
    value, (y0_bar, t_bar, a_bar) = step(np.float32(1), np.array([0, 0.5, 1]), 1.0)
    assert value.dtype == jnp.float32
    assert_allclose(
        np.e * np.array([value, y0_bar, *t_bar, a_bar]), [1, 1, 1, 0, -1, -1], atol=1e-3
    )


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(1)], ids=repr)
def test_a_long_grid_with_mxstep_counted_for_each_interval(solver):
    t = np.linspace(0, 20, 1500)
    ys = odeint(lambda y, t: jnp.cos(3 * t), 0.0, t, mxstep=10, solver=solver)
    assert_allclose(ys, np.sin(3 * t) / 3, atol=2e-4)


def test_steps_and_evaluations_are_counted():
    solution, _ = run(RK4(200), "decay", 1, [0, 1, 2, 3])
    assert (solution.num_steps, solution.num_evals) == (3 * 200, 4 * 3 * 200)
    solution, _ = run(JaxDopri5(), "decay", 1, [0, 1])
    assert solution.num_steps is solution.num_evals is None
    calls = []
    solution = solve(
        lambda y, t: jax.debug.callback(calls.append, t) or -9 * y, 1.0, [1, 3], solver=Dopri5()
    )
    jax.effects_barrier()
    assert len(calls) == solution.num_evals > 6 * solution.num_steps > 0
    assert (min(calls), max(calls)) == (1, 3)


def test_a_derivative_may_differ_by_axes_of_size_one():
    ys = odeint(lambda y, t: (1.0, jnp.ones((1, 2))), (jnp.zeros(1), jnp.zeros((2, 1))), [0, 2])
    assert_allclose(ys[0], [[0], [2]], rtol=1e-5)
    assert_allclose(ys[1][1], [[2], [2]], rtol=1e-5)


Pair = collections.namedtuple("Pair", "x v")


@pytest.mark.parametrize(
    "y0, func",
    [
        (np.array([1.0, 0]), lambda y, t: [y[1], -y[0]]),
        (np.array([1.0, 0]), lambda y, t: (y[1:], -y[:1])),
        (np.array([[1.0], [0]]), lambda y, t: [y[1], -y[0]]),
        ([1.0, 0.0], lambda y, t: jnp.array([y[1], -y[0]])),
        (collections.OrderedDict(a=1.0, b=0.0), lambda y, t: {"a": y["b"], "b": -y["a"]}),
        (Pair(1.0, 0.0), lambda y, t: (y.v, -y.x)),
        ({"y": np.array([1.0, 0])}, lambda y, t: {"y": [y["y"][1], -y["y"][0]]}),
    ],
)
def test_a_derivative_may_be_a_list_for_a_vector_or_a_vector_for_a_list(y0, func):
    ys = odeint(func, y0, [0, 1], solver=RK4(20))
    assert jax.tree.structure(ys) == jax.tree.structure(y0)
    end = np.concatenate([np.ravel(y[1]) for y in jax.tree.leaves(ys)])
    assert_allclose(end, [np.cos(1), -np.sin(1)], rtol=1e-5)
