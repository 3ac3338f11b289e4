import gc
import os

# Before JAX starts: no search for accelerators or cloud hosts, and four devices for the parallel tests.
PLATFORM = os.environ["JAX_PLATFORMS"] = os.environ.get("ROBUSTLR_TEST_PLATFORM", "cpu")
os.environ["JAX_PLATFORMS"] += "" if PLATFORM == "cpu" else ",cpu"  # Callbacks run there.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The matrices are small, and idle threads spin on the other worker's core.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Most tests spend their time compiling, not running. Subprocesses keep the usual optimiser, unless `compile_quickly`.
jax.config.update("jax_disable_most_optimizations", PLATFORM == "cpu")
# The older code generator compiles twice as fast. XLA aborts at a flag that it does not know, hence the version.
OLDER_GENERATOR = {}
if PLATFORM == "cpu" and jax.__version_info__[:2] == (0, 10) and "XLA_FLAGS" not in os.environ:
    OLDER_GENERATOR["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ |= OLDER_GENERATOR
    jax.devices()
    del os.environ["XLA_FLAGS"]
if PLATFORM != "cpu":  # The tolerances are float32's, and accelerators round products more coarsely by default.
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(request):
    """All workers and subprocesses share one cache, which lasts until `pytest --cache-clear`."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = str(request.config.cache.mkdir("compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session", autouse=True)
def _keep_state_apart(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def compile_quickly(monkeypatch):
    """Subprocesses compile as this one does."""
    for name, value in ({"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | OLDER_GENERATOR).items():
        monkeypatch.setenv(name, value)


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and each collection of garbage would search all that JAX has cached."""
    gc.freeze()
    gc.set_threshold(200_000, 50, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and PLATFORM != "cpu":
        pytest.skip("needs the four CPU devices")
