"""Saving memory in the derivative of many training steps, by computing things again.

Two things take memory there: the state before each step, and the activations within one step.
`scan_with_few_states` deals with the first, and `with_lasting_checkpoints` with the second.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.extend.core.primitives import remat_p

from jaxgrad._params import PyTree

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
_Result = TypeVar("_Result")

_LONGEST_LOOP = 12
"""With shorter loops there would be fewer states, but more levels, and each level repeats every step once."""


def scan_with_few_states(step: Step, carry: PyTree, batches: PyTree, steps: int) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, whose backward pass keeps a number of carries that is logarithmic in `steps`.

    1,000 steps run as ten large blocks of ten small blocks of ten steps. The forward pass keeps the carry
    before each large block. The backward pass runs one of those again, keeping the carry before each of its
    small blocks, and then runs each of these again. So 30 carries are kept at a time.
    """
    if steps <= 5:  # Two levels would keep as many carries.
        return _loop_over(step, steps)(carry, batches)
    levels = 2
    while _LONGEST_LOOP**levels < steps:
        levels += 1
    size = round(steps ** (1 / levels))
    blocks, rest = divmod(steps, size)

    head = jax.tree.map(lambda x: x[: blocks * size].reshape(blocks, size, *x.shape[1:]), batches)
    carry, outputs = _scan_in_levels(_loop_over(step, size), carry, head, blocks, levels - 1)
    outputs = jax.tree.map(lambda y: y.reshape(blocks * size, *y.shape[2:]), outputs)
    if rest:
        # Skipping single steps would be slow, so the few that fill no block get a loop of their own.
        carry, tail = _loop_over(step, rest)(carry, jax.tree.map(lambda x: x[-rest:], batches))
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, tail)
    return carry, outputs


def _scan_in_levels(body: Step, carry: PyTree, xs: PyTree, count: int, levels: int) -> tuple[PyTree, PyTree]:
    """Run `body` for each of the `count` entries of `xs`, in nested loops of about equal lengths."""
    lengths = [1] * levels
    while math.prod(lengths) < count:
        lengths[lengths.index(min(lengths))] += 1
    slots = math.prod(lengths)
    if slots > count:
        # The spare slots get copies of the first entries, and are skipped. Skipping a whole block costs
        # little, while a loop for what is left over at each level would take much longer to compile.
        carry, body = _skippable(body, carry, xs)
        xs = np.arange(slots) < count, jax.tree.map(lambda x: jnp.concatenate([x, x[: slots - count]]), xs)

    for length in reversed(lengths):
        body = _loop_over(body, length)
    carry, outputs = body(carry, jax.tree.map(lambda x: x.reshape(*lengths, *x.shape[1:]), xs))
    return carry, jax.tree.map(lambda y: y.reshape(slots, *y.shape[levels:])[:count], outputs)


def _loop_over(body: Step, length: int) -> Step:
    """Return a loop whose backward pass keeps only the carry before each run of `body`."""
    body = jax.checkpoint(body, prevent_cse=False)
    return lambda carry, batches: jax.lax.scan(body, carry, batches, length=length)


def _skippable(step: Step, carry: PyTree, batches: PyTree) -> tuple[PyTree, Step]:
    """Return `carry` in the dtypes that `step` gives it, and a step that takes `(is_taken, batch)`."""
    after, output = jax.eval_shape(step, carry, jax.tree.map(lambda x: x[0], batches))

    def promoted(old: Any, new: jax.ShapeDtypeStruct) -> Any:
        # `scan` lets a Python number take the dtype of its successor, but `cond` does not.
        return jnp.asarray(old, new.dtype) if jax.typeof(old).weak_type else old

    def skip(carry: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        return carry, jax.tree.map(jnp.zeros_like, output)

    def step_if_taken(carry: PyTree, flagged: tuple[jax.Array, PyTree]) -> tuple[PyTree, PyTree]:
        is_taken, batch = flagged
        return jax.lax.cond(is_taken, step, skip, carry, batch)

    return jax.tree.map(promoted, carry, after), step_if_taken


def with_lasting_checkpoints(fn: Callable[[PyTree], _Result], example: PyTree) -> Callable[[PyTree], _Result]:
    """Return `fn` with each of its checkpoints inside a second one, for arguments like `example`.

    A gradient uses up a `jax.checkpoint`: the forward pass of `jax.grad(fn)` no longer has one. A derivative
    of that gradient would therefore keep all of `fn`'s activations. With two, one is left for it.
    """
    # JAX caches a trace by its function, which here closes over other values each time.
    program, result = jax.make_jaxpr(lambda x: fn(x), return_shape=True)(example)
    doubled = _Doubling().of(program)
    if doubled is program:
        return fn
    run = jaxpr_as_fun(doubled)
    return lambda x: jax.tree.unflatten(jax.tree.structure(result), run(*jax.tree.leaves(x)))


class _Doubling:
    """Doubles the checkpoints in a traced program. What has none comes back as the same object."""

    def __init__(self) -> None:
        # A block that is called many times stays one program, and so is differentiated and compiled once.
        self._done: dict[int, Jaxpr] = {}

    def of(self, value: Any) -> Any:
        """`value` is a program, or any parameter of an equation, such as the branches of a `cond`."""
        if isinstance(value, Jaxpr):
            if id(value) not in self._done:
                self._done[id(value)] = self._of_program(value)
            return self._done[id(value)]
        if isinstance(value, ClosedJaxpr):
            program = self.of(value.jaxpr)
            return value if program is value.jaxpr else value.replace(jaxpr=program)
        if type(value) is tuple:
            items = tuple(map(self.of, value))
            return value if _are_same(items, value) else items
        return value

    def _of_program(self, program: Jaxpr) -> Jaxpr:
        equations = [self._of_equation(equation) for equation in program.eqns]
        return program if _are_same(equations, program.eqns) else program.replace(eqns=equations)

    def _of_equation(self, equation: JaxprEqn) -> JaxprEqn:
        params = {name: self.of(value) for name, value in equation.params.items()}
        if not _are_same(params.values(), equation.params.values()):
            equation = equation.replace(params=params)
        if equation.primitive is not remat_p:
            return equation
        body = params["jaxpr"]
        results = [Var(result.aval) for result in equation.outvars]
        inner = equation.replace(invars=list(body.invars), outvars=results)
        around = body.replace(eqns=[inner], outvars=results)
        # A policy chooses among the operations in its body, and the outer checkpoint has only the inner one.
        return equation.replace(params=params | {"jaxpr": around, "policy": None})


def _are_same(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
