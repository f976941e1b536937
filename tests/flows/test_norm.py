"""MovingBatchNorm, and SequentialFlow around it."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from scipy.stats import norm as gaussian

from hk_ode import CNF, MovingBatchNorm, ODEfunc, SequentialFlow

from .tools import KEY, normal, shapes_at_init

WEIGHT, BIAS = np.array([0.3, -0.5]), np.array([1.0, 2.0])
MEAN, VAR = np.array([-1.0, 0.5]), np.array([4.0, 0.25])
SCALE = np.exp(WEIGHT) / np.sqrt(VAR + 1e-4)
PARAMS = {"moving_batch_norm": {"weight": WEIGHT, "bias": BIAS}}
STATE = {"moving_batch_norm": {"mean": MEAN, "var": VAR}}

pytestmark = pytest.mark.usefixtures("x64")


def apply(fn, *args):
    out, state = jax.jit(hk.transform_with_state(fn).apply)(PARAMS, STATE, KEY, *args)
    return jax.tree.map(np.asarray, out), state["moving_batch_norm"]


def assert_moved_towards(state, x, rate=0.1):
    x = x.reshape(-1, 2)
    assert_allclose(state["mean"], (1 - rate) * MEAN + rate * x.mean(0))
    assert_allclose(state["var"], (1 - rate) * VAR + rate * x.var(0, ddof=1))


@pytest.mark.parametrize("is_training", [False, True])
def test_forward_uses_the_running_statistics_and_training_moves_them(is_training):
    def model(x, logpx):
        return MovingBatchNorm(decay_rate=0.7)(x, logpx, is_training=is_training)

    x, logpx = normal(3, 5, 2), normal(3, 5, 1)
    (z, logpz), state = apply(model, x, logpx)
    assert_allclose(z, (x - MEAN) * SCALE + BIAS)
    assert_allclose(logpz, logpx[..., 0] - np.log(SCALE).sum())
    assert_moved_towards(state, x, 0.3 if is_training else 0)


def test_reverse_is_the_inverse_and_moves_nothing():
    z = normal(5, 2)
    (x, logpx), state = apply(
        lambda z: MovingBatchNorm()(z, jnp.zeros(5), reverse=True, is_training=True), z
    )
    assert_allclose(x, (z - BIAS) / SCALE + MEAN)
    assert_allclose(logpx, np.log(SCALE).sum())
    assert_moved_towards(state, z, 0)


def test_density_of_images_counts_every_pixel():
    x = normal(3, 4, 5, 2)
    logp, _ = apply(lambda x: MovingBatchNorm(event_ndims=3).log_prob(x), x)
    assert_allclose(logp, gaussian(MEAN - BIAS / SCALE, 1 / SCALE).logpdf(x).sum((1, 2, 3)))


def test_it_starts_as_the_identity_even_in_training():
    model = hk.transform_with_state(lambda x: MovingBatchNorm(eps=0)(x, is_training=True))
    x = 5 + normal(4, 2)
    assert_allclose(jax.jit(lambda x: model.apply(*model.init(KEY, x), None, x)[0])(x), x)


@pytest.mark.parametrize(("shape", "mean"), [((0, 2), MEAN), ((2,), 0.9 * MEAN + 0.1)])
def test_too_few_rows_leave_the_variance_alone(shape, mean):
    _, state = apply(lambda x: MovingBatchNorm()(x, is_training=True), np.ones(shape))
    assert_allclose(state["mean"], mean)
    assert_allclose(state["var"], VAR)


@pytest.mark.four_devices
@pytest.mark.parametrize("axis", ["batch", None], ids=["shard_map", "jit"])
def test_statistics_are_taken_across_devices(axis):
    model = hk.transform_with_state(
        lambda x: MovingBatchNorm(cross_replica_axis=axis)(x, is_training=True)
    )

    def step(x):
        return model.apply(PARAMS, STATE, None, x)

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    if axis:
        step = jax.shard_map(step, mesh=mesh, in_specs=P("batch"), out_specs=(P("batch"), P()))
    x = normal(8, 2) + np.arange(8)[:, None]
    z, state = jax.jit(step)(jax.device_put(x, jax.NamedSharding(mesh, P("batch"))))
    assert_allclose(z, (x - MEAN) * SCALE + BIAS)
    assert_moved_towards(state["moving_batch_norm"], x)


def chain():
    # The exact trace is 0, but no Rademacher probe gives that.
    func = ODEfunc(lambda y, t, speed: speed * y[..., ::-1])
    return SequentialFlow([MovingBatchNorm(), CNF(func, rtol=1e-10, atol=1e-10)])


def test_a_chain_hands_on_every_option():
    def model(x):
        return chain().log_prob(x, context=0.5, is_training=True, divergence="exact")

    x = normal(5, 2)
    logp, state = apply(model, x)
    y = (x - MEAN) * SCALE + BIAS
    z = np.cosh(0.5) * y + np.sinh(0.5) * y[:, ::-1]
    assert_allclose(logp, gaussian.logpdf(z).sum(-1) + np.log(SCALE).sum())
    assert_moved_towards(state, x)


def test_a_chain_reverses_in_the_opposite_order():
    z = normal(5, 2)
    x, _ = apply(lambda z: chain()(z, context=0.5, reverse=True), z)
    assert_allclose(x, (np.cosh(0.5) * z - np.sinh(0.5) * z[:, ::-1] - BIAS) / SCALE + MEAN)


def test_an_empty_chain_is_the_standard_normal():
    x = normal(5, 2)
    assert_allclose(
        apply(lambda x: SequentialFlow([]).log_prob(x), x)[0], gaussian.logpdf(x).sum(1)
    )


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: MovingBatchNorm(decay_rate=1.5), "decay_rate"),
        (lambda: MovingBatchNorm(eps=-1), "eps"),
        (lambda: MovingBatchNorm(event_ndims=0), "at least 1"),
        (lambda: MovingBatchNorm()(np.ones((5, 2)), np.ones(2)), r"needs \(5,\)"),
        (lambda: SequentialFlow([MovingBatchNorm(), MovingBatchNorm(event_ndims=3)]), "the same"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, message):
    with pytest.raises(ValueError, match=message):
        shapes_at_init(misuse)
