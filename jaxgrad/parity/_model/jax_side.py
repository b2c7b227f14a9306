"""One pass of a JAX model, as one function of arrays in torch's layouts, wherever it keeps its channels."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.adapters.base import Axes, Shape, is_equinox
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link, by_leaf, read_on_host
from jaxgrad._bridge.models import JaxModel, Path, Values
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._params import PyTree
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.numbers import folded, is_float
from jaxgrad.parity._model.passes import Part, PassInputs, Role, input_name
from jaxgrad.parity._outside.isolated import Isolated
from jaxgrad.parity._trees import float_leaves, named_leaves, with_keys, with_leaves


def _may_be_image(x: jax.Array) -> bool:
    """With only a batch and a channel axis, all arrangements are the same."""
    return x.ndim > 2


@dataclasses.dataclass
class Channels:
    """One assumption about a JAX model, with a record of what it has been used for.

    Attributes:
        are_last: The model takes its images with the channels last.
        may_end_last: Even if it does not, it may return them so, since it has Flax's convolutions.
    """

    are_last: bool = False
    may_end_last: bool = False
    moved_outputs: dict[str, None] = dataclasses.field(default_factory=dict)

    def input_for_jax(self, x: jax.Array) -> jax.Array:
        if self.are_last and is_float(x) and _may_be_image(x):
            return jnp.moveaxis(x, 1, -1)
        return x

    def output_for_torch(self, name: str, y: jax.Array, in_torch: Shape | None) -> jax.Array:
        if not _may_be_image(y) or (y.shape[0], y.shape[-1], *y.shape[1:-1]) != in_torch:
            return y
        if not (self.are_last or (self.may_end_last and y.shape != in_torch)):
            return y
        self.moved_outputs[name] = None
        return jnp.moveaxis(y, -1, 1)

    def notes_on_model(self) -> list[str]:
        notes = [f"the JAX model's {name} was taken to have its channels last" for name in self.moved_outputs]
        if self.are_last:
            notes.insert(0, "the JAX model was given its inputs with the channels last")
        return notes


def has_channels(pairing: Pairing) -> bool:
    """Return whether any layer, such as a convolution or a batch norm, may keep its channels last in JAX."""
    return any(Axes.CHANNELS_LAST in (layer.axes or ()) for layer in pairing.layers.values())


def _has_flax_convolutions(pairing: Pairing, flax: JaxModel) -> bool:
    for layer in pairing.layers.values():
        is_usually_last = bool(layer.axes and layer.axes[0] is Axes.CHANNELS_LAST)
        has_window = hasattr(layer.module, "kernel_size")
        if is_usually_last and has_window and not is_equinox(flax.objects.get(layer.counterpart)):
            return True
    return False


def assumptions(
    pairing: Pairing, flax: JaxModel, inputs: PyTree, channels_last: bool | None
) -> list[Channels]:
    """Return the layouts to try, the likeliest first. `channels_last` is what the user said."""
    if channels_last is not None:
        return [Channels(are_last=channels_last)]
    has_convolutions = _has_flax_convolutions(pairing, flax)
    first = Channels(are_last=False, may_end_last=has_convolutions)
    last = Channels(are_last=True, may_end_last=has_convolutions)
    if not any(map(_may_be_image, float_leaves(inputs, "").values())):
        return [first]
    return [last, first] if has_convolutions else [first, last]


Arrays = dict[str, Any]
# The leaves go by their index, since paths with both strings and integers cannot be sorted.
Indexed = dict[int, Any]
Outputs = tuple[Arrays, Indexed, Arrays, Indexed]


def arrays_of(inputs: PyTree) -> Arrays:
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
    given: PassInputs
    outputs: dict[str, tuple[int, ...]]
    """torch's, with their shapes."""
    channels: Channels = dataclasses.field(default_factory=Channels)
    order: int = 1

    def __post_init__(self) -> None:
        self.isolated = Isolated(self.fn)
        self.paths = list(by_leaf(self.pairing.links))
        trained = by_leaf(self.pairing.parameter_links())
        self._trained = {i for i, path in enumerate(self.paths) if path in trained}

    def arguments(self, leaves: Values) -> tuple[Indexed, Arrays, Arrays]:
        given = self.given
        return (
            {i: leaves[path] for i, path in enumerate(self.paths)},
            arrays_of(given.inputs),
            given.cotangents if self.order else {},
        )

    def by_path(self, indexed: Indexed) -> dict[Path, Any]:
        return {self.paths[i]: x for i, x in indexed.items()}

    def _named(self, result: PyTree) -> Arrays:
        """Return the outputs under torch's names, where the containers differ but leave no doubt."""
        outputs = {
            name: y for name, y in named_leaves(result, "output").items() if name not in self.given.left_out
        }
        if outputs.keys() != self.outputs.keys() and hasattr(result, "_asdict"):
            return self._named(result._asdict())
        if list(outputs) == ["output"] and len(self.outputs) == 1:
            return dict.fromkeys(self.outputs, outputs["output"])
        return outputs

    def _as_in_torch(self, name: str, y: jax.typing.ArrayLike) -> jax.Array:
        y = self.channels.output_for_torch(name, jnp.asarray(y), self.outputs.get(name))
        mask = self.given.mask_for(y)
        return y if mask is None else jnp.where(mask, y, jnp.zeros((), y.dtype))

    def inputs(self, arrays: Arrays) -> PyTree:
        """Return the model's positional and keyword arguments, with these arrays."""
        arrays = {name: self.channels.input_for_jax(x) for name, x in arrays.items()}
        return with_keys(with_leaves(self.given.inputs, "", arrays))

    def call(self, values: Values, arrays: Arrays) -> tuple[Arrays, Values]:
        """Run the model with these leaves and inputs. Return its outputs, and all its leaves afterwards."""
        args, kwargs = self.inputs(arrays)
        with self.isolated.entered(self.flax.model) as fn:
            result, after = self.flax.call(fn, values, self.train, args, kwargs)
        return {name: self._as_in_torch(name, y) for name, y in self._named(result).items()}, after

    def forward(self, leaves: Indexed, arrays: Arrays) -> tuple[Arrays, Indexed]:
        outputs, after = self.call(self.by_path(leaves), arrays)
        statistics = {i: after[path] for i, path in enumerate(self.paths) if i not in self._trained}
        return outputs, statistics

    def __call__(self, leaves: Indexed, arrays: Arrays, cotangents: Arrays) -> Outputs:
        if not self.order:
            return *self.forward(leaves, arrays), {}, {}

        def differentiable(weights: Indexed, floats: Arrays) -> tuple[Arrays, tuple[Arrays, Indexed]]:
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
        """Yield each result, the arrays that it is in, and the link, if any, that takes it out of them."""
        values, statistics, by_input, by_weight = outputs
        for name, y in values.items():
            yield Part("output", name), [y], None
        for name in float_leaves(self.given.inputs, ""):
            if name in by_input:
                yield Part("input gradient", input_name(name)), [by_input[name]], None
        yield from self._linked("statistic", self.by_path(statistics))
        yield from self._linked("gradient", self.by_path(by_weight))

    def _linked(self, role: Role, leaves: Values) -> Iterator[tuple[Part, list[Any], Link]]:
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
