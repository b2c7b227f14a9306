"""The second stage: running JAX code in all the ways that the judge needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxgrad.parity._jax_float64 import Interpreter, Pair, wider
from jaxgrad.parity._jaxprs import Constant, dtype_use, float_constants, unrounded_constants
from jaxgrad.parity._judge import judge
from jaxgrad.parity._measured import Measured
from jaxgrad.parity._numbers import bits, constant, distance, is_float, wide, widen_input

K = TypeVar("K", bound=Hashable)
PyTree = Any
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def real_precision(*trees: PyTree) -> contextlib.AbstractContextManager[Any]:
    """The user's own settings, but with float64 enabled if any leaf has it."""
    has_64 = any(is_float(x) and bits(x.dtype) == 64 for x in jax.tree.leaves(trees))
    return jax.enable_x64(has_64 or jax.enable_x64.value)


@contextlib.contextmanager
def _float64() -> Iterator[None]:
    """A TPU has no float64, but its host has."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if jax.default_backend() not in ("cpu", "gpu"):
        device = jax.devices("cpu")[0]
    with (
        jax.enable_x64(True),
        jax.default_device(device),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


class Program:
    """A JAX function of arrays, traced once for arguments like `example`.

    Use it inside `real_precision`. `widen` turns a float argument into float64.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        *example: PyTree,
        widen: Callable[[np.ndarray], np.ndarray] = widen_input,
    ) -> None:
        self.fn, self.widen, self.rough, self.coarsest = fn, widen, "", "float64"
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)
        self._jaxpr: Any
        self._outputs: Any
        try:
            self._jaxpr, outputs = jax.make_jaxpr(fn, return_shape=True)(*example)
        except _UNTRACEABLE:
            self._jaxpr, self.rough = None, "the port cannot be traced, so its casts stay in"
            floats = [x.dtype for x in jax.tree.leaves(example) if is_float(x)]
            self.coarsest = min([np.dtype(float), *floats], key=bits).name
            return
        self._outputs, self._use = jax.tree.structure(outputs), dtype_use(self._jaxpr)
        self.coarsest = self._use.coarsest()
        self._real = jax.jit(jaxpr_as_fun(self._jaxpr))
        self._wide = jax.jit(self._interpret)

    def real(self, *arguments: PyTree) -> PyTree:
        if self._jaxpr is None:
            return _on_host(self.fn(*jax.tree.map(jnp.asarray, arguments)))
        return self._outputs.unflatten(_on_host(self._real(*jax.tree.leaves(arguments))))

    @functools.cached_property
    def _constants(self) -> dict[int, Constant]:
        in_float64 = None
        if any(bits(x.dtype) < 32 or constant(x)[1] is not None for _, x in float_constants(self._jaxpr)):
            shapes = jax.tree.map(
                lambda x: x.update(dtype=wider(x.dtype)) if is_float(x) else x, self._shapes
            )
            # Code that insists on its dtype can raise anything. Its constants then keep their doubt.
            with _float64(), contextlib.suppress(Exception):
                in_float64 = jax.make_jaxpr(lambda *xs: self.fn(*xs))(*shapes)
        return unrounded_constants(self._jaxpr, in_float64)

    @functools.cached_property
    def _passed_in(self) -> dict[int, Constant]:
        """Only a constant that is large, or may be shaken, is an argument. XLA simplifies with the rest."""
        return {
            key: found
            for key, found in self._constants.items()
            if found.shaken is not None or found.value.ndim
        }

    def _interpret(self, passed_in: list[Any], arguments: list[Pair]) -> list[Pair]:
        constants = {key: found.value for key, found in self._constants.items()}
        constants.update(zip(self._passed_in, passed_in, strict=True))
        follow = any(x.real is not None for x in arguments)
        interpreter = Interpreter(constants, self._use.deliberate(), follow)
        results = interpreter(self._jaxpr, arguments)
        self.rough = interpreter.rough
        return results

    def _run_wide(self, arguments: PyTree, *, shake: bool = False, follow: bool = False) -> list[Pair]:
        constants = [
            c.shaken if shake and c.shaken is not None else c.value for c in self._passed_in.values()
        ]
        pairs = []
        for x, aval in zip(jax.tree.leaves(arguments), self._jaxpr.in_avals, strict=True):
            if not jnp.issubdtype(x.dtype, jax.dtypes.extended):
                x = np.asarray(x, aval.dtype)
            pairs.append(Pair(self.widen(x) if is_float(x) else x, x if follow else None))
        with _float64():
            return _on_host(self._wide(constants, pairs))

    def exact(self, *arguments: PyTree, shake: bool = False) -> PyTree:
        if self._jaxpr is None:
            with _float64():
                return self.real(*jax.tree.map(lambda x: self.widen(x) if is_float(x) else x, arguments))
        return self._outputs.unflatten(x.wide for x in self._run_wide(arguments, shake=shake))

    def measure(
        self,
        arguments: tuple[PyTree, ...],
        reference: Mapping[K, Measured],
        results: Callable[[PyTree], Mapping[K, np.ndarray]],
        *,
        real_only: bool = False,
    ) -> dict[K, Measured]:
        """`results` names the function's outputs, as `reference` names torch's."""
        real = results(self.real(*arguments))
        if real_only:
            return {key: Measured(x, rough="it was not asked for") for key, x in real.items()}
        shaken: Mapping[K, np.ndarray] = {}
        try:
            exact = results(self.exact(*arguments))
            if self._jaxpr is not None and any(
                found.shaken is not None for found in self._constants.values()
            ):
                shaken = results(self.exact(*arguments, shake=True))
        except Exception as error:  # The port ran a moment ago, so it is the float64 run that failed.
            reason = f"JAX's float64 run raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return {key: Measured(x, rough=reason, coarsest=self.coarsest) for key, x in real.items()}
        found = {}
        for key, value in real.items():
            twin = exact.get(key)
            if twin is None or twin.shape != value.shape:
                found[key] = Measured(value, rough="the port's float64 run gives results of another shape")
                continue
            doubt = distance(twin, shaken[key]) if key in shaken and is_float(value) else None
            twin = wide(twin) if is_float(twin) else twin
            found[key] = Measured(value, twin, doubt=doubt, rough=self.rough, coarsest=self.coarsest)
        return self._without_jumps(arguments, reference, results, found)

    def _without_jumps(
        self,
        arguments: tuple[PyTree, ...],
        reference: Mapping[K, Measured],
        results: Callable[[PyTree], Mapping[K, np.ndarray]],
        found: dict[K, Measured],
    ) -> dict[K, Measured]:
        """Where the port seems imprecise, measure its rounding again, apart from branches that it flipped."""

        def seems_imprecise(key: K) -> bool:
            if key not in reference or not is_float(found[key].value):
                return False
            judgement = judge(reference[key], found[key])
            return judgement.status == "fault" and judgement.question == "precision"

        if self._jaxpr is None or not (suspects := list(filter(seems_imprecise, found))):
            return found
        pairs = self._run_wide(arguments, follow=True)
        exact, real = (results(self._outputs.unflatten(side)) for side in zip(*pairs, strict=True))
        for key in suspects:
            # An overflow is no rounding, whichever branch led to it.
            overflowed = np.isinf(distance(found[key].value, found[key].exact))  # type: ignore[arg-type]
            error = np.where(overflowed, np.inf, distance(real[key], exact[key]))
            found[key] = dataclasses.replace(found[key], error=error)
        return found
