"""JAX's settings that a check changes for a while, and the device on which it finds float64."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad._params import PyTree
from jaxgrad.parity._judge.numbers import bits, is_float


def is_float64_on_host() -> bool:
    """A TPU has no float64, but its host has."""
    return jax.default_backend() not in ("cpu", "gpu")


def host_device() -> jax.Device:
    """Return JAX's device for the CPU. Callbacks need it too, on any accelerator."""
    try:
        devices = jax.devices("cpu")
    except RuntimeError as error:
        platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
        raise RuntimeError(
            "This check needs JAX's CPU device beside the accelerator, and JAX was started without it. "
            f"Set JAX_PLATFORMS={platforms},cpu, which keeps the default device as it is."
        ) from error
    return next(device for device in devices if device.process_index == jax.process_index("cpu"))


def for_float64(x: Any) -> Any:
    """Return an array that does not tie the float64 run to a device without float64."""
    if not isinstance(x, jax.Array) or not is_float64_on_host():
        return x
    if not is_key(x):
        return on_host(x)
    data = jax.device_put(on_host(jax.random.key_data(x)), host_device())
    with jax.set_mesh(None):
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))


@contextlib.contextmanager
def _with_float64() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        if is_float64_on_host():
            stack.enter_context(jax.default_device(host_device()))
        yield


def real_precision(*trees: PyTree) -> contextlib.AbstractContextManager[None]:
    """Keep the user's own settings, but enable float64 if any leaf has it."""
    if any(is_float(x) and bits(x.dtype) == 64 for x in jax.tree.leaves(trees)):
        return _with_float64()
    return contextlib.nullcontext()


@contextlib.contextmanager
def in_float64_mode() -> Iterator[None]:
    with (
        _with_float64(),
        jax.set_mesh(None) if is_float64_on_host() else contextlib.nullcontext(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def has_chosen_precision() -> bool:
    return jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]


def in_true_float32(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return `fn` with all of float32's digits in each product that asks for no precision itself.

    By default JAX keeps 10 bits of the operands on a GPU, and 7 on a TPU.
    """

    def precise(*arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return fn(*arguments)

    return precise
