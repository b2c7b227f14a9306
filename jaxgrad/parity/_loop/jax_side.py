"""Driving the user's own JAX step, in its real dtypes and in float64, on copies of their objects."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.links import by_leaf, read_on_host
from jaxgrad._bridge.models import JaxModel, Path, jax_model
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import INDICES, INPUTS, WEIGHTS, Trace
from jaxgrad.parity._draws.draw import Draw, draws_from
from jaxgrad.parity._draws.replay import Replay, agreement
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.interpreter import Pair, wider
from jaxgrad.parity._float64.jax_settings import in_float64_mode, is_float64_on_host
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.numbers import folded, is_float, wide
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.expected import Expected, change_key, exact_weights, result_of
from jaxgrad.parity._loop.optimizer_state import StateReader, overflow_flags, step_counts, update_counts
from jaxgrad.parity._loop.run import Cut
from jaxgrad.parity._loop.scalars import shown_scalars

Found = dict[Key, np.ndarray]
TraceOfPort = Callable[[Trace], tuple[JaxTrace, list[Pair]]]
"""Given torch's trace of a step, the port's, and the arguments to evaluate that with."""


def _loaded(results: Found) -> Found:
    return {key: np.asarray(x) for key, x in results.items()}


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


class Reported(NamedTuple):
    """What `check_training`'s own step returns after the model and the optimizer."""

    loss: Any
    gradients: dict[Path, Any]


Outputs = tuple[list[Any], list[Any], list[Any]]
"""The weights after a step, all else that it carries, and the loss and the gradients if it reports those."""


@dataclasses.dataclass
class _Call:
    """The user's step, as a function of the mapped weights, all else that it carries, and the batch."""

    train_step: Callable[..., Any]
    paths: list[Path]
    carried: Frame
    batch: Frame
    carried_after: Frame | None = None

    def __call__(self, weights: list[Any], carried: list[Any], batch: list[Any]) -> Outputs:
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
        reported = []
        if is_pair and isinstance(result[-1], Reported):
            reported = [result[-1].loss, *map(result[-1].gradients.get, self.paths)]
        return [after[path] for path in self.paths], carried, reported


def _without_weights(flax: JaxModel, paths: list[Path], optimizer: Any) -> tuple[Frame, list[Any]]:
    """Each step starts from torch's weights, so the port's own need not be carried."""
    model = flax.with_values(dict.fromkeys(paths, np.zeros((), bool)))
    return Frame.split((model, optimizer))


@dataclasses.dataclass
class Step:
    """One step, once it has run in the real dtypes."""

    number: int
    program: Program
    batch: list[Any]
    carried_after: Frame
    replay: Replay = dataclasses.field(default_factory=Replay)
    real: Found = dataclasses.field(default_factory=dict)
    exact_carried: list[Any] = dataclasses.field(default_factory=list)
    """What the float64 run began this step with, until it begins the next."""


def _replay_of(phases: Sequence[WatchedStep], batch: list[Any]) -> Replay:
    """Return their draws, but for those that the port is handed in its batch."""
    draws = draws_from(draw for phase in phases for draw in phase["draws"])
    given = [on_host(x) for x in batch if draws and not is_key(x)]

    def is_in_batch(draw: Draw) -> bool:
        if is_float(draw.values) and draw.values.size:
            return any(
                is_float(x) and x.size and np.isin(wide(x).flat[:4], wide(draw.values)).all() for x in given
            )
        return draw.values.size > 2 and any(np.array_equal(x, draw.values) for x in given)

    return Replay(draw for draw in draws if not is_in_batch(draw))


class Port:
    """The user's step and their objects.

    Attributes:
        run: It is cut into steps as the port takes them.
        may_recut: A step may be other than one round of torch's optimizers.
        takes_skipped: The optimizer has a loss scaler, so it is given the steps that torch has skipped too.
    """

    def __init__(
        self,
        run: Cut,
        pairing: Pairing,
        flax: JaxModel,
        optimizer: Any,
        train_step: Callable[..., Any],
        batches: Sequence[Any],
        may_recut: bool,
    ) -> None:
        self.run = run
        self.pairing = pairing
        self.flax = flax
        self.train_step = train_step
        self.batches = batches
        self.may_recut = may_recut
        self.takes_skipped = bool(overflow_flags(optimizer))
        self.expected = Expected(run, pairing, flax.values())
        self.steps: list[Step] = []
        self._programs: dict[str | None, Program] = {}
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

    def _exact_leaves(self, number: int) -> list[Any]:
        """Return the weights of step `number`. One with more digits than its dtype is in float64, on disk."""
        weights = exact_weights(self.run, number - 1)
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
                sharding = None if is_float64_on_host() else getattr(own, "sharding", None)
                like = jax.ShapeDtypeStruct(own.shape, wider(own.dtype), sharding=sharding)
                with in_float64_mode():
                    leaf = self.pairing.leaf_like(path, weights, like, self.flax.name(path))
            leaves.append(self.disk.keep(leaf) if isinstance(leaf, np.ndarray) else leaf)
        return leaves

    def _results(self, step: Step, before: list[Any], outputs: Outputs) -> Found:
        """They wait on disk, since those of all real steps are there before the first is judged."""
        after, carried, reported = outputs
        results = {}
        if step.program.jaxpr is not None:
            for (kind, index), numbers in step.program.host.take_numbers().items():
                results[Key(kind, str(index), step.number)] = numbers
        if reported:
            loss, *gradients = reported
            results[Key("loss", "value", step.number)] = np.asarray(loss)
            leaves = {path: x for path, x in zip(self.paths, gradients, strict=True) if x is not None}
            links = [link for link in self.pairing.parameter_links() if link.paths[0] in leaves]
            for link, gradient in read_on_host(links, leaves):
                results[Key(link.name, "gradient", step.number)] = self.disk.keep(folded(gradient))
        _, optimizer = step.carried_after.filled(carried)
        for name, key, x in self.reader.read(optimizer):
            results[Key(name, key, step.number)] = self.disk.keep(wide(folded(x)))
        old = read_on_host(self.pairing.links, dict(zip(self.paths, before, strict=True)))
        new = read_on_host(self.pairing.links, dict(zip(self.paths, after, strict=True)))
        for (link, was), (_, now) in zip(old, new, strict=True):
            results[change_key(self.pairing, link.name, step.number)] = self.disk.keep(result_of(was, now))
        return results

    def _program(self, call: _Call, *arguments: Any) -> Program:
        """Each step is traced anew, since it may count in Python, or branch on its batch."""
        shown = functools.partial(shown_scalars, with_norms=self._has_clipping)
        is_traceable = None not in self._programs
        program = Program(call, *arguments, shown=shown, is_traceable=is_traceable, may_use_disk=True)
        known = self._programs.setdefault(program.fingerprint, program)
        return program if program.jaxpr is None else known

    @functools.cached_property
    def _has_clipping(self) -> bool:
        return any(map(causes.has_clipped, self.run.phases))

    def _real_step(
        self, batch: Any, frame: Frame, carried: list[Any], may_recut: bool
    ) -> tuple[Step, list[Any], bool]:
        """Return the step, what it carries on, and whether torch's loop could be cut to fit it."""
        run = self.run
        start = run.position
        run.push(run.end_of_round())
        number = len(run.steps)
        batch_frame, batch_arrays = Frame.split(batch)
        call = _Call(self.train_step, self.paths, frame, batch_frame)
        before = self._real_leaves(number)
        program = self._program(call, before, carried, batch_arrays)
        step = Step(number, program, batch_arrays, frame)

        def take() -> tuple[Found, list[Any]]:
            program.play(step.replay)
            if program.jaxpr is not None:
                program.host.take_numbers()  # Any are of an earlier run.
            outputs = program.real(before, carried, batch_arrays)
            assert call.carried_after is not None
            step.carried_after = call.carried_after
            return self._results(step, before, outputs), outputs[1]

        def settled() -> tuple[Found, list[Any]]:
            step.replay = _replay_of(run.steps[-1:], batch_arrays)
            return step.replay.settle(take, lambda x: agreement(self.expected.results(number), x[0]))

        step.real, after = settled()
        if not may_recut:
            return step, after, True
        counts = [
            update_counts(x.filled(y)[1], self.flax)
            for x, y in ((frame, carried), (step.carried_after, after))
        ]
        updates = int(np.max(counts[1] - counts[0], initial=0)) if len(counts[0]) == len(counts[1]) else 0
        if step.replay.unpaired()[1] and run.position < len(run.phases):
            # The step may go on past the round, and then it needs the later draws to be recognised.
            step.replay = _replay_of(run.phases[start:], batch_arrays)
            step.real, after = take()
        default = run.position
        run.pop()
        changes = {key: x for key, x in step.real.items() if key.what == "update"}

        def distance(stop: int) -> float:
            run.push(stop)
            theirs = self.expected.results(number)
            run.pop()
            return agreement(theirs, changes).distance

        changed = {key.name for key, x in changes.items() if np.any(x)}
        stop, does_fit = run.fitting_end(changed, updates, distance)
        run.push(stop)
        if program.sites and (stop != default or not step.replay.is_settled):
            step.real, after = settled()
        elif stop != default:
            step.replay = _replay_of(run.steps[-1:], batch_arrays)
        return step, after, does_fit

    def _take_real_steps(self, show: Callable[[str], None], may_recut: bool) -> bool:
        """Return False if the port's steps were taken for other than rounds, and that has led nowhere."""
        run = self.run
        del run.steps[:], run.ranges[:], self.steps[:]
        frame = self.first_frame
        carried = self.first_arrays
        is_recut = False
        do_all_fit = True
        for batch in self.batches:
            if run.position == len(run.phases):
                break
            end_of_round = run.end_of_round()
            if run.phases[run.position]["skipped"] and not self.takes_skipped:
                run.push(end_of_round)
                continue
            show(f"step {len(run.steps) + 1}")
            step, after, does_fit = self._real_step(batch, frame, carried, may_recut)
            if not does_fit and is_recut and run.position == len(run.phases):
                run.pop()  # The watch has ended in the middle of this step.
                break
            is_recut |= run.position != end_of_round
            do_all_fit &= does_fit
            self.steps.append(step)
            frame = step.carried_after
            carried = after
        first, last = (
            step_counts(objects.filled(arrays)[1])
            for objects, arrays in ((self.first_frame, self.first_arrays), (frame, carried))
        )
        self.unstepped = [name for name, counts in first.items() if counts == last.get(name)]
        return do_all_fit or not is_recut

    def _precise_start(self) -> list[Any]:
        """A single number in the state may be a setting that float32 has rounded, such as a beta of 0.999."""
        return [widen_input(np.asarray(x)) if is_float(x) and not x.ndim else x for x in self.first_arrays]

    def _overflowing_with_torch(self, step: Step, carried: list[Any]) -> list[Any]:
        """Nothing overflows in float64, so the float64 run is told to skip the steps that torch has."""
        if not self.run.steps[step.number - 1]["skipped"]:
            return carried
        _, positions = step.carried_after.filled(list(np.arange(len(carried))))
        flags = overflow_flags(positions)
        return [jnp.ones_like(x) if i in flags else x for i, x in enumerate(carried)]

    def _float64_run(self, steps: list[Step], perturb_constants: bool) -> Iterator[Found]:
        """It starts each step from the weights of torch's float64 run, and carries all else on by itself."""
        carried = self._precise_start()
        for step in steps:
            carried = self._overflowing_with_torch(step, carried)
            step.program.play(step.replay)
            if not perturb_constants:
                step.exact_carried = carried
            with in_float64_mode():
                before = self._exact_leaves(step.number)
                outputs = step.program.exact(
                    (before, carried, step.batch), perturb_constants=perturb_constants
                )
                results = self._results(step, before, outputs)
            carried = outputs[1]
            yield results
            step.exact_carried = []

    def _trace(self, step: Step, theirs: Trace) -> tuple[JaxTrace, list[Pair]]:
        with in_float64_mode():
            before = self._exact_leaves(step.number)
        step.program.play(step.replay)
        sources = [WEIGHTS] * len(before) + [0] * len(step.exact_carried)
        sources += [INPUTS if is_float(x) else INDICES for x in step.batch]
        return JaxTrace(step.program, sources, theirs), step.program.pairs(
            (before, step.exact_carried, step.batch)
        )

    def _followed(self, steps: list[Step]) -> list[tuple[Found, Found]]:
        exact_carried = self._precise_start()
        real_carried = self.first_arrays
        pairs = []
        for step in steps:
            before = self._real_leaves(step.number)
            exact_carried = self._overflowing_with_torch(step, exact_carried)
            step.program.play(step.replay)
            exact, real = step.program.followed(
                (before, real_carried, step.batch), (before, exact_carried, step.batch)
            )
            with in_float64_mode():
                pairs.append((self._results(step, before, exact), self._results(step, before, real)))
            exact_carried = exact[1]
            real_carried = real[1]
        return pairs

    def free_run(self) -> dict[Path, Any]:
        """Return the weights after the same steps, with only the first started from torch's weights."""
        weights = self._real_leaves(1)
        carried = self.first_arrays
        for step in self.steps:
            step.program.play(step.replay)
            weights, carried, _ = step.program.real(weights, carried, step.batch)
        return dict(zip(self.paths, weights, strict=True))

    def measure(self, show: Callable[[str], None]) -> Iterator[tuple[Step, Results, Results, TraceOfPort]]:
        """Yield each step with torch's results, the port's, and a function that traces the port."""
        if not self._take_real_steps(show, self.may_recut):
            self._take_real_steps(show, may_recut=False)
        steps = self.steps
        plain_run = self._float64_run(steps, perturb_constants=False)
        perturbed_run = self._float64_run(steps, perturb_constants=True)
        has_rounded_constants = any(step.program.has_rounded_constants for step in steps)
        followed = functools.cache(lambda: self._followed(steps))
        error = None
        for i, step in enumerate(steps):
            show(f"step {step.number} in float64")
            theirs = self.expected.results(step.number)
            if error is None:
                try:
                    exact = _loaded(next(plain_run))
                    ours = step.program.measured(
                        _loaded(step.real),
                        exact,
                        _loaded(next(perturbed_run)) if has_rounded_constants else {},
                    )
                except Exception as raised:
                    error = raised
            if error is not None:
                ours = step.program.without_float64(_loaded(step.real), error)
            elif step.program.jaxpr is not None:
                ours = step.program.without_jumps(
                    theirs, ours, functools.partial(lambda i: list(map(_loaded, followed()[i])), i)
                )
            yield step, theirs, ours, functools.partial(self._trace, step)
