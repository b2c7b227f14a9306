"""Putting host arrays on JAX's devices, and getting them back, also across processes."""

import contextlib
import math
import mmap
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding, Sharding
from numpy.typing import DTypeLike


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """JAX on a CPU takes over memory that is aligned, where it would copy any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 20:
        return np.zeros(shape, dtype)
    # Pages of its own. On the heap, arrays that come and go would leave holes.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # Huge pages are filled several times faster. Only Linux has them, and not each of its kernels.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def is_sharded(x: Any) -> bool:
    return isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding)


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)


def stays_on_devices(x: Any) -> bool:
    """NumPy has no random keys, and a sharded array may be too large for one device, or span processes."""
    return is_key(x) or is_sharded(x)


def sharding_of(like: Any, name: str) -> Sharding | None:
    """Where a replacement for `like` belongs. None leaves that to JAX."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        is_pinned = getattr(like, "committed", False)
        return sharding if is_pinned else None
    if not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    if sharding.mesh.empty:
        return None
    mesh = jax.sharding.get_mesh()  # `eval_shape` keeps the axes of the mesh, but not its devices.
    if mesh.shape != sharding.mesh.shape:
        raise ValueError(
            f"{name} is abstract and sharded over {dict(sharding.mesh.shape)}: "
            "call this inside `with jax.set_mesh(mesh)`, with the mesh that it was made under"
        )
    return NamedSharding(mesh, sharding.spec)


def mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Flax makes an annotated variable only under a mesh. This sets that of the arrays, if none is set."""
    if jax.sharding.get_abstract_mesh().empty:
        for leaf in jax.tree.leaves(tree):
            if isinstance(getattr(leaf, "sharding", None), NamedSharding):
                return jax.set_mesh(leaf.sharding.mesh)
    return contextlib.nullcontext()


def placed(array: np.ndarray, sharding: Sharding | None) -> jax.Array:
    """Each device gets only its shard. `array` must not be written to afterwards."""
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def on_host(array: Any) -> np.ndarray:
    """The whole array. If it spans several processes, all of them have to call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.asarray(array)
