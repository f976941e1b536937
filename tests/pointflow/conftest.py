import haiku as hk
import jax
import numpy as np
import pytest

from hk_ode_pointflow import model
from hk_ode_pointflow.config import Config, ModelConfig
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.storage import runs

from .tiny import MEAN, STD


@pytest.fixture(autouse=True)
def _own_cache_folder(monkeypatch, tmp_path_factory):
    """A command in a process of its own would keep its compiled programs in the user's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="session")
def trained():
    """A model with random weights."""
    config = ModelConfig(
        code_size=4, encoder_widths=(8, 8), head_widths=(8,), point_widths=(8,), latent_widths=(8,)
    )
    rng = np.random.default_rng(0)

    def fill(module, name, like):
        if "norm" in module or name == "sqrt_end_time":  # The norms are close to the identity.
            one = name in ("scale", "var", "sqrt_end_time") or "var_ema" in module.split("/")
            return np.full(like.shape, one, like.dtype)
        return rng.uniform(-0.6, 0.6, like.shape).astype(like.dtype)

    templates = model.initial_weights(config)
    params, state = (hk.data_structures.map(fill, template) for template in templates)
    units = Normalisation(tuple(MEAN), tuple(STD), per_axis=True)
    return runs.Trained(Config(model=config), params, state, units)


@pytest.fixture(scope="session")
def stored_runs(trained, tmp_path_factory):
    """A random model; one whose point field is zero, so that a shape is a Gaussian; a NaN one."""
    folder = tmp_path_factory.mktemp("runs")
    for name, factor in {"run": 1, "gaussian": 0, "broken": np.nan}.items():
        params = {
            module: jax.tree.map(lambda x, f=factor: f * x, values)
            if module.startswith("point_flow/field")
            else values
            for module, values in trained.params.items()
        }
        runs.create(folder / name, trained._replace(params=params))
    return folder


@pytest.fixture
def no_overview(monkeypatch):
    """Skips the compilation that a run's overview picture needs."""
    monkeypatch.setattr("hk_ode_pointflow.training.run.save_overview", lambda *_: None)
