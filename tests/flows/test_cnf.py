import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import multivariate_normal

import hk_ode
from hk_ode import CNF, ODEfunc, ODEnet

from .tools import KEY, assert_gradient, normal, random_params, run, shapes_at_init

A = np.array([[0.3, -0.8, 0.1], [0.5, -0.2, 0.4], [0.0, 0.6, 0.7]])


def linear(y, t):
    return y @ A


def inline(y, t, context=0.0):
    shift = jnp.broadcast_to(t + context, (*y.shape[:-1], 4))
    return hk.Linear(y.shape[-1])(jnp.tanh(hk.Linear(4)(y) + shift))


@pytest.mark.parametrize("solver", [None, hk_ode.JaxDopri5(), hk_ode.RK4(200)], ids=repr)
@pytest.mark.core
def test_linear_field_gives_a_gaussian(x64, solver):
    def model(x):
        cnf = CNF(ODEfunc(linear), T=0.8, solver=solver, rtol=1e-10, atol=1e-10)
        return cnf.log_prob(x, divergence="exact")

    x, back = normal(2, 5, 3), expm(-0.8 * A)
    assert_allclose(run(model, x), multivariate_normal(cov=back.T @ back).logpdf(x), atol=1e-7)


def test_samples_of_a_linear_field_have_its_covariance():
    white = run(lambda: CNF(ODEfunc(linear)).sample((40000, 3))) @ expm(A)
    assert_allclose(np.cov(white.T), np.eye(3), atol=4 * np.sqrt(2 / 40000))
    assert_allclose(white.mean(0), 0, atol=4 * np.sqrt(1 / 40000))


@pytest.mark.core
def test_density_in_the_plane_integrates_to_one():
    def model(x):
        return CNF(ODEfunc(ODEnet([8]), "exact")).log_prob(x)

    axis = np.linspace(-12, 12, 121)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    density = np.exp(run(model, grid))
    assert abs(density - multivariate_normal([0, 0]).pdf(grid)).max() > 0.05
    assert_allclose(density.sum() * 0.2**2, 1, atol=1e-4)


@pytest.mark.unoptimized
def test_reverse_undoes_forward_for_the_same_probes():
    def model(x, logpx, context, reverse):
        cnf = CNF(ODEfunc(ODEnet([8])), T=0.7, rtol=1e-6, atol=1e-6)
        return cnf(x, logpx, context=context, reverse=reverse)

    x, logpx, context = normal(2, 6, 3), normal(2, 6), normal(2, 4)
    z, logpz = run(lambda *args: model(*args, False), x, logpx, context)
    again, logp_again = run(lambda *args: model(*args, True), z, logpz, context)
    assert abs(z - x).max() > 0.1 and abs(logpz - logpx).max() > 0.01
    assert_allclose(again, x, atol=2e-5)
    assert_allclose(logp_again, logpx, atol=2e-5)


@pytest.mark.unoptimized
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("solver", [hk_ode.Dopri5(), hk_ode.JaxDopri5()], ids=repr)
def test_gradients_with_the_end_time_match_finite_differences(x64, solver, reverse):
    @hk.transform
    def model(x, context):
        cnf = CNF(ODEfunc(inline), train_T=True, solver=solver, rtol=1e-13, atol=1e-13)
        z, logpz = cnf(x, jnp.zeros(3), context=context, reverse=reverse)
        return jnp.sum(z**2) + logpz.sum()

    x, context = normal(3, 2), normal(4)
    params = jax.tree.map(lambda p: normal(*p.shape), jax.eval_shape(model.init, KEY, x, context))
    params["cnf"]["sqrt_end_time"] = np.float64(0.9)
    assert_gradient(lambda v: model.apply(v[0], KEY, *v[1:]), (params, x, context), rtol=1e-5)


def test_trained_end_time_starts_at_T():
    model = hk.transform(lambda x: CNF(ODEfunc(linear), T=0.25, train_T=True)(x))
    x = normal(4, 3)
    params = jax.jit(model.init)(KEY, x)
    assert params == {"cnf": {"sqrt_end_time": 0.5}}
    assert_allclose(jax.jit(model.apply)(params, None, x), x @ expm(0.25 * A), atol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_solve_records_the_path_and_the_counts(reverse):
    times = [0, 0.25, 0.25, 1]

    def model(x):
        return CNF(ODEfunc(linear), T=2).solve(x, reverse=reverse, times=times)

    x = normal(4, 3)
    result = run(model, x, key=None)  # Without logpx there are no probes, and so no key.
    path = [x @ expm((-2 if reverse else 2) * share * A) for share in times]
    assert_allclose(result.solution.ys[0], path, atol=3e-4)
    assert_allclose(result.x, path[-1], atol=3e-4)
    assert result.logp is None and result.penalties == ()
    assert result.solution.ok and result.solution.num_evals > 6 * result.solution.num_steps > 0


@pytest.mark.unoptimized
def test_partial_solves_and_velocities_are_in_fractions_of_T():
    def model(x):
        cnf = CNF(ODEfunc(lambda y, t: t * y), T=2, solver=hk_ode.RK4(16), isolate_rows=False)
        parts = [cnf.solve(x, jnp.zeros(2), times=[0.5, 1], reverse=r)[:2] for r in (False, True)]
        return parts, cnf.velocity(x, 0.25), cnf.velocity(x, jnp.array([0.25, 1]))

    x = normal(2, 2)
    parts, shared, per_row = run(model, x, key=KEY)
    for (z, logp), growth in zip(parts, [(4 - 1) / 2, -1 / 2], strict=True):
        assert_allclose(z, x * np.exp(growth), rtol=1e-5)
        assert_allclose(logp, -2 * growth, rtol=1e-5)
    assert_allclose([shared, per_row], [x, x * np.array([[1], [4]])], rtol=1e-6)


def test_an_event_may_be_an_image():
    scale = normal(1, 4, 5, 1)

    def model(x):
        # The roll mixes pixels, but adds nothing to the trace.
        func = ODEfunc(lambda y, t: scale * y + jnp.roll(y, 1, axis=1), "exact")
        return CNF(func, event_ndims=3)(x, jnp.zeros(2))[1]

    assert_allclose(run(model, normal(2, 4, 5, 2)), [-2 * scale.sum()] * 2, rtol=1e-5)


def test_a_single_row_of_integers():
    def model(x):
        return CNF(ODEfunc(lambda y, t: -y)).log_prob(x)

    logp = run(model, np.array([1, 2]))
    assert logp.shape == ()
    assert_allclose(logp, multivariate_normal(cov=np.e**2 * np.eye(2)).logpdf([1, 2]), rtol=1e-5)


@pytest.mark.parametrize("rows", [(), (1,), (0,), (128,), (4, 1), (2, 5)])
@pytest.mark.parametrize("column", [(), (1,)])
@pytest.mark.parametrize("size", [1, 3])
def test_shapes_at_init_and_apply(rows, column, size):
    seen = []

    @hk.transform
    def model(x):
        z, logpz = CNF(ODEfunc(inline), solver=hk_ode.Euler(1))(x, jnp.zeros(rows + column))
        seen.append((z.shape, logpz.shape))

    with jax.checking_leaks():
        jax.eval_shape(lambda x: model.apply(model.init(KEY, x), KEY, x), np.ones((*rows, size)))
    assert seen == [((*rows, size), rows)] * 2


def test_context_reaches_the_field_unchanged():
    def field(y, t, context):
        assert context["label"] == "up"
        return context["speeds"][context["index"]] * jnp.ones_like(y)

    def model(speeds, index):
        context = {"label": "up", "speeds": speeds, "index": index}
        return CNF(ODEfunc(field))(jnp.zeros(2), context=context)

    assert_allclose(run(model, np.array([1.0, 3.0]), 1), [3, 3], rtol=1e-6)


@pytest.mark.parametrize("split", [False, True])
def test_lanes_share_probes_unless_the_key_is_split(split):
    def model(x):
        def lane(x):
            return CNF(ODEfunc(linear, noise="gaussian"))(x, jnp.zeros(3))[1]

        return (hk.vmap(lane, split_rng=True) if split else jax.vmap(lane))(x)

    change = run(model, np.ones((4, 3, 3)), params={})
    assert len(np.unique(change)) == (12 if split else 3)


def test_each_lane_has_its_own_steps_and_status():
    def model(x, rate):
        cnf = CNF(ODEfunc(lambda y, t, rate: -rate * y), mxstep=30)
        return jax.vmap(lambda x, rate: cnf.solve(x, 0.0, context=rate))(x, rate)

    result = run(model, np.ones((3, 2)), np.array([0.1, 8.0, 1e5]))
    assert list(result.solution.status) == [0, 0, hk_ode.Status.STEP_LIMIT]
    assert result.solution.num_steps[0] < result.solution.num_steps[1]
    assert_allclose(result.logp, [0.2, 16, np.nan], rtol=1e-5)
    assert np.isnan(result.x[2]).all()


@pytest.mark.core
def test_a_masked_failure_spares_the_shared_gradient():
    @hk.transform
    def loss(rates):
        cnf = CNF(ODEfunc(lambda y, t, rate: -rate * y), train_T=True, mxstep=30)
        result = jax.vmap(lambda rate: cnf.solve(jnp.ones(2), 0.0, context=rate))(rates)
        return jnp.where(result.solution.ok, result.logp, 0).sum()

    params = {"cnf": {"sqrt_end_time": np.float32(0.5)}}
    gradient = jax.jit(jax.grad(loss.apply))(params, KEY, np.array([1.0, 2.0, 1e5]))
    assert_allclose(gradient["cnf"]["sqrt_end_time"], 2 * (1 + 2) * 2 * 0.5, rtol=1e-5)


def test_an_eager_failure_raises_but_solve_reports_it():
    @hk.transform
    def model():
        cnf = CNF(ODEfunc(lambda y, t: -1e5 * y), mxstep=5)
        assert cnf.solve(jnp.ones(2)).solution.status == hk_ode.Status.STEP_LIMIT
        cnf(jnp.ones(2))

    with pytest.raises(hk_ode.SolveError, match="Raise mxstep"):
        model.apply({}, None)


USES = {
    "call": lambda cnf, x: cnf(x),
    "call with logpx": lambda cnf, x: cnf(x, jnp.zeros(len(x)))[1],
    "log_prob": lambda cnf, x: cnf.log_prob(x),
    "exact": lambda cnf, x: cnf.log_prob(x, divergence="exact"),
    "sample": lambda cnf, x: cnf.sample(x.shape),
    "matching_loss": lambda cnf, x: cnf.matching_loss(x),
    "solve": lambda cnf, x: cnf.solve(x, penalties=[hk_ode.kinetic_energy]).penalties[0],
    "twice": lambda cnf, x: cnf.matching_loss(x) + cnf.log_prob(cnf.sample(x.shape)),
    "jax.vmap": lambda cnf, x: jax.vmap(cnf.log_prob)(x),
    "hk.vmap": lambda cnf, x: hk.vmap(cnf.log_prob, split_rng=not hk.running_init())(x),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("make_field", "names"),
    [
        (lambda: ODEnet([4]), {"ode_net/layer_0", "ode_net/layer_1"}),
        (lambda: inline, {"ode_func/linear", "ode_func/linear_1"}),
    ],
    ids=["ODEnet", "inline"],
)
@pytest.mark.core
def test_every_use_has_the_same_parameters_and_leaks_nothing(use, make_field, names):
    @hk.transform
    def model(x):
        cnf = CNF(ODEfunc(make_field()), train_T=True, solver=hk_ode.Euler(1))
        return USES[use](cnf, x).sum()

    x = normal(5, 2)
    with jax.checking_leaks():
        params = jax.eval_shape(model.init, KEY, x)
        assert set(params) == {"cnf", *names}
        assert jax.eval_shape(model.apply, params, KEY, x).shape == ()


def test_solving_at_init_keeps_the_names():
    def model(x):
        return CNF(ODEfunc(inline), solve_at_init=True).log_prob(x)

    assert set(shapes_at_init(model, normal(5, 2))[0]) == {"ode_func/linear", "ode_func/linear_1"}


def test_a_field_with_only_a_custom_vjp(x64):
    tanh = jax.custom_vjp(lambda x: jnp.tanh(x))
    tanh.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

    def model(x, activation):
        func = ODEfunc(lambda y, t: hk.Linear(2)(activation(hk.Linear(4)(y))))
        return CNF(func, solver=hk_ode.Midpoint(3)).log_prob(x).sum()

    def both(activation):
        apply = hk.transform(lambda x: model(x, activation)).apply
        return jax.jit(jax.value_and_grad(apply))(params, KEY, x)

    x = normal(3, 2)
    params = random_params(lambda x: model(x, tanh), x)
    with jax.checking_leaks():
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-10), both(tanh), both(jnp.tanh))


def test_a_field_that_draws_keys_is_one_field_for_the_whole_solve():
    def field(y, t):
        return jax.random.uniform(hk.next_rng_key(), y.shape) * y

    with jax.checking_leaks():
        z, logpz = run(lambda x: CNF(ODEfunc(field))(x, jnp.zeros(4)), np.ones((4, 2)))
    assert len(np.unique(z)) == 8
    assert_allclose(logpz, -np.log(z).sum(-1), atol=1e-4)


@pytest.mark.parametrize("use", ["call", "log_prob", "matching_loss"])
def test_a_field_that_writes_state(use):
    def field(y, t):
        hk.set_state("seen", hk.get_state("seen", (2,), init=jnp.zeros) + y.mean(0))
        return -y

    def apply(state_updates):
        def model(x):
            cnf = CNF(ODEfunc(field), solver=hk_ode.Euler(2), state_updates=state_updates)
            if use == "matching_loss":
                return cnf.matching_loss(x, times=[0.0, 0.5])
            return USES[use](cnf, x)

        state = {"ode_func": {"seen": np.ones(2)}}
        assert set(shapes_at_init(model, x)[1]) == set(state)
        with jax.checking_leaks():
            _, state = jax.jit(hk.transform_with_state(model).apply)({}, state, KEY, x)
        return state["ode_func"]["seen"]

    x = normal(5, 2)
    assert_allclose(apply("start"), 1 + x.mean(0), rtol=1e-5)
    assert_allclose(apply("discard"), 1)
    with pytest.raises(ValueError, match=r"(?s)ode_func/seen.*state_updates"):
        apply("error")


def test_bad_traced_times_fail():
    result = run(lambda t: CNF(ODEfunc(linear)).solve(np.ones(3), times=t), np.array([0.5, 2]))
    assert result.solution.status == hk_ode.Status.BAD_TIMES and np.isnan(result.x).all()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda f, x: CNF(linear), TypeError, r"CNF\(ODEfunc\(field\)\)"),
        (lambda f, x: CNF(f, T=-1.0), ValueError, "reverse=True"),
        (lambda f, x: CNF(f, T=np.inf), ValueError, "finite"),
        (lambda f, x: CNF(f, event_ndims=-1), ValueError, "event_ndims"),
        (lambda f, x: CNF(f, state_updates="keep"), ValueError, "'start'"),
        (lambda f, x: CNF(f, solver="dopri5")(x), TypeError, r"Dopri5\(\)"),
        (lambda f, x: CNF(f, event_ndims=3)(x), ValueError, "too few axes"),
        (lambda f, x: CNF(f)(x, np.ones((5, 4))), ValueError, "context="),
        (lambda f, x: CNF(f)(x.astype("complex64")), TypeError, "real"),
        (lambda f, x: CNF(f).log_prob(x, divergence="trace"), ValueError, "'exact'"),
        (lambda f, x: CNF(f).solve(x, times=[0.5]), ValueError, "start and the end"),
        (lambda f, x: CNF(f).solve(x, times=[1, 0]), ValueError, "rise between 0 and 1"),
        (lambda f, x: CNF(f).solve(x, times=[0, 0.6, 0.4, 1]), ValueError, "rise between"),
        (lambda f, x: CNF(f).solve(x, times=5), ValueError, "one axis"),
        (
            lambda f, x: hk_ode.SequentialFlow([CNF(f)]).solve(x, times=[0, 0.5]),
            ValueError,
            "chain",
        ),
        (lambda f, x: CNF(f).velocity(x, 2.0), ValueError, "fraction of T"),
        (lambda f, x: CNF(f).velocity(x, np.ones(3)), ValueError, "rows' shape"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, error, message):
    with pytest.raises(error, match=message):
        shapes_at_init(lambda x: misuse(ODEfunc(linear), x), normal(5, 3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_narrow_flow_keeps_its_dtype_when_float64_is_on(dtype, x64):
    def loss(x):
        cnf = CNF(ODEfunc(ODEnet([4])), train_T=True)
        flow = hk_ode.SequentialFlow([hk_ode.MovingBatchNorm(), cnf])
        assert flow.sample(x.shape, context=jnp.ones(2), dtype=dtype).dtype == dtype
        terms = flow.log_prob(x, context=jnp.ones(2), is_training=True)
        return (terms + cnf.matching_loss(x, context=jnp.ones(2))).sum()

    model, x = hk.transform_with_state(loss), jnp.ones((3, 2), dtype)
    params, state = jax.eval_shape(model.init, KEY, x)
    gradient = jax.value_and_grad(model.apply, has_aux=True)
    (value, _), grads = jax.eval_shape(gradient, params, state, KEY, x)
    assert value.dtype == "float32"
    assert jax.tree.map(lambda x: x.dtype, grads) == jax.tree.map(lambda x: x.dtype, params)
