import haiku as hk
import jax
import numpy as np
import pytest
from scipy import stats

import hk_ode
from hk_ode_pointflow import model
from hk_ode_pointflow.training import losses
from hk_ode_pointflow.training.batches import Batch

from .. import tiny


def loss_of(config, state, batch):
    def loss(params):
        return model.apply(config.model, params, state, lambda m: losses.loss(m, config, batch))

    return loss


def test_loss_with_still_fields_is_the_gaussian_bound():
    changes = {"flow_norm": False, "encoder_norm": False, "code_std": 1e-6, "solver": "euler"}
    terms = {"recon_weight": 2.0, "prior_weight": 3.0, "entropy_weight": 5.0}
    config, batch = tiny.config("paper", None, changes, terms), tiny.batch()
    params, state = tiny.weights(config.model)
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
    params, state = tiny.weights(config.model)
    params = hk.data_structures.map(lambda module, _, p: p * ("field" not in module), params)
    params["point_flow/field_0/layer_1"]["b"] += 2
    _, figures, _ = jax.jit(loss_of(config, state, tiny.batch()))(params)
    assert figures.keys() == {"loss", "recon", "point_solver_steps"}
    np.testing.assert_allclose(figures["loss"] - figures["recon"], 0.1 * 2**2 * 0.5, rtol=1e-4)


def test_matching_moves_neither_the_norms_nor_the_codes_towards_a_smaller_loss():
    config = tiny.config(
        "small", "matching", tiny.FEW_FEATURES, training={"recon_weight": 0, "kl_weight": 0}
    )
    params, state = tiny.weights(config.model)
    loss = loss_of(config, state, tiny.batch())
    grads = jax.jit(jax.grad(lambda params: loss(params).total.sum()))(params)
    moved = {module for module, _, grad in hk.data_structures.traverse(grads) if grad.any()}
    assert moved == {module for module in params if module.startswith("latent_flow/field")}


@pytest.mark.unoptimized
def test_stretched_shapes_teach_the_point_flow_but_not_the_prior():
    keys = np.arange(64, dtype=np.uint32).reshape(32, 2)
    batch = Batch(np.float32(tiny.clouds(32, 16)), keys)

    def terms(stretch):
        options = {"stretch": stretch, "recon_weight": 0, "kl_weight": 0}
        config = tiny.config("small", "matching", tiny.FEW_FEATURES, training=options)
        params, state = tiny.weights(config.model)
        prior, figures, _ = jax.jit(loss_of(config, state, batch))(params)
        return prior, figures["recon"]

    (prior, recon), (plain_prior, plain_recon) = terms(0.5), terms(0.0)
    same = np.isclose(recon, plain_recon, rtol=1e-5)
    assert 8 <= same.sum() <= 24 and (plain_prior > 0).all()
    np.testing.assert_allclose(prior, plain_prior * same, rtol=1e-4)


def test_a_shapes_key_gives_the_random_draws_of_the_first_release():
    """Otherwise a resumed run would differ from an unbroken one. Three shapes are stretched."""
    config = tiny.config("small", "matching", training={"time_power": 2.0, "target_points": 0})
    params, state = model.initial_weights(config.model)
    loss = jax.jit(loss_of(config, state, tiny.batch()))(params)
    np.testing.assert_allclose(loss.total, [1.7124865, 2.8237638, 1.8959302, 2.1760798], rtol=1e-5)
