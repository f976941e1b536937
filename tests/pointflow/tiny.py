"""A model small enough to compile in seconds, and the flags that train it."""

import contextlib
from pathlib import Path

import jax
import numpy as np
import pytest

from hk_ode_pointflow import cli, model
from hk_ode_pointflow.config import preset, updated
from hk_ode_pointflow.data import Shape
from hk_ode_pointflow.storage import checkpoints
from hk_ode_pointflow.training.batches import Batch

MODEL = {
    "code_size": 4,
    "encoder_widths": (16, 16),
    "head_widths": (),
    "point_widths": (16,),
    "latent_widths": (8,),
}
# The small preset's extra inputs, each at its least, since every sine takes time to compile.
FEW_FEATURES = {"octaves": 1, "encoder_octaves": 1, "embedding": 8}
TRAINING = {"batch_size": 4, "points": 16, "encoder_points": 16, "closing": 0}
SCRIPT = Path(__file__).parents[2] / "examples/pointflow/train.py"

# Runs that earlier releases wrote. Format 2's was trained on the `clouds` of its expected.npz.
# Format 3's is conditional, on the built-in shapes. Format 4's is that run, trained on to step 5
# with a milestone at step 4, and stopped after two of the five steps of its closing stage.
RUN_FORMAT_1, RUN_FORMAT_2, RUN_FORMAT_3, RUN_FORMAT_4 = (
    Path(__file__).with_name(f"run_format_{n}") for n in (1, 2, 3, 4)
)

# The units of the `trained` fixture, and clouds in them.
MEAN, STD = np.array([4e6, -2e6, 30.0]), np.array([2.0, 3.0, 0.5])
CLOUDS = MEAN + STD * np.random.default_rng(0).normal(size=(3, 40, 3))


def config(name, objective, model=None, training=None):
    changes = {"model": MODEL | (model or {}), "training": TRAINING | (training or {})}
    return updated(preset(name, objective), changes)


def clouds(count=6, points=64):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, points, 3)) * rng.uniform(0.5, 1.5, (count, 1, 3))


def shapes_of(clouds):
    return [Shape.from_points(str(i), cloud) for i, cloud in enumerate(clouds)]


def weights(config, dtype=np.float32):
    return jax.tree.map(lambda x: np.asarray(x, dtype), model.initial_weights(config))


def batch(dtype=np.float32):
    return Batch(clouds(4, 16).astype(dtype), np.arange(8, dtype=np.uint32).reshape(4, 2))


def arguments(out, data, *more):
    flags = ["train", "--out", out, "--data", data]
    for section, options in (("model", MODEL | FEW_FEATURES), ("training", TRAINING)):
        for name, value in options.items():
            flags += [f"--{section}.{name.replace('_', '-')}", *np.atleast_1d(value)]
    return [str(flag) for flag in (*flags, *more)]


def train(out, data, *more):
    return cli.main(arguments(out, data, *more))


@contextlib.contextmanager
def full_disk(room):
    """No file can grow beyond this many bytes."""
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_same_checkpoint(first, second):
    first, second = checkpoints.restore(first), checkpoints.restore(second)
    assert first.keys() == second.keys()
    for key in first.keys() - {"progress:seconds"}:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)
