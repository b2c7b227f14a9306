"""One mode of `check_model`: the Flax model with torch's own activations put in at every layer.

Each layer and each stretch of code between two layers then starts from right inputs, so a fault shows where
it is and nowhere else. The backward pass is cut in the same places.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad.parity import _settings, _views
from jaxgrad.parity._arrays import for_jax, pairing
from jaxgrad.parity._compare import absent, compare, named_leaves
from jaxgrad.parity._flax_run import FlaxRun
from jaxgrad.parity._noise import is_inexact
from jaxgrad.parity._report import Finding
from jaxgrad.parity._torch_run import Trace
from jaxgrad.parity._views import View
from jaxgrad.port import Mapping

Key = tuple[Any, ...]


def _split(output: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A layer's main output, and the function that puts another in its place."""
    if type(output) is tuple and output:
        return output[0], lambda y: (y, *output[1:])
    return output, lambda y: y


@dataclasses.dataclass
class Isolation:
    mapping: Mapping
    run: FlaxRun
    layers: dict[str, str]
    trace: Trace
    allowed: dict[Key, float]
    train: bool
    tolerance: float | None
    inputs: Any
    input_view: View
    broke: bool = False  # Whether the Flax model raised an error after a fault.

    def __post_init__(self) -> None:
        self.mode = "train mode" if self.train else "eval mode"
        self.args = for_jax(jax.tree.map(lambda x: self.input_view(x) if is_inexact(x) else x, self.inputs))
        self.forward: list[Finding] = []
        self.doubts: list[Finding] = []  # Faults only if the whole model is wrong too.
        self.views: dict[Key, View] = {}
        self.order: list[int] = []  # The calls of torch's that Flax makes too, in Flax's order.
        self.plan: list[int | None] = []  # For each call in Flax, torch's, if it can be isolated.

    def _compare(self, name: str, what: str, key: Key, actual: Any, view: View = _views.as_is) -> Finding:
        expected = view(self.trace.values[key])
        return compare(
            name, f"{what} in {self.mode}", expected, actual, self.allowed[key], tolerance=self.tolerance
        )

    def _gap(self, position: int) -> str:
        """The code before the call at `position`."""
        names = ["the input", *(self.trace.calls[i].layer for i in self.order), "the output"]
        return f"between {names[position]} and {names[position + 1]}" if self.order else "the model"

    def _swap(self, name: str, what: str, key: Key, ours: Any, views: list[View], hint: str = "") -> Any:
        """Compare with torch's value, and return that in Flax's layout."""
        if key not in self.trace.values or not is_inexact(ours):
            return ours
        theirs = self.trace.values[key]
        if (view := _views.best_view(views, theirs, ours)) is None:
            detail = f"The shape is {ours.shape}, and {theirs.shape} in torch.{hint}"
            self.doubts.append(Finding(name, f"{what} in {self.mode}", "fault", detail=detail))
            self.forward.append(self.doubts[-1])
            return ours
        self.views[key] = view
        finding = self._compare(name, what, key, ours, view)
        if key[0] == "in" and "another order" in finding.detail:
            hint = " After flattening a feature map, match with layouts={...: port.after_flatten(channels)}."
        self.forward.append(_settings.with_hint(finding, hint))
        return jnp.asarray(view(theirs), ours.dtype)

    def values(self) -> None:
        """The forward pass, and the statistics that it leaves."""
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for i, call in enumerate(self.trace.calls):
            waiting[self.layers[call.layer]].append(i)

        def intercept(flax_name: str, twin: Any, call: Any, args: Any, kwargs: Any) -> Any:
            traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs)))
            if traced or not waiting[flax_name] or any(map(is_inexact, jax.tree.leaves(kwargs))):
                self.plan.append(None)
                return call(*args, **kwargs)
            index = waiting[flax_name].popleft()
            self.plan.append(index)
            self.order.append(index)
            name, gap, args = self.trace.calls[index].layer, self._gap(len(self.order) - 1), list(args)
            layer = self.mapping.torch_model.get_submodule(name)
            for i, first in self.trace.calls[index].inputs.items():
                if i < len(args):
                    views = _views.candidates(self.mapping, name, output=False)
                    args[i] = self._swap(gap, f"the input of {name}", ("in", index, first), args[i], views)
            self.forward += [f for f in _settings.wrong_settings(name, layer, twin) if f not in self.forward]
            output, replace = _split(call(*args, **kwargs))
            if isinstance(output, jax.core.Tracer):
                return replace(output)
            views = _views.candidates(self.mapping, name, output=True)
            return replace(
                self._swap(
                    name, "output", ("out", index), output, views, _settings.suspect_settings(layer, twin)
                )
            )

        result, after = self.run(self.mapping.flax.values(), self.args, self.train, intercept)
        self.forward += self.results(result, self._gap(len(self.order)))
        for link in self.mapping.links:
            if self.train and ("buffer", link.name) in self.trace.values:
                name, tensor = _settings.layer_and_tensor(self.mapping, link)
                finding = self._compare(
                    name, tensor, ("buffer", link.name), _settings.in_torch_layout(link, after)
                )
                self.forward.append(_settings.with_hint(finding, _settings.statistic_hint(link)))

    def results(self, result: Any, name: str) -> list[Finding]:
        ours, findings = named_leaves(result, "output"), []
        for key in (key for key in self.trace.values if key[0] == "result"):
            if key[1] not in ours:
                findings.append(absent(name, key[1], "torch"))
                continue
            value = np.asarray(ours.pop(key[1]))
            view = _views.best_view([_views.as_is, _views.channels_last], self.trace.values[key], value)
            if view and view(self.trace.values[key]).ndim == self.trace.values[key].ndim:
                self.views[key] = view
            findings.append(self._compare(name, key[1], key, value, self.views.get(key, _views.as_is)))
        return findings + [absent(name, extra, "Flax") for extra in ours]

    def whole(self) -> list[Finding]:
        """The model as it really runs."""
        return self.results(self.run(self.mapping.flax.values(), self.args, self.train)[0], "the model")

    def gradients(self) -> list[Finding]:
        """The backward pass, from the output to the input."""
        values, links = (
            self.mapping.flax.values(),
            [k for k in self.mapping.links if ("grad", "weight", k.name) in self.trace.values],
        )
        weights = {path: values[path] for link in links for path in link.paths}
        cuts = {
            key: jnp.asarray(view(self.trace.values[key]))
            for key, view in self.views.items()
            if key[0] != "result"
        }

        def total(weights: Any, cuts: Any, args: Any) -> Any:
            terms, plan = [jnp.zeros(())], iter(self.plan)

            def cut(key: Key, ours: Any, counted: bool = True) -> Any:
                if key not in cuts:
                    return ours
                terms.append(pairing(ours, self.views[key](self.trace.values["grad", *key])) * counted)
                return cuts[key].astype(ours.dtype)

            def intercept(flax_name: str, twin: Any, call: Any, args: Any, kwargs: Any) -> Any:
                if (index := next(plan, None)) is None:
                    return call(*args, **kwargs)
                firsts = self.trace.calls[index].inputs
                args = [cut(("in", index, firsts.get(i)), x, firsts.get(i) == i) for i, x in enumerate(args)]
                output, replace = _split(call(*args, **kwargs))
                return replace(cut(("out", index), output))

            for name, y in named_leaves(
                self.run(values | weights, args, self.train, intercept)[0], "output"
            ).items():
                if ("cotangent", name) in self.trace.values and ("result", name) in self.views:
                    terms.append(pairing(y, self.views["result", name](self.trace.values["cotangent", name])))
            return sum(terms)

        treedef: Any
        leaves, treedef = jax.tree.flatten_with_path(self.args)
        floats = {"inputs" + jax.tree_util.keystr(path): x for path, x in leaves if is_inexact(x)}

        def of_floats(weights: Any, cuts: Any, floats: Any) -> Any:
            args = treedef.unflatten(
                floats.get("inputs" + jax.tree_util.keystr(path), x) for path, x in leaves
            )
            return total(weights, cuts, args)

        return self._backward_findings(
            links, *jax.tree.map(np.conj, jax.grad(of_floats, (0, 1, 2))(weights, cuts, floats))
        )

    def _backward_findings(self, links: Any, by_weight: Any, by_cut: Any, by_input: Any) -> list[Finding]:
        findings = []
        for position, index in reversed(list(enumerate(self.order))):
            name = self.trace.calls[index].layer
            for key in sorted((key for key in by_cut if key[1] == index), key=lambda key: key[0] != "out"):
                where, what = (
                    (self._gap(position + 1), f"the gradient that reaches {name}")
                    if key[0] == "out"
                    else (name, "the gradient of its input")
                )
                findings.append(self._compare(where, what, ("grad", *key), by_cut[key], self.views[key]))
        for name, grad in by_input.items():
            findings.append(
                self._compare(
                    self._gap(0), f"the gradient of {name}", ("grad", "argument", name), grad, self.input_view
                )
            )
        for link in links:
            name, tensor = _settings.layer_and_tensor(self.mapping, link)
            grad = _settings.in_torch_layout(link, by_weight)
            findings.append(
                self._compare(name, f"the gradient of {tensor}", ("grad", "weight", link.name), grad)
            )
        return findings
