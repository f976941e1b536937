import pytest

from hk_ode_pointflow.config import Config, ModelConfig
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.storage.runs import Settings
from hk_ode_pointflow.training.options import new_config, resumed_config


def test_a_solver_implies_likelihood():
    assert new_config({"model": {}}).objective == "matching"
    assert new_config({"model": {"solver": "jax"}}).objective == "likelihood"


def test_an_imported_run_trains_only_on_data_that_is_named(stored_runs):
    changes = {"model": {}, "init": str(stored_runs / "run")}
    with pytest.raises(UserError, match="Give `data=`"):
        new_config(changes)
    assert new_config(changes | {"data": "mine"}).data == "mine"


def test_a_biased_gradient_must_be_accepted_unless_the_run_began_with_it(tmp_path, caplog):
    changes = {"model": {"activation": "relu"}, "objective": "likelihood"}
    with pytest.raises(UserError, match=r"biased with relu.*training.biased_gradient="):
        new_config(changes)
    assert new_config(changes | {"training": {"biased_gradient": True}}).has_biased_gradient
    stored = Settings(Config(model=ModelConfig(activation="relu")), None, 8, None)
    assert resumed_config(tmp_path, stored, {}) == stored.config and "biased" in caplog.text
