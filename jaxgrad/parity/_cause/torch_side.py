"""Tracing torch's float64 run. This module imports torch."""

import bisect
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge import torch_internals
from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.tensors import to_numpy
from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.frames import Stack, current_frames
from jaxgrad.parity._cause.trace import (
    COTANGENTS,
    DIRECTIONS,
    INDICES,
    INPUTS,
    ROUTED,
    WEIGHTS,
    Action,
    TorchCall,
    Trace,
    Value,
    rounding_error,
)
from jaxgrad.parity._float64.inputs import constant
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, OperatorMode, is_inexact, map_arguments, tensors_in
from jaxgrad.parity._float64.reference import Float64Lens, Lens, Widen, in_float64
from jaxgrad.parity._float64.shadows import Operation, Shadows
from jaxgrad.parity._judge.numbers import epsilon, is_float
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._pipeline import undone_by

_SITE = "jaxgrad site"
_PRODUCTS = ("mul", "div", "mm", "bmm", "addmm", "baddbmm", "convolution")
_REARRANGEMENTS = ("roll", "flip", "repeat", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_RESHAPES = ("view", "_unsafe_view", "t", "transpose", "permute", "expand", "clone", "detach", "alias")
_SELECTIONS = ("index", "index_select", "gather", "masked_select")
# A port may spell these out over several lines, so the values inside them are traced too.
_FUSED = ("norm", "softmax", "nll_loss")


def _described(argument: Any) -> Any:
    """Return an argument in the form that `TorchCall` keeps."""
    if torch.is_tensor(argument):
        return list(argument.shape) if is_dense(argument) else []
    if isinstance(argument, tuple | list):
        return tuple(map(_described, argument))
    if isinstance(argument, slice):
        return {"start": _described(argument.start), "stop": _described(argument.stop), "step": argument.step}
    if argument is None or type(argument) in (bool, int, float, str):
        return argument
    return "..." if argument is Ellipsis else str(argument)


def _action(operator: Operator) -> Action:
    name = operator.name.rstrip("_")
    if (operator.is_view or operator.is_move or name in _REARRANGEMENTS) and name not in _SELECTIONS:
        return "move"
    if name in _PRODUCTS:
        return "product"
    return "sum" if name == "add" else "other"


class _Enough(Exception):
    """The rest of a run is not needed."""


class _Results(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[torch.Tensor] = []

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        result = operator.func(*args, **kwargs)
        self.found += tensors_in(result)
        return result


class Tracer:
    """Notes each operation of `shadows`, which calls it.

    Attributes:
        call: The name and the arguments of the user's call that is under way, if something reports those.
        largest: A tensor with more elements gets no sketch.
        wanted: If set, nothing is sketched. These values are kept in `kept`, and then the run is ended.
        masked: Gives a value without the positions that are not compared.
    """

    def __init__(self, shadows: Shadows) -> None:
        self.shadows = shadows
        self.trace = Trace()
        self.call: tuple[str, Any, Any] | None = None
        self.largest = np.inf
        self.wanted: Collection[int] | None = None
        self.kept: dict[int, Any] = {}
        self._disk = Disk()
        self.masked: Callable[[np.ndarray], np.ndarray] | None = None
        self._modules = [""]
        self._position = 0
        self._latest_gradient = 0
        self._latest_call: object = None
        self._by_tensor = WeakIdKeyDictionary()
        """Each tensor's value, with the last write to its memory that this includes."""
        self._by_memory = WeakIdKeyDictionary()
        self._forward: list[tuple[int, int]] = []
        """For each operation, how many of autograd's nodes there were after it, and its call."""
        self._thread = threading.get_ident()
        self._without_node: tuple[list[torch.Tensor], int] = [], 0
        """The latest results on another thread, with their call.

        On a GPU autograd has a thread of its own, which numbers its nodes by itself. So those are labelled,
        which is possible only once their operation has returned.
        """

    # Values

    def _exact(self, tensor: torch.Tensor) -> np.ndarray:
        return to_numpy(self.shadows.peek(tensor))

    def _add(self, value: Value, exact: np.ndarray, original: Value | None = None) -> int:
        """`original` has the same elements, which saves sorting them."""
        number = self.trace.add(value)
        if self.wanted is not None:
            if number in self.wanted:
                self.kept[number] = self._disk.keep(exact)
            if len(self.kept) == len(self.wanted):
                raise _Enough
            return number
        if value.is_activation and self.masked is not None:
            exact = self.masked(exact)
        if original is not None and original.sketch and self.masked is None:
            value.sketch = sketches.rearranged(original.sketch, exact)
            return number
        value.sketch = sketches.sketch(exact, sketches.in_order(exact))
        if value.sketch and value.error > Locating.CANCELLED:
            value.sketch = value.sketch._replace(is_telling=False)
        return number

    def _new(
        self,
        tensor: torch.Tensor,
        parents: tuple[int, ...],
        sources: int,
        action: Action,
        site: int,
        is_view: bool = False,
    ) -> int:
        dtype = str(tensor.dtype).removeprefix("torch.")
        value = Value(parents, sources, action, site, tuple(_described(tensor)), dtype)
        for parent in parents:
            sources |= self.trace.values[parent].sources
        is_weight = self.trace.is_weight(parents, sources, action)
        if is_weight and action == "leaf":
            self.trace.note_weight(value)
        is_too_large = sources & COTANGENTS and tensor.numel() in self.trace.weight_sizes
        is_unwanted = self.wanted is not None and len(self.trace.values) not in self.wanted
        if (
            is_weight
            or is_too_large
            or is_unwanted
            or not is_dense(tensor)
            or tensor.is_quantized
            or tensor.numel() > self.largest
        ):
            return self.trace.add(value)
        exact = self._exact(tensor)
        if is_view and len(parents) == 1 and (original := self.trace.values[parents[0]]).size == value.size:
            value.error = original.error
            return self._add(value, exact, original)
        if is_inexact(tensor.dtype):
            real = to_numpy(tensor)
            value.error = rounding_error(real, exact)
            if action == "leaf" and not sources and constant(real).perturbed is not None:
                value.constant_error = epsilon(real.dtype)
        return self._add(value, exact)

    def _remember(self, tensor: torch.Tensor, number: int, is_written: bool) -> None:
        memory = tensor.untyped_storage() if is_dense(tensor) else tensor
        if is_written or memory not in self._by_memory:
            self._by_memory[memory] = number
        self._by_tensor[tensor] = number, self._by_memory[memory]

    def declare(self, tensor: torch.Tensor, sources: int) -> int:
        """Make it a leaf: an input, a weight, a cotangent or, with no sources, a constant."""
        number = self._new(tensor, (), sources, "leaf", -1)
        self._remember(tensor, number, is_written=bool(sources))
        return number

    def declare_input(self, tensor: torch.Tensor) -> None:
        self.declare(tensor, INPUTS if is_inexact(tensor.dtype) else INDICES)

    def number_of(self, tensor: torch.Tensor) -> int:
        last_write = self._by_memory.get(tensor.untyped_storage() if is_dense(tensor) else tensor)
        if last_write is None:
            return self.declare(tensor, 0)
        number, included = self._by_tensor.get(tensor, (last_write, last_write))
        return number if included == last_write else last_write

    # Calls

    def _site(self, operator: Operator, args: Any, kwargs: Any) -> int:
        node = torch_internals.running_node()
        if node is None and self.call is not None and self.call is self._latest_call:
            return len(self.trace.calls) - 1
        stack = Stack.of(current_frames())
        name, args, kwargs = self.call if node is None and self.call else (operator.name, args, kwargs)
        position = self._position
        layer = self._modules[-1]
        if node is not None and (noted := torch_internals.notes_of_running_node().get(_SITE)) is not None:
            self._latest_gradient = noted
            if stack.user is None:
                return noted
        elif node is not None and self._forward:
            # A gradient belongs to the call that it is of, unless the user has written its formula.
            index = bisect.bisect(self._forward, node, key=lambda entry: entry[0])
            is_at_a_weight = index == len(
                self._forward
            )  # The nodes that fill in `.grad` have the last number.
            if not is_at_a_weight:
                _, self._latest_gradient = self._forward[index]
            if stack.user is None:
                return self._latest_gradient
            forward = self.trace.calls[self._latest_gradient]
            position = -1 if is_at_a_weight else forward.position
            layer = forward.location.layer if forward.location else ""
        if self.call is None and stack.called and stack.called[0].function.isidentifier():
            called = stack.called[0].function
            if stack.called[0].file.endswith("functional.py") and called != name:
                name, args, kwargs = called, None, None
        location = stack.location(name)
        self._latest_call = self.call
        self.trace.calls.append(
            TorchCall(
                location and dataclasses.replace(location, layer=layer),
                _described(args or ()),
                None if args is None else {key: _described(x) for key, x in kwargs.items()},
                position,
            )
        )
        return len(self.trace.calls) - 1

    def _inside(
        self, operator: Operator, args: Any, kwargs: Any, parents: tuple[int, ...], site: int
    ) -> None:
        spelled_out = torch_internals.decomposition(operator.func)
        if spelled_out is None:
            return
        args, kwargs = map_arguments(
            lambda x: self.shadows.peek(x).clone() if torch.is_tensor(x) else x, (args, kwargs)
        )
        results = _Results()
        with contextlib.suppress(Exception), results:  # They only refine the place.
            spelled_out(*args, **kwargs)
        for y in results.found:
            if is_inexact(y.dtype):
                self._add(Value(parents, 0, "other", site, tuple(y.shape), "float64"), to_numpy(y))

    def __call__(self, operation: Operation, args: Any, kwargs: Any) -> None:
        operator = operation.operator
        outputs, site = self._without_node
        self._without_node = [], 0
        nodes: list[Any] = [y.grad_fn for y in outputs if y.grad_fn is not None]
        for node in nodes:
            node.metadata[_SITE] = site
        if not operation.changed:
            return
        is_gradient = torch_internals.running_node() is not None and not torch.is_grad_enabled()
        site = self._site(operator, args, kwargs)
        if not is_gradient and threading.get_ident() == self._thread:
            self._forward.append((torch_internals.count_of_nodes(), site))
        elif not is_gradient:
            self._without_node = operation.outputs, site
        inputs = operation.inputs if operator.reads_values({}) else []
        if operation.drawn is not None:  # It overwrites what was there.
            inputs = [x for x in inputs if not any(x is y for y in operation.written)]
        parents = tuple(dict.fromkeys(map(self.number_of, inputs)))
        sources = COTANGENTS if is_gradient else 0
        if operator.name in _SELECTIONS and all(self.trace.values[n].is_activation for n in parents):
            sources |= ROUTED
        action = _action(operator)
        if self.call is not None and self.call[0] == "detach":
            action = "stop"
        is_small = all(x.numel() <= self.largest for x in inputs)
        if any(word in operator.name for word in _FUSED) and is_small and not is_gradient:
            self._inside(operator, args, kwargs, parents, site)
        # Batch norm's backward pass takes the running statistics too, and leaves them as they are.
        for tensor in operation.outputs if is_gradient else operation.changed:
            if operator.is_allocation:  # Whatever its memory holds is no value.
                number = self.trace.add(Value((), 0, "leaf", site, (), "bool"))
            else:
                number = self._new(tensor, parents, sources, action, site, operator.name in _RESHAPES)
            self._remember(tensor, number, is_written=not operator.is_view)

    # Layers

    def enter(self, name: str, is_paired: bool) -> None:
        self._modules.append(name)
        if is_paired and torch_internals.running_node() is None:
            self.trace.layers.append(name)
            self._position = 2 * len(self.trace.layers) - 1

    def leave(self, is_paired: bool) -> None:
        if len(self._modules) > 1:
            self._modules.pop()
        if is_paired:
            self._position = 2 * len(self.trace.layers)


class _Calls(TorchFunctionMode):
    """Reports the calls as the user wrote them. The shadows see only the operators that those are made of."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        # An attribute, such as `.mT`, comes as its descriptor's `__get__`.
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        self.tracer.call = getattr(named, "__name__", str(func)).strip("_"), args, kwargs
        try:
            return func(*args, **kwargs)
        finally:
            self.tracer.call = None


class TracingLens(Float64Lens):
    """It reads a tensor as its number in the trace."""

    def __init__(self, shadows: Shadows, widen: Widen) -> None:
        super().__init__(shadows, widen)
        self.tracer = shadows.on_operation = Tracer(shadows)

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu", order: int = 0) -> torch.Tensor:
        tensor = super().tensor(array, device)
        with self.aside():
            self.tracer.declare(
                tensor, (INPUTS if is_float(array) else INDICES, COTANGENTS, DIRECTIONS)[order]
            )
        return tensor

    def weight(self, tensor: torch.Tensor) -> None:
        super().weight(tensor)
        self.tracer.declare(tensor, WEIGHTS)

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        with self.aside():
            return np.array(self.tracer.number_of(tensor))


@contextlib.contextmanager
def _following(tracer: Tracer, model: torch.nn.Module, paired: Collection[str]) -> Iterator[None]:
    def hook(method: Callable[..., None], *arguments: Any) -> Callable[..., None]:
        return lambda *_: None if torch.compiler.is_compiling() else method(*arguments)

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                # Last before and first after, so that the user's own hooks belong to the gaps.
                before = module.register_forward_pre_hook(hook(tracer.enter, name, name in paired))
                after = module.register_forward_hook(hook(tracer.leave, name in paired), prepend=True)
                stack.enter_context(undone_by(before.remove))
                stack.enter_context(undone_by(after.remove))
        yield


def torch_trace(
    run: Callable[[Lens], Mapping[Any, np.ndarray]],
    widen: Widen,
    model: torch.nn.Module | None = None,
    paired: Collection[str] = (),
    masked: Callable[[np.ndarray], np.ndarray] | None = None,
    room: float = math.inf,
) -> Trace:
    """Trace a float64 run. `run`, `widen` and `room` are as for `Measurement`.

    `paired` are the model's layers that have a counterpart.
    """

    def once(shadows: Shadows, wanted: Collection[int] | None = None) -> Tracer:
        lens = TracingLens(shadows, widen)
        tracer = lens.tracer
        tracer.masked = masked
        tracer.wanted = wanted
        if model is not None:
            tracer.largest = Locating.LARGEST_SKETCHED
        modules = _following(tracer, torch.nn.Module() if model is None else model, paired)
        with contextlib.suppress(_Enough), modules, _Calls(tracer):
            numbers: Mapping[Hashable, np.ndarray] = in_float64(run, lens)
            tracer.trace.results = {
                key: int(x) for key, x in numbers.items() if x.dtype == int and not x.ndim
            }
        return tracer

    first = Shadows(room=room)
    trace = once(first).trace
    if deliberate := first.use.deliberate():
        trace = once(Shadows(deliberate=deliberate, room=room)).trace
    trace.fetch = lambda numbers: once(Shadows(deliberate=deliberate, room=room), set(numbers)).kept
    return trace
