import jax
import numpy as np
from scipy import stats

from hk_ode_pointflow import model
from hk_ode_pointflow.model.targets import mean_pairs

from .. import tiny


def test_the_mean_pair_meets_at_the_same_place_and_is_the_posterior_mean():
    rng = np.random.default_rng(0)
    cloud, noise = rng.normal(size=(50, 3)), rng.normal(size=(6, 3))
    times, scale = np.array([0, 1e-5, 0.01, 0.2, 0.7, 1]), np.array([0.5, 1, 3])
    x, z = jax.jit(mean_pairs)(*map(np.float32, (cloud[:6], noise, times, cloud, scale)))
    t = times[:, None]
    meeting = (1 - t) * scale * cloud[:6] + t * noise
    np.testing.assert_allclose((1 - t) * scale * np.array(x) + t * np.array(z), meeting, atol=1e-5)
    np.testing.assert_allclose(z[:2], noise[:2], atol=1e-6)
    for row in range(2, 6):
        centres = (1 - t[row]) * scale * cloud
        weights = stats.norm.pdf(meeting[row], centres, t[row]).prod(axis=1)
        np.testing.assert_allclose(x[row], np.average(cloud, 0, weights), atol=1e-5)


def test_averaged_targets_keep_the_expected_gradient_through_any_norms_and_lower_its_noise():
    config = tiny.config("paper", None, {"train_end_time": False}).model
    params, state = tiny.weights(config)
    state["point_flow/norm_0"].update(mean=np.float32([1, 0, 0]), var=np.float32([0.3, 1, 4]))
    params["point_flow/norm_1"].update(weight=np.float32([0.5, 0, -1]), bias=np.float32([0, 1, 0]))
    draws = 4000
    clouds = np.random.default_rng(0).normal(size=(draws, 32, 3)).astype(np.float32) ** 2
    keys = jax.random.split(jax.random.key(0), draws)

    def gradients(among):
        def loss(codes):
            def use(net):
                groups = clouds[:, :4, None]
                return net.point_flow.matching_loss(groups, codes, keys, 1, among=among).sum()

            return model.apply(config, params, state, use)

        return np.array(jax.jit(jax.grad(loss))(np.zeros((draws, 4), np.float32)))

    plain, averaged = gradients(None), gradients(clouds)
    change = averaged - plain
    assert (np.abs(change.mean(0)) < 4 * change.std(0) / draws**0.5).all()
    # The law of total variance: averaging removes just the variance of the change.
    np.testing.assert_allclose(plain.var(0) - averaged.var(0), change.var(0), rtol=0.25)
    assert (change.var(0) > 0.1 * plain.var(0)).all()
