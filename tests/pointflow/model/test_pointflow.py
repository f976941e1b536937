import dataclasses

import haiku as hk
import jax
import numpy as np
import pytest
from scipy import stats

import hk_ode
from hk_ode_pointflow import model
from hk_ode_pointflow.config import preset

from .. import tiny


@pytest.mark.unoptimized
def test_paper_preset_has_the_papers_parameters():
    params, _ = model.initial_weights(preset("paper").model)
    counts = {
        part: sum(p.size for name, _, p in hk.data_structures.traverse(params) if part in name)
        for part in ("encoder", "point_flow", "latent_flow", "")
    }
    assert counts == {
        "encoder": 546_688,
        "point_flow": 927_513,
        "latent_flow": 134_145,
        "": 1_608_346,
    }


@pytest.mark.unoptimized
def test_density_obeys_the_change_of_variables_and_the_flow_inverts(x64):
    config = tiny.config("small", None, {"point_blocks": 2, "tolerance": 1e-9}).model
    params, state = tiny.weights(config, np.float64)
    params["point_flow/norm_1"]["weight"] += 0.3
    x, codes = tiny.clouds(2, 1), tiny.clouds(2, 4)[..., 0]

    @jax.jit(static_argnames=("divergence", "reverse", "frames"))
    def flow(x, **options):
        return model.apply(config, params, state, lambda m: m.point_flow(x, codes, **options))

    def moved(x):
        return flow(x, divergence="exact").x[:, 0]

    out = flow(x, divergence="exact")
    jacobians = np.stack([(moved(x + h) - moved(x - h)) / 2e-4 for h in 1e-4 * np.eye(3)], -1)
    expected = stats.norm.logpdf(moved(x)).sum(-1) + np.linalg.slogdet(jacobians)[1]
    np.testing.assert_allclose(out.log_prob[:, 0], expected, atol=1e-4)

    back = flow(out.x, reverse=True, frames=3)
    np.testing.assert_allclose(back.x, x, atol=1e-6)
    assert back.path.shape == (2, 6, 1, 3)
    np.testing.assert_allclose(back.path[:, -1], back.x, atol=1e-12)


def test_a_shapes_probes_come_from_its_own_key():
    config = tiny.config("paper", None, {"solver": "euler", "fixed_steps": 1}).model
    x, codes = np.tile(tiny.clouds(1), (3, 1, 1)), np.ones((3, 4))
    keys = jax.random.split(jax.random.key(0))[np.array([0, 1, 0])]

    def log_prob(m):
        return m.point_flow(x, codes, divergence="hutchinson", keys=keys).log_prob

    x, codes = x.astype(np.float32), codes.astype(np.float32)
    a, b, c = jax.jit(lambda *w: model.apply(config, *w, log_prob))(*tiny.weights(config))
    np.testing.assert_allclose(a, c, atol=1e-6)
    assert np.abs(a - b).max() > 1e-3


def test_training_pools_to_the_value_and_gradient_of_a_plain_maximum():
    config = tiny.config("small", None).model
    params, state = tiny.weights(config)
    clouds = np.float32(tiny.clouds(3, 40))
    clouds[0, 20:] = clouds[0, :20]  # Every maximum of this shape is a tie.

    def pooled(is_training):
        def total(m):
            return (m.encode.pool(clouds, is_training) ** 2).sum()

        return jax.jit(jax.value_and_grad(lambda p: model.apply(config, p, state, total)))(params)

    for got, plain in zip(*map(jax.tree.leaves, (pooled(True), pooled(False))), strict=True):
        np.testing.assert_allclose(got, plain, rtol=1e-5, atol=1e-5)


def test_default_tolerances_keep_step_counts_sane_with_a_bfloat16_field():
    for name in ("small", "paper"):
        config = tiny.config(name, "likelihood", {"point_widths": (64, 64)}).model
        params, state = tiny.weights(config)
        params = hk.data_structures.map(lambda _, n, p: p * (3 if n == "w" else 1), params)
        x, codes = np.float32(tiny.clouds(2)), np.ones((2, 4), np.float32)

        def steps(precision, config=config, both=(params, state), inputs=(x, codes)):
            def solve(m):
                return m.point_flow(*inputs, divergence="exact")

            rounded = dataclasses.replace(config, precision=precision)
            out = jax.jit(lambda: model.apply(rounded, *both, solve))()
            assert (out.status == hk_ode.Status.OK).all()
            return out.num_steps.sum()

        assert steps("bfloat16") <= 3 * steps(config.precision)
