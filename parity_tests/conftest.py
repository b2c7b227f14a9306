"""Float64, four simulated CPU devices, and seeded property tests."""

import gc
import logging
import os
import sys

import jax
import pytest
from hypothesis import HealthCheck, settings

from parity_tests.sampling import sample_of, shuffled

if jax.__version_info__ < (0, 11) and "XLA_FLAGS" not in os.environ:
    # The suite is thousands of tiny programs, which this compiles three times as fast. XLA's rewrites,
    # which can change results, still run. Set XLA_FLAGS, even to nothing, for the default code generator.
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0 "
        "--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
    )
# The tests' bounds are those of a CPU. `make device-check` is what tests an accelerator.
os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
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
    parser.addoption("--quick", action="store_true", help="leave out slow tests, and sample the large tables")
    parser.addoption("--versions", action="store_true", help="run only the tests that depend on a version")
    parser.addoption("--also-every", type=int, metavar="N", help="with --versions, add every N-th other test")


def _quick(items, with_versions):
    tables = {}
    for item in items:
        if not item.get_closest_marker("slow") or (with_versions and item.get_closest_marker("versions")):
            tables.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for rows in tables.values():
        marker = rows[0].get_closest_marker("sampled")
        yield from sample_of(rows, *marker.args) if marker else rows


def pytest_collection_modifyitems(config, items):
    chosen = set(_quick(items, config.getoption("--versions")) if config.getoption("--quick") else items)
    if config.getoption("--versions"):
        others = shuffled(chosen, lambda item: item.nodeid)[:: config.getoption("--also-every")]
        chosen = {item for item in chosen if item.get_closest_marker("versions")}
        if config.getoption("--also-every"):
            chosen.update(others)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_configure(config):
    """Many tests compile the same small programs. The workers and later runs share them on disk."""
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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


@pytest.fixture(autouse=True)
def _seed_torch():
    """A layer's first weights then do not depend on which tests have run before."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def search_errors():
    """A check logs an error of its own that it can go on from. A test then fails, unless it empties this."""
    errors = []
    handler = logging.Handler()
    handler.emit = lambda record: errors.append(record.exc_info[1])
    logger = logging.getLogger("jaxgrad.parity")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield errors
    logger.removeHandler(handler)
    if errors:
        raise errors[0]


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float32():
    """JAX's default configuration."""
    with jax.enable_x64(False):
        yield
