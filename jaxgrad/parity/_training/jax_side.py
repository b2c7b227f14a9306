"""The JAX side of `check_training`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxgrad._bridge.links import Link, by_leaf, host_leaf
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import PyTree, Values, by_keys, replaced
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import folded_change, is_float, is_half
from jaxgrad.parity._model.jax_side import JaxPass, Outputs
from jaxgrad.parity._model.pairing import Pairing, Weights
from jaxgrad.parity._model.passes import Parts, Pass
from jaxgrad.parity._model.runners import runner_for
from jaxgrad.parity._optimizer.jax_side import update_with_extras


def transformation_and_state(optimizer: Any) -> tuple[optax.GradientTransformation, optax.OptState]:
    if isinstance(optimizer, nnx.Optimizer):
        return optimizer.tx, nnx.as_pure(optimizer.opt_state)
    if not (type(optimizer) in (tuple, list) and len(optimizer) == 2):
        raise TypeError(f"optimizer must be an nnx.Optimizer or (tx, state), got {type(optimizer).__name__}")
    return optimizer[0], optimizer[1]


class JaxTraining:
    """The loss and the optimizer, as programs of arrays."""

    def __init__(
        self,
        mapping: Mapping,
        pairing: Pairing,
        optimizer: Any,
        loss: Callable[..., Any],
        active: Callable[..., Any] | None,
    ) -> None:
        tx, state = transformation_and_state(optimizer)
        self.mapping = mapping
        self.pairing = pairing
        self.active = active
        self.runner = runner_for(mapping.flax, loss)
        self.state = self.initial_state = jax.tree.map(
            lambda x: x if hasattr(x, "dtype") else np.asarray(x), state
        )
        self._precise: PyTree = None
        """More digits of the state, if that is in half precision."""
        self._update = update_with_extras(tx)
        self._params = mapping.flax.params()
        if isinstance(optimizer, nnx.Optimizer):
            self._params = nnx.as_pure(nnx.state(mapping.flax_model, optimizer.wrt))
        self._links = [link.moved(mapping.flax.param_path) for link in pairing.parameter_links()]
        self._passes: dict[str, tuple[JaxPass, Program]] = {}
        self._step: Program | None = None

    def pass_for(self, given: Pass, leaves: Values) -> tuple[JaxPass, Program]:
        """One program for all batches with the same shapes and Python values."""
        signature = repr(
            jax.tree.map(lambda x: (x.shape, x.dtype) if isinstance(x, np.ndarray) else x, given.inputs)
        )
        if signature not in self._passes:
            one = JaxPass(self.runner, self.pairing, given, {"output": ()})
            self._passes[signature] = one, one.program(leaves)
        one, program = self._passes[signature]
        one.given = given
        return one, program

    def backward(
        self, given: Pass, leaves: Values, reference: Parts, real_only: bool
    ) -> tuple[Parts, Values]:
        """The results, and the gradients of the leaves."""
        one, program = self.pass_for(given, leaves)
        own: Values = {}

        def keep(outputs: Outputs, is_exact: bool) -> None:
            if not is_exact:
                own.update(one.by_path(outputs[3]))

        return program.measure(
            one.arguments(leaves), reference, one.results, real_only=real_only, keep=keep
        ), own

    def _tree(self, leaves: Values, default: PyTree) -> PyTree:
        wanted = {self.mapping.flax.param_path(path): x for path, x in leaves.items()}
        return replaced(default, wanted)

    def _arguments(self, leaves: Values, grads: Values, state: PyTree, batch: PyTree) -> tuple[PyTree, ...]:
        flags = {} if self.active is None else {"active": self.mapping.active(self.active(batch))}
        zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), self._params)
        grads = {path: np.conj(x) if np.iscomplexobj(x) else x for path, x in grads.items()}
        trained = {path: x for path, x in leaves.items() if path in grads}
        return (
            self._tree(trained, self._params),
            self._tree(grads, zeros),
            state,
            jax.tree.map(np.asarray, flags),
        )

    def _program(self, arguments: tuple[PyTree, ...]) -> Program:
        def step(params: PyTree, grads: PyTree, state: PyTree, extra: Any) -> tuple[PyTree, PyTree]:
            updates, state = self._update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        if self._step is None or not self._step.takes(arguments):
            # The state's twin takes memory, and is needed only where its own rounding would build up.
            _, _, state, _ = arguments
            if any(is_float(x) and is_half(x.dtype) for x in jax.tree.leaves(state)):
                self._step = Program(step, *arguments)
            else:
                self._step = Program(step, *arguments, exact_part=lambda outputs: (outputs[0], None))
        return self._step

    def only_needed(self, own: Values, has_gradient: set[str]) -> Values:
        """`own` gradients, without the memory of those that torch's will replace."""
        sharing = by_leaf(self.pairing.links)
        replaceable = [path for path in own if all(link.name in has_gradient for link in sharing[path])]
        return own | {
            path: np.broadcast_to(np.zeros((), own[path].dtype), own[path].shape) for path in replaceable
        }

    def with_torchs(self, own: Values, theirs: Weights) -> Values:
        """`own` gradients, with torch's in their place wherever it has any."""

        def gradient(link: Link) -> np.ndarray:
            found = theirs[link.name] if link.name in theirs else link.read(own)
            if not link.is_added:
                return found
            # Both biases have the one gradient of their sum, which must not be counted twice.
            ones = {path: np.ones_like(own[path]) for path in link.paths}
            return np.where(link.read(ones, is_weight=True), found, 0)

        sharing = by_leaf(self.pairing.links)
        return {path: host_leaf(path, sharing[path], gradient, x) for path, x in own.items()}

    def measure_step(
        self, leaves: Values, grads: Values, batch: PyTree, reference: dict[str, Measured], real_only: bool
    ) -> dict[str, Measured]:
        """Each parameter's change. The state moves on."""
        arguments = self._arguments(leaves, grads, self.state, batch)
        states = {}
        before = {self.mapping.flax.param_path(path): x for path, x in leaves.items() if path in grads}

        def changes(outputs: tuple[PyTree, PyTree]) -> dict[str, np.ndarray]:
            after = before | by_keys(outputs[0])
            stepped = [link for link in self._links if link.paths[0] in before]
            return {link.name: folded_change(link.read(before), link.read(after)) for link in stepped}

        precise = None if self._precise is None else (*arguments[:2], self._precise, arguments[3])
        found = self._program(arguments).measure(
            arguments,
            reference,
            changes,
            real_only=real_only,
            precise=precise,
            keep=lambda out, is_exact: states.update({is_exact: out[1]}),
        )
        self.state = states[False]
        self._precise = states.get(True)
        return found

    def free_step(self, leaves: Values, state: PyTree, given: Pass) -> tuple[Values, PyTree]:
        """A step as the port takes it on its own."""
        one, program = self.pass_for(given, leaves)
        _, statistics, _, numbered = program.real(*one.arguments(leaves))
        grads = one.by_path(numbered)
        (batch,), _ = given.inputs
        arguments = self._arguments(leaves, grads, state, batch)
        params, state = self._program(arguments).real(*arguments)
        stepped = by_keys(params)
        after = leaves | one.by_path(statistics)
        for path in grads:
            after[path] = stepped.get(self.mapping.flax.param_path(path), leaves[path])
        return after, state
