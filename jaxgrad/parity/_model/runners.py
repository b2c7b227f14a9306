"""Running a copy of a JAX model on given values, in a given mode."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxgrad._bridge.models import (
    EquinoxModel,
    JaxModel,
    LinenModel,
    NnxModel,
    PyTree,
    Values,
    by_keys,
    is_equinox_state,
)


@dataclasses.dataclass
class Runner(abc.ABC):
    """`fn(model, *args, **kwargs)`. A `train` of None keeps the model's mode."""

    flax: JaxModel
    fn: Callable[..., Any]
    train: bool | None = None

    @abc.abstractmethod
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        """The result, and the leaves afterwards."""


class _Nnx(Runner):
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        model = self.flax.with_values(values)
        if self.train is not None:
            set_mode = model.train if self.train else model.eval
            set_mode()
        return self.fn(model, *args, **kwargs), by_keys(nnx.state(model))


class _Linen(Runner):
    def __call__(self, values: Values, args: Any, kwargs: Any) -> tuple[PyTree, Values]:
        variables = self.flax.with_values(values)
        mode = {} if self.train is None else {"train": self.train}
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
        if isinstance(flax.model, nnx.Module) or dataclasses.is_dataclass(flax.model):
            raise ValueError(f"{type(flax.model).__name__} has no __call__: pass flax_fn")
        raise ValueError("Linen variables, like any plain pytree, do not know their module: pass flax_fn")
    kind: Any = {NnxModel: _Nnx, LinenModel: _Linen}.get(type(flax), _PyTree)
    return kind(flax, fn or call_model, train)
