"""Letting a Pallas TPU kernel contain our primitive. JAX has no public way, so this uses a private one."""

import contextlib
import functools
import importlib
import sys

from jax.extend.core import Primitive


@functools.cache
def _register(primitive: Primitive) -> None:
    # If JAX moves this, the ops still work, and a kernel that has one is refused by JAX with its name.
    with contextlib.suppress(ImportError, AttributeError):
        lowering = importlib.import_module("jax._src.pallas.mosaic.lowering")
        lowering.register_lowering_rule(primitive)(lambda context, value, *_, **params: value)


def allow_in_kernels(primitive: Primitive) -> None:
    """It waits until the user has imported Pallas, which is slow to import."""
    if "jax.experimental.pallas" in sys.modules:
        _register(primitive)
