"""Taking the user's JAX steps in their real dtypes, and finding the phases of torch's that each one covers.

Mostly one JAX step is one round of torch's optimizers. But a user who passes `batches=` may have cut the loop
otherwise. For a GAN whose round is (critic, critic, generator), one call may be all three, or only one of
them. Nothing in the JAX step says which, so it is read off what the step does:

1. It is run as if it covered the rest of the round.
2. The candidates for its end are the phases by which torch has moved the same optimizers as the step has.
3. Preferred is one after as many updates as the port's optimizer has counted, and then the end of the round.
   Another is taken only if it is clearly nearer to the step's updates.
4. If the step ends elsewhere and draws random numbers, it is run again with the draws of its own phases.

If such steps do not fit in the end, the port is probably wrong, and all steps are taken again as rounds.

A JAX step may also be several calls of the user's function, one for each micro-batch: see `accumulation.py`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad._params import PyTree
from jaxgrad.parity._draws.draw import Draw, draws_from
from jaxgrad.parity._draws.fixed_keys import calls_with_fixed_keys, looks_up_keys
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.replay import Replay, agreement
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.keys import Kind
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._loop.accumulation import (
    Batches,
    Progress,
    calls_in_step,
    is_one_batch_repeated,
    progress_of,
)
from jaxgrad.parity._loop.jax_side import Found, JaxStep, Port
from jaxgrad.parity._loop.optimizer_state import (
    has_multi_steps,
    injected_settings,
    step_counts,
    update_counts,
)
from jaxgrad.parity._loop.run import Optimizer, TorchStep, optimizers_of, rounds
from jaxgrad.parity._loop.state_reader import StateReader
from jaxgrad.parity._loop.user_step import Carried, Leaves, Outputs, Skeleton, UserStep
from jaxgrad.parity._next_keys import with_same_key
from jaxgrad.parity._outside.isolated import Isolated
from jaxgrad.parity._pipeline import Show


@dataclasses.dataclass
class RealRun:
    """The port's steps, once they have run in the real dtypes.

    Attributes:
        torch_steps: torch's loop, as it has been cut. It includes skipped steps that the port does not take.
        steps: Those that the port has taken.
        unstepped: The JAX optimizers that have never stepped.
        batch_count: How many batches the steps have taken.
        fixed_keys: If there is only one step, the draws whose key a second would repeat. None if that is
            unknown.
    """

    torch_steps: list[TorchStep] = dataclasses.field(default_factory=list)
    steps: list[JaxStep] = dataclasses.field(default_factory=list)
    unstepped: list[str] = dataclasses.field(default_factory=list)
    batch_count: int = 0
    fixed_keys: list[RandomCall] | None = dataclasses.field(default_factory=list)

    @property
    def phase_count(self) -> int:
        """How many of torch's phases the steps cover."""
        return self.torch_steps[-1].span.stop if self.torch_steps else 0


def _is_in_batch(draw: Draw, batch: list[np.ndarray]) -> bool:
    if is_float(draw.values) and draw.values.size:
        floats = [x for x in batch if is_float(x) and x.size]
        return any(np.isin(wide(x).flat[:4], wide(draw.values)).all() for x in floats)
    return draw.values.size > 2 and any(np.array_equal(x, draw.values) for x in batch)


def _replay_of(phases: Sequence[WatchedStep], batch: Leaves) -> Replay:
    """Return their draws, but for those that the port is handed in its batch."""
    draws = draws_from(draw for phase in phases for draw in phase.draws)
    if not draws:
        return Replay(draws)
    arrays = [on_host(x) for x in batch if not is_key(x)]
    return Replay(draw for draw in draws if not _is_in_batch(draw, arrays))


class _Outcome(NamedTuple):
    """Of one run of a step. Its `states` have been read as those at the end of `torch_step`."""

    torch_step: TorchStep
    outputs: Outputs
    carried: Carried
    replay: Replay
    results: Found
    reader: StateReader
    states: Found


class _Start(NamedTuple):
    """What a step begins with, beside torch's weights. `train_step` has the state outside its arguments."""

    carried: Carried
    train_step: Isolated


class _StepRunner:
    """One step of the port, which can be run several times, with other draws of torch's."""

    def __init__(self, port: Port, batches: list[PyTree], start: _Start, rest_of_round: TorchStep) -> None:
        self.port = port
        self.carried = start.carried
        self.number = rest_of_round.number
        self.batches = batches
        skeleton, self.batch = Skeleton.split(batches)
        self.call = UserStep(start.train_step, port.paths, self.carried.skeleton, skeleton)
        self.weights = port.real_leaves(rest_of_round)
        self.program = port.program(self.call, self.weights, self.carried.arrays, self.batch)

    def run(self, replay: Replay, torch_step: TorchStep) -> _Outcome:
        self.program.play(replay)
        if self.program.jaxpr is not None:
            self.program.host.take_scalars()  # Any are of an earlier run.
        outputs = self.program.real(self.weights, self.carried.arrays, self.batch)
        assert self.call.carried_after is not None
        carried = Carried(self.call.carried_after, outputs.carried)
        results = self.port.results(self.number, self.program, self.weights, outputs)
        reader = StateReader(self.port.placer, torch_step)
        return _Outcome(
            torch_step, outputs, carried, replay, results, reader, self.port.states(reader, carried)
        )

    def run_as(self, torch_step: TorchStep) -> _Outcome:
        """Run it with these phases' draws, paired with its own in the way that comes nearest to torch."""
        replay = _replay_of(torch_step.phases, self.batch)
        return replay.settle(
            lambda: self.run(replay, torch_step),
            lambda outcome: agreement(
                self.port.expected.results(torch_step), outcome.results | outcome.states
            ),
        )

    def taken_as(self, torch_step: TorchStep, outcome: _Outcome) -> _Outcome:
        """Return the outcome of a step that draws nothing, as that of other phases."""
        reader = StateReader(self.port.placer, torch_step)
        return outcome._replace(
            torch_step=torch_step,
            replay=_replay_of(torch_step.phases, self.batch),
            reader=reader,
            states=self.port.states(reader, outcome.carried),
        )

    def finished(self, outcome: _Outcome) -> JaxStep:
        return JaxStep(
            outcome.torch_step,
            self.program,
            self.batch,
            outcome.carried.skeleton,
            outcome.replay,
            outcome.reader,
            outcome.results | outcome.states,
            self.port.lost_updates(outcome.torch_step, self.weights, outcome.outputs.weights),
            injected_settings(outcome.carried.optimizer()),
            self.port.clips(self.number, self.program, outcome.results),
            self.port.lacks_clipping(self.program),
        )

    def next_start(self, outcome: _Outcome) -> _Start:
        return _Start(outcome.carried, self.call.train_step.advanced(outcome.outputs.assigned))

    def progress(self, outcome: _Outcome) -> Progress:
        kept_outside = self.call.train_step.new_arrays
        return progress_of(self.carried, outcome.carried, outcome.results, self.port.trained, kept_outside)

    def update_count(self, outcome: _Outcome) -> int:
        """Return how often its busiest optimizer has stepped, or 0 if none counts."""
        before = update_counts(self.carried.optimizer())
        after = update_counts(outcome.carried.optimizer())
        return int(np.max(after - before, initial=0)) if len(before) == len(after) else 0


def _moved_optimizers(phases: Sequence[WatchedStep]) -> set[Optimizer]:
    """Return the optimizers that change a weight in these phases."""
    before = phases[0].before
    after = phases[-1].after
    moved = set()
    for optimizer in optimizers_of(*phases):
        if any(not np.array_equal(before[name], after[name]) for name in optimizer):
            moved.add(optimizer)
    return moved


def _possible_ends(loop: list[WatchedStep], start: int, changed: Collection[str]) -> list[int]:
    """Return each end by which torch has moved just the optimizers that hold the `changed` parameters."""
    # A target network that no optimizer steps is in none of these.
    moved_in_jax = {optimizer for optimizer in optimizers_of(*loop) if not optimizer.isdisjoint(changed)}
    ends = []
    for end in range(start + 1, len(loop) + 1):
        if loop[end - 1].skipped:
            break
        if _moved_optimizers(loop[start:end]) == moved_in_jax:
            ends.append(end)
    return ends


def _most_updates(phases: Sequence[WatchedStep]) -> int:
    counts = collections.Counter(frozenset(names) for phase in phases for names in phase.optimizers)
    return max(counts.values(), default=0)


def _nearest_end(ends: list[int], likeliest: int, distance: Callable[[int], float]) -> int:
    if len(ends) == 1:
        return likeliest
    distances = {end: distance(end) for end in ends}
    nearest = min(ends, key=distances.__getitem__)
    if distances[nearest] < Watching.CLEARLY_NEARER * distances[likeliest]:
        return nearest
    return likeliest


def _fitting_step(
    port: Port, rest_of_round: TorchStep, results: Found, update_count: int
) -> TorchStep | None:
    """Return the phases that a step with these results covers, or None if it fits no stretch of the loop."""
    loop = port.loop.phases
    start = rest_of_round.span.start
    is_plain_loop = len(optimizers_of(*loop)) == 1 and update_count <= 1
    if is_plain_loop or rest_of_round.whole.skipped:
        return rest_of_round
    updates = {key: x for key, x in results.items() if key.kind is Kind.UPDATE}
    ends = _possible_ends(loop, start, {key.name for key, x in updates.items() if np.any(x)})
    if not ends:
        return None

    def ending_at(end: int) -> TorchStep:
        return TorchStep.of(loop, rest_of_round.number, start, end)

    def distance(end: int) -> float:
        return agreement(port.expected.results(ending_at(end)), updates).distance

    def unlikeliness(end: int) -> tuple[int, bool]:
        miscount = abs(_most_updates(loop[start:end]) - update_count) if update_count else 0
        return miscount, end != rest_of_round.span.stop

    likeliest = min(ends, key=unlikeliness)
    return ending_at(_nearest_end(ends, likeliest, distance))


def _recut(runner: _StepRunner, outcome: _Outcome) -> tuple[_Outcome, bool]:
    """Return the step's outcome for the phases that it really covers, and whether it fits those.

    `outcome` is of a run as the rest of the round. A step that fits nowhere is taken for that.
    """
    rest_of_round = outcome.torch_step
    loop = runner.port.loop.phases
    update_count = runner.update_count(outcome)
    _, unanswered = outcome.replay.unpaired()
    if unanswered and rest_of_round.span.stop < len(loop):
        # The step may go on past the round, and then it needs the later draws to be recognised.
        outcome = runner.run(_replay_of(loop[rest_of_round.span.start :], runner.batch), rest_of_round)
    fitting = _fitting_step(runner.port, rest_of_round, outcome.results, update_count)
    torch_step = fitting or rest_of_round
    ends_elsewhere = torch_step.span != rest_of_round.span
    if runner.program.random_calls and (ends_elsewhere or not outcome.replay.is_settled):
        outcome = runner.run_as(torch_step)
    elif ends_elsewhere:
        outcome = runner.taken_as(torch_step, outcome)
    return outcome, fitting is not None


def _rest_of_round(loop: list[WatchedStep], run: RealRun) -> TorchStep:
    start = run.phase_count
    stop = next(span.stop for span in rounds(loop) if span.stop > start)
    return TorchStep.of(loop, len(run.torch_steps) + 1, start, stop)


def _unstepped(first: Carried, last: Carried) -> list[str]:
    at_the_end = step_counts(last.optimizer())
    return [name for name, counts in step_counts(first.optimizer()).items() if counts == at_the_end.get(name)]


def _fixed_keys(port: Port, step: JaxStep, batches: list[PyTree], after: _Start) -> list[RandomCall] | None:
    """Return the draws of the only step that a second one would repeat, whatever its batch is."""
    if not step.program.random_calls or step.torch.whole.skipped:
        return []
    other_count = len(step.program.jaxpr.in_avals) - len(step.batch)
    suspects = calls_with_fixed_keys(step.program.jaxpr, [False] * other_count + [True] * len(step.batch))
    if not suspects:
        return []
    try:
        runner = _StepRunner(port, batches, after, step.torch)
        second = runner.run(_replay_of(step.torch.phases, step.batch), step.torch)
    except Exception:  # The user has provided for one step only, and may have no second key.
        return None
    finally:
        step.program.play(step.replay)
    fixed = with_same_key(suspects, step.replay, second.replay)
    # An index past the end of an array gives its last key again.
    if fixed and runner.program.jaxpr is not None and looks_up_keys(runner.program.jaxpr):
        return None
    # The key may be made from a step's number in the batch, which is a constant in the trace.
    if fixed and runner.call.batches.has_python_integers and not any(map(is_key, step.batch)):
        return None
    return fixed


class _Driver:
    """Takes the port through the loop once.

    Attributes:
        may_group: A step may take several batches.
        may_recut: A step may be other than one round.
        is_recut: Some step has been.
        has_misfit: Some step has fitted no stretch of the loop.
    """

    def __init__(self, port: Port, batches: Batches, may_group: bool, may_recut: bool) -> None:
        self.port = port
        self.batches = batches
        self.may_group = may_group
        self.may_recut = may_recut
        self.run = RealRun()
        self.is_recut = False
        self.has_misfit = False
        self._start = _Start(port.start, port.train_step)
        self._latest_batches: list[PyTree] = []

    @property
    def _latest_count(self) -> int:
        """How many calls the latest step was made of."""
        return len(self._latest_batches) or 1

    def _next_calls(self, torch_step: TorchStep) -> Iterator[Progress]:
        """Make one call after the other, only to see what each does."""
        start = self._start
        for position in itertools.count(self.run.batch_count):
            if not (batch := self.batches.part(position, 1)):
                return
            runner = _StepRunner(self.port, batch, start, torch_step)
            outcome = runner.run(Replay(), torch_step)
            yield runner.progress(outcome)
            start = runner.next_start(outcome)

    def _call_count(self, torch_step: TorchStep) -> int | None:
        """Return how many calls make this step, or None if the batches end in the middle of it."""
        if is_one_batch_repeated(torch_step.whole, self.batches.part(self.run.batch_count, 2)):
            self.may_group = False
            return 1
        ahead = self.port.loop.phases[torch_step.span.start :]
        if not self.port.has_loss_scaler:
            ahead = [phase for phase in ahead if not phase.skipped]
        count = calls_in_step(self._next_calls(torch_step), ahead)
        if count is not None:
            return count
        is_gathering = self._latest_count > 1 or has_multi_steps(self._start.carried.optimizer())
        if is_gathering and not self.batches.part(self.run.batch_count + Watching.MOST_MICRO_BATCHES, 1):
            return None
        self.may_group = False  # The port never moves, and waiting for that again would only take time.
        return 1

    def _calls_in_skipped(self, torch_step: TorchStep) -> int:
        """Batches that overflow show little, so an earlier step's count is preferred."""
        may_gather = len(torch_step.whole.losses) > 1 or has_multi_steps(self._start.carried.optimizer())
        if self.may_group and may_gather and not self.run.steps:
            return self._call_count(torch_step) or 1
        return self._latest_count

    def _ran(self, torch_step: TorchStep, count: int) -> tuple[_StepRunner, _Outcome]:
        batches = self.batches.part(self.run.batch_count, count)
        runner = _StepRunner(self.port, batches, self._start, torch_step)
        return runner, runner.run_as(torch_step)

    def _whole_step(self, torch_step: TorchStep) -> tuple[_StepRunner, _Outcome] | None:
        """Run as many calls as make one step. Return None if there are too few batches for that."""
        if torch_step.whole.skipped:
            return self._ran(torch_step, self._calls_in_skipped(torch_step))
        if self._latest_count == 1:
            runner, outcome = self._ran(torch_step, 1)
            if not self.may_group or runner.progress(outcome) is not Progress.GATHERED:
                return runner, outcome
            del runner, outcome
        count = self._call_count(torch_step)
        return None if count is None else self._ran(torch_step, count)

    def _take_step(self, rest_of_round: TorchStep) -> bool:
        """Return whether there was a whole step to take."""
        run = self.run
        if rest_of_round.whole.skipped and not self.port.has_loss_scaler:
            run.batch_count += self._calls_in_skipped(rest_of_round)
            run.torch_steps.append(rest_of_round)
            return True
        if (ran := self._whole_step(rest_of_round)) is None:
            return False
        runner, outcome = ran
        if self.may_recut:
            outcome, does_fit = _recut(runner, outcome)
            if not does_fit and self.is_recut and outcome.torch_step.span.stop == len(self.port.loop.phases):
                return False  # The watch has ended in the middle of this step.
            self.is_recut |= outcome.torch_step.span != rest_of_round.span
            self.has_misfit |= not does_fit
        run.torch_steps.append(outcome.torch_step)
        run.steps.append(runner.finished(outcome))
        self._latest_batches = runner.batches
        run.batch_count += len(runner.batches)
        self._start = runner.next_start(outcome)
        return True

    def take_steps(self, show: Show) -> RealRun:
        run = self.run
        loop = self.port.loop.phases
        while run.phase_count < len(loop) and self.batches.part(run.batch_count, 1):
            rest_of_round = _rest_of_round(loop, run)
            show(f"step {rest_of_round.number}")
            if not self._take_step(rest_of_round):
                break
        run.unstepped = _unstepped(self.port.start, self._start.carried)
        if len(run.steps) == 1:
            run.fixed_keys = _fixed_keys(self.port, run.steps[0], self._latest_batches, self._start)
        return run


def take_steps(port: Port, batches: Batches, may_recut: bool, show: Show) -> RealRun:
    """Take the steps. `may_recut` allows one to take several batches, and to be other than one round."""
    driver = _Driver(port, batches, may_group=may_recut, may_recut=may_recut)
    run = driver.take_steps(show)
    if driver.is_recut and driver.has_misfit:
        return _Driver(port, batches, may_group=True, may_recut=False).take_steps(show)
    return run


def free_run(port: Port, steps: list[JaxStep]) -> Leaves:
    """Return the weights after the same steps, with only the first started from torch's weights."""
    weights = port.real_leaves(TorchStep.of(port.loop.phases, 1, 0, 1))
    carried = port.start.arrays
    for step in steps:
        step.program.play(step.replay)
        weights, carried, *_ = step.program.real(weights, carried, step.batch)
    return weights
