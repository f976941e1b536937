"""A row that is not finite, or cannot be solved, affects no other row's value or gradient."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import hk_ode
from hk_ode import CNF, Euler, Flow, ODEfunc, ResidualField, SequentialFlow, Status

from .tools import KEY, normal, random_params, run


def exact_log_prob(a, x):
    """The log-density under `y' = a y^2`, which blows up for `x >= 1 / a`."""
    return jax.scipy.stats.norm.logpdf(x / (1 - a * x)) - 2 * jnp.log(1 - a * x)


def test_rows_that_blow_up_leave_the_others_their_density_and_gradient():
    @hk.transform
    def model(a, x):
        logp = CNF(ODEfunc(lambda y, t: a * y**2), rtol=1e-6).log_prob(x[:, None])
        return jnp.where(jnp.isfinite(logp), logp, 0).sum(), logp

    both = jax.jit(jax.grad(lambda a, x: model.apply({}, None, a, x), (0, 1), has_aux=True))
    good = np.linspace(-2, 0.6, 60)
    for bad in [1.5], [np.nan, np.inf], np.linspace(1.1, 9, 40):
        x = np.random.default_rng(0).permutation(np.r_[good, bad, np.zeros(40 - len(bad))])
        x = x.astype(np.float32)
        (a_bar, x_bar), logp = both(1.0, x)
        fine = x < 1
        assert_allclose(logp[fine], exact_log_prob(1.0, x[fine]), rtol=1e-4)
        assert_array_equal(logp[~fine], np.where(np.isinf(x), -np.inf, np.nan)[~fine])
        exact = jax.grad(lambda *args: exact_log_prob(*args).sum(), (0, 1))(1.0, x[fine])
        assert_allclose(a_bar, exact[0], rtol=1e-3)
        assert_allclose(x_bar[fine], exact[1], rtol=1e-3, atol=1e-4)
        assert not x_bar[~fine].any()


def test_each_lane_loses_only_its_stiff_rows_and_reports_the_cause():
    def model(rates):
        cnf = CNF(ODEfunc(lambda y, t, rate: -rate * y), mxstep=30)
        return jax.vmap(lambda rate: cnf.solve(jnp.ones((3, 1)), context=rate[:, None]))(rates)

    rates = np.array([[1, 2, 3], [1e5, 2, np.nan], [1e5, 1e5, 1e5]])
    result = run(model, rates)
    assert_allclose(result.x[..., 0], np.where(rates < 9, np.exp(-rates), np.nan), rtol=1e-3)
    assert list(result.solution.status) == [Status.OK, Status.NON_FINITE, Status.STEP_LIMIT]


@pytest.mark.unoptimized
def test_an_eager_call_raises_only_if_no_row_is_left():
    def apply(x, **options):
        def model():
            return CNF(ODEfunc(lambda y, t: jnp.sqrt(y)), solver=Euler(1), **options)(x)

        return hk.transform(model).apply({}, None)

    assert_array_equal(apply(np.array([[4.0], [-1.0]])), [[6], [np.nan]])
    with pytest.raises(hk_ode.SolveError):
        apply(np.array([[-4.0], [-1.0]]))
    with pytest.raises(hk_ode.SolveError):
        apply(np.array([[4.0], [-1.0]]), isolate_rows=False)


class Scale(Flow):
    def transform(self, x, *, context, reverse, is_training):
        scale = hk.get_parameter("scale", (), init=jnp.ones)
        return scale * x, x.shape[-1] * jnp.log(jnp.abs(scale))


@pytest.mark.unoptimized
@pytest.mark.parametrize("use", ["log_prob", "matching_loss"])
def test_bad_cells_change_no_gradient_of_a_chain(use):
    def loss(x, context):
        func = ODEfunc(lambda y, t, c: jnp.tanh(hk.Linear(2)(y * c)))
        flow = SequentialFlow([Scale(), CNF(func, solver=Euler(1)), Scale()])
        options = {} if use == "log_prob" else {"noise": jnp.ones_like(x), "times": [0.5]}
        rows = getattr(flow, use)(x, context=context, **options)
        return rows[:2].sum(), rows

    x, context = normal(5, 2), normal(5, 2, seed=1)
    params = random_params(loss, x, context)
    gradient = jax.jit(jax.grad(hk.transform(loss).apply, has_aux=True))
    clean, clean_rows = gradient(params, KEY, x, context)
    x[2, 0], x[3, 1], context[4, 0] = np.nan, -np.inf, np.nan
    spoiled, rows = gradient(params, KEY, x, context)
    assert_allclose(rows[:2], clean_rows[:2], rtol=1e-6)
    assert not np.isfinite(rows[2:]).any()
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, equal_nan=False), spoiled, clean)


@pytest.mark.unoptimized
@pytest.mark.four_devices
def test_devices_lose_different_rows_and_have_a_second_derivative():
    @hk.transform
    def moved(a, x):
        return CNF(ODEfunc(lambda y, t: a**2 * jnp.sqrt(y)), solver=Euler(1))(x)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    sharded = jax.shard_map(lambda a, x: moved.apply({}, None, a, x), mesh=mesh, **specs)
    x = np.array([[1.0], [-1], [4], [9]])
    second = jax.jit(jax.grad(jax.grad(lambda a: jnp.nansum(sharded(a, x)))))(1.0)
    assert_allclose(second, 2 * (1 + 2 + 3))


@pytest.mark.unoptimized
@pytest.mark.four_devices
def test_rows_may_be_sharded_along_an_explicit_axis():
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(np.float32([[1], [-1], [4], [9]]), jax.P("rows"))
        z = run(lambda x: CNF(ODEfunc(lambda y, t: y**0.5), solver=Euler(1))(x), x, params={})
    assert_allclose(z[:, 0], [2, np.nan, 6, 12])


def test_a_residual_field_gives_far_rows_a_finite_density():
    def model(x):
        return CNF(ODEfunc(ResidualField(4, 1))).log_prob(x)

    x = np.array([[0, 1], [7, -7], [30, 0], [-1e6, 1e6], [1e15, 0]])
    logp = run(model, x, params=random_params(model, x, scale=0.3))
    assert np.isfinite(logp).all()
    assert_allclose(logp[3:], norm.logpdf(x[3:]).sum(1), rtol=1e-2)


@pytest.mark.unoptimized
def test_the_search_for_bad_rows_allows_a_collective_and_an_empty_batch():
    @hk.transform
    def end(x, rate):
        return CNF(ODEfunc(lambda y, t: jax.lax.pmean(rate, "lanes") * y**2)).solve(x).x

    batch = jax.vmap(lambda *args: end.apply({}, None, *args), axis_name="lanes")
    x, rates = np.float32([[[0.5], [2]], [[0.2], [-1]]]), np.float32([0.5, 1.5])
    np.testing.assert_allclose(jax.jit(batch)(x, rates), np.where(x < 1, x / (1 - x), np.nan), 1e-4)
    assert jax.eval_shape(batch, x[:0], rates[:0]).shape == (0, 2, 1)


@pytest.mark.unoptimized
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes lanes one at a time")
def test_the_search_for_bad_rows_holds_the_activations_of_one_lane():
    def end(x):
        return CNF(ODEfunc(lambda y, t: jnp.tanh(y @ jnp.ones((1, 512))) @ weights))(x)

    weights, model = jnp.eye(512)[:, :1], hk.transform(end)
    program = jax.jit(jax.vmap(lambda x: model.apply({}, None, x))).lower(jnp.ones((32, 64, 1)))
    assert program.compile().memory_analysis().temp_size_in_bytes < 32 * 64 * 512 * 4 / 2


@pytest.mark.unoptimized
@pytest.mark.parametrize("case", ["plain", "collective", "nested", "sharded"])
def test_large_lanes_lose_only_their_own_bad_rows(case):
    @hk.transform
    def end(x, rate):
        def field(y, t):
            own = jax.lax.pmean(rate, "lanes") if case == "collective" else rate
            return own * (y * jnp.ones((1, 2**13))).mean(1, keepdims=True) ** 2

        return CNF(ODEfunc(field), mxstep=200).solve(x).x

    batch = jax.vmap(lambda *args: end.apply({}, None, *args), axis_name="lanes")
    x, rates = np.float32([[[0.5], [2], [0.1]], [[3], [-1], [1.5]]]), np.ones(2, np.float32)
    if case == "nested":
        found = jax.jit(jax.vmap(batch, (0, None)))(x[None], rates)[0]
    elif case == "sharded":
        if jax.device_count() < 2:
            pytest.skip("needs two devices")
        with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
            found = jax.jit(batch)(*jax.device_put((x, rates), jax.P("d")))
    else:
        found = jax.jit(batch)(x, rates)
    assert_allclose(found, np.where(x < 1, x / (1 - x), np.nan), rtol=1e-4)


def test_a_field_that_reads_a_ref_is_refused_with_a_remedy_that_works():
    rate = jax.new_ref(jnp.float32(-1))

    def end(**options):
        flow = hk.transform(lambda x: CNF(ODEfunc(lambda y, t: rate[...] * y), **options)(x))
        return jax.jit(flow.apply)({}, None, jnp.ones((3, 2)))

    with pytest.raises(ValueError, match=r"reads a jax.new_ref.*isolate_rows=False"):
        end()
    assert_allclose(end(isolate_rows=False), np.exp(-1), rtol=1e-4)
