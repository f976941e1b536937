"""Haiku's init, names, randomness and state work inside the ODE function."""

import importlib.util
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import ode
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import RK4, Euler, JaxDopri5, odeint

KEY = jax.random.key(0)
X = np.array([0.5, -1.0], np.float32)
T = [0.0, 1.0]
ONE = np.float32(1)
ONE_STEP = Euler(1)  # y + f(y), which a test can write without a solver.
each_solver = pytest.mark.parametrize("solver", [JaxDopri5(), RK4(16)], ids=repr)


@pytest.fixture(autouse=True, params=[False, True], ids=["plain", "leak_checker"])
def _leak_checker(request):
    """The checker also turns JAX's caches off, so each setting can hide a fault."""
    with jax.check_tracer_leaks(request.param):
        yield


def shapes(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def assert_trees_close(a, b, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=rtol, atol=atol), a, b)


def decay(y, t):
    return -hk.get_parameter("rate", (), init=jnp.ones) * y


def layer(y, t):
    return jnp.tanh(hk.Linear(2)(y))


def counting(y, t):
    count = hk.get_state("count", (), init=jnp.zeros)
    hk.set_state("count", count + 1)
    hk.set_state("seen", y + t)
    return jnp.full_like(y, count)


@pytest.mark.core
def test_default_is_jax_odeint_and_init_solves_nothing(monkeypatch):
    stock, calls = ode.odeint, []
    monkeypatch.setattr(ode, "odeint", lambda *a, **k: calls.append(1) or stock(*a, **k))
    model = hk.transform(lambda x: odeint(decay, x, T))
    params = model.init(KEY, X)
    assert not calls
    assert_allclose(jax.jit(model.apply)(params, None, X)[1], X / np.e, rtol=1e-5)
    assert calls == [1]


@each_solver
def test_func_runs_once_and_init_has_the_shapes_of_apply(solver):
    calls = []

    def func(y, t):
        calls.append(1)
        return {"a": layer(y["a"], t), "b": 1.0, "c": y["c"]}

    y0 = {"a": X, "b": 1, "c": jnp.ones((2, 1), jnp.bfloat16)}
    seen = []
    model = hk.transform(
        lambda: seen.append(shapes(hk_ode.solve(func, y0, [0, 1, 2], solver=solver)))
    )
    params = jax.eval_shape(model.init, KEY)
    assert len(calls) == 1
    jax.eval_shape(model.apply, params, None)
    assert len(calls) == 2
    assert seen[0] == seen[1]
    assert seen[0].ys["c"] == ((3, 2, 1), jnp.bfloat16)


@pytest.mark.parametrize("solve_at_init", [False, True])
def test_solve_at_init_feeds_data_dependent_initialisers(solve_at_init):
    def forward(x):
        y = odeint(decay, x, T, solver=RK4(16), solve_at_init=solve_at_init)[1]
        return hk.get_parameter("shift", y.shape, init=lambda *_: y)

    shift = hk.transform(forward).init(KEY, X)["~"]["shift"]
    assert_allclose(shift, X / np.e if solve_at_init else X, rtol=1e-5)


class Block(hk.Module):
    def __init__(self, integrate):
        super().__init__()
        self.integrate, self.outside = integrate, hk.Linear(2)

    def __call__(self, x):
        def func(y, t):
            noise = jax.random.normal(hk.next_rng_key(), y.shape)
            return layer(self.outside(y), t) + hk.Linear(2)(noise)

        return hk.Linear(2)(self.integrate(func, hk.Linear(2)(x))), hk.next_rng_key()


@pytest.mark.parametrize("solve_at_init", [False, True])
@pytest.mark.core
def test_names_and_keys_are_those_of_one_plain_call(solve_at_init):
    def integrate(func, y):
        return odeint(func, y, T, solver=ONE_STEP, solve_at_init=solve_at_init)[1]

    ours = hk.transform(lambda x: Block(integrate)(x))
    plain = hk.transform(lambda x: Block(lambda func, y: y + func(y, 0.0))(x))

    @jax.jit
    def both(key):
        params = ours.init(key, X)
        return params, plain.init(key, X), ours.apply(params, key, X), plain.apply(params, key, X)

    params, expected_params, (y, key), (expected, expected_key) = both(KEY)
    assert_trees_close(params, expected_params)
    assert_allclose(y, expected, rtol=1e-5)
    assert key == expected_key


@each_solver
@pytest.mark.core
def test_one_draw_serves_every_step_and_the_gradient(solver):
    def forward(x):
        def func(y, t):
            return decay(y, t) * jax.random.uniform(hk.next_rng_key(), y.shape)

        return odeint(func, x, T, solver=solver)[1].sum(), hk.next_rng_key()

    draw, later = hk.transform(
        lambda: (jax.random.uniform(hk.next_rng_key(), (2,)), hk.next_rng_key())
    ).apply({}, KEY)
    step = jax.jit(jax.value_and_grad(hk.transform(forward).apply, has_aux=True))
    (value, key), grads = step({"~": {"rate": ONE}}, KEY, X)
    assert_allclose(value, (X * np.exp(-draw)).sum(), rtol=1e-4)
    assert_allclose(grads["~"]["rate"], (-draw * X * np.exp(-draw)).sum(), rtol=1e-4)
    assert key == later


def test_a_func_that_draws_nothing_consumes_no_key():
    model = hk.transform(lambda: (odeint(decay, X, T, solver=ONE_STEP), hk.next_rng_key())[1])
    assert model.apply({"~": {"rate": ONE}}, KEY) == hk.transform(hk.next_rng_key).apply({}, KEY)


def test_a_draw_without_a_key_is_haikus_own_error():
    model = hk.transform(lambda: odeint(lambda y, t: hk.dropout(hk.next_rng_key(), 0.5, y), X, T))
    with pytest.raises(ValueError, match="PRNGKey"):
        model.apply({}, None)


@each_solver
@pytest.mark.core
def test_one_func_object_sees_new_parameters(solver):
    model = hk.transform(lambda: odeint(decay, 1.0, T, solver=solver)[1])
    for rate in 1.0, 2.0:
        params = {"~": {"rate": jnp.asarray(rate)}}
        assert_allclose(model.apply(params, None), np.exp(-rate), rtol=1e-4)
    assert_allclose(jax.grad(model.apply)(params, None)["~"]["rate"], -np.exp(-2), rtol=1e-4)


def test_a_write_is_refused_by_name_with_both_choices():
    model = hk.transform_with_state(lambda: odeint(counting, X, T))
    with pytest.raises(ValueError, match=r'(?s)~/count.*state_updates="start".*"discard"'):
        model.apply(*model.init(KEY), None)


@pytest.mark.parametrize("solve_at_init", [False, True])
@pytest.mark.parametrize("updates", ["start", "discard"])
@pytest.mark.core
def test_state_is_constant_during_a_solve(updates, solve_at_init):
    options = dict(solver=Euler(4), state_updates=updates, solve_at_init=solve_at_init)
    model = hk.transform_with_state(lambda: odeint(counting, X, [3.0, 1.0], **options)[1])
    plain = hk.transform_with_state(lambda: counting(X, 3.0))
    assert_trees_close(model.init(KEY), plain.init(KEY))
    state = {"~": {"count": jnp.asarray(5.0), "seen": jnp.zeros(2)}}
    y, after = model.apply({}, state, None)
    assert_allclose(y, X - 10)
    assert_trees_close(after, {"~": {"count": 6, "seen": X + 3}} if updates == "start" else state)


def read():
    return hk.get_state("gain", (), init=jnp.ones)


@pytest.mark.parametrize(
    "reader",
    [
        read,
        lambda: hk.scan(lambda total, _: (total + read() / 2, None), 0.0, None, length=2)[0],
        lambda: hk.cond(read() > 0, read, lambda: -read()),
        lambda: hk.remat(read)(),
        lambda: hk.vmap(lambda x: x * read(), split_rng=False)(jnp.ones(2))[0],
        lambda: hk.fori_loop(0, 2, lambda _, total: total + read() / 2, 0.0),
    ],
    ids=["plain", "scan", "cond", "remat", "vmap", "fori_loop"],
)
@pytest.mark.core
def test_reading_state_is_not_a_write(reader):
    def forward():
        hk.set_state("gain", read() + 1)
        return odeint(lambda y, t: reader() * y, X, T, solver=ONE_STEP)[1]

    apply = jax.jit(hk.transform_with_state(forward).apply)
    y, state = apply({}, {"~": {"gain": jnp.asarray(2.0)}}, None)
    assert_allclose(y, 4 * X)
    assert state["~"]["gain"] == 3


def test_a_write_inside_the_fields_own_scan_is_a_write():
    def func(y, t):
        return hk.scan(lambda y, _: (counting(y, t), None), y, None, length=2)[0]

    model = hk.transform_with_state(lambda: odeint(func, X, T))
    with pytest.raises(ValueError, match="~/count"):
        model.apply({}, {"~": {"count": 0 * ONE, "seen": X}}, None)


def test_solves_in_a_scan_see_the_state_of_their_own_iteration():
    def forward():
        def body(y, _):
            return odeint(counting, y, T, solver=ONE_STEP, state_updates="start")[1], None

        return hk.scan(body, X, None, length=3)[0]

    y, state = hk.transform_with_state(forward).apply({}, {"~": {"count": ONE, "seen": X}}, None)
    assert_allclose(y, X + 1 + 2 + 3)
    assert state["~"]["count"] == 4


def test_a_write_under_hk_vmap():
    def func(y, t):
        hk.set_state("count", hk.get_state("count") + 1)
        return y

    def one(x):
        return odeint(func, x, T, solver=ONE_STEP, state_updates="start")[1]

    model = hk.transform_with_state(hk.vmap(one, split_rng=False))
    y, state = model.apply({}, {"~": {"count": 0 * ONE}}, None, X)
    assert_allclose(y, 2 * X)
    assert state["~"]["count"] == 1


def test_an_error_in_func_leaves_haiku_usable():
    def forward():
        with pytest.raises(ZeroDivisionError):
            odeint(lambda y, t: decay(y, t) * (1 // 0), X, T)
        return decay(X, 0.0)

    assert_allclose(hk.transform(forward).apply({"~": {"rate": 2 * ONE}}, None), -2 * X)


def shared(solve, x):
    linear = hk.Linear(2)
    return solve(lambda y, t: linear(y), solve(lambda y, t: jnp.tanh(linear(y)), x))


def in_scan(solve, x):
    linear = hk.Linear(2)
    return hk.scan(lambda y, _: (solve(lambda y, t: linear(y), y), None), x, None, length=2)[0]


def in_cond(solve, x):
    linear = hk.Linear(2)
    linear(x)
    return hk.cond(x[0] > 0, lambda x: solve(lambda y, t: linear(y), x), lambda x: x, x)


SETTINGS = {
    "layer_after": lambda solve, x: hk.Linear(2)(solve(layer, x)),
    "shared_module": shared,
    "scan": in_scan,
    "cond": in_cond,
    "remat": lambda solve, x: hk.remat(lambda x: solve(layer, x))(x),
    "vmap": lambda solve, x: hk.vmap(lambda x: solve(layer, x), split_rng=False)(jnp.outer(X, x)),
    "layer_stack": lambda solve, x: hk.layer_stack(2)(lambda x: solve(layer, x))(x),
    "solve": lambda solve, x: solve(lambda y, t: solve(layer, y) - y, x),
}


@pytest.mark.unoptimized
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("solver", [JaxDopri5(), RK4(2)], ids=repr)
def test_a_solve_works_inside_other_constructs(solver, setting):
    def solve(func, y):
        return odeint(func, y, [0.0, 0.5], solver=solver)[1]

    model = hk.transform(lambda x: jnp.sin(SETTINGS[setting](solve, x)).sum())
    plain = hk.transform(lambda x: SETTINGS[setting](lambda func, y: y + func(y, 0.0), x))
    wanted = shapes(jax.eval_shape(plain.init, KEY, X))
    params = jax.eval_shape(model.init, KEY, X)
    assert shapes(params) == wanted
    if jax.config.jax_check_tracer_leaks:  # Leaks show while tracing.
        assert shapes(jax.eval_shape(jax.grad(model.apply), params, None, X)) == wanted
        return
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda p: rng.uniform(-1, 1, p.shape).astype(p.dtype), params)
    step = jax.jit(jax.value_and_grad(model.apply))
    grads = step(params, None, X)[1]
    up, down = (
        step(jax.tree.map(lambda p, g, h=h: p + h * np.sign(g), params, grads), None, X)[0]
        for h in (0.003, -0.003)
    )
    assert_allclose(sum(np.abs(g).sum() for g in jax.tree.leaves(grads)), (up - down) / 0.006, 5e-3)


@pytest.mark.core
def test_init_gives_the_same_parameters_under_jit():
    model = hk.transform(lambda x: hk.Linear(1)(odeint(layer, x, T)))
    assert_trees_close(jax.jit(model.init)(KEY, X), model.init(KEY, X))


def test_a_missing_private_name_fails_the_import_with_working_versions(monkeypatch):
    monkeypatch.delattr(sys.modules["haiku._src.stateful"], "temporary_internal_state")
    spec = importlib.util.find_spec("hk_ode._tracing.haiku_frame")
    with pytest.raises(ImportError, match=r"temporary_internal_state.*dm-haiku==0\.0\.17"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
