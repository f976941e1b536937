"""Products that are spread over the cores of a CPU keep their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm, expm_frechet

import hk_ode
from hk_ode._jax import products, single_kernel
from hk_ode._jax.graph import Graph


@pytest.mark.parametrize(
    "formula, shapes, dtype, is_spread",
    [
        ("ij,jk->ik", [(256, 96), (96, 128)], "float32", True),
        ("aij,jk->aik", [(4, 64, 96), (96, 128)], "float32", True),
        ("ij,jak->iak", [(256, 96), (96, 2, 64)], "float32", True),
        ("ij,kj->ik", [(256, 128), (128, 128)], "float32", False),
        ("aij,ajk->aik", [(2, 128, 128), (2, 128, 128)], "float32", False),
        ("ij,jk->ik", [(64, 64), (64, 64)], "float32", False),
        ("ij,jk->ik", [(256, 96), (96, 128)], "complex64", False),
    ],
)
def test_only_plain_products_of_medium_size_are_rewritten(formula, shapes, dtype, is_spread):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    graph, _ = Graph.trace(lambda a, b: jnp.einsum(formula, a, b, precision="highest"), a, b)
    call = jax.jit(graph.rewritten(products.on_all_cores).__call__)
    assert ("convolution" in call.lower(a, b).as_text()) == is_spread
    np.testing.assert_allclose(call(a, b)[0], np.einsum(formula, a, b), atol=1e-4)


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.__version_info__ >= single_kernel._FIRST_UNTESTED_VERSION,
    reason="needs a CPU and a tested version of JAX",
)
def test_a_solve_with_such_products_has_the_gradient_of_the_matrix_exponential():
    rng = np.random.default_rng(0)
    w, y0 = rng.normal(size=(128, 128)) / 16, rng.normal(size=(128, 128))

    def total(w):
        options = {"solver": hk_ode.Tsit5(), "rtol": 1e-5, "atol": 1e-5}
        return hk_ode.odeint(lambda y, t: y @ w, y0, [0, 1], **options)[1].sum()

    lowered = jax.jit(jax.value_and_grad(total)).lower(w.astype(np.float32))
    value, gradient = lowered.compile()(w.astype(np.float32))
    assert "convolution" in lowered.as_text()
    assert value == pytest.approx((y0 @ expm(w)).sum(), abs=2e-3)
    exact = expm_frechet(w.T, y0.T @ np.ones((128, 128)), compute_expm=False)
    np.testing.assert_allclose(gradient, exact, atol=1e-3)
