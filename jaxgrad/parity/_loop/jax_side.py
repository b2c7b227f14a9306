"""Driving the user's own JAX step, in its real dtypes and in float64, on copies of their objects."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.links import by_leaf, read_on_host
from jaxgrad._bridge.models import JaxModel, Path, jax_model
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import INDICES, INPUTS, WEIGHTS, Trace
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.interpreter import Pair, wider
from jaxgrad.parity._float64.program import Program, in_float64_mode, without_jumps
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.numbers import folded, is_float, wide
from jaxgrad.parity._loop.expected import change_key, result_of, twin_weights
from jaxgrad.parity._loop.optimizer_state import StateReader, overflow_flags, step_counts
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._model.pairing import Pairing, Weights

Found = dict[Key, np.ndarray]
TraceOfPort = Callable[[Trace], tuple[JaxTrace, list[Pair]]]
"""Given torch's trace of a step, the port's, and the arguments to evaluate that with."""


def _loaded(found: Found) -> Found:
    return {key: np.asarray(x) for key, x in found.items()}


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.Optimizer)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and getattr(leaf.dtype, "kind", "") not in (
        "O",
        "U",
        "S",
    )


class Frame:
    """Any objects, without their arrays."""

    def __init__(self, objects: PyTree) -> None:
        self._outer: Any
        self._inner: Any
        nodes, self._outer = jax.tree.flatten(objects, _is_nnx)
        self._graphs = {}
        for i, node in enumerate(nodes):
            if _is_nnx(node):
                self._graphs[i], nodes[i] = nnx.split(node)
        leaves, self._inner = jax.tree.flatten(nodes)
        self._others = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}

    @classmethod
    def split(cls, objects: PyTree) -> tuple["Frame", list[Any]]:
        nodes = [nnx.state(node) if _is_nnx(node) else node for node in jax.tree.leaves(objects, _is_nnx)]
        return cls(objects), list(filter(_is_array, jax.tree.leaves(nodes)))

    def filled(self, arrays: list[Any]) -> PyTree:
        """New objects, with these arrays."""
        remaining = iter(arrays)
        leaves = [
            self._others[i] if i in self._others else next(remaining) for i in range(self._inner.num_leaves)
        ]
        nodes = self._inner.unflatten(leaves)
        for i, graph in self._graphs.items():
            nodes[i] = nnx.merge(graph, nodes[i])
        return self._outer.unflatten(nodes)


@dataclasses.dataclass
class _Call:
    """The user's step, as a function of the mapped weights, all else that it carries, and the batch."""

    train_step: Callable[..., Any]
    paths: list[Path]
    carried: Frame
    batch: Frame
    carried_after: Frame | None = None

    def __call__(
        self, weights: list[Any], carried: list[Any], batch: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        # A step may donate its arguments.
        weights, carried = jax.tree.map(jnp.copy, (weights, carried))
        model, optimizer = self.carried.filled(carried)
        flax = jax_model(model)
        flax.write(zip(self.paths, weights, strict=True))
        model = flax.model
        result = self.train_step(model, optimizer, self.batch.filled(batch))
        is_pair = isinstance(result, tuple) and len(result) >= 2
        if not isinstance(model, nnx.Module) or (is_pair and isinstance(result[0], nnx.Module)):
            if not is_pair or type(result[0]) is not type(model):
                raise TypeError(
                    "train_step must return (model, optimizer), or more after those, unless it is for NNX"
                )
            model, optimizer = result[:2]
        flax = jax_model(model)
        after = flax.values()
        frame, carried = _without_weights(flax, self.paths, optimizer)
        self.carried_after = self.carried_after or frame
        return [after[path] for path in self.paths], carried


def _without_weights(flax: JaxModel, paths: list[Path], optimizer: Any) -> tuple[Frame, list[Any]]:
    """Each step starts from torch's weights, so the port's own need not be carried."""
    model = flax.with_values(dict.fromkeys(paths, np.zeros((), np.float32)))
    return Frame.split((model, optimizer))


@dataclasses.dataclass
class _Traced:
    """One step, once it has run in the real dtypes."""

    number: int
    program: Program
    batch: list[Any]
    carried_after: Frame
    real: Found = dataclasses.field(default_factory=dict)
    twins_carried: list[Any] = dataclasses.field(default_factory=list)
    """What the twin began this step with, until it begins the next."""


class Port:
    """`batches` go by the number of the step, for those that are checked."""

    def __init__(
        self,
        run: Run,
        pairing: Pairing,
        flax: JaxModel,
        optimizer: Any,
        train_step: Callable[..., Any],
        batches: dict[int, Any],
    ) -> None:
        self.run = run
        self.pairing = pairing
        self.flax = flax
        self.train_step = train_step
        self.batches = batches
        self.paths = list(by_leaf(pairing.links))
        self.disk = Disk()
        self._like_own: dict[Path, list[int]] = {}
        self.reader = StateReader(pairing, flax)
        self.unstepped: list[str] = []
        """The optimizers that `measure` has found never to step."""
        self.first_frame, self.first_arrays = _without_weights(flax, self.paths, optimizer)

    def _real_leaf(self, path: Path, weights: Weights, own: Any) -> Any:
        """A frozen weight is the same object in every step, so it is compared with the model's only once."""
        sources = [id(weights[link.name]) for link in self.pairing.by_leaf[path]]
        if self._like_own.get(path) == sources:
            return own
        leaf = self.pairing.leaf_like(path, weights, own, self.flax.name(path))
        if leaf is own:
            self._like_own[path] = sources
        return leaf

    def _real_leaves(self, number: int) -> list[Any]:
        values = self.flax.values()
        return [
            self._real_leaf(path, self.run.steps[number - 1]["before"], values[path]) for path in self.paths
        ]

    def _twin_leaves(self, number: int) -> list[Any]:
        """Those of step `number`. Only one with more digits than its dtype has is in float64, and on disk."""
        weights = twin_weights(self.run, number - 1)
        values = self.flax.values()
        summed = self.pairing.summed()
        leaves = []
        for path, links in self.pairing.by_leaf.items():
            own = values[path]
            if not is_float(own) or all(
                weights[x.name].dtype == own.dtype and x.name not in summed for x in links
            ):
                leaf = self._real_leaf(path, weights, own)
            else:
                like = jax.ShapeDtypeStruct(
                    own.shape, wider(own.dtype), sharding=getattr(own, "sharding", None)
                )
                with in_float64_mode():
                    leaf = self.pairing.leaf_like(path, weights, like, self.flax.name(path))
            leaves.append(self.disk.keep(leaf) if isinstance(leaf, np.ndarray) else leaf)
        return leaves

    def _results(self, step: _Traced, before: list[Any], outputs: tuple[list[Any], list[Any]]) -> Found:
        """They wait on disk, since those of all real steps are there before the first is judged."""
        after, carried = outputs
        found = {}
        _, optimizer = step.carried_after.filled(carried)
        for name, key, x in self.reader.read(optimizer):
            found[Key(name, key, step.number)] = self.disk.keep(wide(folded(x)))
        old = read_on_host(self.pairing.links, dict(zip(self.paths, before, strict=True)))
        new = read_on_host(self.pairing.links, dict(zip(self.paths, after, strict=True)))
        for (link, was), (_, now) in zip(old, new, strict=True):
            found[change_key(self.pairing, link.name, step.number)] = self.disk.keep(result_of(was, now))
        return found

    def _real_steps(self, show: Callable[[str], None]) -> list[_Traced]:
        """Each is traced once and in order, since the step may count in Python, or branch on its batch."""
        frame = self.first_frame
        carried = self.first_arrays
        programs: dict[str | None, Program] = {}
        steps = []
        for number, batch in self.batches.items():
            show(f"step {number}")
            batch_frame, batch_arrays = Frame.split(batch)
            call = _Call(self.train_step, self.paths, frame, batch_frame)
            before = self._real_leaves(number)
            is_traceable = None not in programs
            program = Program(
                call, before, carried, batch_arrays, is_traceable=is_traceable, may_use_disk=True
            )
            known = programs.setdefault(program.fingerprint, program)
            if program.jaxpr is not None:
                program = known  # It has been compiled already.
            outputs = program.real(before, carried, batch_arrays)
            assert call.carried_after is not None
            step = _Traced(number, program, batch_arrays, call.carried_after)
            step.real = self._results(step, before, outputs)
            steps.append(step)
            frame = step.carried_after
            _, carried = outputs
            del before, outputs  # Before the next step has its own.
        first, last = (
            step_counts(objects.filled(arrays)[1])
            for objects, arrays in ((self.first_frame, self.first_arrays), (frame, carried))
        )
        self.unstepped = [name for name, counts in first.items() if counts == last.get(name)]
        return steps

    def _precise_start(self) -> list[Any]:
        """A single number in the state may be a setting that float32 has rounded, such as a beta of 0.999."""
        return [widen_input(np.asarray(x)) if is_float(x) and not x.ndim else x for x in self.first_arrays]

    def _overflowing_with_torch(self, step: _Traced, carried: list[Any]) -> list[Any]:
        """Nothing overflows in float64, so the twin is told to skip the steps that torch has."""
        if not self.run.steps[step.number - 1]["skipped"]:
            return carried
        _, positions = step.carried_after.filled(list(np.arange(len(carried))))
        flags = overflow_flags(positions)
        return [jnp.ones_like(x) if i in flags else x for i, x in enumerate(carried)]

    def _twin(self, steps: list[_Traced], perturb_constants: bool) -> Iterator[Found]:
        """It starts each step from the weights of torch's twin, and carries all else on by itself."""
        carried = self._precise_start()
        for step in steps:
            carried = self._overflowing_with_torch(step, carried)
            if not perturb_constants:
                step.twins_carried = carried
            with in_float64_mode():
                before = self._twin_leaves(step.number)
                outputs = step.program.exact(
                    (before, carried, step.batch), perturb_constants=perturb_constants
                )
                found = self._results(step, before, outputs)
            _, carried = outputs
            yield found
            step.twins_carried = []

    def _trace(self, step: _Traced, theirs: Trace) -> tuple[JaxTrace, list[Pair]]:
        with in_float64_mode():
            before = self._twin_leaves(step.number)
        sources = [WEIGHTS] * len(before) + [0] * len(step.twins_carried)
        sources += [INPUTS if is_float(x) else INDICES for x in step.batch]
        return JaxTrace(step.program, sources, theirs), step.program.pairs(
            (before, step.twins_carried, step.batch)
        )

    def _followed(self, steps: list[_Traced]) -> list[tuple[Found, Found]]:
        exact_carried = self._precise_start()
        real_carried = self.first_arrays
        found = []
        for step in steps:
            before = self._real_leaves(step.number)
            exact_carried = self._overflowing_with_torch(step, exact_carried)
            exact, real = step.program.followed(
                (before, real_carried, step.batch), (before, exact_carried, step.batch)
            )
            with in_float64_mode():
                found.append((self._results(step, before, exact), self._results(step, before, real)))
            _, exact_carried = exact
            _, real_carried = real
        return found

    def measure(
        self, expected: Callable[[int], Results], show: Callable[[str], None]
    ) -> Iterator[tuple[int, Results, Results, TraceOfPort]]:
        """For each step its number, torch's results, the port's, and what traces the port."""
        steps = self._real_steps(show)
        twin = self._twin(steps, perturb_constants=False)
        perturbed_run = self._twin(steps, perturb_constants=True)
        has_rounded_constants = any(step.program.has_rounded_constants for step in steps)
        followed = functools.cache(lambda: self._followed(steps))
        error = None
        for i, step in enumerate(steps):
            show(f"step {step.number} in float64")
            theirs = expected(step.number)
            if error is None:
                try:
                    exact = _loaded(next(twin))
                    ours = step.program.measured(
                        _loaded(step.real),
                        exact,
                        _loaded(next(perturbed_run)) if has_rounded_constants else {},
                    )
                except Exception as raised:
                    error = raised
            if error is not None:
                ours = step.program.without_twin(_loaded(step.real), error)
            elif step.program.jaxpr is not None:
                ours = without_jumps(
                    theirs, ours, functools.partial(lambda i: list(map(_loaded, followed()[i])), i)
                )
            yield step.number, theirs, ours, functools.partial(self._trace, step)
