"""How ops read their arguments: pytrees, broadcasting, dtypes, and the errors for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxgrad._checks import is_array_like, is_number
from jaxgrad._numerics import is_inexact, sharded_like, standard_promotion, working_dtype

Tree = TypeVar("Tree")
Axis = int | Sequence[int]


def as_array(name: str, value: Any) -> Array:
    if not is_array_like(value):
        raise TypeError(f"{name} must be an array or a number, got {type(value).__name__}")
    return jnp.asarray(value)


class Operand(NamedTuple):
    """One array of an op's input, with the name that errors give it."""

    x: Array
    name: str

    def real(self) -> Array:
        if jnp.iscomplexobj(self.x):
            raise TypeError(f"{self.name} must be real, got {self.x.dtype}")
        return self.x

    def floating(self) -> Array:
        """The real array, with integers promoted to the default float."""
        return self.real() if is_inexact(self.x) else self.x.astype(float)

    def operand(self, name: str, value: Any) -> Array:
        """A number or array that meets this leaf in arithmetic, in the dtype that the arithmetic runs in."""
        array = as_array(name, value)
        self._check_broadcast(name, array, may_grow=False)
        if jnp.iscomplexobj(array) and not jnp.iscomplexobj(self.x):
            raise TypeError(f"{name} is complex, but {self.name} is {self.x.dtype}")
        dtype = working_dtype(self.x.dtype)
        if array.ndim:
            dtype = jnp.promote_types(dtype, array.dtype)
        if not jnp.iscomplexobj(array):
            dtype = jnp.finfo(dtype).dtype
        return sharded_like(jnp.asarray(value if is_number(value) else array, dtype), self.x)

    def bounds(self, **bounds: Any) -> list[Any]:
        """The leaf, then `bounds`, all in one dtype. As in torch, a scalar does not widen a float."""
        dtype = self.real().dtype
        for name, bound in bounds.items():
            if bound is not None:
                array = Operand(as_array(name, bound), name).real()
                self._check_broadcast(name, array, may_grow=True)
                if array.ndim or not jnp.issubdtype(dtype, jnp.floating):
                    dtype = jnp.result_type(dtype, array)
        cast = [None if b is None else jnp.asarray(constant(name, b), dtype) for name, b in bounds.items()]
        return [self.x if self.x.dtype == dtype else self.x.astype(dtype), *cast]

    def axes(self, name: str, axis: Axis) -> tuple[int, ...]:
        axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
        if not axes or not all(isinstance(a, int | np.integer) for a in axes):
            raise TypeError(f"{name} must be an integer or several, got {axis!r}")
        if not all(-self.x.ndim <= a < self.x.ndim for a in axes):
            raise ValueError(f"{name}={axis} is out of range for {self.name} of shape {self.x.shape}")
        if len({a % self.x.ndim for a in axes}) < len(axes):
            raise ValueError(f"{name}={axis} names an axis of {self.name} twice")
        return tuple(int(a) % self.x.ndim for a in axes)

    def axis(self, name: str, axis: int) -> int:
        if isinstance(axis, Sequence):
            raise TypeError(f"{name} must be one integer, got {axis!r}")
        return self.axes(name, axis)[0]

    def _check_broadcast(self, name: str, array: Array, *, may_grow: bool) -> None:
        sizes = zip(reversed(array.shape), reversed(self.x.shape), strict=False)
        fits = all(theirs in (1, ours) or (may_grow and ours == 1) for theirs, ours in sizes)
        if not fits or (array.ndim > self.x.ndim and not may_grow):
            raise ValueError(
                f"{name} of shape {array.shape} does not broadcast to {self.name} of shape {self.x.shape}"
            )


def flatten(name: str, tree: Any) -> tuple[list[Operand], Any]:
    pairs, treedef = jax.tree.flatten_with_path(tree)
    named = [(name + jax.tree_util.keystr(path), x) for path, x in pairs]
    return [Operand(as_array(where, x), where) for where, x in named], treedef


@standard_promotion
def map_leaves(fn: Callable[..., Array], **trees: Any) -> Any:
    """Call `fn` with one `Operand` from each of `trees`, which must agree in structure and shapes."""
    (first, (leaves, treedef)), *others = [(name, flatten(name, tree)) for name, tree in trees.items()]
    for name, (other_leaves, other_def) in others:
        if other_def != treedef:
            raise ValueError(f"{name} has the structure {other_def}, but {first} has {treedef}")
        for ours, theirs in zip(leaves, other_leaves, strict=True):
            if ours.x.shape != theirs.x.shape:
                raise ValueError(
                    f"{theirs.name} has shape {theirs.x.shape}, but {ours.name} has shape {ours.x.shape}"
                )
    return treedef.unflatten(map(fn, leaves, *(other_leaves for _, (other_leaves, _) in others)))


def constant(name: str, value: Any) -> Any:
    """`value`, which raises if it is being differentiated, where it would silently get no gradient."""
    if not isinstance(value, jax.core.Tracer):
        return value

    def refuse(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
        if not isinstance(tangents[0], SymbolicZero):
            raise ValueError(
                f"{name} is being differentiated, but it gets no gradient: "
                "detach it with jax.lax.stop_gradient"
            )
        return primals[0], tangents[0]

    guard = jax.custom_jvp(lambda value: value)
    guard.defjvp(refuse, symbolic_zeros=True)
    return guard(value)
