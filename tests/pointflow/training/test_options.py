import pytest

from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.training.options import new_config


def test_a_solver_implies_likelihood():
    assert new_config({"model": {}}).objective == "matching"
    assert new_config({"model": {"solver": "jax"}}).objective == "likelihood"


def test_an_imported_run_trains_only_on_data_that_is_named(stored_runs):
    changes = {"model": {}, "init": str(stored_runs / "run")}
    with pytest.raises(UserError, match="Give `data=`"):
        new_config(changes)
    assert new_config(changes | {"data": "mine"}).data == "mine"
