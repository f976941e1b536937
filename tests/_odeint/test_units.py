"""Under the default tolerances, a result does not depend on the units of the state or the time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from hk_ode import Adams, Bosh3, Dopri5, Dopri8, Tsit5, odeint, solve

SOLVERS = [Dopri5(), Tsit5(), Bosh3(), Dopri8(), Adams()]


def name_of(solver):
    return type(solver).__name__


def random_field(y, t, p, xp):
    matrix, push, rates = p
    return matrix @ xp.tanh(y) - y / 4 + push * xp.sin(rates * t)


def random_problem(seed):
    """A forced nonlinear system, some of whose entries start at 0 or have no forcing."""
    rng = np.random.default_rng(seed)
    y0, push = rng.normal(size=(2, 3)) * (rng.random((2, 3)) < 0.6)
    matrix = rng.normal(size=(3, 3)) * (rng.random((3, 3)) < 0.6)
    y0[seed % 3], push[(seed + 1) % 3] = 1, 1
    return jax.tree.map(np.float32, (y0, (matrix, push, rng.uniform(1, 20, 3))))


@functools.cache
def exact_answers(seed):
    """The final state, and its sum's gradient with respect to the start and to the forcing."""
    y0, (matrix, push, rates) = jax.tree.map(np.float64, random_problem(seed))

    def extended(t, z):
        y, tangents = z[:3], z[3:].reshape(3, 6)
        slopes = (matrix / np.cosh(y) ** 2 - np.eye(3) / 4) @ tangents
        slopes[:, 3:] += np.diag(np.sin(rates * t))
        return np.r_[random_field(y, t, (matrix, push, rates), np), slopes.ravel()]

    start = np.r_[y0, np.eye(3, 6).ravel()]
    end = solve_ivp(extended, (0, 2), start, "DOP853", rtol=1e-11, atol=1e-11).y[:, -1]
    return end[:3], end[3:].reshape(3, 6).sum(0)


# The units of the three entries and of the time. The first row changes nothing.
CHANGES = np.r_[[[1, 1, 1, 0]], np.eye(4)]
UNITS = np.float32(1e9 ** np.r_[[[0] * 4], CHANGES, -CHANGES])


@pytest.mark.parametrize("solver", [Dopri5(), Adams()], ids=name_of)
def test_scaling_the_state_an_entry_or_the_time_keeps_the_accuracy(solver):
    def end(y0, p, units):
        def func(y, t):
            return random_field(y / units[:3], t / units[3], p, jnp) * (units[:3] / units[3])

        return odeint(func, y0 * units[:3], [0, 2 * units[3]], solver=solver)[-1] / units[:3]

    @jax.jit
    def answers(y0, p, units):
        _, vjp = jax.vjp(functools.partial(end, units=units), y0, p)
        y0_bar, (_, push_bar, _) = vjp(jnp.ones(3))
        return end(y0, p, units), jnp.concatenate([y0_bar, push_bar])

    for seed in range(8):
        results = zip(*(answers(*random_problem(seed), units) for units in UNITS), strict=True)
        for result, exact in zip(results, exact_answers(seed), strict=True):
            errors = (np.abs(np.array(result) - exact) / (1 + np.abs(exact))).max(1)
            # An error below one tolerance is luck, which other units need not share.
            assert errors[0] < 1e-4 and errors.max() < 10 * max(errors[0], 1e-6), seed


def epidemic(y, t, xp):
    return -y[0] * y[1] / 2, y[0] * y[1] / 2 - y[1] / 5, y[1] / 5


def cancelling(y, t, xp):
    return y[1], -y[0], (y[0] + y[1]) ** 2 - y[0] ** 2 - 2 * y[0] * y[1] - y[1] ** 2


def pendulum(y, t, xp, damping=0.0):
    return y[1], 0.5 - xp.sin(y[0]) - damping * y[1]


# Each case has a field that takes NumPy or JAX, an initial state, a span, and the magnitude below
# which an entry's error is measured as absolute.
HARD = {
    "growth from a seed": (lambda y, t, xp: [y[0] * (1 - y[0])], [1e-9], 20, 0),
    "tiny decay": (lambda y, t, xp: [-y[0]], [1e-9], 10, 0),
    "decay to 1": (lambda y, t, xp: [-y[0]], [1e6], 14, 0),
    "stiff decay to 1": (lambda y, t, xp: [-y[0], 100 * (y[0] - y[1])], [1e6, 0], 14, 0),
    "decay to 0": (lambda y, t, xp: [-y[0]], [1], 1000, 1e-6),
    "epidemic": (epidemic, [1, 1e-7, 0], 70, 0),
    "deep troughs": (lambda y, t, xp: [y[0] * (1 - y[1]), y[1] * (y[0] - 1)], [15, 1], 30, 0),
    "tiny oscillator": (lambda y, t, xp: [y[1], -y[0]], [1e-9, 0], 30, 1e-9),
    "tiny and fast": (lambda y, t, xp: [-y[0] / 10, 1e-9 * xp.sin(40 * t)], [1, 0], 3, 1e-10),
    "tiny with kinks": (lambda y, t, xp: [-y[0] / 10, 1e-9 * abs(xp.sin(5 * t))], [1, 0], 9, 1e-9),
    "chain from 0": (lambda y, t, xp: [1e-9 * t**3 - y[0], y[0] - y[1], y[1]], [0] * 3, 3, 0),
    "born late": (lambda y, t, xp: [1e-9 * xp.maximum(t - 3.6, 0) - y[0], y[0]], [0, 0], 4, 0),
    "large, born late": (lambda y, t, xp: [1e9 * xp.maximum(t - 3.6, 0) - y[0]], [0], 4, 0),
    "all noise": (cancelling, [1, 0, 0], 10, 1),
    "all noise, from rest": (
        lambda y, t, xp: [y[1], 1 - y[0], cancelling(y, t, xp)[2]],
        [0, 0, 0],
        10,
        1,
    ),
    "sinks into noise": (lambda y, t, xp: [1 - xp.exp(y[0])], [1], 100, 1e-2),
    "settles": (functools.partial(pendulum, damping=0.3), [0, 0], 300, 1e-2),
    "nearly at rest": (pendulum, [np.pi / 6 + 1e-5, 0], 100, 1e-1),
}


def padded(entries):
    return [*entries, *[0.0] * (3 - len(entries))]


@functools.cache
def exact_end(name):
    field, y0, span, least = HARD[name]
    y0 = np.float32(y0).astype(float)
    func = lambda t, y: field(y, t, np)  # noqa: E731
    options = {"rtol": 1e-10, "atol": 1e-10 * least + 1e-22, "max_step": span / 20}
    if name == "large, born late":
        return [1e9 * (np.exp(-0.4) - 0.6)]
    return solve_ivp(func, (0, span), y0, "DOP853", **options).y[:, -1]


@pytest.mark.parametrize("solver", SOLVERS, ids=name_of)
def test_each_entry_is_right_at_its_own_size(solver):
    branches = [lambda y, t, f=f: jnp.stack(padded(f(y, t, jnp))) for f, *_ in HARD.values()]

    # Long solves on Bosh3 are tightened four times as much, which takes 4^(1/3) times the steps.
    limit = 8000 if isinstance(solver, Bosh3) else 5000

    @jax.jit
    def end(case, y0, span):
        func = functools.partial(jax.lax.switch, case, branches)
        return odeint(func, y0, [0, span], solver=solver, mxstep=limit)[-1]

    for case, (name, (_, y0, span, least)) in enumerate(HARD.items()):
        result = np.array(end(case, np.float32(padded(y0)), float(span)))[: len(y0)]
        assert_allclose(result, exact_end(name), 5e-4, 5e-4 * least, err_msg=name)


@pytest.mark.parametrize("solver", [Dopri5()], ids=name_of)
def test_a_circuit_in_farads_and_henries_has_the_right_gradient(solver):
    def voltage(p):
        func = lambda y, t: jnp.stack([y[1] / p[0], (-y[0] - p[2] * y[1]) / p[1]])  # noqa: E731
        return odeint(func, jnp.array([1.0, 0.0]), [0, 1e-6], solver=solver)[-1, 0]

    def exact(p):
        return expm(1e-6 * np.array([[0, 1 / p[0]], [-1 / p[1], -p[2] / p[1]]]))[0, 0]

    p = np.array([1e-9, 1e-6, 2])
    expected = [(exact(p + d) - exact(p - d)) / (2 * d.sum()) for d in np.diag(1e-6 * p)]
    assert_allclose(jax.jit(jax.grad(voltage))(np.float32(p)), expected, rtol=2e-4)


@pytest.mark.parametrize("solver", [Dopri5()], ids=name_of)
def test_a_term_at_zero_has_the_right_gradient_for_a_tiny_state_or_a_long_span(solver):
    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1, 2))
    def end(a, rate, y0, span):
        func = lambda y, t: a * jnp.cos(40 * t / span) - rate * y  # noqa: E731
        return odeint(func, y0, [0, span], solver=solver)[-1]

    exact = ((np.exp(40j) - np.exp(-0.1)) / (0.1 + 40j)).real
    for y0, span in (1e-9, 1), (1, 1e9):
        a_bar, _, _ = end(0.0, 0.1 / span, float(y0), float(span))
        assert_allclose(a_bar / span, exact, atol=1e-5, err_msg=f"{y0=}, {span=}")


@pytest.mark.parametrize("solver", [Dopri5()], ids=name_of)
@pytest.mark.parametrize(
    "dtype, size, rtol",
    [("complex64", 1e-9, 1e-4), ("float64", 1e-100, 1e-6), ("bfloat16", 1e-9, 5e-2)],
)
def test_other_dtypes_follow_their_size_too(solver, dtype, size, rtol):
    rate = -1 + 3j if dtype == "complex64" else -1
    with jax.enable_x64(dtype == "float64"):
        y0 = jnp.array([1, size], dtype)
        ys = odeint(lambda y, t: jnp.stack([0 * y[0], rate * y[1]]), y0, [0, 8], solver=solver)
        assert_allclose(complex(ys[-1, 1]), size * np.exp(8 * rate), rtol)


@pytest.mark.parametrize("solver", [Dopri5()], ids=name_of)
def test_the_far_entries_of_a_heat_front_do_not_use_up_the_steps(solver, x64):
    x = np.arange(100)
    matrix = np.eye(100, k=1) + np.eye(100, k=-1) - 2 * np.eye(100)
    y0 = np.array([x < 10, np.exp(-((x / 4) ** 2))])
    run = lambda y0: odeint(lambda y, t: matrix @ y, y0, [0, 20], solver=solver, mxstep=2000)  # noqa: E731
    assert_allclose(jax.vmap(run)(y0)[:, -1], y0 @ expm(20 * matrix), rtol=1e-6, atol=1e-15)


def test_an_atol_that_is_given_is_absolute():
    def evaluations(y0, atol):
        return solve(lambda y, t: -y, y0, [0, 10], atol=atol, solver=Dopri5()).num_evals

    assert evaluations(2.0**-30, None) == evaluations(1.0, None)  # This scaling rounds nothing.
    assert 2 * evaluations(1e-9, 1e-6) < evaluations(1.0, 1e-6) < evaluations(1.0, None)


@pytest.mark.parametrize("rows", [8, 128])
def test_many_entries_that_cross_zero_take_few_steps(rows):
    """Near 0, the rounding noise of a matrix product is large next to an entry's own size."""
    rng = np.random.default_rng(0)
    w, y0 = np.float32(rng.normal(size=(128, 128)) / 16), np.float32(rng.normal(size=(rows, 128)))
    solution = solve(lambda y, t: y @ w, y0, [0, 1])
    assert solution.num_steps < 25
    assert_allclose(solution.ys[-1], y0 @ expm(np.float64(w)), atol=5e-6)


@pytest.mark.parametrize("entries", [1, 2000])
def test_a_parabolic_trough_is_resolved(entries):
    """The solution is `(t - 1) ** 2 + depth`. Its descent looks like the approach to a crossing."""

    def end(depth):
        func = lambda y, t: 2 * (t - 1) * y / ((t - 1) ** 2 + depth)  # noqa: E731
        return solve(func, jnp.full(entries, 1 + depth), [0, 2]).ys[-1, 0]

    depths = np.float32([1e-3, 1e-4, 1e-5])
    assert_allclose(jax.jit(jax.vmap(end))(depths), 1 + depths, rtol=1e-4)
