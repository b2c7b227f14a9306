"""The JAX side of a port, as leaves with paths: an NNX module, Linen variables, or any other pytree."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._bridge.flax_internals import attributes_of
from jaxgrad._bridge.names import is_under, join
from jaxgrad._params import PyTree as PyTree
from jaxgrad._params import plain_key, unboxed

Path = tuple[Any, ...]
Values = dict[Path, Any]


def plain_keys(path: Path) -> Path:
    return tuple(map(plain_key, path))


def by_keys(tree: PyTree) -> Values:
    """The leaves by plain keys, without the step into a variable's box."""
    pairs = jax.tree.leaves_with_path(tree)
    paths = unboxed(tree, [path for path, _ in pairs])
    return {plain_keys(path): leaf for path, (_, leaf) in zip(paths, pairs, strict=True)}


def replaced(tree: PyTree, values: Mapping[Path, Any]) -> PyTree:
    return jax.tree.unflatten(
        jax.tree.structure(tree), [values.get(path, leaf) for path, leaf in by_keys(tree).items()]
    )


def dotted(path: Path) -> str:
    """Flax's `WeightNorm` and `SpectralNorm` use whole paths as keys."""
    return ".".join(dotted(key) if isinstance(key, tuple) else str(key) for key in path)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


class Role(enum.Enum):
    PARAMETER = enum.auto()
    STATISTIC = enum.auto()
    OTHER = enum.auto()
    """May have a counterpart in torch, but needs none."""


class JaxLeaf(NamedTuple):
    names: list[str]
    """More than one if the variable is shared."""
    role: Role


class JaxModel(abc.ABC):
    """All that porting and checking need of a model, whatever library it was written with.

    Attributes:
        model: The user's object.
        leaves: Its arrays.
        objects: Its layers by name, as far as it has them.
        is_haiku: Whether it has the form of Haiku's parameters, a dict with a dict for each layer.
    """

    model: Any
    leaves: dict[Path, JaxLeaf]
    objects: dict[str, Any]
    is_haiku: bool = False

    @abc.abstractmethod
    def params(self) -> PyTree:
        """The tree that an optimizer sees."""

    def param_path(self, path: Path) -> Path:
        """Where a leaf is in `params()`."""
        return path

    def values(self) -> Values:
        return {path: leaf for path, leaf in by_keys(self.model).items() if is_array(leaf)}

    def with_values(self, values: Mapping[Path, Any]) -> Any:
        """A copy of the model."""
        return replaced(self.model, values)

    def write(self, values: Iterable[tuple[Path, jax.Array]]) -> None:
        self.model = self.with_values(dict(values))

    def name(self, path: Path) -> str:
        return self.leaves[path].names[0]

    def function(self, given: Callable[..., Any] | None) -> Callable[..., Any]:
        """Return the user's function for running the model, or else the plain call."""
        if given is None and not callable(self.model):
            if isinstance(self.model, nnx.Module) or dataclasses.is_dataclass(self.model):
                raise ValueError(f"{type(self.model).__name__} has no __call__: pass flax_fn")
            raise ValueError("Linen variables, like any plain pytree, do not know their module: pass flax_fn")
        return given or call_model

    def call(
        self, fn: Callable[..., Any], values: Values, train: bool | None, args: Any, kwargs: Any
    ) -> tuple[PyTree, Values]:
        """Run a copy with these values, and return its result and its values afterwards.

        A `train` of None keeps the model's mode.
        """

        def in_mode(path: Any, leaf: Any) -> Any:
            is_flag = isinstance(leaf, bool) and getattr(path[-1], "name", None) == "inference"  # Equinox's.
            return not train if is_flag and train is not None else leaf

        result = fn(jax.tree.map_with_path(in_mode, self.with_values(values)), *args, **kwargs)
        has_state = type(result) is tuple and len(result) == 2 and is_equinox_state(result[1])
        if has_state and isinstance(self, EquinoxModel):
            output, state = result
            return output, values | {(1, *path): x for path, x in by_keys(state).items()}
        return result, values


def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def walk(node: Any, prefix: Path = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in an NNX module, under each of its names. NNX's own iterators give shared objects once."""
    yield dotted(prefix), node
    if id(node) in ancestors or isinstance(node, nnx.Variable):
        return
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, nnx.Pytree):
        children = attributes_of(node).items()
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, list | tuple):
        children = enumerate(node)
    for key, child in children:
        yield from walk(child, (*prefix, key), (*ancestors, id(node)))


class NnxModel(JaxModel):
    """The only kind that is changed in place."""

    def __init__(self, model: nnx.Module) -> None:
        self.model = model
        self.objects = dict(walk(model))
        self.leaves = {}
        names: dict[int, list[str]] = {}
        for name, node in self.objects.items():
            names.setdefault(id(node), []).append(name)
        for path in self.values():
            node = self.objects.get(dotted(path))
            if isinstance(node, nnx.RngState):
                continue
            role = Role.OTHER
            if isinstance(node, nnx.Param):
                role = Role.PARAMETER
            elif isinstance(node, nnx.BatchStat):
                role = Role.STATISTIC
            if isinstance(node, nnx.Variable):
                self.leaves[path] = JaxLeaf(names[id(node)], role)
            else:
                self.leaves[path] = JaxLeaf([dotted(path)], role)

    def params(self) -> PyTree:
        return nnx.as_pure(nnx.state(self.model, nnx.Param))

    def values(self) -> Values:
        return by_keys(nnx.state(self.model))

    def with_values(self, values: Mapping[Path, Any]) -> nnx.Module:
        model = nnx.clone(self.model)
        nnx.update(model, nnx.from_flat_state(dict(values)))
        return model

    def write(self, values: Iterable[tuple[Path, jax.Array]]) -> None:
        for pair in values:  # One at a time, so that the old array is freed at once.
            nnx.update(self.model, nnx.from_flat_state([pair]))

    def call(
        self, fn: Callable[..., Any], values: Values, train: bool | None, args: Any, kwargs: Any
    ) -> tuple[PyTree, Values]:
        model = self.with_values(values)
        if train is not None:
            set_mode = model.train if train else model.eval
            set_mode()
        return fn(model, *args, **kwargs), by_keys(nnx.state(model))


class LinenModel(JaxModel):
    """A path starts with its collection, and a name does not."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.model = variables
        self.objects = {}
        self.leaves = {}
        for path in self.values():
            names = [dotted(path[1:])]
            if "/" in str(path[-1]):
                # A wrapper's variable, such as "Dense_0/kernel/scale". That layer is its child or its
                # sibling.
                names += [dotted((*parent, *path[-1].split("/"))) for parent in (path[1:-1], path[1:-2])]
            roles = {"params": Role.PARAMETER, "batch_stats": Role.STATISTIC}
            self.leaves[path] = JaxLeaf(list(dict.fromkeys(names)), roles.get(path[0], Role.OTHER))

    def params(self) -> PyTree:
        return self.model["params"]

    def call(
        self, fn: Callable[..., Any], values: Values, train: bool | None, args: Any, kwargs: Any
    ) -> tuple[PyTree, Values]:
        variables = self.with_values(values)
        result = fn(variables, *args, **kwargs, **({} if train is None else {"train": train}))
        if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
            raise TypeError(
                "for Linen, the function must return (result, changed variables), as apply(..., "
                "mutable=[...]) does"
            )
        return result[0], by_keys(variables) | by_keys(result[1])

    def param_path(self, path: Path) -> Path:
        return path[1:]


class PyTreeModel(JaxModel):
    """Every float array is a parameter, as with `eqx.filter(model, eqx.is_inexact_array)`."""

    def __init__(self, model: PyTree) -> None:
        self.model = model
        self.objects = {}
        self.leaves = {}
        self._visit(model, ())
        is_flat = all(len(path) == 2 and isinstance(path[0], str) for path in self.leaves)
        self.is_haiku = is_flat and isinstance(model, Mapping)

    def _visit(self, node: PyTree, path: Path) -> None:
        name = dotted(plain_keys(path))
        self.objects[name] = node
        if is_array(node):
            role = Role.PARAMETER if _is_float_array(node) else Role.OTHER
            self.leaves[plain_keys(unboxed(self.model, [path])[0])] = JaxLeaf([name], role)
        for step, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
            if step:  # A leaf gives itself, with an empty path.
                self._visit(child, path + step)

    def params(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf if _is_float_array(leaf) else None, self.model)


def is_equinox_state(node: Any) -> bool:
    return type(node).__name__ == "State" and type(node).__module__.startswith("equinox")


class EquinoxModel(PyTreeModel):
    """`(model, state)`, as `eqx.nn.make_with_state` returns them.

    The state has the batch norms' statistics.
    """

    def __init__(self, pair: tuple[Any, Any]) -> None:
        super().__init__(pair)
        model, state = pair
        for name, node in list(self.objects.items()):
            if is_under(name, "0"):
                self.objects.setdefault(name[2:], node)
        for path, leaf in self.leaves.items():
            if path[0] == 0:
                self.leaves[path] = leaf._replace(names=[dotted(path[1:]), *leaf.names])
            else:
                self.leaves[path] = leaf._replace(role=Role.OTHER)
        # A state with each array's own path in its place shows which ones a layer reads.
        paths = jax.tree.unflatten(jax.tree.structure(state), [(1, *path) for path in by_keys(state)])
        self._counters = []
        for name, layer in PyTreeModel(model).objects.items():
            index = getattr(layer, "batch_state_index", None) or getattr(layer, "ema_state_index", None)
            if index is None:
                continue
            for statistic, path in zip(("running_mean", "running_var"), paths.get(index), strict=True):
                self.leaves[path] = JaxLeaf([join(name, statistic), *self.leaves[path].names], Role.STATISTIC)

            if layer.batch_counter is not None:
                self._counters.append((paths.get(index)[0], paths.get(layer.batch_counter)))

    def with_values(self, values: Mapping[Path, Any]) -> Any:
        """Equinox scales its statistics up while its count is low, and torch's need no scaling."""
        counts = {counter: jnp.array(2**30, int) for mean, counter in self._counters if mean in values}
        return super().with_values({**values, **counts})

    def params(self) -> PyTree:
        return PyTreeModel(self.model[0]).params()

    def param_path(self, path: Path) -> Path:
        return path[1:]


def jax_model(model: Any) -> JaxModel:
    if type(model) is tuple and len(model) == 2 and is_equinox_state(model[1]):
        return EquinoxModel(model)
    if isinstance(model, nnx.Module):
        return NnxModel(model)
    if isinstance(model, Mapping) and "params" in model:
        return LinenModel(model)
    if not any(map(is_array, jax.tree.leaves(model))):
        raise TypeError(
            "flax_model must be an nnx.Module, Linen variables with their 'params' collection, "
            f"or a pytree of arrays, got {type(model).__name__}"
        )
    return PyTreeModel(model)
