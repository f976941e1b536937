"""A model small enough to compile in seconds, and the flags that train it."""

import jax
import numpy as np
import pytest

from hk_ode_pointflow import cli, runs
from hk_ode_pointflow.batches import Batch
from hk_ode_pointflow.config import preset, updated

MODEL = {
    "code_size": 4,
    "encoder_widths": (16, 16),
    "head_widths": (),
    "point_widths": (16,),
    "latent_widths": (8,),
}
TRAINING = {"batch_size": 4, "points": 16, "encoder_points": 16}


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """A module that imports this spends less time compiling and more running."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def config(name, objective, model=None, training=None):
    changes = {"model": MODEL | (model or {}), "training": TRAINING | (training or {})}
    return updated(preset(name, objective), changes)


def clouds(count=6, points=64):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, points, 3)) * rng.uniform(0.5, 1.5, (count, 1, 3))


def batch(dtype=np.float32):
    return Batch(clouds(4, 16).astype(dtype), np.arange(8, dtype=np.uint32).reshape(4, 2))


def arguments(out, data, *more):
    flags = ["train", "--out", out, "--data", data]
    for section, options in (("model", MODEL), ("training", TRAINING)):
        for name, value in options.items():
            flags += [f"--{section}.{name.replace('_', '-')}", *np.atleast_1d(value)]
    return [str(flag) for flag in (*flags, *more)]


def train(out, data, *more):
    return cli.main(arguments(out, data, *more))


def assert_same_checkpoint(first, second):
    first, second = runs.restore(first), runs.restore(second)
    assert first.keys() == second.keys()
    for key in first.keys() - {"progress:seconds"}:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)
