"""Observing any torch training loop through hooks, which change none of its numbers. It imports torch."""

import contextlib
import dataclasses
import functools
import gc
import math
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from jaxgrad._bridge.averages import read_average
from jaxgrad._bridge.disk import Disk, as_bytes
from jaxgrad._bridge.tensors import named_tensors, numpy_dtype, to_numpy
from jaxgrad._bridge.torch_internals import is_capturing, running_node
from jaxgrad.parity._cause.frames import current_frames
from jaxgrad.parity._draws.draw import COMPILED, UNKNOWN, Draw
from jaxgrad.parity._draws.torch_side import DrawRecorder, OtherGenerators
from jaxgrad.parity._float64.operators import Operator, tensors_in
from jaxgrad.parity._float64.settings import RandomState
from jaxgrad.parity._float64.tf32 import MULTIPLYING, ProductProbe
from jaxgrad.parity._io.fields import AVERAGE, Arrays, Float64Facts, Float64Step, Seen, WatchedStep
from jaxgrad.parity._judge.numbers import distance, folded, is_float
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._loop.run import Run, optimizers_of, rounds, stepped_twice
from jaxgrad.parity._loop.shadows import PERTURBED, PLAIN, LoopShadows, StepTracer, has_values
from jaxgrad.parity._memory import Sizes, explaining_memory, reserve


def _plain(value: Any) -> Any:
    """Copy tensors into arrays and containers into plain ones. The rest, such as a cache, becomes None."""
    if torch.is_tensor(value):
        return np.array(to_numpy(value))
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | np.ndarray) else None


def _with_names(tensors: Mapping[str, Any]) -> Iterable[tuple[Any, list[str]]]:
    """Return each tensor once, though it be tied."""
    by_id: dict[int, tuple[Any, list[str]]] = {}
    for name, tensor in tensors.items():
        by_id.setdefault(id(tensor), (tensor, []))[1].append(name)
    return by_id.values()


class _LoopRecorder(DrawRecorder):
    """Beside the draws, it reports what no hook sees: the losses, the norms from clipping, and TF32."""

    def __init__(self, observer: "Observer") -> None:
        super().__init__(observer.aside)
        self.observer = observer
        self.is_data = True
        self._previous = ""

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if self.observer.is_done or not all(map(has_values, tensors_in((args, kwargs)))):
            return operator.func(*args, **kwargs)
        result = super().handle(operator, args, kwargs)
        if operator.name in MULTIPLYING:
            with self.aside():
                self.observer.probe.note(operator, args, kwargs)
        previous = self._previous
        if operator.name == "ones_like" and args[0].requires_grad and args[0].numel() == 1:
            # That is how `loss.backward()` begins. `autograd.grad` fills in no gradient of a weight.
            if running_node() is None and _is_called_by("autograd", "backward"):
                self.observer.on_loss(args[0], is_further=previous == "ones_like")
        elif operator.name == "linalg_vector_norm" and previous == "stack" and _is_called_by("clip_grad.py"):
            self.observer.on_total_norm(result)
        self._previous = operator.name
        return result


def _is_called_by(file: str, function: str | None = None) -> bool:
    return any(file in frame.file and function in (None, frame.function) for frame in current_frames())


class Observer:
    """Each `on_` method is a hook."""

    def __init__(self, model: torch.nn.Module, limit: int, shadows: LoopShadows | None) -> None:
        self.model = model
        self.limit = limit
        self.shadows = shadows
        self.phases: list[WatchedStep] = []
        self.current: WatchedStep | None = None
        self.traces: dict[int, dict[str, Any]] = {}
        """Of the passes of each phase, by its number from 1."""
        self.recorder = _LoopRecorder(self)
        self.probe = ProductProbe()
        self.unchecked: dict[str, None] = {}
        self.is_done = False
        self.scaler: Any = None
        self.averages: dict[str, torch.Tensor] = {}
        self.disk = Disk()
        self._checksums: dict[int, object] = {}
        """Of each copy of a weight, by its `id`."""
        self._weight_hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._had_backward = False
        self._changed_late: set[str] = set()
        """The tensors that the loop has changed between an optimizer's step and the next forward pass."""
        self._known_optimizers: set[frozenset[str]] = set()
        self.stepped: dict[int, frozenset[str]] = {}
        """The parameters of each optimizer that has stepped in the block, by its `id`."""
        self._depth = 0
        self._names = {id(module): name for name, module in model.named_modules()}
        self._tracer: StepTracer | None = None
        self._at_call: tuple[RandomState, int, OtherGenerators] | None = None
        self._at_last_step = OtherGenerators()
        self._loss: list[Seen] = []
        """That of the backward pass which has begun, until it reaches a weight of the model."""

    @property
    def _float64(self) -> LoopShadows | None:
        return None if self.shadows is None or self.shadows.lost else self.shadows

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.shadows is None else self.shadows.paused()

    def _stop_if_capturing(self) -> None:
        """Reading a tensor would break the capture of a CUDA graph, and no hook sees that graph run."""
        if self.is_done or not is_capturing():
            return
        self.is_done = True
        self.current = None
        self.unchecked["the loop from where it captures a CUDA graph, in which no step can be seen"] = None
        if self.shadows is not None:
            self.shadows.stop()

    def _descend(self, levels: int) -> None:
        self._depth = max(self._depth + levels, 0)
        if self.shadows is not None:
            self.shadows.depth = self._depth
        self.recorder.is_data = not self._depth

    def _kept(self, tensor: torch.Tensor) -> Any:
        return self.disk.keep(to_numpy(tensor))

    def _weights(self, latest: Arrays) -> Arrays:
        """A tensor that has not changed since `latest` shares its copy with that, so a frozen one has one."""
        found: Arrays = {}
        for tensor, names in _with_names(named_tensors(self.model)):
            now = to_numpy(tensor)
            checksum = now.shape, now.dtype, zlib.crc32(as_bytes(now))
            kept = latest.get(names[0])
            if kept is None or self._checksums[id(kept)] != checksum:
                kept = self.disk.keep(now)
                self._checksums[id(kept)] = checksum
            found |= dict.fromkeys(names, kept)
        return found

    def _take_weights(self, step: WatchedStep, names: Collection[str] | None = None) -> set[str]:
        """Make the model's tensors, or those of `names`, the step's result. Return which have changed."""
        latest = step["after"] or step["before"]
        now = self._weights(latest)
        changed = {name for name in now if now[name] is not latest.get(name)}
        taken = {name: x for name, x in named_tensors(self.model).items() if names is None or name in names}
        step["after"] = latest | {name: now[name] for name in taken}
        if self._float64 is None:
            return changed
        in_float64 = step["twin"]
        for tensor, tied in _with_names(taken):
            exact = None if self._float64.is_untouched(tensor) else self._float64.read(tensor, PLAIN)
            # In a loop that runs in float64 the two are equal, and the perturbed run still shows the noise.
            is_stepped = tied[0] in changed and tensor.dtype == torch.float64
            if (
                exact is not None
                and is_float(exact)
                and (is_stepped or not np.array_equal(exact, to_numpy(tensor)))
            ):
                constant_error = distance(folded(exact), folded(self._float64.read(tensor, PERTURBED)))
                in_float64["after"] |= dict.fromkeys(tied, self.disk.keep(exact))
                in_float64["doubt"] |= dict.fromkeys(tied, self.disk.keep(constant_error))
            else:
                for name in tied:
                    in_float64["after"].pop(name, None)
        return changed

    def _awaited(self) -> set[str]:
        """Return the parameters that no optimizer has stepped so far, though one exists that holds them."""
        stepped = frozenset().union(*optimizers_of(*self.phases))
        others = {name for name, p in self.model.named_parameters() if p.requires_grad} - stepped
        if not others:
            return others
        # torch keeps no list of its optimizers, and a delayed one shows in no hook until it steps.
        alive = [x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer)]
        held = (self._own(optimizer) for optimizer in alive if "param_groups" in vars(optimizer))
        return {name for names in held if stepped.isdisjoint(names) for name in names} & others

    def _is_finished(self) -> bool:
        """Return whether there are enough rounds, and no further phase can belong to the last."""
        if len(self.phases) < self.limit:
            return False
        awaited = self._awaited()
        done = [self.phases[one.start : one.stop] for one in rounds(self.phases, awaited)]
        if len(done) != self.limit:
            return len(done) > self.limit
        if done[-1][0]["skipped"]:
            return True
        orders = [[phase["optimizers"] for phase in phases] for phases in done[-2:]]
        is_like_the_last = len(done) > 1 and orders[0] == orders[1]
        return not awaited and (len(optimizers_of(*self.phases)) == 1 or is_like_the_last)

    def _hook_weights(self) -> None:
        """A trainer that moves the model to a device inside the block may give it new parameters."""
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                hook = functools.partial(self.on_gradient, name)
                self._weight_hooks.append(param.register_post_accumulate_grad_hook(hook))

    def unhook_weights(self) -> None:
        while self._weight_hooks:
            self._weight_hooks.pop().remove()

    def _begin_phase(self) -> None:
        weights = list(self.model.state_dict(keep_vars=True).values())
        weights = [x for x in weights if torch.is_tensor(x)]
        if self.phases:
            # What the loop did after its step, such as clamping weights or averaging them, belongs to that.
            self._changed_late |= self._take_weights(self.phases[-1])
            self._take_what_is_around(self.phases[-1])
            if self._is_finished():
                self.is_done = True
                return
        if not self.phases:
            self._hook_weights()
        if self._float64 is not None and self.phases:
            self._float64.nudge_anew(weights)
        elif self._float64 is not None:
            self._float64.begin([*weights, *self.averages.values()])
        step = WatchedStep(
            calls=[],
            before=self.phases[-1]["after"] if self.phases else self._weights({}),
            after={},
            grads={},
            state={},
            groups={},
            norms={},
            skipped=False,
            optimizers=[],
            draws=[],
            losses=[],
            clipped_from=[],
            autocast=None,
        )
        if self._float64 is not None:
            step["twin"] = Float64Step(after={}, doubt={}, state={}, state_doubt={})
            self._float64.on_operation = self._tracer = StepTracer(self._float64, self.model)
        self.current = step

    def _end_trace(self) -> None:
        if self._float64 is not None and self._tracer is not None and self.current is not None:
            if self._tracer.is_whole:
                self.traces[len(self.phases) + 1] = self._tracer.trace.stored(self.disk)
            self._float64.on_operation = self._tracer = None

    def _end_phase(self, skipped: bool) -> None:
        assert self.current is not None
        self._end_trace()
        self.current["skipped"] = skipped
        self._take_weights(self.current)
        for draw in self._at_last_step.moved():
            self.recorder.draws.append(dataclasses.replace(draw, is_data=True))
        self._at_last_step = OtherGenerators()
        self.current["draws"] += [draw.stored(self.disk.keep) for draw in self.recorder.take()]
        self.phases.append(self.current)
        self.current = None
        self._had_backward = False

    def _are_gradients_thrown_away(self) -> bool:
        """Return whether the loop has dropped its gradients, as a loss scaler does after an overflow."""
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        return self._had_backward and not any(grad.to_dense().any() for grad in grads)

    def _has_overflowed(self) -> bool:
        """Return whether the last backward pass of the loop was for a step that a loss scaler skipped."""
        assert self.current is not None
        return not all(map(math.isfinite, self.current["norms"].values()))

    def _on_outermost_call(self, module: torch.nn.Module, args: Any, kwargs: Any, has_grad: bool) -> None:
        if has_grad and self._are_gradients_thrown_away():
            self._end_phase(skipped=True)
        # Evaluation is no part of a step. A call without gradients in train mode is: it may move statistics.
        if self.current is None and (has_grad or module.training):
            self._begin_phase()
        if self._float64 is not None:
            self._float64.take_as_data(tensors_in((args, kwargs)))
        if self.current is None:
            return
        if self._tracer is not None:
            self._tracer.take_inputs(tensors_in((args, kwargs)))
        self._at_call = RandomState(), len(self.recorder.draws), OtherGenerators()
        if has_grad and module is self.model:
            self.current["calls"].append(_plain((args, kwargs)))

    def on_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._stop_if_capturing()
        if self.is_done:
            return
        has_grad = torch.is_grad_enabled()
        device = next((p.device.type for p in module.parameters()), "cpu")
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if not self._depth:
            with self.aside():
                self._on_outermost_call(module, args, kwargs, has_grad)
        if self.is_done and self.shadows is not None:
            self.shadows.stop()
        if self.current is not None and has_grad and autocast is not None:
            self.current["autocast"] = numpy_dtype(autocast).name
        self._descend(1)
        self.recorder.layers.append(self._names.get(id(module), ""))

    def on_return(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.is_done:
            return
        self._descend(-1)
        del self.recorder.layers[max(len(self.recorder.layers) - 1, 1) :]
        if self._depth or self._at_call is None:
            return
        state, count, others = self._at_call
        self._at_call = None
        with self.aside():
            if state.has_moved() and len(self.recorder.draws) == count and running_node() is None:
                self.recorder.draws.append(Draw(UNKNOWN, source=COMPILED))
        self.recorder.draws += others.moved()

    @contextlib.contextmanager
    def calling(self, *args: Any) -> Iterator[None]:
        """Take the block for one call of the model, which it need not make."""
        self.on_call(self.model, args, {})
        try:
            yield
        finally:
            self.on_return(self.model, args, None)

    def _seen(self, tensor: torch.Tensor) -> Seen:
        with self.aside():
            real = np.array(folded(to_numpy(tensor)))
            if self._float64 is None:
                return real, None, None
            exact = np.array(folded(self._float64.read(tensor, PLAIN)))
            return real, exact, np.asarray(distance(exact, folded(self._float64.read(tensor, PERTURBED))))

    def on_loss(self, loss: torch.Tensor, is_further: bool) -> None:
        """`is_further` says that the same backward pass starts from the previous one too."""
        if self.current is not None:
            self._loss = [*(self._loss if is_further else ()), self._seen(loss)]

    def on_total_norm(self, norm: torch.Tensor) -> None:
        if self.current is not None:
            self.current["clipped_from"].append(self._seen(norm))

    def keep_gradients(self) -> None:
        """Keep those of all trained weights as they are now."""
        assert self.current is not None
        self.current["gradients"] = {}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if weight.requires_grad:
                with self.aside():
                    grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                self.current["gradients"][name] = self._seen(grad)

    def on_gradient(self, name: str, param: torch.Tensor) -> None:
        if self.current is None or param.grad is None:
            return
        self._had_backward = True
        self.current["losses"] += self._loss
        self._loss = []
        with self.aside():
            dtype = torch.float32 if param.element_size() < 4 else None
            self.current["norms"][name] = float(param.grad.detach().to_dense().norm(dtype=dtype))

    def _own(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.nn.Parameter]:
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        return {name: p for name, p in self.model.named_parameters(remove_duplicate=False) if id(p) in held}

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._stop_if_capturing()
        if self.is_done or self._float64 is None or not (own := self._own(optimizer)):
            return
        self._end_trace()
        with self.aside():
            if frozenset(own) not in self._known_optimizers:
                self._float64.adopt_all(tensors_in([optimizer.state.get(p) for p in own.values()]))
            for param, _ in _with_names(own):
                if param.grad is not None:
                    self._float64.level_noise(param.grad)
        self._float64.end_leak()
        self._float64.is_stepping = True

    def _take_state(self, step: WatchedStep, names: list[str], state: dict[str, Any]) -> None:
        real: Arrays = {}
        exact: Arrays = {}
        constant_error: Arrays = {}
        for key, value in state.items():
            if isinstance(value, int | float):
                value = torch.tensor(float(value), dtype=torch.float64)
            if not torch.is_tensor(value):
                if value is not None:
                    self.unchecked[f"the optimizer's {key}, which is no tensor"] = None
                continue
            real[key] = self._kept(value)
            if self._float64 is not None:
                plain = folded(self._float64.read(value, PLAIN))
                exact[key] = self.disk.keep(plain)
                constant_error[key] = self.disk.keep(
                    distance(plain, folded(self._float64.read(value, PERTURBED)))
                )
        for name in names:
            step["state"].setdefault(name, {}).update(real)
            if exact:
                step["twin"]["state"].setdefault(name, {}).update(exact)
                step["twin"]["state_doubt"].setdefault(name, {}).update(constant_error)

    def _take_what_is_around(self, step: WatchedStep) -> None:
        for tensor, names in _with_names(self.averages):
            self._take_state(step, names, {AVERAGE: tensor})
        if self.scaler is not None:
            step["scale"] = self.scaler.get_scale()

    def after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self.current is None and not self.phases:
            return
        if id(optimizer) not in self.stepped:
            self.stepped[id(optimizer)] = frozenset(self._own(optimizer))
        if self.is_done:
            return
        own = self._own(optimizer)
        if len(set(map(id, own.values()))) < sum(len(group["params"]) for group in optimizer.param_groups):
            self.unchecked[
                f"the parameters of the {type(optimizer).__name__} that are not in the watched model"
            ] = None
        if not own:
            return
        if self._float64 is not None:
            self._float64.end_leak()
            self._float64.is_stepping = False
        if self.current is None:  # A second optimizer, with no forward pass in between.
            self.current = self.phases.pop()
        self.current["optimizers"].append(list(own))
        self._known_optimizers.add(frozenset(own))
        step = self.current
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        with self.aside():
            for param, names in _with_names(own):
                group = groups[id(param)]
                options = _plain({key: x for key, x in group.items() if key not in ("params", "param_names")})
                step["groups"] |= dict.fromkeys(names, options)
                self._take_state(step, names, optimizer.state.get(param, {}))
                if param.grad is not None:
                    step["grads"] |= dict.fromkeys(names, self._kept(param.grad))
            # A fused optimizer is called even after an overflow, and told so.
            self._end_phase(skipped=bool(getattr(optimizer, "found_inf", False)))

    def finish(self) -> None:
        """The loop has ended.

        Code after it may have changed the model too, as by loading the best weights.
        """
        with self.aside():
            if not self.is_done and self.current is not None and self._has_overflowed():
                self._end_phase(skipped=True)
        if self.is_done or self.current is not None or not self.phases:
            return
        expected = self._changed_late if len(self.phases) > 1 else None
        with self.aside():
            changed = self._take_weights(self.phases[-1], expected)
            self._take_what_is_around(self.phases[-1])
        if expected is not None and (others := sorted(changed - expected)):
            self.unchecked[f"what happened to {listed(others)} after the last step"] = None


def _float64_facts(shadows: LoopShadows | None) -> Float64Facts | str:
    """Return what holds for the float64 run, or why there is none."""
    if shadows is None:
        return "the run was watched with float64=False"
    if shadows.lost:
        return shadows.lost
    if round_trips := shadows.use.deliberate() - shadows.deliberate:
        return (
            f"the loop rounds to {min(round_trips, key=str)} and back, which a float64 run cannot "
            f"know in advance"
        )
    return Float64Facts(
        rough=shadows.fallback_reason,
        coarsest=shadows.use.coarsest(),
        kept=sorted(shadows.scalars.kept),
        rounded=sorted(shadows.scalars.rounded),
    )


def _fill(run: Run, observer: Observer) -> None:
    kept = rounds(observer.phases)[: observer.limit]
    phases = observer.phases[: kept[-1].stop] if kept else []
    run.given["twin"] = _float64_facts(observer.shadows)
    run.given["products"] = sorted(observer.probe.seen)
    unwatched = set(observer.stepped.values()) - set(optimizers_of(*phases))
    run.given["unwatched"] = sorted(set().union(*unwatched))
    shared = stepped_twice(phases)
    for number, phase in enumerate(phases, 1):
        if isinstance(run.given["twin"], str):
            phase.pop("twin", None)
        for name in shared:
            phase["state"].pop(name, None)
        if number in observer.traces and "twin" in phase:
            run.traces[number] = observer.traces[number]
    run.given["steps"] = phases
    run.unchecked += observer.unchecked
    if shared:
        run.unchecked.append(f"the optimizers' state of {listed(sorted(shared))}, which several of them step")


@contextlib.contextmanager
def observing(
    model: torch.nn.Module, run: Run, steps: int, float64: bool, average: Any, scaler: Any
) -> Iterator[Observer]:
    """Fill `run` with what the block does."""
    sizes = Sizes.of(model.parameters())
    trained = Sizes.of(p for p in model.parameters() if p.requires_grad)
    # A step has the weights, the gradients and two moments. For one tensor, all their float64 copies are in
    # memory together.
    memory = sizes.working_room + 5 * sizes.largest + 20 * trained.largest if float64 else sizes.largest
    reserve("watch", memory, disk=sizes.total + trained.total * (16 + 6 * steps if float64 else 4 * steps))
    shadows = LoopShadows(sizes.working_room) if float64 else None
    observer = Observer(model, steps, shadows)
    observer.scaler = scaler
    if average is not None:
        copies = read_average(average, model).tensors
        trained_names = [
            name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
        ]
        if missing := [name for name in trained_names if name not in copies]:
            raise ValueError(f"average has no {missing[0]}: is it an average of this model?")
        observer.averages = {name: copies[name] for name in trained_names}
    thread = threading.get_ident()

    def in_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
        """The optimizers' hooks are global."""
        return lambda *args: hook(*args) if threading.get_ident() == thread else None

    with contextlib.ExitStack() as stack:
        stack.callback(_fill, run, observer)
        stack.enter_context(register_optimizer_step_pre_hook(in_this_thread(observer.before_step)))
        stack.enter_context(register_optimizer_step_post_hook(in_this_thread(observer.after_step)))
        # The children too: a Lightning module's training_step may never call the module itself.
        for module in model.modules():
            if module is model or not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(
                    module.register_forward_pre_hook(observer.on_call, with_kwargs=True, prepend=True)
                )
                stack.enter_context(module.register_forward_hook(observer.on_return, always_call=True))
        stack.callback(observer.unhook_weights)
        if shadows is not None:
            stack.callback(shadows.forget)
            stack.enter_context(shadows)
        stack.enter_context(observer.recorder)
        yield observer
        observer.finish()
    torch.cuda.empty_cache()  # torch would keep the float64 copies' memory, which JAX needs next.
    if shadows is not None and shadows.failure is not None:
        with explaining_memory():  # Only now, since the loop itself had enough to go on.
            raise shadows.failure
