"""Flows on the sphere and the torus, against quadrature and closed forms."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import CNF, Flow, ODEfunc, ODEnet, SequentialFlow, Sphere, Standardize, Torus

KEY = jax.random.key(0)


def sphere_grid():
    """Returns quadrature points and weights: Gauss-Legendre in height, and uniform in longitude."""
    heights, weights = np.polynomial.legendre.leggauss(32)
    z, angle = (x.ravel() for x in np.meshgrid(heights, np.arange(64) * np.pi / 32, indexing="ij"))
    radius = np.sqrt(1 - z**2)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), z], 1)
    return points, np.repeat(weights, 64) * np.pi / 32


def torus_grid():
    """The grid covers 0 to 2π, so half of its angles are outside the range of the results."""
    angles = np.arange(48) * np.pi / 24
    points = np.stack(np.meshgrid(angles, angles), -1).reshape(-1, 2)
    return points, np.full(len(points), (np.pi / 24) ** 2)


@pytest.mark.parametrize(("manifold", "grid"), [(Sphere(), sphere_grid), (Torus(), torus_grid)])
def test_any_weights_give_a_density_that_integrates_to_one_and_fits_the_samples(manifold, grid):
    points, weights = map(np.float32, grid())

    @hk.transform
    def model():
        flow = SequentialFlow([CNF(ODEfunc(ODEnet([8])), manifold=manifold, isolate_rows=False)])
        return flow.log_prob(points), flow.sample((20_000, points.shape[1]))

    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.7, x.shape)), shapes)
    logp, samples = jax.device_get(jax.jit(model.apply)(params, KEY))
    masses = weights * np.exp(logp)
    assert np.ptp(logp) > 1
    assert_allclose(masses.sum(), 1, atol=1e-4)
    assert_allclose(np.sin(samples).mean(0), masses @ np.sin(points), atol=0.02)
    if manifold == Sphere():
        assert_allclose(np.linalg.norm(samples, axis=1), 1, atol=1e-6)
    else:
        assert np.abs(samples).max() <= np.float32(np.pi)


def run(fn, *args):
    return hk.transform(fn).apply({}, KEY, *args)


def test_a_drift_to_one_pole_has_the_known_density_and_a_bad_row_is_alone():
    """The height obeys z' = 1 - z², and area is uniform in it. The radial part must not count."""

    def log_prob(x):
        field = lambda y, t: jnp.array([[0, 0, 1.0]]) + 3 * y  # noqa: E731
        return CNF(ODEfunc(field), manifold=Sphere()).log_prob(x)

    x = np.float32([[0.6, 0, 0.8], [0, 1, 0], [0, 0.8, -0.6], [2, 0, 0]])
    exact = -2 * np.log(np.cosh(1) + x[:3, 2] * np.sinh(1)) - np.log(4 * np.pi)
    assert_allclose(jax.jit(lambda x: run(log_prob, x))(x), [*exact, np.nan], atol=1e-4)


def test_matching_follows_the_shortest_paths():
    def loss(manifold, field, x, noise):
        flow = CNF(ODEfunc(field), manifold=manifold)
        return flow.matching_loss(jnp.array([x]), noise=jnp.array([noise]), times=[0, 0.3, 1])

    def turn(rate):
        """A rotation about the third axis."""
        return lambda y, t: rate * jnp.stack([-y[:, 1], y[:, 0], 0 * y[:, 2]], 1)

    ends = [1.0, 0, 0], [np.cos(2.5), np.sin(2.5), 0]
    assert_allclose(run(lambda: loss(Sphere(), turn(2.5), *ends)), 0, atol=1e-10)
    assert_allclose(run(lambda: loss(Sphere(), turn(1.5), *ends)), 1 / 3, rtol=1e-5)
    assert run(lambda: loss(Sphere(), turn(0), ends[0], ends[0])) == 0
    around = run(
        lambda: loss(Torus(), lambda y, t: 0.5 * y[:, ::-1] * np.float32([[-1, 1]]), [3.0], [-3.0])
    )
    assert_allclose(around, (2 * np.pi - 6 - 0.5) ** 2, rtol=1e-4)


def on(manifold, **options):
    return CNF(ODEfunc(lambda y, t: y), manifold=manifold, **options)


class Wrapper(Flow):
    def transform(self, x, **options):
        return on(Sphere()).transform(x, **options)


@pytest.mark.core
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: on(Sphere()).log_prob(jnp.array([[48.1, 11.6]])), ValueError, "latitudes"),
        (lambda: on(Sphere()).log_prob(jnp.ones((3, 1))), ValueError, "Torus"),
        (lambda: Wrapper().log_prob(jnp.eye(3)[0]), ValueError, "base is normal"),
        (lambda: on(Sphere), TypeError, r"hk_ode\.Sphere\(\)"),
        (lambda: on(Torus(), event_ndims=0), ValueError, "last axis"),
        (lambda: on(Torus(), base=lambda context: None), ValueError, "uniform"),
        (lambda: SequentialFlow([on(Torus())], base=lambda context: None), ValueError, "uniform"),
        (
            lambda: SequentialFlow([Standardize(0.0, 2.0), on(Sphere())]),
            ValueError,
            "same manifold",
        ),
    ],
)
def test_what_has_no_meaning_on_a_manifold_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        run(call)
