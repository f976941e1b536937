import dataclasses

import numpy as np

from hk_ode_pointflow import inference
from hk_ode_pointflow.config import Config
from hk_ode_pointflow.data.normalisation import Normalisation

from .tiny import CLOUDS, MEAN


def test_per_shape_normalisation_follows_the_input(trained):
    net = inference.Inference(trained._replace(normalisation=Normalisation(per_shape=True)))
    clouds = list(CLOUDS - MEAN)
    moved = [10 * cloud + 7 for cloud in clouds]
    a, b = (net.reconstruct(c, [40] * 3, np.random.default_rng(0)) for c in (clouds, moved))
    np.testing.assert_allclose(b, 10 * np.array(a) + 7, atol=1e-3)
    expected = np.array(net.log_prob(clouds, clouds)) - 3 * np.log(10)
    np.testing.assert_allclose(net.log_prob(moved, moved), expected, atol=1e-4)


def test_inference_ignores_a_coarse_training_solver(trained):
    coarse = dataclasses.replace(
        trained.config.model, solver="euler", fixed_steps=1, precision="bfloat16"
    )
    a, b = (
        inference.Inference(trained._replace(config=Config(model=c))).log_prob(CLOUDS, CLOUDS)
        for c in (trained.config.model, coarse)
    )
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_a_cpu_takes_tiles_singly_and_gives_what_an_accelerators_batch_does(trained, monkeypatch):
    sizes = []

    def apply(config, use, options, params, state, x, codes):
        sizes.append(len(x))
        return x + codes[:, None, :3], None

    monkeypatch.setattr(inference, "_apply", apply)
    net, codes, decoded = inference.Inference(trained), np.arange(12).reshape(3, 4), []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(inference.jax, "default_backend", lambda name=backend: name)
        decoded.append(net.decode(codes, list(CLOUDS - MEAN)))
    assert sizes == [1, 1, 1, 3]
    np.testing.assert_array_equal(*decoded)
