import gc
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

# The tests spend their time compiling small programs, which XLA's older CPU emitters do in half the
# time. XLA aborts on a flag that it does not know, so only versions known to have it get it.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ.get(
        "XLA_FLAGS", ""
    )


@pytest.fixture(scope="module", autouse=True)
def _quick_compiles(request):
    """The library's own tests run each program only a few times, so optimising it does not pay.

    The guards against failure are tested optimised, since they rest on exact zeros and on NaN.
    """
    quick = request.path.parent.name == "tests" and request.path.name != "test_failure.py"
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """JAX's leak checker collects garbage all the time, so spare it the objects that are old."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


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
