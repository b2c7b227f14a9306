"""Observing any torch training loop through hooks, which change none of its numbers. It imports torch.

The loop is the user's own, so nothing says where its steps begin and end. `Observer` reads that off a few
events. In the plainest loop they are:

    loss = model(x)      # The outermost call of a module begins a phase. Its arguments are kept.
    loss.backward()      # `BackwardWatcher` keeps the loss, and the norm of each gradient.
    optimizer.step()     # This ends the phase. `Copier` keeps the weights and the optimizer's state.

`Phases` has the state that these events move, and `LoopShadows` repeats every operation in float64 meanwhile.
"""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from jaxgrad._bridge.averages import read_average
from jaxgrad._bridge.tensors import numpy_dtype
from jaxgrad._bridge.torch_internals import is_capturing, running_node
from jaxgrad.parity._draws.draw import COMPILED, UNKNOWN, Draw
from jaxgrad.parity._draws.other_generators import OtherGenerators, noticing_resets
from jaxgrad.parity._draws.torch_side import DrawRecorder
from jaxgrad.parity._float64.operators import Operator, tensors_in
from jaxgrad.parity._float64.settings import RandomState
from jaxgrad.parity._float64.shadows import Operation
from jaxgrad.parity._float64.tf32 import MULTIPLYING, ProductProbe
from jaxgrad.parity._io.fields import (
    Float64Facts,
    Float64Step,
    NoFloat64,
    WatchedLoop,
    WatchedStep,
    stored_loop,
)
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._loop.backward import BackwardWatcher
from jaxgrad.parity._loop.clipping import is_called_by
from jaxgrad.parity._loop.copies import Copier, parameters_of, plain_copy
from jaxgrad.parity._loop.phases import Phases, State, has_enough_rounds
from jaxgrad.parity._loop.run import Optimizer, Run, optimizers_of, rounds, stepped_twice
from jaxgrad.parity._loop.shadows import LoopShadows, begins_backward, has_values
from jaxgrad.parity._loop.step_tracer import StepTracer
from jaxgrad.parity._memory import Sizes, explaining_memory, reserve
from jaxgrad.parity._modules import ModuleCall, ModuleTracker, hookable_modules, with_names


class _GeneratorsAtCall(NamedTuple):
    """The state of all random generators when the model was called, and how many draws there were."""

    torch_state: RandomState
    others: OtherGenerators
    draw_count: int


class _LoopRecorder(DrawRecorder):
    """Sees each operation of the loop. Beside the draws, it finds the losses, clipping's norms, and TF32."""

    def __init__(self, modules: ModuleTracker, backward: BackwardWatcher) -> None:
        super().__init__(backward.copier.aside, modules)
        self.backward = backward
        self.probe = ProductProbe()
        self._previous_operator = ""
        self._at_call: _GeneratorsAtCall | None = None
        self._at_last_step = OtherGenerators()

    @property
    def is_data(self) -> bool:
        return not self.modules.is_inside

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if self.backward.phases.state is State.DONE or not all(map(has_values, tensors_in((args, kwargs)))):
            return operator.func(*args, **kwargs)
        may_clip = not self.modules.is_inside and running_node() is None
        if may_clip:
            self.backward.clipping.before_operation(operator, args)
        result = super().handle(operator, args, kwargs)
        if may_clip:
            self.backward.clipping.after_operation(operator, args, result)
        if operator.name in MULTIPLYING:
            with self.aside():
                self.probe.note(operator, args, kwargs)
        # `autograd.grad` begins so too, but it fills in no gradient of a weight.
        if (
            begins_backward(operator, args)
            and running_node() is None
            and is_called_by("autograd", "backward")
        ):
            self.backward.on_loss(args[0], is_further=self._previous_operator == operator.name)
        self._previous_operator = operator.name
        return result

    def begin_call(self) -> None:
        self._at_call = _GeneratorsAtCall(RandomState(), OtherGenerators(), len(self.draws))

    def end_call(self) -> None:
        """List the randomness in a call of the model that has moved a generator, but was no operation."""
        at_call = self._at_call
        self._at_call = None
        if at_call is None:
            return
        with self.aside():
            has_moved = at_call.torch_state.has_moved()
        if has_moved and len(self.draws) == at_call.draw_count and running_node() is None:
            self.draws.append(Draw(UNKNOWN, source=COMPILED))
        self.draws += at_call.others.moved()

    def end_phase(self) -> list[Draw]:
        """Return the draws since the last phase ended."""
        for draw in self._at_last_step.moved():
            self.draws.append(dataclasses.replace(draw, is_data=True))
        self._at_last_step = OtherGenerators()
        return self.take()


class Observer:
    """Turns the hooks of the model and of the optimizers into the transitions of `Phases`.

    Attributes:
        traces: Of the passes of each phase, by its number from 1. If a further optimizer has passes of its
            own, their key is that number with the optimizer's position in the phase.
        stepped: The parameters of each optimizer that has stepped in the block.
    """

    def __init__(self, copier: Copier, modules: ModuleTracker, wanted_rounds: int) -> None:
        self.model = copier.model
        self.copier = copier
        self.modules = modules
        self.wanted_rounds = wanted_rounds
        self.phases = Phases()
        self.backward = BackwardWatcher(self.model, self.phases, copier)
        self.recorder = _LoopRecorder(modules, self.backward)
        self.traces: dict[int | tuple[int, int], dict[str, Any]] = {}
        self.stepped: set[Optimizer] = set()
        # A loop may drop an optimizer and make another, which can then get the same `id`.
        self._seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._known: set[Optimizer] = set()
        """The optimizers whose state the float64 run has."""
        self._tracer: StepTracer | None = None
        self._previous_tracer: StepTracer | None = None
        """That of the phase which has ended, while a further optimizer could still reopen it."""
        self._changed_late: set[str] = set()
        """The tensors that the loop has changed between an optimizer's step and the next forward pass."""
        modules.on_enter = self._on_call
        modules.on_leave = self._on_return
        self._begin_trace()

    # Transitions

    def _begin_first_phase(self) -> None:
        # Only now, since a trainer that moves the model to a device in the block may give it new parameters.
        self.backward.attach()
        if self.copier.float64 is not None:
            self.copier.float64.begin([*self._model_tensors(), *self.copier.averages.values()])
        self._begin_phase(WatchedStep(before=self.copier.weights({})))

    def _begin_next_phase(self) -> None:
        """Or stop, if there are enough."""
        last = self.phases.ended[-1]
        self.backward.clipping.forget()
        # What the loop did after its step, such as clamping weights or averaging them, belongs to that.
        self._changed_late |= self.copier.take_weights(last)
        self.copier.take_average_and_scale(last)
        if has_enough_rounds(self.phases.ended, self.wanted_rounds, self.model):
            self.phases.stop()
            return
        if self.copier.float64 is not None:
            self.copier.float64.nudge_anew(self._model_tensors())
        self._begin_phase(WatchedStep(before=last.after))

    def _model_tensors(self) -> list[torch.Tensor]:
        return [x for x in self.model.state_dict(keep_vars=True).values() if torch.is_tensor(x)]

    def _begin_phase(self, phase: WatchedStep) -> None:
        if self.copier.float64 is not None:
            phase.float64 = Float64Step()
        self._previous_tracer = None
        if self._tracer is None:
            self._begin_trace()
        if self._tracer is not None:
            self._tracer.begin_phase()
        self.phases.begin(phase)

    def _begin_trace(self) -> None:
        if (shadows := self.copier.float64) is not None:
            self._tracer = StepTracer(shadows, self.model)
            shadows.on_operation = self._trace

    def _trace(self, operation: Operation, args: Any, kwargs: Any) -> None:
        assert self._tracer is not None
        self._tracer(operation, args, kwargs)
        if self._previous_tracer is not None and not self._tracer.has_given_up:
            self._previous_tracer(operation, args, kwargs)

    def _end_trace(self) -> None:
        """The trace has the passes of a phase, and not the optimizer's step."""
        shadows = self.copier.float64
        if shadows is None or self._tracer is None:
            return
        ended = self.phases.ended
        previous = self._previous_tracer
        if self._tracer.is_whole:
            self.traces[len(ended) + 1] = self._tracer.trace.stored(self.copier.disk)
            self._previous_tracer = self._tracer
        elif previous is not None and previous.is_whole and previous.trace.results:
            self.traces[len(ended), len(ended[-1].optimizers)] = previous.trace.stored(self.copier.disk)
        self._tracer = None
        shadows.on_operation = None

    def _end_phase(self, skipped: bool) -> None:
        phase = self.phases.current
        self._end_trace()
        phase.skipped = skipped
        self.copier.take_weights(phase)
        for draw in self.recorder.end_phase():
            phase.draws.append(draw.stored(self.copier.disk.keep))
        self.backward.end_phase()
        self.phases.end()
        trained = {name for name, param in self.model.named_parameters() if param.requires_grad}
        if not trained.difference(*phase.optimizers):
            self._previous_tracer = None
        elif self._previous_tracer is not None:
            self._previous_tracer.await_further_loss()
        self._begin_trace()

    def _stop_if_capturing(self) -> None:
        """Reading a tensor would break the capture of a CUDA graph, and no hook sees that graph run."""
        if self.phases.state is State.DONE or not is_capturing():
            return
        self.phases.stop()
        self.copier.unchecked.append(
            "the loop from where it captures a CUDA graph, in which no step can be seen"
        )
        self._stop_float64_if_done()

    def _stop_float64_if_done(self) -> None:
        """Call this outside `aside`, which would start the float64 runs again as it ends."""
        if self.phases.state is State.DONE and self.copier.shadows is not None:
            self.copier.shadows.stop()

    # The model's hooks

    def _on_call(self, call: ModuleCall) -> None:
        self._stop_if_capturing()
        if self.phases.state is State.DONE:
            return
        has_grad = torch.is_grad_enabled()
        if not self.modules.is_inside:
            with self.copier.aside():
                self._move_on(is_training=has_grad or call.module.training, has_grad=has_grad)
                self._take_arguments(call, has_grad)
            self._stop_float64_if_done()
        if has_grad and self.phases.state is State.IN_PHASE:
            device = next((param.device.type for param in call.module.parameters()), "cpu")
            if torch.is_autocast_enabled(device):
                self.phases.current.autocast = numpy_dtype(torch.get_autocast_dtype(device)).name

    def _move_on(self, is_training: bool, has_grad: bool) -> None:
        """Make the transitions for an outermost call."""
        if has_grad and self.backward.are_gradients_thrown_away():
            self._end_phase(skipped=True)
        # Evaluation is no part of a step. A call without gradients in train mode is: it may move statistics.
        if self.phases.state is not State.BETWEEN_PHASES or not is_training:
            return
        if self.phases.ended:
            self._begin_next_phase()
        else:
            self._begin_first_phase()

    def _take_arguments(self, call: ModuleCall, has_grad: bool) -> None:
        tensors = tensors_in((call.args, call.kwargs))
        if self.copier.float64 is not None:
            self.copier.float64.take_as_data(tensors)
        if self.phases.state is not State.IN_PHASE:
            return
        if self._tracer is not None:
            self._tracer.take_inputs(tensors)
        self.recorder.begin_call()
        if has_grad and call.module is self.model:
            self.phases.current.calls.append(plain_copy((call.args, call.kwargs)))

    def _on_return(self, name: str) -> None:
        if self.phases.state is not State.DONE and not self.modules.is_inside:
            self.recorder.end_call()

    @contextlib.contextmanager
    def calling(self, *args: object) -> Iterator[None]:
        """Take the block for one call of the model, which it need not make."""
        self.modules.enter(self.model, args, {})
        try:
            yield
        finally:
            self.modules.leave()

    # The optimizers' hooks

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stop_if_capturing()
        shadows = self.copier.float64
        if self.phases.state is State.DONE or shadows is None:
            return
        own = parameters_of(optimizer, self.model)
        if not own:
            return
        self._end_trace()
        with self.copier.aside():
            if frozenset(own) not in self._known:  # Its state so far is an input of the float64 run.
                shadows.adopt_all(tensors_in([optimizer.state.get(param) for param in own.values()]))
            for param, _ in with_names(own):
                if param.grad is not None:
                    shadows.level_noise(param.grad)
        shadows.set_stepping(True)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.phases.state is not State.IN_PHASE and not self.phases.ended:
            return  # The model has not been called yet.
        if self.phases.state is State.DONE and optimizer in self._seen:
            return
        own = parameters_of(optimizer, self.model)
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            self.stepped.add(frozenset(own))
        if self.phases.state is State.DONE:
            return
        self._note_foreign_parameters(optimizer, own)
        if not own:
            return
        if self.copier.float64 is not None:
            self.copier.float64.set_stepping(False)
        if self.phases.state is State.BETWEEN_PHASES:
            self.phases.reopen()
        self.phases.current.optimizers.append(list(own))
        self._known.add(frozenset(own))
        with self.copier.aside():
            self.backward.clipping.take(self.phases.current, own)
            self.copier.take_optimizer(self.phases.current, optimizer)
            # A fused optimizer is called even after an overflow, and told so.
            self._end_phase(skipped=bool(getattr(optimizer, "found_inf", False)))

    def _note_foreign_parameters(
        self, optimizer: torch.optim.Optimizer, own: dict[str, torch.Tensor]
    ) -> None:
        held = sum(len(group["params"]) for group in optimizer.param_groups)
        if len(set(map(id, own.values()))) < held:
            self.copier.unchecked.append(
                f"the parameters of the {type(optimizer).__name__} that are not in the watched model"
            )

    # The end of the block

    def finish(self) -> None:
        with self.copier.aside():
            if self.phases.state is State.IN_PHASE and _has_overflowed(self.phases.current):
                self._end_phase(skipped=True)
            if self.phases.state is State.BETWEEN_PHASES and self.phases.ended:
                self._take_what_followed_the_last_step()

    def _take_what_followed_the_last_step(self) -> None:
        """Code after the loop may have changed the model too, as by loading the best weights.

        So only those tensors count which the loop has also changed after its earlier steps.
        """
        last = self.phases.ended[-1]
        expected = self._changed_late if len(self.phases.ended) > 1 else None
        changed = self.copier.take_weights(last, only=expected)
        self.copier.take_average_and_scale(last)
        if expected is not None and (others := sorted(changed - expected)):
            self.copier.unchecked.append(f"what happened to {listed(others)} after the last step")


def _has_overflowed(phase: WatchedStep) -> bool:
    """Return whether its backward pass was for a step that a loss scaler skips."""
    return not all(map(math.isfinite, phase.norms.values()))


def _float64_facts(shadows: LoopShadows | None) -> Float64Facts | NoFloat64:
    if shadows is None:
        return NoFloat64("the run was watched with float64=False")
    if shadows.lost:
        return NoFloat64(shadows.lost)
    if round_trips := shadows.use.deliberate() - shadows.deliberate:
        dtype = min(round_trips, key=str)
        return NoFloat64(f"the loop rounds to {dtype} and back, which a float64 run cannot know in advance")
    return Float64Facts(
        fallback_reason=shadows.fallback_reason,
        coarsest=shadows.use.coarsest(),
        kept=sorted(shadows.scalars.kept),
        rounded=sorted(shadows.scalars.rounded),
    )


def _fill(run: Run, observer: Observer) -> None:
    kept = rounds(observer.phases.ended)[: observer.wanted_rounds]
    phases = observer.phases.ended[: kept[-1].stop] if kept else []
    float64 = _float64_facts(observer.copier.shadows)
    shared = stepped_twice(phases)
    for number, phase in enumerate(phases, 1):
        for name in shared:
            phase.state.pop(name, None)
        if isinstance(float64, NoFloat64):
            phase.float64 = None
            continue
        keys = [number, *((number, position) for position in range(len(phase.optimizers)))]
        run.traces |= {key: observer.traces[key] for key in keys if key in observer.traces}
    late_optimizers = observer.stepped - set(optimizers_of(*phases))
    unwatched = sorted(set().union(*late_optimizers))
    products = tuple(sorted(observer.recorder.probe.seen))
    idle_clips = list(observer.backward.clipping.idle_clips)
    run.given |= stored_loop(WatchedLoop(phases, float64, products, unwatched, idle_clips))
    run.unchecked += dict.fromkeys(observer.copier.unchecked)
    run.unchecked += observer.backward.clipping.unreached_limits()


def _reserve(model: torch.nn.Module, steps: int, float64: bool) -> None:
    sizes = Sizes.of(model.parameters())
    trained = Sizes.of(param for param in model.parameters() if param.requires_grad)
    # A step has the weights, the gradients and two moments.
    if float64:
        # For one tensor, all their float64 copies are in memory together.
        memory = sizes.least_room + 5 * sizes.largest + 20 * trained.largest
        copies = 16 + 6 * steps
    else:
        memory = sizes.largest
        copies = 4 * steps
    reserve("watch", memory, disk=sizes.total + copies * trained.total)


def _averages(average: object, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensor that holds the running average of each trained parameter."""
    if average is None:
        return {}
    copies = read_average(average, model).tensors
    averages = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if not param.requires_grad:
            continue
        if name not in copies:
            raise ValueError(f"average has no {name}: is it an average of this model?")
        averages[name] = copies[name]
    return averages


def _in_this_thread(hook: Callable[[torch.optim.Optimizer], None]) -> Callable[..., None]:
    """The optimizers' hooks are global, and another thread may be training something else."""
    thread = threading.get_ident()

    def filtered(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() == thread:
            hook(optimizer)

    return filtered


@contextlib.contextmanager
def observing(
    model: torch.nn.Module,
    run: Run,
    steps: int,
    float64: bool,
    average: object,
    scaler: torch.amp.GradScaler | None,
) -> Iterator[Observer]:
    """Fill `run` with what the block does."""
    _reserve(model, steps, float64)
    modules = ModuleTracker()
    shadows = LoopShadows(Sizes.of(model.parameters()).working_room, modules) if float64 else None
    observer = Observer(Copier(model, shadows, _averages(average, model), scaler), modules, steps)
    with contextlib.ExitStack() as stack:
        stack.callback(_fill, run, observer)
        stack.enter_context(register_optimizer_step_pre_hook(_in_this_thread(observer.before_step)))
        stack.enter_context(register_optimizer_step_post_hook(_in_this_thread(observer.after_step)))
        stack.callback(modules.detach)
        # The children too: a Lightning module's training_step may never call the module itself.
        modules.attach({"": model} | hookable_modules(model), includes_hooks=True)
        stack.callback(observer.backward.detach)
        if shadows is not None:
            stack.callback(shadows.forget)
            stack.enter_context(shadows)
        stack.enter_context(noticing_resets())
        stack.enter_context(observer.recorder)
        yield observer
        observer.finish()
    torch.cuda.empty_cache()  # torch would keep the float64 copies' memory, which JAX needs next.
    if shadows is not None and shadows.failure is not None:
        with explaining_memory():  # Only now, since the loop itself had enough to go on.
            raise shadows.failure
