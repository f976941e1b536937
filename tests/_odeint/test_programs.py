"""Whole programs of the kind that leak tracers, or go silently wrong, with the stock solver."""

import dataclasses

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import RK4, Dopri5, JaxDopri5, odeint

KEY = jax.random.key(0)
TOL = dict(rtol=1e-5, atol=1e-5)
both = pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_trees_close(a, b, rtol=1e-4, atol=1e-5):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=rtol, atol=atol), a, b)


def assert_slope(loss, params, grads, h=2e-3):
    """Compares the gradient's length with a central difference in its direction."""
    length = np.sqrt(sum(np.square(g).sum() for g in jax.tree.leaves(grads)))
    up, down = (
        loss(jax.tree.map(lambda p, g, h=h: p + h * g / length, params, grads)) for h in (h, -h)
    )
    assert length > 0
    assert_allclose(length, (up - down) / (2 * h), rtol=1e-2)


class UsersODEfunc(hk.Module):
    def __call__(self, state, t):
        y, _ = state
        probe = jax.random.normal(hk.next_rng_key(), y.shape)
        dy, pull = jax.vjp(lambda y: hk.Linear(3)(jnp.tanh(hk.Linear(8)(y) + t)), y)
        return dy, -jnp.sum(pull(probe)[0] * probe)


class UsersCNF(hk.Module):
    def __init__(self, **options):
        super().__init__()
        self.func, self.options = UsersODEfunc(), options

    def __call__(self, x, logp):
        def lane(x, logp):
            return odeint(self.func, (x, logp), jnp.array([0.0, 1.0]), **TOL, **self.options)

        return jax.vmap(lane)(x, logp)


@pytest.mark.unoptimized
@pytest.mark.parametrize("options", [{}, dict(solver=Dopri5())], ids=str)
def test_a_users_own_flow_trains_under_plain_vmap(options):
    model = hk.transform_with_state(lambda x, logp: UsersCNF(**options)(x, logp))
    x, logp = normal(128, 3), np.zeros((128, 1))

    def loss(params):
        (z, logpz), _ = model.apply(params, state, KEY, x, logp)
        return jnp.mean(jnp.square(z[:, 1]).sum(1) / 2 + logpz[:, 1, 0]), (z, logpz)

    with jax.checking_leaks():
        params, state = model.init(KEY, x, logp)
        _, outputs = loss(params)
        step = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(params).compile()
    (_, jitted), grads = step(params)
    assert [y.shape for y in outputs] == [(128, 2, 3), (128, 2, 1)]
    assert_trees_close(outputs, jitted, atol=1e-4)
    assert_slope(lambda params: step(params)[0][0], params, grads)


@pytest.mark.core
def test_our_flow_around_a_haiku_field_leaks_no_tracer():
    def forward(x):
        func = hk_ode.ODEfunc(lambda y, t: hk.Linear(3)(y))
        return hk_ode.CNF(func)(x, np.zeros((128, 1)))

    model, x = hk.transform_with_state(forward), normal(128, 3)
    with jax.checking_leaks():
        (z, logp), _ = jax.eval_shape(model.apply, *model.init(KEY, x), KEY, x)
    assert (z.shape, logp.shape) == ((128, 3), (128,))


@pytest.mark.unoptimized
@both
def test_a_field_may_use_batch_norm_and_integrate_a_gradient(solver, standard_promotion):
    frozen = hk.without_apply_rng(hk.transform(lambda x: jnp.tanh(hk.Linear(1)(x))))
    x = normal(2, 3, 3, 1).astype(np.float32)
    frozen_params = frozen.init(KEY, x)

    def forward(x, theta):
        def func(state, t):
            y = state[0]
            norm = hk.BatchNorm(True, True, 0.9, name="norm")
            dy = jnp.tanh(norm(hk.Conv2D(1, 2)(y), is_training=True))
            probes = jax.random.normal(hk.next_rng_key(), (20, *y.shape))

            def divergence(y):
                def one(probe):
                    return jax.jvp(lambda y: frozen.apply(frozen_params, y), [y], [probe])[1]

                return jnp.mean(jax.vmap(one)(probes) * probes)

            score = jax.grad(divergence)(y)
            cost = jax.value_and_grad(lambda theta: jnp.mean((theta * dy - score) ** 2))(theta)
            return dy, *cost

        ys = odeint(func, (x, 0.0, 0.0), [0, 0.5], solver=solver, state_updates="start", **TOL)
        return ys[1][1], ys[2][1]

    model = hk.transform_with_state(forward)

    @jax.jit
    def step(params, state):
        def loss(params, theta):
            (value, integrated), after = model.apply(params, state, KEY, x, theta)
            return value, (integrated, after)

        (grads, theta_bar), (integrated, after) = jax.grad(loss, (0, 1), has_aux=True)(params, 0.7)
        return (
            optax.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, grads)),
            after,
            (
                theta_bar,
                integrated,
            ),
        )

    params, state = jax.jit(model.init)(KEY, x, 0.7)
    for count in 1, 2:
        with jax.check_tracer_leaks(count == 1):
            params, state, (theta_bar, integrated) = step(params, state)
        assert state["norm/~/mean_ema"]["counter"] == count
        assert_allclose(integrated, theta_bar, rtol=1e-3)


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [JaxDopri5(), RK4(4)], ids=repr)
def test_two_networks_differentiated_through_each_other(solver, standard_promotion):
    def forward(x, updates):
        def func(y, t):
            return jnp.tanh(hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(y), is_training=True))

        return odeint(func, x, [0, 0.5], solver=solver, state_updates=updates, **TOL)[1]

    net, x = hk.without_apply_rng(hk.transform_with_state(forward)), normal(6, 2)

    def loss(params, states, turn):
        y, after = x, {}
        for name in "generator", "discriminator":
            updates = "start" if name == turn else "discard"
            y, after[name] = net.apply(params[name], states[name], y, updates)
        return jnp.sin(y).mean(), after

    names = "generator", "discriminator"
    made = {name: net.init(jax.random.key(i), x, "start") for i, name in enumerate(names)}
    params, states = ({name: made[name][i] for name in names} for i in (0, 1))
    for turn, other in names, names[::-1]:

        def objective(own, turn=turn, states=states):
            return loss({**params, turn: own}, states, turn)

        with jax.checking_leaks():
            step = (
                jax.jit(jax.value_and_grad(objective, has_aux=True)).lower(params[turn]).compile()
            )
        (_, after), grads = step(params[turn])
        assert_slope(lambda own, step=step: step(own)[0][0], params[turn], grads)
        assert_trees_close(after[other], states[other], rtol=0, atol=0)
        assert after[turn]["batch_norm/~/mean_ema"]["counter"] == 1
        states = after


@pytest.mark.parametrize("solver", [JaxDopri5(), RK4(8)], ids=repr)
def test_models_that_share_one_field_function_stay_apart(solver):
    def field(y, t):
        return -hk.get_parameter("rate", (), init=jnp.ones) * hk.get_state("gain", ()) * y

    def trainer(learning_rate):
        model = hk.transform_with_state(lambda: odeint(field, 1.0, [0, 1], solver=solver)[1])
        optimiser = optax.sgd(learning_rate)

        @jax.jit
        def step(params, state):
            grads, _ = jax.grad(model.apply, has_aux=True)(params, state, None)
            updates, _ = optimiser.update(grads, optimiser.init(params))
            return optax.apply_updates(params, updates)

        return step

    settings = [(0.5, 1.0), (2.0, -0.5)]
    steps = [trainer(learning_rate) for learning_rate, _ in settings]
    rates = [np.float32(rate) for _, rate in settings]
    for gain in 1.0, 0.5, 0.25:
        for i, (learning_rate, _) in enumerate(settings):
            alone = rates[i] + learning_rate * gain * np.exp(-rates[i] * gain)
            rates[i] = steps[i]({"~": {"rate": rates[i]}}, {"~": {"gain": gain}})["~"]["rate"]
            assert_allclose(rates[i], alone, rtol=1e-4)


@jax.tree_util.register_pytree_node_class
class Point:
    """Its constructor fails on the placeholders that JAX's transformations put in pytrees."""

    def __init__(self, position):
        self.position, self.double = position, 2 * jnp.asarray(position)

    def tree_flatten(self):
        return (self.position,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.unoptimized
@both
def test_states_may_be_pytree_classes_with_derived_fields(solver):
    def end(y0, a):
        def func(y, t, arg):
            return Point(-y.double * arg.double / 4)

        solution = hk_ode.solve(func, Point(y0), [0, 1], Point(a), solver=solver)
        return solution.ys.position[1], dataclasses.replace(solution, ys=solution.ys.double)

    y0, a = np.array([1.0, 2.0]), np.array([0.5, 1.0])
    grads, solution = jax.jit(jax.vmap(jax.grad(end, (0, 1), has_aux=True)))(y0, a)
    assert_allclose(grads, [np.exp(-a), -y0 * np.exp(-a)], rtol=1e-4)
    assert_allclose(solution.ys[:, 1], 2 * y0 * np.exp(-a), rtol=1e-4)
    assert solution.ok.tolist() == [True, True]
