"""The JAX side of a loop: torch's weights in the port's layout, and the port's results under torch's names.

`real_run.py` and `float64_run.py` take the steps.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.links import by_leaf, read_on_host
from jaxgrad._bridge.models import JaxModel, Path
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad._params import PyTree
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.interpreter import wider
from jaxgrad.parity._float64.jax_settings import in_float64_mode, is_float64_on_host
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._io.fields import WatchedLoop
from jaxgrad.parity._jax_internals import AnyJaxpr
from jaxgrad.parity._judge.keys import Key, Kind, loss_key, step_key
from jaxgrad.parity._judge.numbers import folded, is_float, wide
from jaxgrad.parity._loop.dtypes import LostUpdates, lost_updates
from jaxgrad.parity._loop.expected import Expected, change_key, result_of
from jaxgrad.parity._loop.hidden_factors import clipped_parameters
from jaxgrad.parity._loop.idle_limits import Clip
from jaxgrad.parity._loop.optimizer_state import Placer, overflow_flags
from jaxgrad.parity._loop.port_limits import could_take_a_norm, limits_in
from jaxgrad.parity._loop.run import TorchStep, optimizers_of
from jaxgrad.parity._loop.scalars import ScalarRole, shown_scalars
from jaxgrad.parity._loop.state_reader import StateReader
from jaxgrad.parity._loop.user_step import Carried, Leaves, Outputs, Skeleton, UserStep
from jaxgrad.parity._outside.isolated import Isolated

Found = dict[Key, np.ndarray]


@dataclasses.dataclass(frozen=True)
class JaxStep:
    """One step of the port, once it has run in the real dtypes.

    Attributes:
        torch: The stretch of torch's loop that it covers.
        program: The traced step.
        batch: The arrays of its batch.
        carried_after: The skeleton of what it hands to the next step.
        replay: torch's draws, paired with its own.
        reader: Of its optimizers' state.
        real: Its results.
        lost_updates: For each parameter that has another dtype than in torch, what that has changed.
        injected: The settings that its optimizers keep in their states.
        clips: Each time that it has set a norm against a limit.
        lacks_clipping: torch has a limit that it has not reached, and this step takes no norm at all.
    """

    torch: TorchStep
    program: Program
    batch: Leaves
    carried_after: Skeleton
    replay: Replay
    reader: StateReader
    real: Found
    lost_updates: dict[str, LostUpdates]
    injected: list[dict[str, float]]
    clips: list[Clip]
    lacks_clipping: bool


class Port:
    """The user's step and their objects, beside the loop that they are to match.

    Attributes:
        paths: Of the model's mapped leaves, in the order in which a step takes them.
        trained: The parameters that torch's optimizers hold.
        start: What the first step is given beside those.
        has_loss_scaler: If so, the port is also given the steps that torch has skipped.
    """

    def __init__(
        self,
        loop: WatchedLoop,
        pairing: Pairing,
        flax: JaxModel,
        optimizer: PyTree,
        train_step: Callable[..., object],
    ) -> None:
        before = loop.phases[0].before
        if missing := [link.name for link in pairing.links if link.name not in before]:
            raise ValueError(
                f"the watched model has no {missing[0]}: watch the module that the mapping is of"
            )
        pairing.check_fits(flax, before)
        self.loop = loop
        self.pairing = pairing
        self.flax = flax
        self.train_step = Isolated(train_step)
        self.trained = frozenset().union(*optimizers_of(*loop.phases))
        self.has_loss_scaler = bool(overflow_flags(optimizer))
        self.expected = Expected(loop, pairing, flax.values())
        self.paths = list(by_leaf(pairing.links))
        self.start = Carried.of(flax, self.paths, optimizer)
        self.placer = Placer(pairing, flax, self.trained)
        self._disk = Disk()
        self._programs: dict[str | None, Program] = {}
        """By their fingerprints. One that cannot be traced has None."""
        self._like_own: dict[Path, list[int]] = {}
        """For a leaf of the model that has torch's values, the `id`s of the arrays that hold those."""

    def _real_leaf(self, path: Path, weights: Weights, own: jax.Array) -> Any:
        """A frozen weight is the same object in every step, so it is compared with the model's only once."""
        sources = [id(weights[link.name]) for link in self.pairing.by_leaf[path]]
        if self._like_own.get(path) == sources:
            return own
        leaf = self.pairing.leaf_like(path, weights, own, self.flax.name(path))
        if leaf is own:
            self._like_own[path] = sources
        return leaf

    def real_leaves(self, step: TorchStep) -> Leaves:
        """Return the weights that torch began this step with."""
        values = self.flax.values()
        return [self._real_leaf(path, step.whole.before, values[path]) for path in self.paths]

    def exact_leaves(self, step: TorchStep) -> Leaves:
        """Return those of its float64 run. One with more digits than its dtype is in float64, on disk."""
        weights = step.exact_before
        values = self.flax.values()
        summed = self.pairing.summed()
        leaves = []
        for path, links in self.pairing.by_leaf.items():
            own = values[path]
            has_more_digits = any(weights[x.name].dtype != own.dtype or x.name in summed for x in links)
            if is_float(own) and has_more_digits:
                sharding = None if is_float64_on_host() else getattr(own, "sharding", None)
                like = jax.ShapeDtypeStruct(own.shape, wider(own.dtype), sharding=sharding)
                with in_float64_mode():
                    leaf = self.pairing.leaf_like(path, weights, like, self.flax.name(path))
            else:
                leaf = self._real_leaf(path, weights, own)
            leaves.append(self._disk.keep(leaf) if isinstance(leaf, np.ndarray) else leaf)
        return leaves

    @functools.cached_property
    def _has_clipping(self) -> bool:
        return any(phase.clipped_from or clipped_parameters(phase) for phase in self.loop.phases)

    def _shown(self, jaxpr: AnyJaxpr) -> list[tuple[Var, ScalarRole]]:
        roles = dict(shown_scalars(jaxpr, len(self.paths), with_norms=self._has_clipping))
        for norm, _ in limits_in(jaxpr, len(self.paths)):
            roles.setdefault(norm, ScalarRole.LIMITED)
        return list(roles.items())

    def clips(self, step: int, program: Program, results: Found) -> list[Clip]:
        if program.jaxpr is None:
            return []
        clips = []
        for norm, limit in limits_in(program.jaxpr, len(self.paths)):
            role, index = program.host.shown[norm]
            values = results.get(Key(role, str(index), step, Kind.INTERMEDIATE), ())
            clips += [(limit, float(value)) for value in values]
        return clips

    def lacks_clipping(self, program: Program) -> bool:
        if not self.loop.idle_clips or program.jaxpr is None:
            return False
        return not could_take_a_norm(program.jaxpr, len(self.paths))

    def program(self, call: UserStep, *arguments: Leaves) -> Program:
        """Each step is traced anew, since it may count in Python, or branch on its batch."""
        is_traceable = None not in self._programs
        program = Program(call, *arguments, shown=self._shown, is_traceable=is_traceable, may_use_disk=True)
        known = self._programs.setdefault(program.fingerprint, program)
        return program if program.jaxpr is None else known

    def results(self, step: int, program: Program, before: Leaves, outputs: Outputs) -> Found:
        """Name the outputs of the run that `program` has just made from the weights `before`.

        They wait on disk, since those of all real steps are there before the first is judged.
        """
        results = {}
        if program.jaxpr is not None:
            for (role, index), values in program.host.take_scalars().items():
                results[Key(role, str(index), step, Kind.INTERMEDIATE)] = values
        if outputs.reported:
            results |= self._reported(step, outputs.reported)
        old = read_on_host(self.pairing.links, dict(zip(self.paths, before, strict=True)))
        new = read_on_host(self.pairing.links, dict(zip(self.paths, outputs.weights, strict=True)))
        for (link, was), (_, now) in zip(old, new, strict=True):
            results[change_key(self.pairing, link.name, step)] = self._disk.keep(result_of(was, now))
        return results

    def states(self, reader: StateReader, carried: Carried) -> Found:
        """Return what can be read of the optimizers."""
        return {key: self._disk.keep(wide(folded(x))) for key, x in reader.read(carried.optimizer())}

    def lost_updates(self, step: TorchStep, before: Leaves, after: Leaves) -> dict[str, LostUpdates]:
        """Return, for each stepped parameter that the two sides keep in different dtypes, what that does."""
        old = dict(zip(self.paths, before, strict=True))
        new = dict(zip(self.paths, after, strict=True))
        watched = step.whole
        links = []
        for link in self.pairing.parameter_links():
            if link.name in watched.grads and new[link.paths[0]].dtype != watched.before[link.name].dtype:
                links.append(link)
        found = {}
        for (link, was), (_, now) in zip(read_on_host(links, old), read_on_host(links, new), strict=True):
            in_torch = watched.before[link.name], watched.after[link.name]
            found[link.name] = lost_updates(in_torch, (was.astype(now.dtype), now))
        return found

    def _reported(self, step: int, reported: Leaves) -> Found:
        loss, *gradients = reported
        results = {loss_key(step): np.asarray(loss)}
        leaves = {path: x for path, x in zip(self.paths, gradients, strict=True) if x is not None}
        links = [link for link in self.pairing.parameter_links() if link.paths[0] in leaves]
        for link, gradient in read_on_host(links, leaves):
            results[step_key(Kind.GRADIENT, link.name, step)] = self._disk.keep(folded(gradient))
        return results
