"""One pass of a JAX model, as one function of arrays in torch's layouts."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link, by_leaf, read_on_host
from jaxgrad._bridge.models import JaxModel, Path, Values
from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.numbers import folded, is_float
from jaxgrad.parity._model.channels import Channels
from jaxgrad.parity._model.passes import Part, PartKind, Pass, input_name
from jaxgrad.parity._trees import float_leaves, named_leaves, with_keys, with_leaves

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
    """Calling it gives the outputs, the statistics, and the gradients by the inputs and by the weights."""

    flax: JaxModel
    fn: Callable[..., Any]
    train: bool
    pairing: Pairing
    given: Pass
    outputs: dict[str, tuple[int, ...]]
    """torch's, with their shapes."""
    channels: Channels = dataclasses.field(default_factory=Channels)
    order: int = 1

    def __post_init__(self) -> None:
        self.paths = list(by_leaf(self.pairing.links))
        trained = by_leaf(self.pairing.parameter_links())
        self._trained = {i for i, path in enumerate(self.paths) if path in trained}

    def arguments(self, leaves: Values) -> tuple[Numbered, Arrays, Arrays]:
        given = self.given
        return (
            {i: leaves[path] for i, path in enumerate(self.paths)},
            arrays_of(given.inputs),
            given.cotangents if self.order else {},
        )

    def by_path(self, numbered: Numbered) -> dict[Path, Any]:
        return {self.paths[i]: x for i, x in numbered.items()}

    def _named(self, result: Any) -> Arrays:
        """Return the outputs under torch's names, where the containers differ but leave no doubt."""
        outputs = {
            name: y for name, y in named_leaves(result, "output").items() if name not in self.given.left_out
        }
        if outputs.keys() != self.outputs.keys() and hasattr(result, "_asdict"):
            return self._named(result._asdict())
        if list(outputs) == ["output"] and len(self.outputs) == 1:
            return dict.fromkeys(self.outputs, outputs["output"])
        return outputs

    def _as_in_torch(self, name: str, y: Any) -> Any:
        y = self.channels.output_for_torch(name, jnp.asarray(y), self.outputs.get(name))
        mask = self.given.mask_for(y)
        return y if mask is None else jnp.where(mask, y, jnp.zeros((), y.dtype))

    def forward(self, leaves: Numbered, arrays: Arrays) -> tuple[Arrays, Numbered]:
        arrays = {name: self.channels.input_for_jax(x) for name, x in arrays.items()}
        args, kwargs = with_keys(with_leaves(self.given.inputs, "", arrays))
        result, after = self.flax.call(self.fn, self.by_path(leaves), self.train, args, kwargs)
        outputs = {name: self._as_in_torch(name, y) for name, y in self._named(result).items()}
        statistics = {i: after[path] for i, path in enumerate(self.paths) if i not in self._trained}
        return outputs, statistics

    def __call__(self, leaves: Numbered, arrays: Arrays, cotangents: Arrays) -> Outputs:
        if not self.order:
            return *self.forward(leaves, arrays), {}, {}

        def differentiable(weights: Numbered, floats: Arrays) -> tuple[Arrays, tuple[Arrays, Numbered]]:
            outputs, statistics = self.forward(leaves | weights, arrays | floats)
            ys = {name: y for name, y in outputs.items() if name in cotangents and is_float(y)}
            return ys, (outputs, statistics)

        weights = {i: x for i, x in leaves.items() if i in self._trained and is_float(x)}
        floats = {name: x for name, x in arrays.items() if is_float(x)}
        traced: Any = jax.vjp(differentiable, weights, floats, has_aux=True)
        ys, pullback, (outputs, statistics) = traced
        if not ys or jax.tree.map(jnp.shape, ys) != jax.tree.map(jnp.shape, cotangents):
            return outputs, statistics, {}, {}
        # torch's complex gradients are the conjugates of JAX's.
        grads = pullback({name: jnp.conj(cotangents[name]).astype(y.dtype) for name, y in ys.items()})
        by_weight, by_input = jax.tree.map(jnp.conj, grads)
        return outputs, statistics, by_input, by_weight

    def parts(self, outputs: Outputs) -> Iterator[tuple[Part, list[Any], Link | None]]:
        """Each result, with the arrays that it is in, and the link, if any, that takes it out of them."""
        values, statistics, by_input, by_weight = outputs
        for name, y in values.items():
            yield Part("output", name), [y], None
        for name in float_leaves(self.given.inputs, ""):
            if name in by_input:
                yield Part("input gradient", input_name(name)), [by_input[name]], None
        yield from self._linked("statistic", self.by_path(statistics))
        yield from self._linked("gradient", self.by_path(by_weight))

    def _linked(self, role: PartKind, leaves: Values) -> Iterator[tuple[Part, list[Any], Link]]:
        for link in self.pairing.links:
            if link.paths[0] in leaves:
                yield Part(role, link.name), [leaves[path] for path in link.paths], link

    def results(self, outputs: Outputs) -> dict[Part, np.ndarray]:
        """The gradients are folded one by one."""
        results = {}
        linked = {}
        leaves: Values = {}
        for part, arrays, link in self.parts(outputs):
            if link is None:
                results[part] = folded(on_host(arrays[0])) if part.is_gradient else on_host(arrays[0])
            else:
                linked[link.name] = part
                leaves.update(zip(link.paths, arrays, strict=True))
        for link, value in read_on_host((link for link in self.pairing.links if link.name in linked), leaves):
            results[linked[link.name]] = folded(value) if linked[link.name].is_gradient else value
        return results

    def program(self, leaves: Values) -> Program:
        return Program(self, *self.arguments(leaves), may_use_disk=True)
