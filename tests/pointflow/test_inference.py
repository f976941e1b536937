import dataclasses

import jax
import numpy as np
import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import inference, model
from hk_ode_pointflow.config import Config, ModelConfig
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.storage import runs

from .tiny import CLOUDS, MEAN


def test_per_shape_normalisation_follows_the_input(trained):
    net = inference.Inference(trained._replace(normalisation=Normalisation(per_shape=True)))
    clouds = list(CLOUDS - MEAN)
    moved = [10 * cloud + 7 for cloud in clouds]
    a, b = (pointflow.Model(net).reconstruct(c, 40) for c in (clouds, moved))
    np.testing.assert_allclose(b, 10 * np.array(a) + 7, atol=1e-3)
    expected = np.array(pointflow.Model(net).log_prob(clouds)) - 3 * np.log(10)
    np.testing.assert_allclose(pointflow.Model(net).log_prob(moved), expected, atol=1e-4)


def test_inference_ignores_a_coarse_training_solver(trained):
    coarse = dataclasses.replace(
        trained.config.model, solver="euler", fixed_steps=1, precision="bfloat16"
    )
    a, b = (
        pointflow.Model(inference.Inference(trained._replace(config=Config(model=c)))).log_prob(
            CLOUDS
        )
        for c in (trained.config.model, coarse)
    )
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_cpu_takes_tiles_singly_and_gives_what_an_accelerators_batch_does(trained, monkeypatch):
    sizes = []

    def apply(config, use, options, params, state, x, codes):
        sizes.append(len(x))
        return x + codes[:, None, :3], None

    monkeypatch.setattr(inference.runner, "_apply", apply)
    net, codes, decoded = inference.Inference(trained), np.arange(12).reshape(3, 4), []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda name=backend: name)
        decoded.append(net.decode(inference.Encoded(codes), list(CLOUDS - MEAN)))
    assert sizes == [1, 1, 1, 3]
    np.testing.assert_array_equal(*decoded)


def linear_model(growth, objective="matching"):
    """The point field is `growth * y - code` until t = 1, and every cloud's code is (1, 1, 1)."""
    sizes = {"code_size": 3, "encoder_widths": (2,), "head_widths": (), "point_widths": ()}
    off = dict.fromkeys(["encoder_norm", "latent_flow", "flow_norm", "train_end_time"], False)
    config = ModelConfig(layer="concat", end_time=1.0, **sizes, **off)
    params, state = jax.tree.map(np.zeros_like, model.initial_weights(config))
    params["encoder/mean_0"]["b"] += 1
    params["point_flow/field_0/layer_0"]["w"] += growth * np.eye(3)
    params["point_flow/field_0/layer_0"]["shift_w"][1:] = -np.eye(3)
    trained = runs.Trained(
        Config(objective=objective, model=config), params, state, Normalisation()
    )
    return pointflow.Model(inference.Inference(trained))


def test_a_part_that_was_centred_is_refused_and_a_centred_whole_is_not(monkeypatch):
    """Every completion is a unit Gaussian about the origin."""
    gaussian = linear_model(0)
    codes = lambda parts: inference.Encoded(np.zeros((len(parts), 3)))  # noqa: E731
    monkeypatch.setattr(gaussian._inference, "complete", codes)
    whole = np.random.default_rng(1).normal(size=(20_000, 3))
    part = whole[whole[:, 0] > 1.5]
    assert gaussian.complete([part, whole - whole.mean(0)], 5).shape == (2, 5, 3)
    for centre in (part.mean(0), (part.min(0) + part.max(0)) / 2):
        with pytest.raises(pointflow.UserError, match=r"(?s)does not fit.*do not centre it"):
            gaussian.complete([part - centre], 5)


def test_k_steps_are_k_euler_steps_that_shorten_towards_the_data():
    noise = np.random.default_rng(0).standard_normal((1, 5, 3))
    lengths = np.diff(np.linspace(0, 1, 4) ** 1.5)
    decoded = linear_model(0.9).decode(np.zeros((1, 3)), 5, steps=3)
    np.testing.assert_allclose(decoded, noise * np.prod(1 - 0.9 * lengths), rtol=1e-5)


@pytest.mark.parametrize("objective", ["matching", "likelihood"])
def test_fitting_finds_the_best_code(objective):
    """Without growth, a shape is a unit Gaussian about its code."""
    clouds = np.random.default_rng(0).normal([[[2, 0, 1]], [[0.5, 1, -0.5]]], size=(2, 2048, 3))
    codes = linear_model(0, objective).encode(clouds, fit=300)
    np.testing.assert_allclose(codes, clouds.mean(axis=1), atol=0.04)
