import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from scipy.stats import norm as gaussian

from hk_ode import CNF, ODEfunc

from .tools import KEY, assert_gradient, normal, random_params, run, shapes_at_init

pytestmark = pytest.mark.core


@pytest.mark.parametrize("noise_shape", [(4, 5, 2), (3, 4, 5, 2)])
@pytest.mark.parametrize("event_ndims", [1, 2])
def test_loss_follows_its_formula(x64, noise_shape, event_ndims):
    def field(y, t, context):
        assert jnp.shape(t) == () and y.shape == (4, 5, 2)
        return jnp.sin(y) * t + jnp.broadcast_to(context, y.shape)

    def model(x, noise, context):
        cnf = CNF(ODEfunc(field), T=0.5, event_ndims=event_ndims)
        return cnf.matching_loss(x, context=context, noise=noise, times=[0.0, 0.3, 1.0])

    x, z, context = normal(4, 5, 2), normal(*noise_shape, seed=1), normal(2)
    s = np.reshape([0.0, 0.3, 1.0], (3, 1, 1, 1))
    velocity = 0.5 * (np.sin((1 - s) * x + s * z) * 0.5 * s + context)
    expected = np.mean((velocity - (z - x)) ** 2, (0, 3) if event_ndims == 1 else (0, 2, 3))
    assert_allclose(run(model, x, z, context, key=None), expected, strict=True)


def test_drawn_times_are_stratified_and_noise_is_standard_normal():
    def model():
        # Row k has an error of 1 at times in the k-th eighth of [0, 1], and 0 at others.
        eighths = CNF(
            ODEfunc(lambda y, t: jnp.float32(jnp.floor(8 * t) == jnp.arange(8.0)[:, None]))
        )
        still = CNF(ODEfunc(lambda y, t: 0 * y))
        x = jnp.zeros((8, 1))
        return eighths.matching_loss(x, noise=x), still.matching_loss(jnp.zeros((20000, 1)))

    shares, squares = run(model)
    assert_allclose(shares, 1 / 8)
    assert_allclose([squares.mean(), squares.var()], [1, 2 / 8], rtol=0.05)


def test_a_conditional_model_trained_by_matching_has_the_right_density_and_samples():
    def field(y, t, label):
        weights = hk.get_parameter("w", (2, 2, 6), init=jnp.zeros)
        slope, offset = (weights[label] @ jnp.cos(jnp.pi * t * jnp.arange(6.0))).T
        return (slope * y[:, 0] + offset)[:, None]

    def flow():
        return CNF(ODEfunc(field), T=0.5)

    label = np.arange(1000) % 2
    mean, std = np.array([-1.0, 2.0])[label, None], np.array([0.6, 1.5])[label, None]
    x = mean + std * gaussian.ppf((np.arange(1000) // 2 + 0.5) / 500)[:, None]
    loss = hk.transform(lambda: flow().matching_loss(x, context=label, times=8).mean())

    @jax.jit
    def step(params, i, rate):
        gradient = jax.grad(loss.apply)(params, jax.random.fold_in(KEY, i))
        return jax.tree.map(lambda p, g: p - rate * g, params, gradient)

    params = {"ode_func": {"w": np.zeros((2, 2, 6), np.float32)}}
    for i in range(200):
        params = step(params, i, 1.5 * (1 - i / 200))

    def use():
        cnf = flow()
        return cnf.log_prob(x, context=label), cnf((x - mean) / std, context=label, reverse=True)

    logp, samples = run(use, params=params)
    assert np.mean(abs(logp - gaussian(mean, std).logpdf(x)[:, 0])) < 0.05
    assert np.mean(abs(samples - x)) < 0.05  # In one dimension a flow maps quantile to quantile.


def linear_loss(x, context, **options):
    cnf = CNF(ODEfunc(lambda y, t, c: jnp.tanh(hk.Linear(2)(y) + t * c[None])), **options)
    return cnf.matching_loss(x, context=context, noise=jnp.cos(x), times=[0.2, 0.7]).sum()


def test_gradients_match_finite_differences(x64):
    args = normal(3, 2), normal(2)
    apply = hk.transform(linear_loss).apply
    assert_gradient(lambda v: apply(v[0], None, *v[1:]), (random_params(linear_loss, *args), *args))


def test_the_end_time_is_not_trained():
    def model():
        return linear_loss(normal(3, 2), jnp.ones(2), train_T=True)

    gradient = jax.jit(jax.grad(hk.transform(model).apply))(random_params(model), None)
    assert gradient["cnf"]["sqrt_end_time"] == 0 and np.all(gradient["ode_func/linear"]["w"])


@pytest.mark.four_devices
def test_lanes_on_several_devices_give_the_gradient_of_one(x64):
    def lanes(x, context):
        return hk.vmap(linear_loss, split_rng=False)(x, context)

    def gradient(apply):
        return jax.jit(jax.grad(lambda p: apply(p, KEY, x, context).sum()))(params)

    x, context = normal(8, 3, 2), normal(8, 2)
    params, apply = random_params(lanes, x, context), hk.transform(lanes).apply
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    specs = (P(), P(), P("batch"), P("batch"))
    sharded = jax.shard_map(apply, mesh=mesh, in_specs=specs, out_specs=P("batch"))
    jax.tree.map(assert_allclose, gradient(sharded), gradient(apply))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": 0}, "at least 1"),
        ({"times": 0.5}, "1-D array"),
        ({"times": np.ones((2, 5))}, "1-D array"),
        ({"times": []}, "some entries"),
        ({"times": [0.5, 2.0]}, "between 0 and 1"),
        ({"noise": np.ones((3, 5, 2))}, r"\(5, 2\) or \(8, 5, 2\)"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        shapes_at_init(lambda: CNF(ODEfunc(jnp.add)).matching_loss(np.ones((5, 2)), **options))
