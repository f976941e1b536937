import dataclasses

import haiku as hk
import jax
import numpy as np
import pytest
from scipy import stats

import hk_ode
from hk_ode_pointflow import losses, model
from hk_ode_pointflow.batches import Batch
from hk_ode_pointflow.config import ModelConfig, preset, updated
from hk_ode_pointflow.errors import UserError

from . import tiny
from .tiny import quick_compiles  # noqa: F401


def weights(config, dtype=np.float32):
    return jax.tree.map(lambda x: np.asarray(x, dtype), model.fresh(config))


def loss_of(config, state, batch):
    def loss(params):
        return model.apply(config.model, params, state, lambda m: losses.loss(m, config, batch))

    return loss


def test_paper_preset_has_the_papers_parameters():
    params, _ = model.fresh(preset("paper").model)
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


def test_density_obeys_the_change_of_variables_and_the_flow_inverts(x64):
    config = tiny.config("small", None, {"point_blocks": 2, "tolerance": 1e-9}).model
    params, state = weights(config, np.float64)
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
    a, b, c = jax.jit(lambda *w: model.apply(config, *w, log_prob))(*weights(config))
    np.testing.assert_allclose(a, c, atol=1e-6)
    assert np.abs(a - b).max() > 1e-3


def test_loss_with_still_fields_is_the_gaussian_bound():
    changes = {"flow_norm": False, "encoder_norm": False, "code_std": 1e-6, "solver": "euler"}
    terms = {"recon_weight": 2.0, "prior_weight": 3.0, "entropy_weight": 5.0}
    config, batch = tiny.config("paper", None, changes, terms), tiny.batch()
    params, state = weights(config.model)
    params = hk.data_structures.map(lambda module, _, p: p * ("field" not in module), params)
    mean, logvar = model.apply(config.model, params, state, lambda m: m.encode(batch.clouds))
    expected = (
        -2 * stats.norm.logpdf(batch.clouds).sum((1, 2))
        - 3 * stats.norm.logpdf(mean).sum(1)
        - 5 * stats.norm(scale=np.exp(logvar / 2)).entropy().sum(1)
    )
    loss, _, status = jax.jit(loss_of(config, state, batch))(params)
    np.testing.assert_allclose(loss, expected / (16 * 3), rtol=1e-5)
    assert (status == hk_ode.Status.OK).all()


def test_auto_encoder_penalises_a_constant_drift_by_its_kinetic_energy():
    changes = {"deterministic": True, "latent_flow": False, "layer": "ignore", "solver": "euler"}
    config = tiny.config("paper", None, changes, {"kinetic_weight": 0.1, "jacobian_weight": 1.0})
    params, state = weights(config.model)
    params = hk.data_structures.map(lambda module, _, p: p * ("field" not in module), params)
    params["point_flow/field_0/layer_1"]["b"] += 2
    _, figures, _ = jax.jit(loss_of(config, state, tiny.batch()))(params)
    assert figures.keys() == {"loss", "recon", "point_solver_steps"}
    np.testing.assert_allclose(figures["loss"] - figures["recon"], 0.1 * 2**2 * 0.5, rtol=1e-4)


def test_matching_moves_neither_the_norms_nor_the_codes_towards_a_smaller_loss():
    config = tiny.config("small", "matching", training={"recon_weight": 0, "kl_weight": 0})
    params, state = weights(config.model)
    loss = loss_of(config, state, tiny.batch())
    grads = jax.jit(jax.grad(lambda params: loss(params)[0].sum()))(params)
    moved = {module for module, _, grad in hk.data_structures.traverse(grads) if grad.any()}
    assert moved == {module for module in params if module.startswith("latent_flow/field")}


def test_training_pools_to_the_value_and_gradient_of_a_plain_maximum():
    config = tiny.config("small", None).model
    params, state = weights(config)
    clouds = np.float32(tiny.clouds(3, 40))
    clouds[0, 20:] = clouds[0, :20]  # Every maximum of this shape is a tie.

    def pooled(is_training):
        def total(m):
            return (m.encode.pool(clouds, is_training) ** 2).sum()

        return jax.jit(jax.value_and_grad(lambda p: model.apply(config, p, state, total)))(params)

    for got, plain in zip(*map(jax.tree.leaves, (pooled(True), pooled(False))), strict=True):
        np.testing.assert_allclose(got, plain, rtol=1e-5, atol=1e-5)


def test_stretched_shapes_teach_the_point_flow_but_not_the_prior():
    keys = np.arange(64, dtype=np.uint32).reshape(32, 2)
    batch = Batch(np.float32(tiny.clouds(32, 16)), keys)

    def terms(stretch):
        options = {"stretch": stretch, "recon_weight": 0, "kl_weight": 0}
        config = tiny.config("small", "matching", training=options)
        params, state = weights(config.model)
        prior, figures, _ = jax.jit(loss_of(config, state, batch))(params)
        return prior, figures["recon"]

    (prior, recon), (plain_prior, plain_recon) = terms(0.5), terms(0.0)
    same = np.isclose(recon, plain_recon, rtol=1e-5)
    assert 8 <= same.sum() <= 24 and (plain_prior > 0).all()
    np.testing.assert_allclose(prior, plain_prior * same, rtol=1e-4)


def test_default_tolerances_keep_step_counts_sane_with_a_bfloat16_field():
    for name in ("small", "paper"):
        config = tiny.config(name, "likelihood", {"point_widths": (64, 64)}).model
        params, state = weights(config)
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


@pytest.mark.parametrize(
    "change", [{"code_size": 0}, {"point_widths": [4, -1]}, {"tolerance": np.nan}, {"layer": "x"}]
)
def test_bad_options_are_named(change):
    with pytest.raises(UserError, match=next(iter(change))):
        updated(ModelConfig(), change)
