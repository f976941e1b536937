"""With no options, a density and its gradient are right, or the call is refused."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import hk_ode
from hk_ode import (
    CNF,
    RK4,
    Euler,
    Flow,
    MovingBatchNorm,
    ODEfunc,
    ODEnet,
    ResidualField,
    SequentialFlow,
    as_distrax,
)

from .tools import KEY, normal, random_params, run, shapes_at_init

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("standard_promotion")]

X = normal(3, 2)


def swap(divergence=None, **options):
    """The trace is 0, and every Rademacher probe gives 2 or -2."""
    return CNF(ODEfunc(lambda y, t: y[..., ::-1], divergence), **options)


class Inverse(Flow):
    def __init__(self, flow):
        super().__init__()
        self._flow = flow

    def transform(self, x, *, context, reverse, is_training):
        return self._flow.transform(x, reverse=not reverse)


def test_densities_are_exact_inside_any_flow_and_take_the_calls_solver():
    def model(x):
        flow = SequentialFlow([Inverse(swap())])
        _, logp = flow.sample_and_log_prob((2,), solver=Euler(1))
        fixed = Inverse(swap("hutchinson", solver=Euler(1)))
        return flow.log_prob(x, solver=Euler(1)), logp, as_distrax(fixed).inverse_and_log_det(x)[1]

    logp, own, log_det = run(model, X[0])
    noise = run(lambda: SequentialFlow([]).sample((2,)))
    assert_allclose(logp, norm.logpdf(X[0] - X[0, ::-1]).sum(), rtol=1e-6)
    assert_allclose([own, log_det], [norm.logpdf(noise).sum(), 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "is_estimate"),
    [
        (lambda: swap().log_prob(X), False),
        (lambda: swap("exact").log_prob(X, is_training=True), False),
        (lambda: swap().log_prob(X, is_training=True), True),
        (lambda: Inverse(swap()).log_prob(X, is_training=True), True),
        (lambda: Inverse(swap()).log_prob(X, divergence="hutchinson"), True),
        (lambda: swap("hutchinson").log_prob(X), True),
        (lambda: swap()(X, np.zeros(3)), True),
        (lambda: swap().solve(X, np.zeros(3)), True),
    ],
)
def test_which_calls_draw_probes(use, is_estimate):
    init = hk.transform(use).init
    if is_estimate:
        with pytest.raises(ValueError, match="PRNGKey"):
            jax.eval_shape(init, None)
    else:
        jax.eval_shape(init, None)


def test_a_large_event_needs_a_choice():
    x = np.ones(257)
    shapes_at_init(lambda: swap().log_prob(x[1:]))
    shapes_at_init(lambda: swap().log_prob(x, divergence="exact"))
    shapes_at_init(lambda: swap().sample_and_log_prob(x.shape, is_training=True))
    for use in lambda: Inverse(swap()).log_prob(x), lambda: swap().sample_and_log_prob(x.shape):
        with pytest.raises(ValueError, match=r'"exact".*"hutchinson"'):
            shapes_at_init(use)


def test_the_exact_divergence_and_its_gradient_hold_no_jacobian():
    def total(y):
        func = ODEfunc(lambda y, t: jnp.sin(y.cumsum(-1)) * y, "exact")
        return func((y, y[:, 0]), 0.0)[1].sum()

    y = jax.ShapeDtypeStruct((4096, 128), "float32")
    gradient = jax.jit(jax.grad(lambda y: hk.transform(total).apply({}, None, y)))
    assert gradient.lower(y).compile().memory_analysis().temp_size_in_bytes < 32 * 4 * y.size


def test_a_residual_field_is_unchanged_within_its_reach_and_smooth_beyond(monkeypatch):
    def model(y):
        return ResidualField(4, 1)(y, 0.5)

    def derivatives(y):
        def field(y):
            return hk.transform(model).apply(params, None, y[None])[0]

        slope = jax.grad(field)
        return jax.jit(jax.vmap(lambda y: jnp.stack([field(y), slope(y), jax.grad(slope)(y)])))(y)

    def program(switches):
        flow = hk.transform(
            lambda: CNF(ODEfunc(ResidualField(4, 1)), switches=switches).log_prob(y[:1])
        )
        return str(jax.make_jaxpr(flow.apply)(params, None))

    with jax.enable_x64():
        y = np.array([-8, -3, 0, 7.9, 8, 8 + 1e-9, -8 - 1e-9])
        params = random_params(model, y[:1])
        assert program("locate").count("\n") == program("ignore").count("\n")
        bounded = derivatives(y)
        monkeypatch.setattr(hk_ode.flows.residual, "_saturated", lambda y: y)
        assert_allclose(bounded, derivatives(y), rtol=1e-7)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu, jnp.abs])
def test_fixed_steps_refuse_a_gradient_that_kinks_would_bias(activation):
    def gradient(activation, use=lambda cnf: cnf.log_prob(X[0]), **options):
        def total(b):
            func = ODEfunc(lambda y, t: activation(y + b) + jnp.floor(4 * t))
            return use(CNF(func, solver=RK4(2), **options)).sum()

        jax.eval_shape(jax.grad(lambda b: hk.transform(total).apply({}, KEY, b)), 0.0)

    with pytest.raises(ValueError, match=r'biased.*smooth activation.*switches="ignore"'):
        gradient(activation)
    if activation is jax.nn.relu:
        gradient(activation, switches="ignore")
        gradient(activation, lambda cnf: cnf.sample((2,)))
        gradient(jax.nn.elu)


class PerColumn(Flow):
    def transform(self, x, *, context, reverse, is_training):
        log_scale = hk.get_parameter("log_scale", x.shape[-1:], init=jnp.zeros)
        return x * jnp.exp(log_scale) + (0 if context is None else context), log_scale


class PerRow(Flow):
    def transform(self, x, *, context, reverse, is_training):
        log_scale = hk.Linear(1)(context)
        return x * jnp.exp(log_scale), x.shape[-1] * log_scale[:, 0]


def test_a_log_determinant_for_each_row_may_have_as_many_entries_as_the_event():
    def model():
        return PerRow().log_prob(X[:2], context=X[:2])

    params = shapes_at_init(model)[0]
    assert set(params) == {"per_row/~transform/linear"}
    assert jax.eval_shape(hk.transform(model).apply, params, None).shape == (2,)


def conditional(field=ResidualField):
    return CNF(ODEfunc(field()))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: conditional().sample((3, 2), context=np.arange(3)), r"\(B, 1\).*\(1, C\)"),
        (
            lambda: ODEnet([2])(np.ones((3, 4, 2)), 0.0, np.ones((3, 4))),
            r"\(3, 4, 1\).*\(3, 1, 4\)",
        ),
        (lambda: PerColumn().log_prob(X[:2]), "Return its sum"),
        (lambda: PerColumn().log_prob(X[:2], context=X[0]), "Return its sum"),
        (lambda: PerColumn().log_prob(X[:2], context=X[:2]), "Return its sum"),
        (lambda: PerColumn(3).log_prob(np.ones((2, 4, 4, 2))), "Return its sum"),
        (lambda: SequentialFlow([MovingBatchNorm(), swap()]).matching_loss(X), "is_training=True"),
    ],
)
def test_an_ambiguous_call_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        shapes_at_init(misuse)


@pytest.mark.parametrize(("at_init", "later"), [(X, None), (None, X)])
def test_a_residual_field_needs_a_context_if_and_only_if_it_had_one(at_init, later):
    model = hk.transform(lambda context: conditional().sample((3, 2), context=context))
    params = jax.eval_shape(model.init, KEY, at_init)
    with pytest.raises(ValueError, match=r"were made with(out)? a context"):
        jax.eval_shape(model.apply, params, KEY, later)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_the_training_gradient_is_accurate_for_data_of_any_small_scale(scale):
    """The small data grow 1,600-fold, for which diffrax at 1e-5 has an error of about 1.3e-2."""
    x = scale * normal(256, 2)

    @hk.transform
    def loss(rate):
        return -CNF(ODEfunc(lambda y, t: rate * y)).log_prob(x, is_training=True).mean()

    rate = 0.5 - np.log(scale)
    exact = (x**2).sum(1).mean() * np.exp(2 * rate) - 2
    assert_allclose(jax.jit(jax.grad(loss.apply, 2))({}, KEY, rate), exact, rtol=1.5e-2)
