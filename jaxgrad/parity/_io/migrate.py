"""Bringing the recordings of earlier releases up to the present format. No other code knows of versions.

All of this works on a recording's stored fields, and writes their names out as those releases had them.
"""

from typing import Any

import numpy as np

from jaxgrad._bridge.disk import Disk
from jaxgrad.parity._cause.sketches import in_order, sketch
from jaxgrad.parity._cause.trace import COTANGENTS, INPUTS, TorchCall, Trace, Value, rounding_error
from jaxgrad.parity._draws.draw import UNKNOWN, Draw
from jaxgrad.parity._io.fields import with_evidence
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.measured import Measured

Fields = dict[str, Any]
_GRADIENTS = ("gradient", "input gradient")


def _from_version_1(fields: Fields) -> None:
    """Version 1 has an absolute tolerance for each entry in place of evidence, and two backward passes."""
    reason = "a version 1 recording has none (record it again)"
    fields["evidence"] = [{"rough": reason, "allowed": allowed} for *_, allowed in fields["entries"]]
    for case in fields["given"].get("cases", ()):
        case.setdefault("factors", {"gradient": 1.0, "gradient for the negated cotangent": -1.0})


def _trace_of_activations(stored_pass: Fields, parts: dict[tuple[str, str], Measured]) -> Trace:
    """Return what entered and left each layer, as a trace that names the layers but has no lines."""
    layers = stored_pass["given"]["calls"]
    trace = Trace(calls=[TorchCall(None, position=i) for i in range(2 * len(layers) + 1)], layers=layers)
    chain = [trace.add(Value((), INPUTS, "leaf", -1, (), ""))]

    def add(result: Measured, position: int, is_gradient: bool) -> int:
        exact = result.value if result.exact is None else result.exact
        sources = COTANGENTS * is_gradient
        value = Value((chain[-1],), sources, "other", position, exact.shape, result.kept_in.name)
        value.sketch = sketch(exact, in_order(exact))
        value.error = rounding_error(result.value, exact)
        return trace.add(value)

    for is_gradient in (False, True):
        # An input is made in the gap before its layer, and an output's gradient in the one after.
        made_in = []
        for (call, argument, is_of_gradient), activation in stored_pass["activations"].items():
            if is_of_gradient == is_gradient:
                position = 2 * call + (argument == -1) + is_gradient
                made_in.append((position, with_evidence(activation["value"], activation)))
        for position, result in sorted(made_in, key=lambda pair: pair[0], reverse=is_gradient):
            chain.append(add(result, position, is_gradient))
        for (role, name), result in parts.items():
            if (role in _GRADIENTS) == is_gradient:
                trace.results[role, name] = add(result, 0 if is_gradient else 2 * len(layers), is_gradient)
    return trace


def _from_version_2(fields: Fields) -> None:
    """Version 2 has no float64 run of a loop."""
    if fields["kind"] == "run":
        fields["given"].setdefault("twin", "the run was recorded without one (watch it again)")


def _pinned(kind: str, shape: tuple[int, ...], keep: float | None, layer: str) -> Draw:
    """Up to version 3, torch's side ran with one fixed value in place of each random number."""
    if kind == "other":
        return Draw(UNKNOWN, source="an operation that was recorded without its draws (record it again)")
    values = np.full(shape, {"bernoulli": True, "uniform": 1 - 2**-8, "normal": 0.5}[kind])
    parameters = {} if keep is None else {"probability": np.array(keep)}
    location = Location("the recording", 0, "the model", "dropout" if keep else kind, layer=layer)
    return Draw(kind, values, parameters, location=location)


def _without_arrangements(stored: Fields) -> Fields:
    """Version 3 measures the order of a tensor's elements in another way, which misses a reversal."""
    trace = Trace.from_stored(stored)
    for value in trace.values:
        value.sketch = value.sketch and value.sketch._replace(arrangement=())
    return trace.stored(Disk())


def _from_version_3(fields: Fields) -> None:
    """Version 3 leaves out what is empty, and has no random draws, losses or late optimizers.

    A model has each layer's activations in place of traces in version 2, and in some files of version 3.
    """
    given = fields["given"]
    traces = fields.setdefault("traces", {})
    for key, stored in traces.items():
        traces[key] = _without_arrangements(stored) if stored else stored
    for case in given.get("cases", ()):
        case.setdefault("frozen", [])
        case["draws"] = []
    if fields["kind"] == "run":
        _run_from_version_3(given)
    _passes_from_version_3(fields)


def _run_from_version_3(given: Fields) -> None:
    given["unwatched"] = []
    for step in given["steps"]:
        unknown = Draw(UNKNOWN, source="a loop that was recorded without its draws (watch it again)")
        step["draws"] = [unknown.stored()] if step.pop("is_random") else []
        step |= {"optimizers": [list(given["steps"][0]["before"])], "losses": [], "clipped_from": []}


def _passes_from_version_3(fields: Fields) -> None:
    results = {}
    for (name, what, _, value, _), evidence in zip(fields["entries"], fields["evidence"], strict=True):
        results[name, what] = with_evidence(value, evidence)
    for mode, stored in fields["given"].get("passes", {}).items():
        if draws := stored["given"]["draws"]:
            fields["unchecked"].append("where exactly dropout acts, since the recording drops nothing")
            stored["given"]["draws"] = [_pinned(*draw).stored() for draw in draws if draw[2] != 1]
        if "activations" in stored:
            parts = {(role, name): results[name, f"{role} in {mode} mode"] for role, name in stored["parts"]}
            fields["traces"][mode] = _trace_of_activations(stored, parts).stored(Disk())


def _stored_draws(given: Fields) -> list[Fields]:
    holders = [*given.get("cases", ()), *given.get("steps", ())]
    holders += [stored["given"] for stored in given.get("passes", {}).values()]
    return [draw for holder in holders for draw in holder["draws"]]


def _from_version_4(fields: Fields) -> None:
    """Version 4 does not say whether a loop has used TF32, and knows less about what a draw is used for."""
    fields["objections"] = []
    if fields["kind"] == "run":
        fields["given"]["products"] = []
    for draw in _stored_draws(fields["given"]):
        draw |= {"cuts": (), "spread": None, "origin": "", "is_unused": False, "is_forced": False}
        draw |= {"is_seeded": False, "is_trusted": True}


def version_of_pickle(fields: Fields) -> int:
    """Return the version of a pickled recording. If it has none, the fields show it."""
    if fields.get("evidence") is None:
        return 1
    return fields.get("version", 2)


def migrate(fields: Fields, version: int) -> None:
    """Change the fields in place, from those of `version` to the present ones."""
    fields.setdefault("unchecked", [])
    for step in (_from_version_1, _from_version_2, _from_version_3, _from_version_4)[version - 1 :]:
        step(fields)
