"""Running a copy of a JAX model on given values, in a given mode, with marks at some of its layers."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import linen, nnx

from jaxgrad._bridge.models import (
    EquinoxModel,
    JaxModel,
    LinenModel,
    NnxModel,
    PyTree,
    Values,
    by_keys,
    dotted,
    is_equinox_state,
    jax_model,
)
from jaxgrad.parity._model.taps import tapped_call


@functools.cache
def _tapped(cls: Any, name: str) -> type:
    """The name is in the class, since transformations rebuild the object from its class and its fields."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return tapped_call(name, functools.partial(cls.__call__, self), args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call})


def _mark(model: Any, names: Collection[str]) -> None:
    if not names:
        return
    done = set()  # A shared layer comes by under each of its names.
    for name, node in jax_model(model).objects.items():
        is_layer = isinstance(node, nnx.Module) or dataclasses.is_dataclass(node)
        if name in names and is_layer and callable(node) and id(node) not in done:
            done.add(id(node))
            object.__setattr__(node, "__class__", _tapped(node.__class__, name))


@dataclasses.dataclass
class Runner(abc.ABC):
    """`fn(model, *args, **kwargs)`. A `train` of None keeps the model's mode."""

    flax: JaxModel
    fn: Callable[..., Any]
    train: bool | None = None
    marked: Collection[str] = ()

    @abc.abstractmethod
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        """The result, and the leaves afterwards."""


class _Nnx(Runner):
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        model = self.flax.with_values(values)
        if self.train is not None:
            set_mode = model.train if self.train else model.eval
            set_mode()
        _mark(model, self.marked)
        return self.fn(model, *args, **kwargs), by_keys(nnx.state(model))


class _Linen(Runner):
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        def step_in(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            name = dotted(context.module.path) if context.module.scope else ""
            if context.method_name == "__call__" and name in self.marked:
                return tapped_call(name, call, args, kwargs)
            return call(*args, **kwargs)

        variables = self.flax.with_values(values)
        mode = {} if self.train is None else {"train": self.train}
        with linen.intercept_methods(step_in):
            result = self.fn(variables, *args, **kwargs, **mode)
        if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
            raise TypeError(
                "for Linen, the function must return (result, changed variables), as apply(..., "
                "mutable=[...]) does"
            )
        return result[0], by_keys(variables) | by_keys(result[1])


class _PyTree(Runner):
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        def in_mode(path: Any, leaf: Any) -> Any:
            is_flag = isinstance(leaf, bool) and getattr(path[-1], "name", None) == "inference"  # Equinox's.
            if is_flag and self.train is not None:
                return not self.train
            return leaf

        model = jax.tree.map_with_path(in_mode, self.flax.with_values(values))
        _mark(model, self.marked)
        result = self.fn(model, *args, **kwargs)
        if type(result) is tuple and len(result) == 2 and is_equinox_state(result[1]):
            output, state = result
            if isinstance(self.flax, EquinoxModel):
                return output, values | {(1, *path): x for path, x in by_keys(state).items()}
        return result, values


def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def runner_for(flax: JaxModel, fn: Callable[..., Any] | None, train: bool | None = None) -> Runner:
    if fn is None and not callable(flax.model):
        raise ValueError("Linen variables, like any plain pytree, do not know their module: pass flax_fn")
    kind: Any = {NnxModel: _Nnx, LinenModel: _Linen}.get(type(flax), _PyTree)
    return kind(flax, fn or call_model, train)
