"""One pass of a JAX model, as one function of arrays in torch's layouts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.adapters.base import Axes
from jaxgrad._bridge.links import by_leaf
from jaxgrad._bridge.models import Path, Values
from jaxgrad.parity._draws import Draw, draws_in
from jaxgrad.parity._numbers import folded, is_float
from jaxgrad.parity._pairing import Pairing
from jaxgrad.parity._passes import Part, Pass, input_name
from jaxgrad.parity._program import Program
from jaxgrad.parity._runners import Runner
from jaxgrad.parity._trees import float_leaves, named_leaves, with_leaves

Arrays = dict[str, Any]
# The leaves go by their number, since paths with both strings and integers cannot be sorted.
Numbered = dict[int, Any]
Outputs = tuple[Arrays, Numbered, Arrays, Numbered]


def arrays_of(inputs: Any) -> Arrays:
    return {
        jax.tree_util.keystr(p): x for p, x in jax.tree.leaves_with_path(inputs) if isinstance(x, np.ndarray)
    }


@dataclasses.dataclass
class JaxPass:
    """`images` is how the model takes its inputs of three or more axes, and `notes` says what else was
    assumed.
    """

    runner: Runner
    pairing: Pairing
    given: Pass
    outputs: dict[str, tuple[int, ...]]
    """torch's, with their shapes."""
    images: Axes = Axes.SAME
    may_move_outputs: bool = False
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.paths = list(by_leaf(self.pairing.links))
        trained = {
            path for link in self.pairing.links if link.name in self.pairing.parameters for path in link.paths
        }
        self._trained = {i for i, path in enumerate(self.paths) if path in trained}

    def arguments(self, leaves: Values, given: Pass | None = None) -> tuple[Numbered, Arrays, Arrays]:
        given = given or self.given
        return (
            {i: leaves[path] for i, path in enumerate(self.paths)},
            arrays_of(given.inputs),
            given.cotangents,
        )

    def by_path(self, numbered: Numbered) -> dict[Path, Any]:
        return {self.paths[i]: x for i, x in numbered.items()}

    def _named(self, result: Any) -> Arrays:
        """The outputs under torch's names, where the containers differ but leave no doubt."""
        found = {
            name: y for name, y in named_leaves(result, "output").items() if name not in self.given.left_out
        }
        if found.keys() != self.outputs.keys() and hasattr(result, "_asdict"):
            return self._named(result._asdict())
        if list(found) == ["output"] and len(self.outputs) == 1:
            return dict.fromkeys(self.outputs, found["output"])
        return found

    def _as_in_torch(self, name: str, y: Any) -> Any:
        """By the shapes and the layout of the inputs, and never by the numbers."""
        y, shape = jnp.asarray(y), self.outputs.get(name)
        could_be_last = y.ndim > 2 and (y.shape[0], y.shape[-1], *y.shape[1:-1]) == shape
        if could_be_last and (
            self.images is Axes.CHANNELS_LAST or (self.may_move_outputs and y.shape != shape)
        ):
            self.notes[f"the JAX model's {name} was taken to have its channels last"] = None
            y = jnp.moveaxis(y, -1, 1)
        mask = self.given.mask_for(y)
        return y if mask is None else jnp.where(mask, y, jnp.zeros((), y.dtype))

    def forward(self, leaves: Numbered, arrays: Arrays) -> tuple[Arrays, Numbered]:
        if self.images is Axes.CHANNELS_LAST:
            arrays = {
                n: jnp.moveaxis(x, 1, -1) if is_float(x) and x.ndim > 2 else x for n, x in arrays.items()
            }
        result, after = self.runner(self.by_path(leaves), *with_leaves(self.given.inputs, "", arrays))
        outputs = {name: self._as_in_torch(name, y) for name, y in self._named(result).items()}
        return outputs, {i: after[path] for i, path in enumerate(self.paths) if i not in self._trained}

    def __call__(self, leaves: Numbered, arrays: Arrays, cotangents: Arrays) -> Outputs:
        def differentiable(weights: Numbered, floats: Arrays) -> tuple[Arrays, tuple[Arrays, Numbered]]:
            outputs, statistics = self.forward(leaves | weights, arrays | floats)
            return {n: y for n, y in outputs.items() if n in cotangents and is_float(y)}, (
                outputs,
                statistics,
            )

        weights = {i: x for i, x in leaves.items() if i in self._trained and is_float(x)}
        floats = {} if self.runner.train is None else {name: x for name, x in arrays.items() if is_float(x)}
        traced: Any = jax.vjp(differentiable, weights, floats, has_aux=True)
        ys, pullback, (outputs, statistics) = traced
        if not ys or {n: y.shape for n, y in ys.items()} != {n: c.shape for n, c in cotangents.items()}:
            return outputs, statistics, {}, {}
        # torch's complex gradients are the conjugates of JAX's.
        grads = pullback({name: jnp.conj(cotangents[name]).astype(y.dtype) for name, y in ys.items()})
        by_weight, by_input = jax.tree.map(jnp.conj, grads)
        return outputs, statistics, by_input, by_weight

    def parts(self, outputs: Outputs) -> Iterator[tuple[Part, list[Any], Any]]:
        """Each result, with the arrays that it is in, and the link, if any, that takes it out of them."""
        values, statistics, by_input, by_weight = outputs
        for name, y in values.items():
            yield Part("output", name), [y], None
        for name in float_leaves(self.given.inputs, "") if by_input else ():
            yield Part("input gradient", input_name(name)), [by_input[name]], None
        for role, leaves in (("statistic", self.by_path(statistics)), ("gradient", self.by_path(by_weight))):
            for link in self.pairing.links:
                if link.paths[0] in leaves:
                    yield Part(role, link.name), [leaves[path] for path in link.paths], link  # type: ignore[arg-type]

    def results(self, outputs: Outputs) -> dict[Part, np.ndarray]:
        found = {}
        for part, arrays, link in self.parts(outputs):
            value = np.asarray(arrays[0] if link is None else link.to_torch(arrays))
            found[part] = folded(value) if part.role in ("gradient", "input gradient") else value
        return found

    def program(self, leaves: Values) -> Program:
        return Program(self, *self.arguments(leaves), pin=True)

    def draws(self, program: Program, leaves: Values) -> list[Draw] | None:
        """Of the forward pass, which a checkpointed backward pass repeats. None if the model cannot be
        traced.
        """
        if program.jaxpr is None:
            return None
        return (
            draws_in(jax.make_jaxpr(self.forward)(*self.arguments(leaves)[:2])) if program.is_random else []
        )
