"""Side effects in a field work or are refused: prints, mutable arrays and collectives."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from hk_ode import CNF, RK4, Dopri5, JaxDopri5, ODEfunc, ODEnet, odeint

pytestmark = pytest.mark.unoptimized
each_solver = pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=["jax", "native"])


def end(func, y0, solver):
    return odeint(func, y0, [0, 1], solver=solver)[1]


def test_an_ordered_print_in_forward_mode(capsys):
    def func(y, t):
        jax.debug.print("{}", t, ordered=True)
        return -y

    _, tangent = jax.jvp(lambda y: end(func, y, RK4(4)), (1.0,), (1.0,))
    jax.effects_barrier()
    assert_allclose(tangent, np.exp(-1), rtol=1e-4)
    assert {0, 1} <= set(map(float, capsys.readouterr().out.split()))


@each_solver
def test_a_captured_ref_is_read_anew_by_each_solve(solver):
    rates = jax.new_ref(jnp.ones(1))

    @jax.jit
    def func(y, t):
        own = jax.new_ref(y)
        own[...] *= -rates[0]
        return own[...]

    for rate in 1.0, 2.0:
        rates[0] = rate
        assert_allclose(end(func, 1.0, solver), np.exp(-rate), rtol=1e-5)


def test_a_write_to_a_captured_ref_is_refused():
    calls = jax.new_ref(0.0)

    def func(y, t):
        calls[...] += 1
        return -y

    for field in func, jax.jit(func):
        with pytest.raises(ValueError, match=r"writes to a jax.new_ref.*part of the state"):
            end(field, 1.0, None)
    assert calls[...] == 0


@each_solver
def test_a_collective_of_constants_over_a_vmap(solver):
    def lane(a):
        def func(y, t):
            return lax.axis_index("lanes").astype(y.dtype) - lax.pmean(a, "lanes") * y

        return end(func, 0.0, solver)

    ends = jax.vmap(lane, axis_name="lanes")(jnp.array([1.0, 3.0]))
    assert_allclose(ends, [0, -np.expm1(-2) / 2], rtol=1e-5)


def towards_mean(y, t):
    return lax.pmean(y, "lanes") - y


@each_solver
def test_a_collective_of_states_over_a_vmap_is_refused(solver):
    with pytest.raises(ValueError, match=r"pmean.*'lanes'.*as one state"):
        jax.vmap(lambda y: end(towards_mean, y, solver), axis_name="lanes")(jnp.ones(2))


@pytest.mark.four_devices
def test_a_collective_of_states_over_devices_needs_fixed_steps():
    mesh, y0 = jax.sharding.Mesh(jax.devices()[:4], "lanes"), jnp.array([-3.0, -1, 1, 3])
    specs = {"mesh": mesh, "in_specs": jax.P("lanes"), "out_specs": jax.P("lanes")}

    def sharded(solver):
        return jax.jit(jax.shard_map(lambda y: end(towards_mean, y, solver), **specs))

    for solver in JaxDopri5(), Dopri5():
        with pytest.raises(ValueError, match=r"pmean.*'lanes'.*RK4"):
            jax.eval_shape(sharded(solver), y0)
    assert_allclose(sharded(RK4(8))(y0), y0 / np.e, rtol=1e-5)


@pytest.mark.parametrize(
    "check",
    [lambda: hk.config.context(check_jax_usage=True), lambda: jax.debug_key_reuse(True)],
    ids=["jax_usage", "key_reuse"],
)
def test_a_flow_passes_the_checks_of_haiku_and_jax(check):
    def field(y, t):
        return jax.random.uniform(hk.next_rng_key()) * ODEnet([])(y, t)

    x = jnp.ones((3, 2))
    model = hk.transform(lambda: CNF(ODEfunc(field), solver=RK4(1)).log_prob(x))

    def run():
        return model.apply(model.init(jax.random.key(0)), jax.random.key(1))

    with check():
        checked = run()
    assert_allclose(checked, run(), rtol=1e-6)


def test_those_checks_still_find_mistakes_in_a_field():
    def draws_twice(y, t):
        key = hk.next_rng_key()
        return jax.random.normal(key, y.shape) * jax.random.uniform(key, y.shape)

    def apply(field):
        flow = hk.transform(lambda: CNF(ODEfunc(field)).log_prob(jnp.ones(2)))
        flow.apply({}, jax.random.key(0))

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        apply(draws_twice)
    with hk.config.context(check_jax_usage=True), pytest.raises(ValueError, match=r"hk.vmap"):
        apply(jax.jit(draws_twice))
