"""Float64, four simulated CPU devices, full-precision matrix products, and seeded property tests."""

import gc
import os
import sys
import zlib

import jax
import pytest
from hypothesis import HealthCheck, settings

if jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ:
    # The suite is thousands of tiny programs, which this compiles three times as fast. XLA's rewrites,
    # which can change results, still run. Set XLA_FLAGS, even to nothing, for the default code generator.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # On a GPU, leave memory for torch.
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # No TF32 on a GPU, no bfloat16 on a TPU.
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--sample", metavar="K/N", help="run the K-th of every N tests, by a hash of their names"
    )
    parser.addoption("--quick", action="store_true", help="run a third of the rows of the tests marked large")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        number = zlib.crc32(item.name.encode())
        if config.getoption("--sample") and not item.get_closest_marker("versions"):
            which, out_of = map(int, config.getoption("--sample").split("/"))
            return number % out_of != which
        return config.getoption("--quick") and item.get_closest_marker("large") and number % 3

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all of torch and JAX.
    gc.set_threshold(50_000)
    if "torch" in sys.modules:
        # The tensors are tiny, and the other core has its own worker.
        sys.modules["torch"].set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Each one holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float32():
    """JAX's default configuration."""
    with jax.enable_x64(False):
        yield
