import numpy as np
import pandas as pd
import pytest

from hk_ode import Density


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])


@pytest.fixture
def untrained():
    """Fits with no time to train, which tests everything but the flow without compiling it."""

    def fit(table, context=None, bounds=None):
        with pytest.warns(UserWarning, match="the time ran out before training"):
            return Density(bounds).fit(table, context, minutes=1e-9)

    return fit
