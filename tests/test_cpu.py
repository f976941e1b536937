"""Choices made for a CPU change no result, and other back ends do not get them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import hk_ode
from hk_ode.solvers import cpu

TIMES = np.linspace(0, 1, 129)
MARK = "xla_cpu_small_call"


def lowered_for(platform, fn, *args):
    return jax.export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("shape", [(2,), (18,), (19,), (2, 8)])
def test_a_solve_of_one_small_vector_is_one_kernel(shape):
    rng = np.random.default_rng(0)
    w, y0 = rng.normal(size=(shape[-1],) * 2) / shape[-1], rng.normal(size=shape)

    def path(w, y0):
        return hk_ode.odeint(lambda y, t: y @ w, y0, TIMES)

    exact = np.stack([y0 @ expm(w * t) for t in TIMES])
    np.testing.assert_allclose(jax.jit(path)(w, y0), exact, atol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.vmap(path, (None, 0)))(w, y0[None])[0], exact, atol=1e-4)
    assert (MARK in lowered_for("cpu", path, w, y0)) == (shape in [(2,), (18,)])
    assert MARK not in lowered_for("cuda", path, w, y0)


def test_every_operation_allowed_in_one_kernel_compiles_there():
    def field(y, t):
        a, b = y
        u = jnp.stack([abs(a), jnp.cos(b)]) / (2 + jnp.sin(t)) + jnp.concatenate(jnp.split(y, 2))
        u = jnp.log(1 + u**2) + jnp.log1p(jnp.exp(-jnp.square(u))) - jnp.expm1(jnp.tanh(u))
        u = jax.nn.softplus(u) ** 1.5 + jnp.sqrt(jax.nn.sigmoid(u)) * jax.lax.rsqrt(1 + u * u)
        return jnp.where(u > -9, (u[:, None] * y).T.sum(0), u[0]) * 0.1

    def path(y0):
        return hk_ode.odeint(field, y0, TIMES)

    y0 = jnp.array([1.0, 0.5])
    assert MARK in lowered_for("cpu", path, y0)
    tuned = hk_ode.odeint(field, y0, TIMES, solver=hk_ode.Dopri5())
    np.testing.assert_allclose(jax.jit(path)(y0), tuned, atol=1e-4)


def test_other_operations_are_left_to_xla():
    def path(y0):
        return hk_ode.odeint(lambda y, t: jnp.sort(y), y0, TIMES)

    assert MARK not in lowered_for("cpu", path, jnp.ones(2))


@pytest.mark.parametrize("widths", [(2, 5), (5, 2)])
def test_rewritten_matmuls_are_equal(widths):
    a, b = (jax.random.normal(jax.random.key(n), (7, n)) for n in widths)

    def product():
        return {"ab": jax.lax.dot_general(a, b, (((0,), (0,)), ((), ())))}

    assert "optimization_barrier" in str(jax.make_jaxpr(lambda: cpu.with_plain_matmuls(product))())
    np.testing.assert_allclose(cpu.with_plain_matmuls(product)["ab"], a.T @ b, atol=1e-5)


def test_only_a_cpu_takes_large_lanes_in_turn():
    def loss(w, ys):
        def end(y):
            return hk_ode.odeint(lambda y, t: y @ w, y, [0, 1], solver=hk_ode.Dopri5())[1]

        return jax.vmap(end)(ys).sum()

    args = jnp.ones((64, 64)), jnp.ones((3, 256, 64))
    for platform, whole_batch in ("cpu", False), ("cuda", True):
        lines = lowered_for(platform, jax.grad(loss), *args).splitlines()
        products = [line for line in lines if "dot_general" in line]
        assert any("3x256x64" in line for line in products) == whole_batch
