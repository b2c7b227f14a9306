"""Running a copy of a Flax model on given values, without dropout, and stepping in at its layers."""

import contextvars
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import linen, nnx

from jaxgrad._bridge.models import Path, by_keys, dotted, keys, walk
from jaxgrad.port import Mapping

# (the layer's Flax name, the layer, the function that runs it, its arguments, its keyword arguments)
Interceptor = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_HOOKS = contextvars.ContextVar[dict[int, Callable[..., Any]]]("hooks")


@functools.cache
def _hooked(cls: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run, hook = functools.partial(cls.__call__, self), _HOOKS.get({}).get(id(self))
        return run(*args, **kwargs) if hook is None else hook(self, run, args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call})


class FlaxRun:
    """`fn(model, *args)` for NNX. For Linen, `fn(variables, *args)` returns `(result, changed variables)`."""

    def __init__(self, mapping: Mapping, fn: Callable[..., Any], layers: Collection[str] = ()) -> None:
        self.flax, self.fn, self.layers = mapping.flax, fn, layers

    def __call__(
        self,
        values: dict[Path, Any],
        args: Any,
        train: bool | None = None,
        intercept: Interceptor | None = None,
    ) -> tuple[Any, dict[Path, Any]]:
        """The result, and every leaf afterwards. A `train` of None keeps the model's mode."""
        return (self._nnx if isinstance(self.flax.model, nnx.Module) else self._linen)(
            values, args, train, intercept
        )

    def _nnx(self, values: Any, args: Any, train: bool | None, intercept: Interceptor | None) -> Any:
        model = nnx.clone(self.flax.model)
        nnx.update(model, nnx.from_flat_state(values))
        if train is not None:
            model.train() if train else model.eval()
        model.set_attributes(deterministic=True, raise_if_not_found=False)
        hooks: dict[int, Callable[..., Any]] = {}
        for name, node in list(walk(model)):
            if (
                intercept
                and name in self.layers
                and isinstance(node, nnx.Module)
                and callable(node)
                and id(node) not in hooks
            ):
                object.__setattr__(node, "__class__", _hooked(type(node)))
                hooks[id(node)] = functools.partial(intercept, name)
        token = _HOOKS.set(hooks)
        try:
            return self.fn(model, *args), by_keys(nnx.state(model))
        finally:
            _HOOKS.reset(token)

    def _linen(self, values: Any, args: Any, train: bool | None, intercept: Interceptor | None) -> Any:
        def step_in(run: Any, args: Any, kwargs: Any, context: Any) -> Any:
            name = dotted(context.module.path) if context.module.scope else ""
            if context.method_name == "__call__" and isinstance(context.module, linen.Dropout):
                return args[0] if args else kwargs["inputs"]
            if intercept and context.method_name == "__call__" and name in self.layers:
                return intercept(name, context.module, run, args, kwargs)
            return run(*args, **kwargs)

        variables = jax.tree.map_with_path(lambda path, leaf: values.get(keys(path), leaf), self.flax.model)
        with linen.intercept_methods(step_in):
            result = self.fn(variables, *args, **({} if train is None else {"train": train}))
        if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "keys")):
            raise TypeError(
                "for Linen, the function must return (result, changed variables), as apply(..., "
                "mutable=[...]) does"
            )
        return result[0], by_keys(variables) | by_keys(result[1])
