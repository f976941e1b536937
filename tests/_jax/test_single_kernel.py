"""Small solves and loops are compiled as single kernels, and all others as usual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hk_ode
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
        (lambda x: x @ x / 32, 32),
        (lambda x: (x.reshape(4, 4, 4) @ x.reshape(4, 4, 4)).reshape(8, 8), 8),
        (lambda x: x.at[jnp.argmax(x[0])].add(1), 8),
        (jnp.sort, 8),
        (jnp.linalg.inv, 8),
        (lambda x: x - x.sum(0) / 99, 64),
    ],
)
def test_loops_that_need_a_library_call_are_left_alone(body, size, standard_promotion):
    assert not check(body, jnp.eye(size) + 0.1)


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x @ x,
        lambda x: jnp.einsum("ki,kj->ij", x[:3], x[5:]),
        lambda x: jnp.einsum("ik,jk->ij", x[:, :2], x[:, 6:]),
        lambda x: jnp.einsum("aib,bja->ij", x.reshape(2, 8, 4), x.reshape(4, 8, 2)),
        lambda x: jnp.einsum("kab,kc->abc", x.reshape(8, 2, 4), x).reshape(8, 8),
        lambda x: lax.dot_general(x[:, None], x[None], (((0,), (2,)), ((1,), (0,))))[0],
        lambda x: lax.cond(x[0, 0] > 0, lambda: jax.jit(jnp.dot)(x, x), lambda: x.T @ x),
        lambda x: lax.fori_loop(0, 2, lambda _, y: y @ x / 4, x),
        lambda x: ((x + 1j) @ x).imag,
    ],
)
def test_a_small_product_of_matrices_is_part_of_the_kernel(product, standard_promotion):
    assert check(product, jnp.linspace(0.1, 0.9, 64).reshape(8, 8) ** 2)


def test_a_small_loop_inside_another_is_a_kernel_of_its_own(standard_promotion):
    def body(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.cos(x), jnp.sort(x))

    assert check(body, jnp.eye(8))


@pytest.mark.parametrize("between, kernels", [(jnp.exp, 1), (jnp.sort, 2)])
def test_a_graph_is_one_kernel_if_all_of_it_is_small(between, kernels):
    def two_loops(x):
        x = lax.fori_loop(0, 5, lambda _, x: jnp.cos(x), x)
        return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), between(x))

    graph, _ = Graph.trace(two_loops, x := jnp.arange(3.0))
    call = jax.jit(lambda x: single_kernel.call_with_single_kernels(graph, x)[0])
    np.testing.assert_allclose(call(x), two_loops(x), rtol=1e-6)
    assert call.lower(x).as_text().count("xla_cpu_small_call") == kernels


@pytest.mark.parametrize("solver", [hk_ode.Tsit5(), hk_ode.Auto()])
def test_each_pass_of_a_small_gradient_is_one_kernel(solver):
    def end(rate):
        return hk_ode.solve(
            lambda y, t: -rate * y, jnp.ones(2), [0, 0.5, 1], solver=solver
        ).ys.sum()

    assert jax.jit(jax.grad(end)).lower(1.0).as_text().count("xla_cpu_small_call") == 2


def test_a_product_may_be_sharded_over_a_mesh_of_one_device(standard_promotion):
    def end(w):
        solution = hk_ode.solve(
            lambda y, t: (w @ y).sum(0) * y, jnp.eye(4), [0, 1], solver=hk_ode.Dopri5()
        )
        return solution.ys[-1].sum()

    with jax.set_mesh(jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1])):
        value, slope = jax.jit(jax.value_and_grad(end))(jax.device_put(-jnp.eye(4), jax.P("rows")))
    assert value == pytest.approx(2, rel=1e-5)
    np.testing.assert_allclose(slope, np.full((4, 4), 1 / 4), rtol=1e-4)


def squared_decay(y0, **options):
    """Solves y' = -y y, which takes the identity to a half of it."""

    def field(y, t):
        return -jnp.matmul(y, y, **options).astype(y.dtype)

    return hk_ode.solve(field, y0, [0, 1], solver=hk_ode.RK4(20)).ys[-1, 0, 0]


def test_a_product_keeps_a_float64_that_was_turned_on_inside_jit():
    @jax.jit
    def error(y0):
        with jax.enable_x64():
            return (squared_decay(y0.astype(float)) - 0.5).astype(jnp.float32)

    assert abs(error(jnp.eye(3))) < 2.5e-8  # float32 has no such number beside 0.5.
    assert error(jnp.eye(3)) != 0


def test_a_product_keeps_its_own_precision():
    with jax.default_matmul_precision("F16_F16_F16"):
        assert squared_decay(jnp.eye(3), precision="highest") == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "bool"])
@pytest.mark.parametrize("result", [None, "float32"])
def test_a_product_may_have_any_dtype(dtype, result, standard_promotion):
    def body(x):
        flags = (x > 0.2).astype(dtype)
        return jnp.matmul(flags, flags, preferred_element_type=result).astype(x.dtype)

    assert check(body, jnp.tri(8))


def test_a_solve_can_be_lowered_while_jit_is_disabled():
    solve = jax.jit(squared_decay)
    with jax.disable_jit():
        lowered = solve.lower(jnp.eye(3))
    (marked,) = [line for line in lowered.as_text().splitlines() if "xla_cpu_small_call" in line]
    assert " call @" in marked
    assert lowered.compile()(jnp.eye(3)) == pytest.approx(0.5, abs=1e-6)
