"""Recording a torch function and its derivatives. This module imports torch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from jaxgrad._bridge.tensors import named_tensors
from jaxgrad._params import PyTree
from jaxgrad.parity._float64.reference import Lens, gradients, is_random, measure, same_random_state
from jaxgrad.parity._function import cases
from jaxgrad.parity._io.fields import Case, derivative_keys, gradient_key, second_derivative_key, value_key
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.numbers import is_float, largest, wide
from jaxgrad.parity._judge.rules import is_asked_only_its_formula
from jaxgrad.parity._trees import float_leaves, named_leaves, own_generator, random_like, with_leaves

Function = Callable[..., PyTree]


def on_device(fn: Function, inputs: PyTree, device: torch.device | str | None) -> Function:
    """`fn` for inputs on the CPU. Moving them is part of its graph, so their gradients come back."""
    if device is None:
        tensors = [x for x in jax.tree.leaves(inputs) if torch.is_tensor(x)]
        owner = getattr(fn, "__self__", fn)  # `fn` may be a module's method.
        if isinstance(owner, torch.nn.Module):
            tensors += named_tensors(owner).values()
        device = next((x.device for x in tensors if x.device.type != "cpu"), "cpu")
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


def _one_pass(fn: Function, case: Case, backward_pass: str, lens: Lens) -> dict[Key, np.ndarray]:
    """One gradient. The plain one comes with the values and the second derivatives."""
    factor = case["factors"][backward_pass]
    xs, outputs = _forward(fn, case["inputs"], lens)
    results = {}
    if factor == 1:
        results = {value_key(case, name): y for name, y in _read(outputs, lens).items()}
    if not case["cotangents"]:
        return results
    ys = {name: torch.as_tensor(outputs[name]) for name in case["cotangents"]}
    cotangents = {}
    for name, y in ys.items():
        cotangents[name] = lens.tensor(cases.scaled(case["cotangents"][name], factor), y.device)
    for name, grad in gradients(ys, cotangents, xs).items():
        results[gradient_key(case, backward_pass, name)] = lens.read(grad)
    if factor == 1 and case["directions"]:
        # The cotangent depends on the output, so that the second pass goes through the function again.
        for name, y in ys.items():
            curvature = lens.tensor(case["curvatures"][name], y.device)
            cotangents[name] = cotangents[name] + curvature * y.masked_fill(~y.isfinite(), 0)
        directions = {name: lens.tensor(x) for name, x in case["directions"].items()}
        first = gradients(ys, cotangents, xs, again=True)
        for name, grad in gradients(first, directions, xs).items():
            results[second_derivative_key(case, name)] = lens.read(grad)
    return results


def _measure_case(fn: Function, case: Case, is_rescaled: bool = False) -> Results:
    results: Results = {}
    derivatives = derivative_keys([case])
    cotangent_size = max(map(largest, case["cotangents"].values()), default=1)
    for backward_pass, factor in case["factors"].items():
        is_made_up = bool(case["label"]) or abs(factor) != 1
        for key, found in measure(functools.partial(_one_pass, fn, case, backward_pass)).items():
            unit = float(abs(factor) * cotangent_size) if key in derivatives else 1.0
            formula_only = is_asked_only_its_formula(
                found.coarsest, is_rescaled=is_rescaled, is_made_up=is_made_up
            )
            results[key] = dataclasses.replace(found, unit=unit, formula_only=formula_only)
    return results


def _has_nan(results: Results) -> bool:
    twins = [found.exact for found in results.values() if found.exact is not None]
    return any(is_float(twin) and np.isnan(wide(twin)).any() for twin in twins)


def record_function(
    fn: Function, inputs: PyTree, order: int, probes: bool, seed: int, cotangents: PyTree | None
) -> Recording:
    rng = own_generator(seed)
    has_floats = bool(float_leaves(inputs, "inputs"))

    def case_for(label: str, inputs: PyTree) -> Case:
        outputs = _values(fn, inputs)
        floats = {}
        if order and has_floats:
            floats = {name: y for name, y in outputs.items() if is_float(y)}
        if cotangents is not None:
            drawn = cases.given_cotangents(cotangents, floats)
        else:
            drawn = {name: random_like(y, rng) for name, y in floats.items()}
        if cotangents is not None or not floats:
            factors = cases.PLAIN
        elif label:  # A probe.
            factors = cases.BOTH_SIGNS
        else:
            factors = cases.all_factors(floats)
        return cases.new_case(label, inputs, drawn, factors, outputs, order, rng)

    with same_random_state(), torch.enable_grad():
        if is_random(lambda: _values(fn, inputs)):
            raise ValueError(
                "torch_fn gives different results for the same inputs: turn off dropout and other randomness"
            )
        recorded = [case_for("", inputs)]
        results = _measure_case(fn, recorded[0])
        had_nan = _has_nan(results)
        unchecked = []
        kinks = {}
        scales = {}
        if probes and has_floats:
            kinks = dict(cases.kink_probes(inputs))
            scales = dict(cases.scale_probes(inputs))
        for label, probe in (kinks | scales).items():
            try:
                case = case_for(label, probe)
                found = _measure_case(fn, case, is_rescaled=label in scales)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                unchecked.append(f"the function{label}, where torch raises: {str(error).splitlines()[:1]}")
                continue
            if label in scales and _has_nan(found) and not had_nan:
                unchecked.append(f"the function{label}, which is outside its domain")
                continue
            recorded.append(case)
            results |= found
    if order and not recorded[0]["cotangents"]:
        unchecked.append("gradients, since no float output has a float array as input")
    given = {"order": order, "cases": recorded}
    return Recording.of("function", f"torch {torch.__version__}", given, results, unchecked)
