import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session")
def outside_data():
    """The folder of airplanes, sample files and reference numbers, which cannot be shipped."""
    if not os.environ.get("HK_ODE_TEST_DATA"):
        pytest.skip("HK_ODE_TEST_DATA is not set")
    return Path(os.environ["HK_ODE_TEST_DATA"])


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
