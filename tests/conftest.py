import gc
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.

jax.config.update("jax_traceback_in_locations_limit", 0)  # Only profiles need these, and they cost.
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not only the core tier")


def pytest_configure(config):
    """The core tier runs unless other tests are asked for, and compiles as users' programs do."""
    named = config.args_source == pytest.Config.ArgsSource.ARGS or config.option.keyword
    if not (config.getoption("all") or named or config.option.markexpr):
        config.option.markexpr = "core"
    # The tests spend their time compiling. XLA takes less than half as long with its older code
    # generator and without its costly loop optimisations. Other workers keep the cores busy, so
    # threads would only wait. XLA aborts on an unknown flag, so only versions known to have these
    # get them.
    if config.getoption("all") and jax.__version_info__ < (0, 11):
        quicker = (
            "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
            "--xla_llvm_disable_expensive_passes=true --xla_llvm_enable_alias_scope_metadata=false "
            "--xla_llvm_enable_noalias_metadata=false "
            "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling=1 "
            "--xla_disable_hlo_passes=while-loop-invariant-code-motion,cpu-parallel-task-assigner "
            "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_multi_thread_eigen=false "
            "--xla_cpu_enable_concurrency_optimized_scheduler=false"
        )
        os.environ.setdefault("XLA_FLAGS", quicker)


def pytest_sessionstart(session):
    """Says which devices the tests take, also under -q."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"The tests take {jax.device_count()} {jax.devices()[0].device_kind} device(s).")


def pytest_runtest_setup(item):
    if item.get_closest_marker("four_devices") and jax.device_count() < 4:
        pytest.skip("needs four devices; JAX_PLATFORMS=cpu gives them")


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory):
    """Many tests compile the same programs, which workers share through a folder of this run."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _optimizations(request):
    """Accuracy is tested as users compute it. Under `--all`, marked tests compile faster."""
    marked = request.config.getoption("all") and "unoptimized" in request.keywords
    jax.config.update("jax_disable_most_optimizations", marked)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module", autouse=True)
def _strict_promotion(request):
    """The library must work for users who forbid implicit promotion. Its applications need not."""
    applications = "pointflow", "test_benchmarks.py", "test_docs.py", "test_examples.py"
    if request.path.relative_to(Path(__file__).parent).parts[0] in applications:
        yield
        return
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def _explicit_default(request, monkeypatch):
    """These tests of resets are not stiff, so the default solver compiles no implicit steps."""
    if request.path.parent.name == "_switches" or request.path.stem in (
        "test_events",
        "test_jumps",
    ):
        monkeypatch.setattr("hk_ode._solvers._MAX_FOR_SWITCHING", 0)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Spares the garbage collector JAX's caches, which it would walk through again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def outside_data():
    """The folder of airplanes, sample files and reference numbers, which cannot be shipped."""
    if not os.environ.get("HK_ODE_TEST_DATA"):
        pytest.skip("HK_ODE_TEST_DATA is not set")
    return Path(os.environ["HK_ODE_TEST_DATA"])


@pytest.fixture
def x64():
    """The setting is global, because callbacks may run on XLA's threads, outside any context.

    A TPU only emulates float64 and has no complex128, so beside one these tests take the CPU.
    """
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with jax.default_device("cpu" if jax.default_backend() == "tpu" else None):
        yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def standard_promotion():
    """For tests whose own field mixes dtypes, or whose peers do, as Haiku's batch norm does."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
