"""Running a copy of a torch model without dropout, and keeping what enters and leaves its layers."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import numpy as np

from jaxgrad._bridge.tensors import named_tensors, require, to_numpy
from jaxgrad.parity._arrays import as_numpy, for_torch, is_tensor, random_like, torch_gradients
from jaxgrad.parity._compare import named_leaves
from jaxgrad.parity._noise import in_float64, jitter
from jaxgrad.port import Mapping

# The number of a jittered run, or the run in float64, or None for the reference itself.
Trial = int | Literal["float64"] | None


def dropout_rate(module: Any) -> float | None:
    nn = require().nn
    if isinstance(module, nn.MultiheadAttention):
        return module.dropout
    return module.p if isinstance(module, nn.modules.dropout._DropoutNd) else None


def turn_off_dropout(model: Any) -> None:
    for module in model.modules():
        if dropout_rate(module):
            setattr(module, "p" if hasattr(module, "p") else "dropout", 0.0)


def device_of(model: Any) -> Any:
    return next((tensor.device for tensor in named_tensors(model).values()), "cpu")


def variant(model: Any, inputs: Any, trial: Trial = None, strength: float = 1) -> tuple[Any, Any]:
    """A copy of the model without dropout, and its inputs as tensors, both changed as `trial` says."""
    clone = copy.deepcopy(model)
    turn_off_dropout(clone)
    if trial == "float64":
        clone, inputs = clone.double(), in_float64(inputs)
    elif trial is not None:
        inputs = jax.tree.map(lambda x: jitter(x, trial, strength), inputs)
        for param in clone.parameters():
            param.data.copy_(for_torch(jitter(to_numpy(param), trial, strength)))
    return clone, for_torch(inputs, device_of(clone))


def _is_float(x: Any) -> bool:
    return is_tensor(x) and (x.is_floating_point() or x.is_complex())


@dataclasses.dataclass
class Call:
    """A layer's call. `inputs` maps each float argument's position to the first with the same tensor."""

    layer: str
    inputs: dict[int, int]


@dataclasses.dataclass
class Trace:
    """The keys of `values` are ("in", call, position), ("out", call), ("argument", name), ("weight", name),
    each also behind "grad", and ("result", name), ("cotangent", name) and ("buffer", name)."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    values: dict[tuple[Any, ...], np.ndarray] = dataclasses.field(default_factory=dict)


def trace(
    mapping: Mapping,
    fn: Callable[..., Any],
    layers: Collection[str],
    inputs: Any,
    train: bool,
    seed: int,
    trial: Trial = None,
) -> Trace:
    (model, inputs), found = variant(mapping.torch_model, inputs, trial), Trace()
    model.train(train)
    watched: dict[tuple[Any, ...], Any] = {}
    open_calls: list[int] = []

    def watch(key: tuple[Any, ...], x: Any) -> Any:
        """The model goes on with a copy, so that in-place operations spoil neither value nor gradient."""
        watched[key] = x.clone() if x.requires_grad else x.detach().clone().requires_grad_()
        found.values[key] = as_numpy(x)
        return watched[key].clone()

    def enter(name: str, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        index, firsts = len(found.calls), dict[int, int]()
        call = Call(name, {i: firsts.setdefault(id(x), i) for i, x in enumerate(args) if _is_float(x)})
        found.calls.append(call)
        open_calls.append(index)
        copies = {i: watch(("in", index, i), args[i]) for i in firsts.values()}
        return tuple(copies[call.inputs[i]] if i in call.inputs else x for i, x in enumerate(args))

    def leave(module: Any, args: Any, output: Any) -> Any:
        key = ("out", open_calls.pop())
        if type(output) is tuple and output and _is_float(output[0]):
            return (watch(key, output[0]), *output[1:])
        return watch(key, output) if _is_float(output) else output

    for name in layers:
        model.get_submodule(name).register_forward_pre_hook(functools.partial(enter, name))
        model.get_submodule(name).register_forward_hook(leave)
    tensors, parameters = named_tensors(model), dict(model.named_parameters(remove_duplicate=False))
    watched |= {
        ("weight", k.name): tensors[k.name].requires_grad_()
        for k in mapping.links
        if _is_float(parameters.get(k.name))
    }
    with require().enable_grad():
        inputs = jax.tree.map_with_path(
            lambda p, x: watch(("argument", "inputs" + jax.tree_util.keystr(p)), x) if _is_float(x) else x,
            inputs,
        )
        results = {name: y for name, y in named_leaves(fn(model, *inputs), "output").items() if is_tensor(y)}
        rng, floats = np.random.default_rng(seed), {name: y for name, y in results.items() if _is_float(y)}
        found.values |= {("result", name): as_numpy(y) for name, y in results.items()}
        found.values |= {
            ("cotangent", name): random_like(found.values["result", name], rng) for name in floats
        }
        cotangents = [found.values["cotangent", name] for name in floats]
        cotangents = [
            for_torch(jitter(c, trial) if isinstance(trial, int) else c, y.device)
            for c, y in zip(cotangents, floats.values(), strict=True)
        ]
        grads = torch_gradients(list(floats.values()), cotangents, list(watched.values()))
    found.values |= {("grad", *key): to_numpy(g) for key, g in zip(watched, grads, strict=True)}
    tensors = named_tensors(model)
    found.values |= {
        ("buffer", k.name): as_numpy(tensors[k.name]) for k in mapping.links if k.name not in parameters
    }
    return found
