"""A solve outside `jit` compiles once, and is never mistaken for another."""

import gc
import weakref

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import CNF, Diffrax, Dopri5, Euler, JaxDopri5, ODEfunc, ODEnet, odeint, solve
from hk_ode._tracing import cache


@pytest.fixture
def compiles():
    events = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.unoptimized
@pytest.mark.parametrize("transform", ["plain", "grad", "vmap"])
@pytest.mark.parametrize("solver", [JaxDopri5, Dopri5])
def test_repeated_applies_compile_once(solver, transform, compiles):
    def forward(x, end):
        def func(y, t):
            gain = hk.get_parameter("gain", ())
            return gain * jax.nn.relu(hk.Linear(1)(y)) + 0 * jax.random.normal(hk.next_rng_key())

        return odeint(func, x[None], [0, end], solver=solver())[1, 0]

    apply = hk.transform(forward).apply
    call = {
        "plain": apply,
        "grad": jax.grad(apply, 2),
        "vmap": lambda params, key, x, end: jax.vmap(lambda x: apply(params, key, x, end))(x[None]),
    }[transform]
    for i in range(4):
        gain, end = 0.3 * (i + 1), 0.5 + 0.1 * i
        linear = {"w": jnp.ones((1, 1)), "b": jnp.zeros(1)}
        params = {"~": {"gain": jnp.asarray(gain)}, "linear": linear}
        result = call(params, jax.random.key(i), jnp.ones(()), end)
        assert_allclose(result, np.exp(gain * end), rtol=1e-4)
        assert bool(compiles) == (i == 0)
        compiles.clear()


@pytest.mark.unoptimized
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["plain", "grad"])
def test_a_flow_with_changing_parameters_compiles_once(transform, compiles):
    model = hk.transform(lambda x: CNF(ODEfunc(ODEnet([4])), solver=Euler(1)).log_prob(x).sum())
    x, seen = jnp.ones((3, 2)), set()
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    for i in range(3):
        params = jax.tree.map(lambda p, i=i: np.full(p.shape, 0.1 * (i + 1), p.dtype), shapes)
        seen.add(str(transform(model.apply)(params, jax.random.key(i), x)))
        assert bool(compiles) == (i == 0)
        compiles.clear()
    assert len(seen) == 3


def step(func, y0=1.0, **options):
    """Computes func(y0, 0) by means of a solve."""
    return odeint(func, y0, [0, 1], **{"solver": Euler(1), **options})[1] - y0


def in_jit(c):
    table = np.full(2000, 1, np.float32)
    table[1000] = c
    return jax.jit(lambda y: jnp.asarray(table)[1000 * y.astype(int)])


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda y: c * y,
        lambda c: lambda y: jnp.asarray([c])[0] * y,
        lambda c: lambda y: (y * np.float32(c) ** (1 / c)) ** int(c),
        in_jit,
        lambda c: lambda y: jax.lax.cond(y > 0, lambda: c, lambda: 0.0),
        lambda c: lambda y: jax.lax.fori_loop(0, int(c), lambda _, total: total + y, 0 * y),
        lambda c: (
            lambda y: jax.pure_callback(
                lambda y: np.float32(c * y), jax.typeof(y), y, vmap_method="sequential"
            )
        ),
    ],
    ids=["literal", "array", "parameter", "jit", "cond", "loop", "callback"],
)
def test_fields_that_differ_in_one_number(make):
    for c in 2.0, 3.0:
        assert_allclose(step(lambda y, t, c=c: make(c)(y)), c, rtol=1e-5)


def test_options_are_part_of_the_key():
    assert [step(lambda y, t: y, solver=Euler(steps)) for steps in (1, 2)] == [1, 1.25]


def with_jvp(slope):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return fn


def with_vjp(slope):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, bar: (slope * bar,))
    return fn


@pytest.mark.parametrize(
    "rule",
    [with_jvp, with_vjp, lambda slope: jax.jit(with_vjp(jnp.asarray(slope)))],
    ids=["jvp", "vjp", "vjp_in_jit"],
)
def test_fields_that_differ_only_in_a_derivative_rule(rule):
    for slope in 2.0, 3.0:
        fn = rule(slope)
        assert jax.grad(lambda y0, fn=fn: step(lambda y, t: fn(y), y0))(1.0) == slope


@pytest.mark.unoptimized
def test_an_implicit_solver_gets_the_rule_of_its_own_call(standard_promotion):
    def ok(slope):
        fn, solver = with_jvp(slope), Diffrax(diffrax.Kvaerno3())
        options = {"solver": solver, "rtol": 1e-3, "atol": 1e-3, "mxstep": 200}
        return solve(lambda y, t: -1000 * (fn(y) - jnp.cos(t)), 1.0, [0, 1], **options).ok

    assert not ok(0.0) and ok(1.0)


def test_a_callback_reads_what_it_closes_over_at_each_call():
    def scaled(y):
        return np.float32(rate * y)

    def func(y, t):
        return jax.pure_callback(scaled, jax.typeof(y), y, vmap_method="sequential")

    for rate in 2.0, 3.0:
        assert step(func) == rate


def test_the_cache_keeps_no_parameters_alive():
    w = jnp.full(3, 2.0)
    assert step(lambda y, t, w=w: y * jnp.prod(w)) == 8
    reference = weakref.ref(w)
    del w
    gc.collect()
    assert reference() is None


def test_the_cache_is_bounded():
    for c in range(40):
        assert odeint(lambda y, t, c=c: y**c, 1.0, [0]) == 1
    assert cache._slot.cache_info().currsize < 40


@pytest.mark.parametrize("number", [float, np.float32, np.float64, np.array])
def test_a_float_that_changes_compiles_once_and_can_be_branched_on(number, compiles):
    def func(y, t, k):
        return -k * y if k > 0 else y

    for k in 0.5, 1.5, 2.5:
        compiles.clear()
        assert_allclose(odeint(func, 1.0, [0, 1], number(k))[1], np.exp(-k), rtol=1e-4)
    assert not compiles
    assert_allclose(odeint(func, 1.0, [0, 1], number(-1))[1], np.e, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: lambda y, t: y * k.astype("f4", copy=False),
        lambda k: lambda y, t: jax.lax.cond(y > 0, lambda: y * jnp.asarray(k, "f4"), lambda: y),
        lambda k: jax.jit(lambda y, t: y * jnp.asarray(k, "f4").sum()),
        lambda k: (
            lambda y, t: jax.lax.custom_linear_solve(
                lambda x: x / jnp.asarray(k, "f4"),
                y,
                lambda _, b: b * jnp.asarray(k, "f4"),
                symmetric=True,
            )
        ),
    ],
    ids=["plain", "cond", "jit", "linear_solve"],
)
@pytest.mark.parametrize("three", [np.array(3, "f4"), np.array(3, "i4")], ids=["float", "integer"])
def test_an_array_changed_after_its_call_does_not_reach_another_call(make, three):
    def mapped(k, lanes):
        return jax.vmap(lambda y0: step(make(k), y0))(jnp.ones(lanes))

    k = three.copy()
    assert mapped(k, 1) == 3
    k += 1
    assert mapped(three.copy(), 2).tolist() == [3, 3]
    assert jax.grad(lambda y0: step(make(three.copy()), y0))(1.0) == 3


@pytest.mark.parametrize("kind", ["vjp", "jvp", "jvp_of_relu"])
def test_a_rule_that_reads_a_changed_object_does_not_reach_another_call(kind):
    def field(slope):
        if kind == "vjp":
            fn = jax.custom_vjp(lambda x: x)
            fn.defvjp(lambda x: (x, None), lambda _, bar: (slope[0] * bar,))
        else:
            fn = jax.custom_jvp(jax.nn.relu if kind == "jvp_of_relu" else lambda x: x)
            fn.defjvps(lambda dot, *_: slope[0] * dot)
        return lambda y, t: fn(y)

    slope = [3.0]
    jax.vmap(lambda y0: step(field(slope), y0))(jnp.ones(1))
    slope[0] = 4.0
    assert jax.grad(lambda y0: step(field([3.0]), y0))(1.0) == 3
