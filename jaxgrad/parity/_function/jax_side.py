"""Replaying a function's recording in JAX."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._params import PyTree
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.program import Program, real_precision
from jaxgrad.parity._function.cases import scaled
from jaxgrad.parity._io.fields import Case, factors_of, gradient_key, second_derivative_key, value_key
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.measured import Key, Measured, Results
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._trees import float_leaves, named_leaves, with_leaves

Arrays = dict[str, Any]


def _inner_product(y: Array, torch_gradient: Array) -> Array:
    """The real function of `y` whose gradient, in torch's convention, is `torch_gradient`."""
    return jnp.sum(y * jnp.conj(torch_gradient)).real


def fits(outputs: Arrays, cotangents: Arrays) -> bool:
    """Whether the outputs have the form of torch's, without which there is no gradient to compare."""
    for name, cotangent in cotangents.items():
        y: Any = outputs.get(name)
        if not is_float(y) or y.shape != cotangent.shape or np.iscomplexobj(y) != np.iscomplexobj(cotangent):
            return False
    return True


class _Derivatives:
    """The port with its derivatives, as one function of arrays."""

    def __init__(self, fn: Callable[..., PyTree], inputs: PyTree, frozen: Collection[str]) -> None:
        self.fn = fn
        self.frozen = frozen
        # Integers stay concrete, since code may index or branch with them.
        self.inputs = jax.tree.map(
            lambda x: jnp.array(x) if isinstance(x, np.ndarray) and not is_float(x) else x, inputs
        )
        self.numbers: Arrays = {}
        """The outputs that are Python numbers, which tracing would turn into arrays."""
        self.names: list[str] = []

    def outputs(self, xs: Arrays) -> Arrays:
        found = named_leaves(self.fn(*with_leaves(self.inputs, "inputs", xs)), "output")
        self.names = list(found)
        self.numbers = {name: np.asarray(y) for name, y in found.items() if not hasattr(y, "dtype")}
        return {name: jnp.asarray(y) for name, y in found.items() if name not in self.numbers}

    def _free(self, xs: Arrays) -> Arrays:
        return {name: x for name, x in xs.items() if name not in self.frozen}

    def gradient(self, xs: Arrays, names: Arrays, cotangent: Callable[[str, Array], Array]) -> Arrays:
        """In torch's convention, as is `cotangent(name, output)`."""

        def wanted(free: Arrays) -> Arrays:
            return {name: y for name, y in self.outputs(xs | free).items() if name in names}

        ys, pullback = jax.vjp(wanted, self._free(xs))
        (grads,) = pullback({name: jnp.conj(cotangent(name, y)).astype(y.dtype) for name, y in ys.items()})
        return {name: g.conj() for name, g in grads.items()}

    def __call__(
        self, xs: Arrays, cotangents: Arrays, curvatures: Arrays, directions: Arrays
    ) -> list[Arrays]:
        values = self.outputs(xs)
        if not cotangents or not fits(values, {n: c for n, c in cotangents.items() if n not in self.numbers}):
            return [values, {}, {}]
        first = self.gradient(xs, cotangents, lambda name, y: cotangents[name])
        if not directions:
            return [values, first, {}]

        def moving(name: str, y: Array) -> Array:
            return cotangents[name] + curvatures[name] * jnp.where(jnp.isfinite(y), y, 0)

        def along_directions(free: Arrays) -> Array:
            grads = self.gradient(xs | free, cotangents, moving)
            return jnp.stack(
                [_inner_product(g, directions[name]).astype(float) for name, g in grads.items()]
            ).sum()

        second = jax.grad(along_directions)(self._free(xs))
        return [values, first, {name: g.conj() for name, g in second.items()}]


def _one_pass(
    port: _Derivatives, program: Program, case: Case, backward_pass: str, reference: Results, real_only: bool
) -> Results:
    factor = factors_of(case)[backward_pass]

    def results(outputs: list[Arrays]) -> dict[Key, np.ndarray]:
        values, first, second = outputs
        found = {gradient_key(case, backward_pass, name): g for name, g in first.items()}
        if factor == 1:
            values = values | port.numbers
            found |= {value_key(case, name): values[name] for name in port.names}
            found |= {second_derivative_key(case, name): g for name, g in second.items()}
        return found

    xs, cotangents, curvatures, directions = _arguments(case)
    cotangents = {name: scaled(c, factor) for name, c in cotangents.items()}
    return program.measure((xs, cotangents, curvatures, directions), reference, results, real_only=real_only)


def _arguments(case: Case) -> tuple[Arrays, ...]:
    return float_leaves(case["inputs"], "inputs"), case["cotangents"], case["curvatures"], case["directions"]


def replay_function(
    recording: Recording, fn: Callable[..., PyTree], real_only: bool
) -> Iterator[tuple[Key, Measured]]:
    """One backward pass at a time, so that the caller can judge it and let it go."""
    if not callable(fn):
        raise TypeError(f"this is the recording of a function, so it needs a JAX function, not {fn!r}")
    reference = recording.results()
    programs = {}
    for case in recording.given["cases"]:
        if recording.given["order"] < 2:
            case = case | {"curvatures": {}, "directions": {}}
        shapes = tuple(c.shape for c in case["cotangents"].values())  # An output's may depend on the values.
        for backward_pass in factors_of(case):
            with real_precision(case):
                if shapes not in programs:
                    port = _Derivatives(fn, case["inputs"], case.get("frozen", ()))
                    programs[shapes] = port, Program(port, *_arguments(case), widen=widen_input)
                found = _one_pass(*programs[shapes], case, backward_pass, reference, real_only)
            while found:
                yield found.popitem()
