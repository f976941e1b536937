"""Small loops are compiled as single kernels, and all others as usual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hk_ode._jax import single_kernel
from hk_ode._jax.graph import Graph

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.__version_info__ >= single_kernel._FIRST_UNTESTED_VERSION,
    reason="needs a CPU and a tested version of JAX",
)


def check(body, x):
    """Compares a loop with its plain form, and returns whether it was marked as a single kernel."""

    def loop(x, constant, unused):
        def step(carry):
            i, x, unused = carry
            return i + 1, (body(x) * constant).astype(x.dtype), unused

        return lax.while_loop(lambda carry: carry[0] < 3, step, (0, x, unused))[1]

    half = jnp.asarray(0.5, x.dtype)
    graph, consts = Graph.trace(loop, x, half, x)
    call = jax.jit(lambda x: single_kernel.call_with_single_kernels(graph, *consts, x, half, x)[0])
    np.testing.assert_allclose(call(x), loop(x, half, x), rtol=1e-5)
    return "xla_cpu_small_call" in call.lower(x).as_text()


def test_functions_reductions_and_indexing_of_the_largest_size_make_one_kernel(standard_promotion):
    functions = (
        *(lax.abs, lax.acos, lax.asin, lax.atan, lax.ceil, lax.cos, lax.cosh, lax.erf, lax.erfc),
        *(lax.exp, lax.exp2, lax.expm1, lax.floor, lax.log, lax.log1p, lax.logistic, lax.round),
        *(lax.rsqrt, lax.sign, lax.sin, lax.sinh, lax.sqrt, lax.square, lax.tan, lax.tanh),
        *(jnp.flip, jnp.transpose, jnp.max, jnp.min, jnp.prod, jnp.mean, jnp.argmax, jnp.argmin),
        lambda x: jnp.arctan2(x, 2) + x**x + x % 0.3 + jnp.nextafter(x, 1) + jnp.exp(1j * x).real,
        lambda x: x[jnp.argmax(x, 0)] + x.sum(0) + x.sum(1),
        lambda x: x[:1] @ x + x[1:2] @ x + x[:, :1] @ x[:1],  # XLA must not merge these products.
    )
    x = jnp.linspace(0.1, 0.9, 1024).reshape(32, 32)
    assert check(lambda x: sum(f(x) for f in functions) / 2000, x)


@pytest.mark.parametrize(
    "body, size",
    [
        (lambda x: x @ x / 8, 8),
        (lambda x: x.at[jnp.argmax(x[0])].add(1), 8),
        (jnp.sort, 8),
        (jnp.linalg.inv, 8),
        (lambda x: x - x.sum(0) / 99, 64),
    ],
)
def test_loops_that_need_a_library_call_are_left_alone(body, size, standard_promotion):
    assert not check(body, jnp.eye(size) + 0.1)


def test_a_small_loop_inside_another_is_a_kernel_of_its_own(standard_promotion):
    def body(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.cos(x), x @ x)

    assert check(body, jnp.eye(8))
