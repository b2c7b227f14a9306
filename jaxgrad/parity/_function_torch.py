"""Recording a torch function and its derivatives. This module imports torch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from jaxgrad.parity import _cases
from jaxgrad.parity._cases import Case
from jaxgrad.parity._measured import Key, Results
from jaxgrad.parity._numbers import bits, is_float, largest, wide
from jaxgrad.parity._recording import Recording
from jaxgrad.parity._reference import Lens, gradients, is_random, measure, same_random_state
from jaxgrad.parity._trees import PyTree, float_leaves, named_leaves, own_generator, random_like, with_leaves

Function = Callable[..., PyTree]


def on_device(fn: Function, inputs: PyTree, device: torch.device | str | None) -> Function:
    """`fn` for inputs on the CPU. Moving them is part of its graph, so their gradients come back."""
    if device is None:
        owner = getattr(fn, "__self__", fn)
        weights = [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []
        devices = (x.device for x in (*jax.tree.leaves(inputs), *weights) if torch.is_tensor(x))
        device = next((found for found in devices if found.type != "cpu"), "cpu")
    if torch.device(device).type == "cpu":
        return fn
    return lambda *xs: fn(*jax.tree.map(lambda x: x.to(device) if torch.is_tensor(x) else x, xs))


def _forward(fn: Function, inputs: PyTree, lens: Lens) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The float inputs and the outputs."""
    xs = {name: lens.tensor(x).requires_grad_() for name, x in float_leaves(inputs, "inputs").items()}
    # The function gets copies, which it may change in place.
    arguments = with_leaves(inputs, "inputs", {name: x.clone() for name, x in xs.items()})
    arguments = jax.tree.map(lambda x: lens.tensor(x) if isinstance(x, np.ndarray) else x, arguments)
    return xs, named_leaves(fn(*arguments), "output")


def _read(outputs: dict[str, Any], lens: Lens) -> dict[str, np.ndarray]:
    values = {name: lens.read(y) if torch.is_tensor(y) else np.asarray(y) for name, y in outputs.items()}
    for name, value in values.items():
        if value.dtype.kind in "OUS":
            raise TypeError(f"torch_fn's {name} is not an array or a number")
    return values


def _values(fn: Function, inputs: PyTree) -> dict[str, np.ndarray]:
    return _read(_forward(fn, inputs, Lens())[1], Lens())


def _one_pass(fn: Function, case: Case, what: str, lens: Lens) -> dict[Key, np.ndarray]:
    """The gradient that `what` names. The plain one comes with the values and the second derivatives."""
    label, factor = case["label"], case["factors"][what]
    xs, outputs = _forward(fn, case["inputs"], lens)
    results = {}
    if factor == 1:
        results = {Key(name, f"value{label}"): y for name, y in _read(outputs, lens).items()}
    if not case["cotangents"]:
        return results
    ys = {name: torch.as_tensor(outputs[name]) for name in case["cotangents"]}
    cotangents = {
        name: lens.tensor(_cases.scaled(case["cotangents"][name], factor), y.device) for name, y in ys.items()
    }
    for name, grad in gradients(ys, cotangents, xs).items():
        results[Key(f"grad({name})", what + label)] = lens.read(grad)
    if factor == 1 and case["directions"]:
        # The cotangent depends on the output, so that the second pass goes through the function again.
        for name, y in ys.items():
            curvature = lens.tensor(case["curvatures"][name], y.device)
            cotangents[name] = cotangents[name] + curvature * y.masked_fill(~y.isfinite(), 0)
        directions = {name: lens.tensor(x) for name, x in case["directions"].items()}
        for name, grad in gradients(gradients(ys, cotangents, xs, again=True), directions, xs).items():
            results[Key(f"grad2({name})", f"second derivative{label}")] = lens.read(grad)
    return results


def _measure_case(fn: Function, case: Case, is_scaled: bool = False) -> Results:
    results: Results = {}
    size = max(map(largest, case["cotangents"].values()), default=1)
    for what, factor in case["factors"].items():
        is_made_up = bool(case["label"]) or abs(factor) != 1
        for key, found in measure(lambda lens, what=what: _one_pass(fn, case, what, lens)).items():  # type: ignore[misc]
            results[key] = dataclasses.replace(
                found,
                unit=1.0 if key.name.startswith("output") else float(abs(factor) * size),
                # Nobody needs precision far from their own inputs, and half precision has no room for ours.
                formula_only=is_scaled or (is_made_up and bits(found.coarsest) <= 16),
            )
    return results


def _has_nan(results: Results) -> bool:
    return any(is_float(found.exact) and np.isnan(wide(found.exact)).any() for found in results.values())  # type: ignore[arg-type]


def record_function(
    fn: Function, inputs: PyTree, order: int, probes: bool, seed: int, cotangents: PyTree | None
) -> Recording:
    rng, has_floats = own_generator(seed), bool(float_leaves(inputs, "inputs"))

    def case_for(label: str, inputs: PyTree) -> Case:
        outputs = _values(fn, inputs)
        floats = {name: y for name, y in outputs.items() if is_float(y) and order and has_floats}
        if cotangents is not None:
            drawn, factors = _cases.given_cotangents(cotangents, floats), _cases.PLAIN
        else:
            drawn = {name: random_like(y, rng) for name, y in floats.items()}
            factors = _cases.BOTH_SIGNS if label else _cases.all_factors(floats)
        return _cases.new_case(label, inputs, drawn, factors if floats else _cases.PLAIN, outputs, order, rng)

    with same_random_state(), torch.enable_grad():
        if is_random(lambda: _values(fn, inputs)):
            raise ValueError(
                "torch_fn gives different results for the same inputs: turn off dropout and other randomness"
            )
        cases, unchecked = [case_for("", inputs)], []
        results = _measure_case(fn, cases[0])
        had_nan = _has_nan(results)
        kinks = dict(_cases.kink_probes(inputs) if probes and has_floats else ())
        scales = dict(_cases.scale_probes(inputs) if probes and has_floats else ())
        for label, probe in (kinks | scales).items():
            try:
                case = case_for(label, probe)
                found = _measure_case(fn, case, label in scales)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                unchecked.append(f"the function{label}, where torch raises: {str(error).splitlines()[:1]}")
                continue
            if label in scales and _has_nan(found) and not had_nan:
                unchecked.append(f"the function{label}, which is outside its domain")
                continue
            cases.append(case)
            results |= found
    if order and not cases[0]["cotangents"]:
        unchecked.append("gradients, since no float output has a float array as input")
    given = {"order": order, "cases": cases}
    return Recording.of("function", f"torch {torch.__version__}", given, results, unchecked)
