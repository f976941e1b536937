"""Choices made for a CPU change no result, and other back ends do not get them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import hk_ode
from hk_ode._jax import cpu


def lowered_for(platform, fn, *args):
    return jax.export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("size", [2, 19])
def test_many_outputs_are_right_in_short_blocks_and_in_long(size):
    rng = np.random.default_rng(0)
    w, y0 = rng.normal(size=(size, size)) / size, rng.normal(size=size)
    times = np.linspace(0, 1, 150)
    exact = np.stack([y0 @ expm(w * t) for t in times])
    np.testing.assert_allclose(hk_ode.odeint(lambda y, t: y @ w, y0, times), exact, atol=1e-4)


@pytest.mark.parametrize("widths", [(2, 5), (5, 2)])
def test_rewritten_matmuls_are_equal(widths):
    a, b = (jax.random.normal(jax.random.key(n), (7, n)) for n in widths)

    def product():
        return {"ab": jax.lax.dot_general(a, b, (((0,), (0,)), ((), ())), "highest")}

    with cpu.target(is_cpu=True):
        rewritten = jax.jit(lambda: cpu.with_plain_matmuls(product)).trace()
    assert "optimization_barrier" in str(rewritten.jaxpr)
    exact = np.asarray(a).T @ np.asarray(b)
    np.testing.assert_allclose(rewritten.lower().compile()()["ab"], exact, atol=1e-5)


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


def test_an_exported_solve_has_no_attribute_that_is_private_to_xla():
    def end(y):
        return hk_ode.odeint(lambda y, t: -y, y, [0, 1], solver=hk_ode.Dopri5())[1]

    assert "xla_cpu_small_call" not in lowered_for("cpu", end, jnp.ones(2))
