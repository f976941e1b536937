"""On four devices, a solve gives what it gives on one."""

import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from hk_ode import RK4, Dopri5, JaxDopri5, odeint

pytestmark = pytest.mark.four_devices

PARAMS = {"linear": {"w": np.array([[0.3]], np.float32)}, "~": {"end": np.float32(0.8)}}
X = np.array([[0.1], [-0.2], [0.5], [1.0], [-2.0], [-4.0], [-8.0], [-16.0]], np.float32)


def mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((4,), ("data",), (axis_type,))


def model(solver, lanes):
    """y' = w y^2 up to a trained end time. The devices need different numbers of steps."""

    def one(x):
        def func(y, t):
            return jax.nn.relu(y * y) * hk.Linear(1, with_bias=False)(jnp.ones(1))[0]

        return odeint(func, x, [0, hk.get_parameter("end", ())], solver=solver)[1]

    return hk.without_apply_rng(hk.transform(jax.vmap(one) if lanes else one)).apply


def closed_form(params, x):
    return x / (1 - params["linear"]["w"][0, 0] * params["~"]["end"] * x)


def with_gradients(apply):
    def loss(params, x):
        y = apply(params, x)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, (0, 1), has_aux=True)


def assert_right(results):
    expected = jax.jit(with_gradients(closed_form))(PARAMS, X)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-4), results, expected)


def loops_communicate(hlo):
    """Whether a collective can be reached from the body or the condition of a while loop."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%([\w.-]+) [^\n]*\{$(.*?)^\}", hlo))
    waiting, seen = set(re.findall(r"(?:body|condition)=%([\w.-]+)", hlo)), set()
    assert waiting
    while waiting:
        seen.add(name := waiting.pop())
        waiting |= set(re.findall(r"%([\w.-]+)", bodies[name])) & bodies.keys() - seen
    return any(re.search(r" (all-|collective-|reduce-scatter)", bodies[name]) for name in seen)


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "solver, lanes", [(JaxDopri5(), False), (Dopri5(), False), (RK4(40), True)], ids=repr
)
def test_shard_map_gives_the_values_and_gradients_of_one_device(solver, lanes):
    apply = jax.shard_map(
        model(solver, lanes),
        mesh=mesh(AxisType.Auto),
        in_specs=(P(), P("data")),
        out_specs=P("data"),
    )
    step = jax.jit(with_gradients(apply)).lower(PARAMS, X).compile()
    assert not loops_communicate(step.as_text())
    assert_right(step(PARAMS, X))


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
def test_a_gradient_taken_inside_shard_map(solver):
    specs = dict(in_specs=(P(), P("data")), out_specs=((P(), P("data")), P("data")))
    x = jax.device_put(X, NamedSharding(mesh(), P("data")))
    step = jax.shard_map(with_gradients(model(solver, True)), mesh=mesh(), **specs)
    step = jax.jit(step).lower(PARAMS, x).compile()
    assert not loops_communicate(step.as_text())
    assert_right(step(PARAMS, x))


@pytest.mark.parametrize("solver", [JaxDopri5(), RK4(20)], ids=repr)
def test_shard_map_with_a_replicated_start_and_captured_values(solver):
    def loss(a, b):
        def end(a, b):
            return odeint(
                lambda y, t: -jax.jit(jnp.multiply)(a, b) * y, jnp.ones(1), [0, 1], solver=solver
            )[1]

        specs = dict(in_specs=(P(), P("data")), out_specs=P("data"))
        return jax.shard_map(end, mesh=mesh(AxisType.Auto), **specs)(a, b).sum()

    b = np.array([0.1, 0.5, 1, 3], np.float32)
    step = jax.jit(jax.grad(loss, (0, 1))).lower(1.0, b).compile()
    assert not loops_communicate(step.as_text())
    a_bar, b_bar = step(1.0, b)
    assert_allclose([a_bar, *b_bar], [-b @ np.exp(-b), *-np.exp(-b)], rtol=1e-3)


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
@pytest.mark.parametrize(
    "axis_type, lanes",
    [(AxisType.Auto, True), (AxisType.Explicit, False), (AxisType.Explicit, True)],
    ids=str,
)
def test_sharded_inputs_under_jit(solver, lanes, axis_type):
    with jax.set_mesh(mesh(axis_type)):
        x = jax.device_put(X, P("data"))
        results = jax.jit(with_gradients(model(solver, lanes)))(PARAMS, x)
        if axis_type == AxisType.Explicit:
            assert results[1].sharding.is_equivalent_to(x.sharding, 2)
    assert_right(results)


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver, lanes", [(JaxDopri5(), True), (RK4(40), False)], ids=repr)
def test_explicitly_sharded_inputs_with_no_mesh_set(solver, lanes):
    x = jax.device_put(X, NamedSharding(mesh(), P("data")))
    assert_right(jax.jit(with_gradients(model(solver, lanes)))(PARAMS, x))


@pytest.mark.parametrize("spec", [P(None, "data"), P()], ids=["sharded", "replicated"])
def test_gradient_control_keeps_the_sharding_of_a_large_product(spec):

    def total(w, x):
        field = lambda y, t: jnp.matmul(y, w, out_sharding=P("data"))  # noqa: E731
        return odeint(field, x, [0, 1], solver=Dopri5(), rtol=0.1, atol=0.1)[1].mean(0).sum()

    with jax.set_mesh(mesh()):
        w = jax.device_put(-np.eye(64, dtype="f") / 2, spec)
        x = jax.device_put(np.ones((4096, 64), "f"), P("data"))
        assert_allclose(jax.jit(jax.grad(total))(w, x), np.exp(-0.5), rtol=1e-3)
