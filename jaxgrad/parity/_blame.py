"""Which findings are causes, and which are only their consequences. No other module decides that.

One wrong line makes many results differ. A wrong activation in the first layer changes the output, all later
statistics and every gradient, in both modes. The report should name one fault. So each check hands over its
findings in the order in which a fault spreads, and a difference that an earlier fault accounts for gets the
status "consequence":

| An earlier fault in        | accounts for                                                              |
|----------------------------|---------------------------------------------------------------------------|
| a draw or a setting        | every result that was computed with it                                    |
| an output                  | the derivatives of the same pass                                          |
| a result of a function     | that result on other inputs, and other faults at the same lines           |
| a line of a model          | the results that torch computes from that line                            |
| a layer                    | all else that differs in that layer                                       |
| a training step            | all later steps                                                           |
| a tensor in a step         | the rest of it, later optimizers, and tensors that show no other cause    |

Looking for a line is slow, so the checks pass in functions that do it, and those are called only for causes.
Nothing here changes a verdict: a consequence always follows a finding that has already decided it.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jaxgrad.parity._judge.finding import Finding, key_of, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind

K = TypeVar("K", bound=Hashable)


def as_consequence(finding: Finding) -> Finding:
    if finding.status not in ("fault", "noise"):
        return finding
    return dataclasses.replace(finding, status="consequence")


def after_unequal_conditions(causes: Sequence[Finding], results: Iterable[Finding]) -> list[Finding]:
    """The sides ran with other random draws or other settings, so their results could not have agreed."""
    return [*causes, *map(as_consequence, results)]


def each_source_once(findings: Iterable[tuple[Hashable, Finding]]) -> list[Finding]:
    """Each finding comes with the object that is at fault. The layers of a stack share one, for example."""
    blamed = set()
    result = []
    for source, finding in findings:
        result.append(as_consequence(finding) if source in blamed else finding)
        blamed.add(source)
    return result


# Functions

SearchOfPass = Callable[[Mapping[Key, Finding]], dict[Key, list[Finding]]]
"""Given some faults, returns those that belong to one pass, each as its causes with their lines."""


def in_function(
    findings: list[Finding], of_wrong_outputs: Collection[Key], searches: Iterable[SearchOfPass]
) -> list[Finding]:
    """Return the findings of a function, with the lines of the causes.

    Args:
        findings: On all cases and backward passes.
        of_wrong_outputs: The derivatives in the cases that have a wrong output.
        searches: One for each pass, in order.
    """
    replacements: dict[Key, list[Finding]] = {}
    waiting: dict[Key, Finding] = {}
    for finding in findings:
        if finding.status != "fault" or finding.lines:
            continue
        if key_of(finding) in of_wrong_outputs:
            replacements[key_of(finding)] = [as_consequence(finding)]
        else:
            waiting[key_of(finding)] = finding

    for search in searches:
        if not waiting:
            break
        located = search(waiting)
        replacements |= located
        # A result that is wrong in one pass is wrong for other inputs and other cotangents too.
        blamed = {key.name for key in located}
        for key in list(waiting):
            if key.name in blamed:
                replacements.setdefault(key, [as_consequence(waiting.pop(key))])

    replaced: list[Finding] = []
    for finding in findings:
        replaced += replacements.get(key_of(finding), [finding])
    return _each_line_once(replaced)


def _each_line_once(findings: list[Finding]) -> list[Finding]:
    blamed_lines = set()
    result = []
    for finding in findings:
        is_repeated = finding.lines in blamed_lines and finding.kind is not Kind.FURTHER_FAULT
        result.append(as_consequence(finding) if is_repeated else finding)
        if finding.status == "fault" and finding.lines:
            blamed_lines.add(finding.lines)
    return result


# Models


class Located(NamedTuple, Generic[K]):
    """What the search has found for one wrong result of a model.

    Attributes:
        causes: The fault with its lines, and any further faults on the way to that result.
        downstream: The results that torch computes from the first of those lines.
    """

    causes: list[Finding]
    downstream: set[K]


def possible_causes(faults: Mapping[K, Finding]) -> list[K]:
    """Return the wrong results of one pass that are worth a search. Wrong outputs make wrong gradients."""
    if any(fault.kind is Kind.OUTPUT for fault in faults.values()):
        return [result for result, fault in faults.items() if not fault.kind.is_derivative]
    return list(faults)


def _has_same_jax_place(finding: Finding, earlier: Iterable[Finding]) -> bool:
    places = [x.jax_at for x in earlier if x.status == "fault" and x.jax_at is not None and x.jax_at.code]
    at = finding.jax_at
    return at is not None and any(
        (x.file, x.line, x.operation) == (at.file, at.line, at.operation) for x in places
    )


def in_model_pass(faults: Mapping[K, Finding], locate: Callable[[K, Finding], Located[K]]) -> list[Finding]:
    """Return the faults of one pass as one cause for each place, and the consequences of those."""
    unexplained = set(possible_causes(faults))
    findings: list[Finding] = []
    for result, fault in faults.items():
        if result in unexplained:
            located = locate(result, fault)
            # A `stop_gradient` cuts off several gradients, each at another place in torch's backward pass.
            is_known = fault.kind.is_derivative and _has_same_jax_place(located.causes[0], findings)
            findings += map(as_consequence, located.causes) if is_known else located.causes
            unexplained -= located.downstream
        else:
            findings.append(as_consequence(fault))
    return findings


def each_layer_once(findings: list[Finding]) -> list[Finding]:
    """A layer that is at fault shows it in its settings, in both modes and in several of its results."""
    first_faults: dict[str, int] = {}  # For each layer or gap, the position of its first fault.
    result: list[Finding] = []
    for finding in findings:
        if finding.name not in first_faults:
            if finding.status == "fault":
                first_faults[finding.name] = len(result)
            result.append(finding)
            continue
        position = first_faults[finding.name]
        cause = result[position]
        if finding.kind is Kind.FURTHER_FAULT and cause.lines:  # One gap between layers can hold several.
            result.append(finding)
            continue
        if finding.status == "fault" and finding.name != WHOLE_MODEL and not cause.lines:
            # A wrong setting has no lines of its own, but the output that it has changed does.
            result[position] = _with_lines_of(finding, cause)
        result.append(as_consequence(finding))
    return result


def _with_lines_of(other: Finding, finding: Finding) -> Finding:
    return dataclasses.replace(
        finding,
        torch_at=other.torch_at,
        jax_at=other.jax_at,
        fix=finding.fix or other.fix,
        suspects=other.suspects,
    )


# Training steps


def has_diverged(earlier_steps: Iterable[Finding]) -> bool:
    """Return whether a step was wrong or drew other numbers, after which the optimizers' states differ."""
    return any(finding.status == "fault" or finding.kind is Kind.RANDOMNESS for finding in earlier_steps)


def after_divergence(findings: Iterable[Finding]) -> list[Finding]:
    return list(map(as_consequence, findings))


class Diagnosis(NamedTuple):
    """A wrong result of a step, with all that could be learned about it.

    Attributes:
        finding: With its explanation, and perhaps its lines.
        cause: Equal for two tensors that are wrong in the same way. None if it is unknown.
    """

    finding: Finding
    cause: Hashable | None = None


def _stage(key: Key, optimizers: Sequence[Collection[str]]) -> int:
    """Return when in a step a result is made: -1 in the passes, and otherwise by which optimizer."""
    if key.kind in (Kind.LOSS, Kind.GRADIENT):
        return -1
    for position, parameters in enumerate(optimizers):
        if key.name in parameters:
            return position
    # No optimizer steps this tensor. Any of several could have spoiled it, so it comes last.
    if len(optimizers) > 1:
        return len(optimizers)
    return 0


def in_step(
    results: Mapping[Key, Finding],
    optimizers: Sequence[Collection[str]],
    diagnose: Callable[[Key, bool], Diagnosis],
) -> list[Finding]:
    """Return the findings on the tensors of one step, in the order in which the step makes them.

    Args:
        results: The comparisons.
        optimizers: The parameters of each optimizer, in the order in which they step.
        diagnose: `diagnose(key, is_first)` explains a fault. It looks for the line only of the first.
    """
    findings: dict[Key, Finding] = {}
    causes: dict[Key, Diagnosis] = {}
    for key in sorted(results, key=lambda key: _stage(key, optimizers)):
        finding = results[key]
        if _follows_from(causes, key, optimizers):
            finding = as_consequence(finding)
        elif finding.status == "fault":
            diagnosis = diagnose(key, not causes)
            finding = as_consequence(diagnosis.finding)
            if _is_new(diagnosis, causes.values()):
                finding = diagnosis.finding
                causes[key] = diagnosis
            elif diagnosis.finding.advice and (first := _unexplained(causes)) is not None:
                causes[first] = _explained_by(key, diagnosis, causes[first])
                findings[first] = causes[first].finding
        findings[key] = finding
    return list(findings.values())


def _unexplained(causes: Mapping[Key, Diagnosis]) -> Key | None:
    return next((key for key, diagnosis in causes.items() if diagnosis.cause is None), None)


def _is_new(diagnosis: Diagnosis, earlier: Iterable[Diagnosis]) -> bool:
    """One wrong rate or factor shows in every tensor, so a further fault needs to have another cause."""
    known = [x.cause for x in earlier]
    if diagnosis.finding.kind is Kind.STATISTIC:  # No setting of an optimizer changes one within its step.
        return not known or diagnosis.cause not in known
    return not known or (None not in known and diagnosis.cause not in (None, *known))


def _explained_by(key: Key, later: Diagnosis, first: Diagnosis) -> Diagnosis:
    """A cause need not fit every tensor that it spoils. It may also be another fault's, hence "at least"."""
    finding = with_hint(first.finding, f"{key.name} differs too, and shows a cause. {later.cause}")
    finding = dataclasses.replace(finding, advice=later.finding.advice, may_hide_more=True)
    return Diagnosis(finding, later.cause)


def _follows_from(causes: Mapping[Key, Diagnosis], key: Key, optimizers: Sequence[Collection[str]]) -> bool:
    if not causes:
        return False
    first = next(iter(causes))
    if causes[first].finding.lines:  # A wrong line of the model may reach any tensor.
        return True
    # A wrong gradient, or an optimizer that goes wrong, changes what the later optimizers are given.
    if _stage(key, optimizers) > _stage(first, optimizers):
        return True
    return any(cause.name == key.name for cause in causes)


def with_loss_and_norms(
    tensors: list[Finding], scalars: Iterable[Finding], locate: Callable[[Finding], Finding]
) -> list[Finding]:
    """Add the findings on a step's loss and norms. They are causes only if no tensor has shown a fault."""
    findings = list(tensors)
    for finding in scalars:
        if any(earlier.status == "fault" for earlier in findings):
            finding = as_consequence(finding)
        elif finding.status == "fault":
            finding = locate(finding)
        findings.append(finding)
    return findings
