"""Fields run at full precision unless told otherwise, and default tolerances follow the field."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import Adams, Auto, Dopri5, JaxDopri5, solve
from hk_ode._jax.graph import Graph
from hk_ode._tracing.inspection import mantissa_bits

RNG = np.random.default_rng(0)
W, V, Y0 = (RNG.normal(size=s).astype(np.float32) for s in ((8, 64), (64, 8), (16, 8)))


@pytest.mark.unoptimized
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=repr)
def test_every_product_of_a_gradient_has_full_precision(solver, platform):
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda a, b: (a @ b, (a, b)), lambda ab, bar: (bar @ ab[1].T, ab[0].T @ bar))

    def loss(w):
        return solve(lambda y, t: product(jnp.tanh(y @ w), V), Y0, [0, 1], solver=solver).ys.sum()

    text = jax.jit(jax.grad(loss)).trace(W).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    "solver, dtype", [(Auto(), jnp.bfloat16), (Dopri5(), jnp.bfloat16), (Adams(), jnp.float16)]
)
def test_a_low_precision_field_at_an_equilibrium_has_the_right_gradient(solver, dtype):
    """Rounding makes the slope exactly 0 near the equilibrium, so unstable steps show no error."""

    def end(p, y0, rate):
        func = lambda y, t: -rate.astype(dtype) * (y.astype(dtype) - p.astype(dtype) ** 2)  # noqa: E731
        return solve(func, y0, [0, 1], solver=solver).ys[-1]

    gradient = jax.jit(jax.grad(end))
    for p, y0 in (0.5, 0.25), (0.5, 1.0), (0.7, 2.0):
        for rate in 30.0, 300.0:
            assert_allclose(gradient(*np.float32([p, y0, rate])), 2 * p, rtol=3e-2)


@pytest.mark.unoptimized
def test_a_precision_that_the_user_chose_stays():
    def lowered(**options):
        def end(w):
            func = lambda y, t: jnp.matmul(y, w, **options)  # noqa: E731
            return solve(func, Y0, [0, 1], solver=Dopri5()).ys

        return jax.jit(end).lower(W[:, :8]).as_text()

    assert "HIGHEST" in lowered() and "HIGHEST" not in lowered(precision="default")
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in lowered()


@pytest.mark.parametrize(
    "backend, precision, bits",
    [
        ("cpu", "default", 52),
        ("gpu", "default", 10),
        ("gpu", "highest", 52),
        ("tpu", "default", 7),
        ("tpu", "high", 15),
        ("gpu", "BF16_BF16_F32", 7),
    ],
)
def test_how_each_platform_rounds_a_product(backend, precision, bits, monkeypatch):
    graph, _ = Graph.trace(jax.jit(lambda y: jnp.matmul(y, W, precision=precision)), Y0)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert mantissa_bits(graph, graph.inputs[-1:]) == bits


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.sigmoid, jax.nn.softplus, jnp.log])
def test_a_tpu_s_coarse_functions_loosen_the_default_tolerance(activation, monkeypatch):
    defaults = []
    for backend in "gpu", "tpu":
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        solve(lambda y, t: activation(y), 1.0, [0], rtol=lambda x: defaults.append(x) or x)
    assert defaults == [1e-6, 1e-4]


def rounding_field(bits):
    def product(a, b):
        return lax.reduce_precision(a, 8, bits) @ lax.reduce_precision(b, 8, bits)

    return lambda y, t: product(jnp.tanh(product(y, W / 3)), V / 4)


@pytest.mark.parametrize("bits", [10, 7], ids=["tf32", "bfloat16"])
def test_a_coarse_field_takes_no_more_evaluations_than_a_precise_one(bits):
    @hk.transform
    def flow(bits):
        cnf = hk_ode.CNF(hk_ode.ODEfunc(rounding_field(bits)))
        return cnf.solve(Y0, jnp.zeros(16)).solution.num_evals

    coarse, fine = (solve(rounding_field(n), Y0, [0, 1], solver=Dopri5()) for n in (bits, 23))
    assert coarse.num_evals <= fine.num_evals
    assert_allclose(coarse.ys, fine.ys, atol=30 * 2.0**-bits)
    coarse, fine = (flow.apply({}, jax.random.key(0), n) for n in (bits, 23))
    assert coarse <= fine


def test_a_given_tolerance_stays_and_rounded_constants_loosen_nothing():
    defaults = []

    def tolerance(default):
        defaults.append(default)
        return default

    def rounded_weights(y, t):
        return y @ jnp.asarray(W[:, :8], jnp.bfloat16).astype(y.dtype)

    solve(rounded_weights, Y0, [0], rtol=tolerance)
    solve(rounding_field(7), Y0, [0], rtol=tolerance)
    assert defaults == [1e-6, 1e-3]
    loose, tight = (
        solve(rounding_field(7), Y0, [0, 1], rtol=x, atol=x, solver=Dopri5()) for x in (None, 1e-5)
    )
    assert tight.num_evals > 2 * loose.num_evals


@pytest.mark.parametrize(
    ("bits", "given", "used"), [(23, {}, 1e-5), (7, {}, 1e-3), (7, {"rtol": 1e-5}, 1e-5)]
)
def test_only_the_default_tolerance_of_a_flow_follows_its_field(bits, given, used):
    @hk.transform
    def end(**options):
        return hk_ode.CNF(hk_ode.ODEfunc(rounding_field(bits)), **options)(Y0)

    expected = end.apply({}, None, rtol=used, atol=1e-5 if bits == 23 else 1e-3)
    assert_allclose(end.apply({}, None, **given), expected, rtol=0)


@pytest.mark.unoptimized
def test_float64_can_be_turned_on_for_one_solve_inside_jit():
    def error(y0):
        with jax.enable_x64():
            ys = solve(lambda y, t: -y, y0.astype(float), [0, 1], solver=hk_ode.RK4(100)).ys
            return (ys[1] - float(np.exp(-1))).astype(jnp.float32)

    assert abs(jax.jit(error)(jnp.ones(()))) < 1e-10
