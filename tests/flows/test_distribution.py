"""A flow as a distribution: bounds, bases, chains and fields, against quadrature and SciPy."""

import distrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logit

from hk_ode import (
    CNF,
    RK4,
    Euler,
    Flow,
    Logit,
    MovingBatchNorm,
    ODEfunc,
    ODEnet,
    ResidualField,
    SequentialFlow,
    Standardize,
    Status,
    as_distrax,
    kinetic_energy,
)

from .tools import KEY, normal, random_params, run, shapes_at_init

pytestmark = pytest.mark.usefixtures("standard_promotion")  # distrax needs it.

LOW, HIGH, CONTEXT = np.array([-1.0, 0]), np.array([2.0, 1]), np.array([0.4, -0.3])


def learned_base(context):
    mean = hk.Linear(2)(context)
    return distrax.MultivariateNormalDiag(mean, jnp.full_like(mean, 0.7))


def bounded():
    cnf = CNF(ODEfunc(ResidualField(8, 1), "exact"))
    return SequentialFlow([Logit(LOW, HIGH), Standardize([0.2, 0], 0.8), cnf], base=learned_base)


def linear(rate, **options):
    return CNF(ODEfunc(lambda y, t, *_: rate * y, "exact"), **options)


def test_the_density_integrates_to_one_and_is_that_of_the_samples():
    centres = (np.arange(120) + 0.5) / 120
    grid = LOW + (HIGH - LOW) * np.stack(np.meshgrid(centres, centres), -1).reshape(-1, 2)

    def model(grid):
        flow = bounded()
        x, logp = flow.sample_and_log_prob((4000, 2), context=CONTEXT)
        return x, logp, flow.log_prob(jnp.concatenate([x, grid]), context=CONTEXT)

    x, logp, scored = run(model, grid, params=random_params(model, grid, scale=0.1))
    mass = np.exp(scored[4000:]) * np.prod(HIGH - LOW) / len(grid)
    assert_allclose(mass.sum(), 1, atol=2e-3)
    assert_allclose(logp, scored[:4000], atol=1e-3)
    assert_allclose(x.mean(0), mass @ grid, atol=0.03)


def test_rows_on_and_outside_the_bounds_harm_no_other():
    x = np.array([[0.5, 0.3], [1.9, 0.01], [-1, 1], [3, 0.5], [0, -np.inf]], np.float32)

    def model(x):
        rate = hk.get_parameter("rate", (), init=jnp.zeros)
        flow = SequentialFlow([Logit(LOW, HIGH), linear(rate, solver=RK4(8))])
        logp, loss = flow.log_prob(x), flow.matching_loss(x)
        total = jnp.where(jnp.isfinite(logp), logp + loss, 0).sum()
        return total, (logp, loss, flow(x))

    gradient = jax.jit(jax.grad(hk.transform(model).apply, (0, 2), has_aux=True))
    bars, (logp, loss, z) = gradient({"~": {"rate": 0.3}}, KEY, x)
    u = (x[:2] - LOW) / (HIGH - LOW)
    exact = stats.norm.logpdf(logit(u), scale=np.exp(-0.3)) - np.log((HIGH - LOW) * u * (1 - u))
    assert_allclose(logp[:2], exact.sum(1), rtol=1e-4)
    assert np.isfinite(logp[2]) and (logp[3:] == -np.inf).all()
    assert_array_equal(np.isnan(np.c_[loss, z]).T, [[0, 0, 0, 1, 1]] * 3)
    assert all(np.isfinite(bar).all() for bar in jax.tree.leaves(bars))


class Log(Flow):
    def transform(self, x, *, context, reverse, is_training):
        return (jnp.exp(x), x) if reverse else (jnp.log(x), -jnp.log(x))


@pytest.mark.unoptimized
def test_a_lost_row_changes_no_statistic_and_no_gradient():
    """The field and the base both have a NaN gradient at 0."""

    @hk.transform_with_state
    def model(x):
        rate = hk.get_parameter("rate", (), init=jnp.ones)
        field = ODEfunc(lambda y, t: rate * y / jnp.sqrt((y**2).sum(-1, keepdims=True)), "exact")
        inner = SequentialFlow([MovingBatchNorm(), CNF(field, solver=Euler(1))])
        base = distrax.Independent(distrax.Gamma(rate + jnp.ones(2), 1.0), 1)
        logp = SequentialFlow([Logit(0, 9), Log(), inner], base=base).log_prob(x, is_training=True)
        return logp[-2:].sum(), logp

    @jax.jit
    def gradient(params, x):
        def total(params):
            (value, logp), new = model.apply(params, state, None, x)
            return value, (new, logp)

        return jax.grad(total, has_aux=True)(params)

    x = np.array([[12, 8], [4.5, 8], [8, 7], [8.5, 7.5]], np.float32)  # Outside; a log of 0.
    params, state = jax.jit(model.init)(KEY, x[2:])
    (bars, (new, logp)), (clean_bars, (clean, _)) = gradient(params, x), gradient(params, x[2:])
    assert logp[0] == -np.inf and np.isnan(logp[1])
    for got, wanted in zip(*map(jax.tree.leaves, [(bars, new), (clean_bars, clean)]), strict=True):
        assert_allclose(got, wanted, rtol=1e-5, equal_nan=False)


@pytest.mark.unoptimized
def test_a_box_holds_samples_of_16_bits():
    x = run(lambda z: Logit(0.1, 0.3)(z, reverse=True), jnp.array([-30, 30], jnp.bfloat16))
    assert 0.1 <= float(x[0]) < 0.101 and 0.297 < float(x[1]) <= 0.3


@pytest.mark.unoptimized
def test_a_gradient_through_samples_is_refused_for_a_mixtures_weights():
    @hk.transform
    def mean(logits, centres):
        parts = distrax.MultivariateNormalDiag(centres, jnp.ones((2, 1)))
        base = distrax.MixtureSameFamily(distrax.Categorical(logits), parts)
        return SequentialFlow([], base=base).sample((4, 1)).mean()

    arguments = {}, KEY, np.zeros(2), np.zeros((2, 1))
    assert_allclose(jax.jit(jax.grad(mean.apply, 3))(*arguments).sum(), 1)
    with pytest.raises(ValueError, match="no derivative with respect to its weights"):
        jax.eval_shape(jax.grad(mean.apply, 2), *arguments)


def test_a_base_follows_its_context_from_the_left():
    """Three clouds of three points each, so that axes which were mixed up would still fit."""
    context, x = 10 * normal(3, 2), normal(3, 3, 2)

    def model(x):
        base = lambda c: distrax.MultivariateNormalDiag(c, jnp.ones_like(c))  # noqa: E731
        flow = linear(0.0, base=base, solver=Euler(1))
        shared = flow.sample((2, 500, 2), context=context[:1])
        loss = flow.matching_loss(jnp.zeros((3, 500, 2)), context=context, times=2)
        return (
            flow.log_prob(x, context=context),
            flow.sample((3, 500, 2), context=context),
            shared,
            loss,
        )

    logp, samples, shared, loss = run(model, x)
    assert_allclose(logp, stats.norm.logpdf(x, context[:, None]).sum(-1), rtol=1e-5)
    assert_allclose(samples.mean(1), context, atol=0.2)
    assert_allclose(samples.std(1), 1, atol=0.15)
    assert_allclose((shared[0] - shared[1]).std(), 2**0.5, atol=0.15)
    assert_allclose(loss.mean(1), (context**2).mean(1) + 1, rtol=0.1)


@pytest.mark.unoptimized
def test_every_use_has_the_same_parameters():
    x, uses = np.full((3, 2), 0.5), ("log_prob", "matching_loss", "sample", "sample_and_log_prob")

    def shapes(use, **options):
        first = x.shape if use.startswith("sample") else x
        return shapes_at_init(lambda: getattr(bounded(), use)(first, context=CONTEXT, **options))[0]

    first, *others = *map(shapes, (*uses, "__call__", "solve")), shapes("matching_loss", noise=x)
    assert others == [first] * 6 and "sequential_flow/~base/linear" in first


def test_one_call_can_take_another_solver():
    def model(x):
        flow = SequentialFlow([Standardize(0, 2), linear(3.0)])
        steps = [flow.solve(x, **o).solution.num_steps for o in ({}, {"rtol": 1e-1, "atol": 1e-1})]
        return flow(x), flow(x, solver=Euler(2)), *steps

    own, coarse, steps, fewer = run(model, np.ones(1))
    assert_allclose([own, coarse], [[np.e**3 / 2], [2.5**2 / 2]], rtol=1e-4)
    assert fewer < steps


def test_a_chain_sums_its_solves_and_reports_the_first_failure():
    def model(x):
        blowing_up = CNF(ODEfunc(lambda y, t: y**2, "exact"), solver=RK4(20))
        flow = SequentialFlow(
            [SequentialFlow([blowing_up]), Standardize(0, 2), linear(1.0, solver=RK4(9))]
        )
        return jax.vmap(lambda x: flow.solve(x, 0.0, penalties=[kinetic_energy]))(x)

    z, logp, (energy,), solution = run(model, np.array([[0.5], [3]]))
    assert_array_equal(solution.status, [Status.OK, Status.NON_FINITE])
    assert solution.num_steps[0] == 29 and solution.end_time[1] < 0.6
    exact = np.e / 2, -np.log(4 / 2) - 1, 7 / 24 + (np.e**2 - 1) / 8
    assert_allclose([z[0, 0], logp[0], energy[0]], exact, rtol=1e-4)


def test_a_chains_path_is_in_the_units_of_its_result_and_hides_no_lost_row():
    def model(x):
        flow = SequentialFlow([Logit(0, 1), linear(1.0, solver=RK4(8)), Standardize(0, 2)])
        return flow.solve(x, times=[0, 0.5, 1], penalties=[kinetic_energy])

    _, _, (energy,), solution = run(model, np.array([[0.8], [3]]))
    assert_allclose(solution.ys[0][:, 0, 0], np.log(4) * np.exp([0, 0.5, 1]) / 2, rtol=1e-4)
    assert np.isnan(solution.ys[0][:, 1]).all() and np.isnan(energy[1]) and solution.ok


def test_matching_in_a_chain_maps_both_ends_and_trains_the_field_alone():
    x, noise, times = normal(4, 2), normal(4, 2, seed=1), np.array([[0.1, 0.4, 0.7, 1.0]])

    @hk.transform_with_state
    def model(x):
        rate = hk.get_parameter("rate", (), init=jnp.ones)
        cnf = CNF(ODEfunc(lambda y, t: rate * t * y))
        flow = SequentialFlow([MovingBatchNorm(eps=0), Standardize(1, 2), cnf, Standardize(0, 3)])
        loss = flow.matching_loss(x, noise=noise, times=times, per_row=True, is_training=False)
        return loss.sum(), loss

    params, state = model.init(KEY, x)
    bars, loss = jax.grad(lambda p: model.apply(p, state, KEY, x)[0], has_aux=True)(params)
    start, end, s = (x - 1) / 2, 3 * noise, times.T
    assert_allclose(loss, ((s * (start + s * (end - start)) - (end - start)) ** 2).mean(1), 1e-5)
    assert bars["~"]["rate"] != 0 and not np.any(list(bars["moving_batch_norm"].values()))


@pytest.mark.parametrize("size", [1, 100])
def test_a_residual_field_learns_a_conditional_density_untuned(size):
    """Each entry is normal around the context. The 100 entries exceed the field's width."""

    def flow():
        return CNF(ODEfunc(ResidualField(32, 1)), solver=RK4(8))

    def batch(key):
        context, noise = jnp.split(jax.random.normal(key, (128, 1 + size)), [1], 1)
        return context + 0.3 * noise, context

    loss = hk.transform(
        lambda x, c: flow().matching_loss(x, context=c, times=1, per_row=True).mean()
    )
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 1000))

    def step(carry, key):
        (params, moments), (data, draws) = carry, jax.random.split(key)
        changes, moments = optimizer.update(
            jax.grad(loss.apply)(params, draws, *batch(data)), moments
        )
        return (optax.apply_updates(params, changes), moments), None

    params = jax.jit(loss.init)(KEY, *batch(KEY))
    (params, _), _ = jax.lax.scan(
        step, (params, optimizer.init(params)), jax.random.split(KEY, 1000)
    )
    x = run(lambda: flow().sample((2000, size), context=jnp.ones(1)), params=params)
    assert_allclose([x.mean(), x.std()], [1, 0.3], atol=0.04)


def test_a_residual_field_can_shift_more_entries_than_it_is_wide():
    """The blocks alone could span only `width` directions."""
    field = hk.transform(lambda y, c: ResidualField(4, 1)(y, 0.5, c))
    y = np.zeros(12, np.float32)
    params = random_params(lambda: ResidualField(4, 1)(y, 0.5, y))
    jacobian = jax.jit(jax.jacfwd(field.apply, 3))(params, None, y, y)
    assert np.linalg.matrix_rank(jacobian) == 12


def test_rows_draw_their_own_times():
    def model(x):
        zeros = jnp.zeros_like(x)
        cnf = CNF(ODEfunc(lambda y, t: jnp.sqrt(t) + 0 * y))
        net = CNF(ODEfunc(ODEnet([4]))).matching_loss(x, times=2, per_row=True)
        return cnf.matching_loss(zeros, noise=zeros, times=1, per_row=True), net

    times, losses = run(model, normal(2000, 2))
    assert stats.kstest(times, "uniform").pvalue > 0.01 and losses.shape == (2000,)


def test_a_norm_can_start_from_its_first_batch():
    x = (normal(200, 3) + 5) * [1e-4, 1, 1e5]
    model = hk.transform_with_state(
        lambda x: MovingBatchNorm(from_first_batch=True)(x, is_training=True)
    )
    params, state = model.init(KEY, np.ones((2, 3)))
    z, state = model.apply(params, state, None, x)
    assert_allclose(z, stats.zscore(x, ddof=1), atol=1e-3)
    later, _ = model.apply(params, state, None, 2 * x)
    assert_allclose(later.std(0, ddof=1), 2, rtol=1e-3)
    _, state = model.init(KEY, np.full((200, 3), [0.1, 1e3 / 7, 1 / 3]))
    assert not state["moving_batch_norm"]["first_var"].any()


@pytest.mark.unoptimized
def test_a_path_ends_at_the_result_in_a_norms_first_batch():
    @hk.transform_with_state
    def model(x, is_training):
        flow = SequentialFlow(
            [linear(1.0, solver=Euler(1)), MovingBatchNorm(from_first_batch=True)]
        )
        return flow.solve(x, is_training=is_training)

    x = 5 + normal(9, 2)
    start = jax.jit(lambda: model.init(KEY, x, False))()
    result, _ = jax.jit(lambda: model.apply(*start, None, x, True))()
    assert_allclose([result.x, result.solution.ys[0][-1]], [stats.zscore(x, ddof=1)] * 2, atol=1e-3)


def test_a_flow_of_the_users_own_works_in_a_chain_of_images():
    def model(x):
        flow = SequentialFlow([Log(event_ndims=3), SequentialFlow([Standardize(1, 2)])])
        return flow.log_prob(x, solver=Euler(1)), flow(flow(x), reverse=True)

    x = np.exp(normal(5, 2, 2, 3))
    logp, back = run(model, x)
    assert_allclose(logp, stats.lognorm.logpdf(x, 2, scale=np.e).sum((1, 2, 3)), rtol=1e-5)
    assert_allclose(back, x, rtol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_cnf_and_a_chain_have_a_transform(sign):
    def model(x):
        cnf = linear(0.5, solver=RK4(8))
        flows = cnf, SequentialFlow([Standardize(0, 2), cnf])
        return [flow.transform(x, reverse=sign < 0) for flow in flows]

    x = normal(3, 2)
    for (z, log_det), scale in zip(run(model, x), np.exp(0.5) / np.array([1, 2]), strict=True):
        assert_allclose(z, x * scale**sign, rtol=1e-5)
        assert_allclose(log_det, [2 * sign * np.log(scale)] * 3, rtol=1e-4)


def test_distrax_takes_a_flow_as_a_bijector():
    def model(x):
        cnf = CNF(ODEfunc(lambda y, t, c: c * y[..., ::-1] + y), solver=RK4(16))
        base = distrax.MultivariateNormalDiag(jnp.zeros(2), jnp.ones(2))
        pushed = distrax.Transformed(base, as_distrax(cnf, context=0.5))
        return pushed.log_prob(x), *pushed.sample_and_log_prob(seed=KEY, sample_shape=5)

    logp, samples, own = run(model, x := normal(5, 2))
    inverse = np.e * np.array([[np.cosh(0.5), np.sinh(0.5)], [np.sinh(0.5), np.cosh(0.5)]])
    exact = stats.multivariate_normal(cov=np.linalg.inv(inverse @ inverse)).logpdf
    assert_allclose([logp, own], [exact(x), exact(samples)], rtol=1e-4, atol=1e-4)


@pytest.mark.unoptimized
def test_distrax_keeps_each_context_with_its_rows_and_the_bounds():
    """Three samples for each of three contexts, so that mixed-up axes would still fit."""

    def model(x, context):
        shift = CNF(ODEfunc(lambda y, t, c: 0 * y - c[:, None]), solver=Euler(1))
        bijector = as_distrax(SequentialFlow([Logit(0, 1), shift]), context)
        base = distrax.MultivariateNormalDiag(jnp.zeros((3, 1)), jnp.ones((3, 1)))
        return distrax.Transformed(base, bijector).log_prob(x), bijector.inverse(x)

    x, context = np.linspace(0.1, 1.05, 9).reshape(3, 3, 1), normal(3, 1)
    logp, z = run(model, x, context)
    assert_allclose(z, logit(x) - context, atol=1e-5)
    exact = stats.norm.logpdf(z) - np.log(np.abs(x * (1 - x)))
    assert_allclose(logp, np.where(x > 1, -np.inf, exact)[..., 0], atol=1e-5)


class Doubled(SequentialFlow):
    def __call__(self, x, **options):
        return super().__call__(2 * x, **options)


class OnlyCalled(Flow):
    def __call__(self, x, logpx=None, **options):
        return x, logpx


class Shifted(CNF):
    def transform(self, x, **options):
        return super().transform(x + 1, **options)


class WrongLogDet(Flow):
    def transform(self, x, **_):
        return x, jnp.zeros(2)


X = np.ones((5, 2))
SINGLE = distrax.Normal(np.zeros(2), np.ones(2))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Logit(1, 0), "low < high"),
        (lambda: Logit(np.inf, np.inf), "low < high"),
        (lambda: Logit(0, np.ones(3))(X), "does not broadcast"),
        (lambda: Standardize(0, [1, 0]), "constant has no density"),
        (lambda: Flow(), "must define transform"),
        (lambda: WrongLogDet()(X), r"rows' shape \(5,\)"),
        (lambda: SequentialFlow([jnp.tanh]), "is not a Flow instance"),
        (lambda: SequentialFlow([Logit]), "is not a Flow instance"),
        (lambda: SequentialFlow([linear(1, base=SINGLE), Logit(0, 1)]), "one base"),
        (lambda: SequentialFlow([linear(1), linear(1)]).matching_loss(X), "this has 2"),
        (lambda: SequentialFlow([Logit(0, 2)]).solve(X), "no CNF"),
        (lambda: Doubled([linear(1)]).solve(X), "not define __call__"),
        (lambda: OnlyCalled().log_prob(X), "must define transform"),
        (lambda: Shifted(ODEfunc(jnp.add)).log_prob(X), "would not use"),
        (lambda: SequentialFlow([lambda x, logp, **_: (x, logp)]), "is not a Flow instance"),
        (lambda: ResidualField()(X, X[:, 0]), r"t\[..., None\]"),
        (lambda: as_distrax(linear(1, event_ndims=2), X).forward(X[None, None]), "hk.vmap"),
        (lambda: linear(1, base=distrax.Normal), "must have log_prob"),
        (lambda: linear(1, base="normal"), "must have log_prob"),
        (lambda: linear(1, base=lambda c: 0).log_prob(X), "must return a distribution"),
        (lambda: linear(1, base=SINGLE).log_prob(X), "Independent"),
        (lambda: linear(1, base=SINGLE).sample((5, 3)), "does not fit"),
        (lambda: linear(1).matching_loss(X, times=[0.5], per_row=True), r"before the rows \(5,\)"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shapes_at_init(misuse)
