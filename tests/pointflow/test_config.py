import json

import numpy as np
import pytest

from hk_ode_pointflow.config import ModelConfig, updated
from hk_ode_pointflow.errors import UserError


@pytest.mark.parametrize(
    "change", [{"code_size": 0}, {"point_widths": [4, -1]}, {"tolerance": np.nan}, {"layer": "x"}]
)
def test_bad_options_are_named(change):
    with pytest.raises(UserError, match=next(iter(change))):
        updated(ModelConfig(), change)


@pytest.mark.parametrize(
    "change",
    [
        {"code_size": 4.5},
        {"code_size": True},
        {"point_widths": 8},
        {"tolerance": "1e-3"},
        {"flow_norm": 0},
    ],
)
def test_options_of_the_wrong_type_are_named(change):
    with pytest.raises(UserError, match=f"{next(iter(change))} is .*, but must be of type"):
        updated(ModelConfig(), change)


def test_numpy_values_become_ones_that_json_can_store():
    config = updated(ModelConfig(), {"code_size": np.int64(4), "head_widths": np.array([8, 8])})
    assert json.dumps([config.code_size, config.head_widths]) == "[4, [8, 8]]"
