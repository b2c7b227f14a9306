"""Observing any torch training loop through hooks, which change none of its numbers. It imports torch."""

import contextlib
import functools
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
from jaxgrad.parity._float64.operators import tensors_in
from jaxgrad.parity._float64.settings import RandomState
from jaxgrad.parity._io.fields import AVERAGE, Arrays, RunTwin, TwinStep, WatchedStep
from jaxgrad.parity._judge.display import listed
from jaxgrad.parity._judge.numbers import distance, folded, is_float
from jaxgrad.parity._loop.phases import Phase, iterations, stepped_twice
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._loop.tracing import StepTracer
from jaxgrad.parity._loop.twin import PERTURBED, PLAIN, LoopShadows
from jaxgrad.parity._memory import Sizes, explaining_memory, reserve


def _plain(value: Any) -> Any:
    """Tensors as arrays of their own, containers as plain ones, and None for the rest, such as a cache."""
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
    """Each tensor once, though it be tied."""
    found: dict[int, tuple[Any, list[str]]] = {}
    for name, tensor in tensors.items():
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return found.values()


class _Observer:
    """Each `on_` method is a hook."""

    def __init__(self, model: torch.nn.Module, limit: int, shadows: LoopShadows | None) -> None:
        self.model = model
        self.limit = limit
        self.shadows = shadows
        self.phases: list[Phase] = []
        self.current: Phase | None = None
        self.unchecked: dict[str, None] = {}
        self.is_done = False
        self.scaler: Any = None
        self.averages: dict[str, torch.Tensor] = {}
        self.disk = Disk()
        self._checksums: dict[int, object] = {}
        """Of each copy of a weight, by its `id`."""
        self._had_backward = False
        self._changed_late: set[str] = set()
        """The tensors that the loop has changed between an optimizer's step and the next forward pass."""
        self._known_optimizers: set[frozenset[str]] = set()
        self.stepped: dict[int, frozenset[str]] = {}
        """The parameters of each optimizer that has stepped in the block, by its `id`."""
        self._depth = 0
        self._tracer: StepTracer | None = None
        self._random_state: tuple[RandomState, int] | None = None

    @property
    def _twin(self) -> LoopShadows | None:
        return None if self.shadows is None or self.shadows.lost else self.shadows

    def _aside(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.shadows is None else self.shadows.paused()

    def _descend(self, levels: int) -> None:
        self._depth = max(self._depth + levels, 0)
        if self.shadows is not None:
            self.shadows.depth = self._depth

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
        if self._twin is None:
            return changed
        twin = step["twin"]
        for tensor, tied in _with_names(taken):
            exact = None if self._twin.is_untouched(tensor) else self._twin.read(tensor, PLAIN)
            if exact is not None and is_float(exact) and not np.array_equal(exact, to_numpy(tensor)):
                constant_error = distance(folded(exact), folded(self._twin.read(tensor, PERTURBED)))
                twin["after"] |= dict.fromkeys(tied, self.disk.keep(exact))
                twin["doubt"] |= dict.fromkeys(tied, self.disk.keep(constant_error))
            else:
                for name in tied:
                    twin["after"].pop(name, None)
        return changed

    def _is_finished(self) -> bool:
        """Whether there are enough iterations, and no other optimizer can still belong to the last."""
        done = iterations(self.phases)
        if len(done) != self.limit:
            return len(done) > self.limit
        stepped = set().union(*done[-1].optimizers)
        trained = {name for name, p in self.model.named_parameters() if p.requires_grad}
        is_like_the_last = len(done) > 1 and set(done[-1].optimizers) == self._known_optimizers
        return done[-1].step["skipped"] or trained <= stepped or is_like_the_last

    def _begin_phase(self) -> None:
        weights = list(self.model.state_dict(keep_vars=True).values())
        weights = [x for x in weights if torch.is_tensor(x)]
        if self.phases:
            # What the loop did after its step, such as clamping weights or averaging them, belongs to that.
            self._changed_late |= self._take_weights(self.phases[-1].step)
            self._take_what_is_around(self.phases[-1].step)
            if self._is_finished():
                self.is_done = True
                return
        if self._twin is not None and self.phases:
            self._twin.nudge_anew(weights)
        elif self._twin is not None:
            self._twin.begin([*weights, *self.averages.values()])
        step = WatchedStep(
            calls=[],
            before=self.phases[-1].step["after"] if self.phases else self._weights({}),
            after={},
            grads={},
            state={},
            groups={},
            norms={},
            skipped=False,
            is_random=False,
            autocast=None,
        )
        if self._twin is not None:
            step["twin"] = TwinStep(after={}, doubt={}, state={}, state_doubt={})
            self._twin.on_operation = self._tracer = StepTracer(self._twin, self.model)
        self.current = Phase(step)

    def _end_trace(self) -> None:
        if self._twin is not None and self._tracer is not None and self.current is not None:
            if self._tracer.is_whole:
                self.current.trace = self._tracer.trace.stored(self.disk)
            self._twin.on_operation = self._tracer = None

    def _end_phase(self, skipped: bool) -> None:
        assert self.current is not None
        self._end_trace()
        self.current.step["skipped"] = skipped
        self._take_weights(self.current.step)
        self.phases.append(self.current)
        self.current = None
        self._had_backward = False

    def _are_gradients_thrown_away(self) -> bool:
        """As a loss scaler does after an overflow."""
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        return self._had_backward and not any(grad.to_dense().any() for grad in grads)

    def _has_overflowed(self) -> bool:
        """Whether the last backward pass of the loop was for a step that a loss scaler skipped."""
        assert self.current is not None
        return not all(map(math.isfinite, self.current.step["norms"].values()))

    def _on_outermost_call(self, module: torch.nn.Module, args: Any, kwargs: Any, has_grad: bool) -> None:
        if has_grad and self._are_gradients_thrown_away():
            self._end_phase(skipped=True)
        # Evaluation is no part of a step. A call without gradients in train mode is: it may move statistics.
        if self.current is None and (has_grad or module.training):
            self._begin_phase()
        if self._twin is not None:
            self._twin.take_as_data(tensors_in((args, kwargs)))
        if self.current is None:
            return
        if self._tracer is not None:
            self._tracer.take_inputs(tensors_in((args, kwargs)))
        self._random_state = RandomState(), self._draws()
        if has_grad and module is self.model:
            self.current.step["calls"].append(_plain((args, kwargs)))

    def _draws(self) -> int:
        return 0 if self.shadows is None else self.shadows.draws

    def on_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self.is_done:
            return
        has_grad = torch.is_grad_enabled()
        device = next((p.device.type for p in module.parameters()), "cpu")
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if not self._depth:
            with self._aside():
                self._on_outermost_call(module, args, kwargs, has_grad)
        if self.is_done and self.shadows is not None:
            self.shadows.stop()
        if self.current is not None and has_grad and autocast is not None:
            self.current.step["autocast"] = numpy_dtype(autocast).name
        self._descend(1)

    def on_return(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.is_done:
            return
        self._descend(-1)
        if self._depth or self._random_state is None:
            return
        state, draws = self._random_state
        self._random_state = None
        with self._aside():
            if self.current is not None and (state.has_moved() or self._draws() > draws):
                self.current.step["is_random"] = True

    def on_gradient(self, name: str, param: torch.Tensor) -> None:
        if self.current is None or param.grad is None:
            return
        self._had_backward = True
        with self._aside():
            dtype = torch.float32 if param.element_size() < 4 else None
            self.current.step["norms"][name] = float(param.grad.detach().to_dense().norm(dtype=dtype))

    def _own(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.nn.Parameter]:
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        return {name: p for name, p in self.model.named_parameters(remove_duplicate=False) if id(p) in held}

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self.is_done or self._twin is None or not (own := self._own(optimizer)):
            return
        self._end_trace()
        with self._aside():
            if frozenset(own) not in self._known_optimizers:
                self._twin.adopt_all(tensors_in([optimizer.state.get(p) for p in own.values()]))
            for param, _ in _with_names(own):
                if param.grad is not None:
                    self._twin.level_doubt(param.grad)
        self._twin.end_leak()
        self._twin.is_stepping = True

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
            if self._twin is not None:
                plain = folded(self._twin.read(value, PLAIN))
                exact[key] = self.disk.keep(plain)
                constant_error[key] = self.disk.keep(
                    distance(plain, folded(self._twin.read(value, PERTURBED)))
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
        if self._twin is not None:
            self._twin.end_leak()
            self._twin.is_stepping = False
        if self.current is None:  # A second optimizer, with no forward pass in between.
            self.current = self.phases.pop()
        self.current.optimizers.append(frozenset(own))
        self._known_optimizers.add(frozenset(own))
        step = self.current.step
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        with self._aside():
            for param, names in _with_names(own):
                group = groups[id(param)]
                options = _plain({key: group[key] for key in ("lr", "betas", "weight_decay") if key in group})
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
        with self._aside():
            if not self.is_done and self.current is not None and self._has_overflowed():
                self._end_phase(skipped=True)
        if self.is_done or self.current is not None or not self.phases:
            return
        expected = self._changed_late if len(self.phases) > 1 else None
        with self._aside():
            changed = self._take_weights(self.phases[-1].step, expected)
            self._take_what_is_around(self.phases[-1].step)
        if expected is not None and (others := sorted(changed - expected)):
            self.unchecked[f"what happened to {listed(others)} after the last step"] = None


def _twin_of(shadows: LoopShadows | None) -> RunTwin | str:
    """Or why there is none."""
    if shadows is None:
        return "the run was watched with float64=False"
    if shadows.lost:
        return shadows.lost
    if round_trips := shadows.use.deliberate() - shadows.deliberate:
        return f"the loop rounds to {min(round_trips, key=str)} and back, which a twin cannot know in advance"
    return RunTwin(
        rough=shadows.fallback_reason,
        coarsest=shadows.use.coarsest(),
        kept=sorted(shadows.scalars.kept),
        rounded=sorted(shadows.scalars.rounded),
    )


def _fill(run: Run, observer: _Observer) -> None:
    done = iterations(observer.phases)[: observer.limit]
    run.given["twin"] = _twin_of(observer.shadows)
    watched = {names for iteration in done for names in iteration.optimizers}
    unwatched = set(observer.stepped.values()) - watched
    run.given["unwatched"] = sorted(set().union(*unwatched))
    shared: set[str] = set()
    for iteration in done:
        shared |= stepped_twice(iteration)
        if isinstance(run.given["twin"], str):
            iteration.step.pop("twin", None)
        for name in shared:
            iteration.step["state"].pop(name, None)
        run.steps.append(iteration.step)
        if iteration.trace is not None and "twin" in iteration.step:
            run.traces[len(run.steps)] = iteration.trace
    run.unchecked += observer.unchecked
    if shared:
        run.unchecked.append(f"the optimizers' state of {listed(sorted(shared))}, which several of them step")


@contextlib.contextmanager
def observing(
    model: torch.nn.Module, run: Run, steps: int, float64: bool, average: Any, scaler: Any
) -> Iterator[None]:
    """Fill `run` with what the block does."""
    sizes = Sizes.of(model.parameters())
    trained = Sizes.of(p for p in model.parameters() if p.requires_grad)
    # A step has the weights, the gradients and two moments. The twins of one tensor's are in memory together.
    memory = sizes.working_room + 5 * sizes.largest + 20 * trained.largest if float64 else sizes.largest
    reserve("watch", memory, disk=sizes.total + trained.total * (16 + 6 * steps if float64 else 4 * steps))
    shadows = LoopShadows(sizes.working_room) if float64 else None
    observer = _Observer(model, steps, shadows)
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
        for name, param in model.named_parameters():
            if param.requires_grad:
                hook = functools.partial(observer.on_gradient, name)
                stack.enter_context(param.register_post_accumulate_grad_hook(hook))
        if shadows is not None:
            stack.callback(shadows.forget)
            stack.enter_context(shadows)
        yield
        observer.finish()
    if shadows is not None and shadows.exhausted is not None:
        with explaining_memory():  # Only now, since the loop itself had enough to go on.
            raise shadows.exhausted
