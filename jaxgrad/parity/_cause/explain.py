"""Putting the place where the sides part into a finding."""

import dataclasses
from collections.abc import Collection

from jaxgrad.parity._cause import fixes
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Parting, Search
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import with_hint
from jaxgrad.parity._memory import is_exhaustion

_SUSPECTS = 3
NOT_RECORDED = "the recording has no trace of torch's lines (record it again)"
UNTRACEABLE = "the port cannot be traced"


def unknown(finding: Finding, reason: str | Exception) -> Finding:
    if isinstance(reason, Exception) and is_exhaustion(reason):
        reason = "there was too little memory or disk space to look for it"
    elif isinstance(reason, Exception):
        first_line, _, _ = str(reason).partition("\n")
        reason = f"the search for it raised {type(reason).__name__}: {first_line}"
    return with_hint(finding, f"The line is unknown, since {reason}.")


def needs_real_values(finding: Finding) -> bool:
    return finding.question in ("precision", "value")


def parting_of(
    finding: Finding, theirs: Trace, ours: JaxTrace, their_result: int, our_results: Collection[int]
) -> Parting | None:
    """`ours` has been evaluated up to `our_results`."""
    result = theirs.values[their_result]
    order = max(result.order, *(ours.values[number].order for number in our_results))
    search = Search(theirs, ours, [their_result], our_results, order)
    if finding.question == "precision" or (finding.question == "value" and search.has_same_results()):
        return search.precision()
    is_same_shape = all(ours.values[number].shape == result.shape for number in our_results)
    return search.formula(is_same_dtype=finding.question == "form" and is_same_shape)


def located(finding: Finding, theirs: Trace, ours: JaxTrace, parting: Parting | None) -> Finding:
    if parting is None:
        return unknown(
            finding, "the difference grows from rounding errors, with no single step that makes it"
        )
    jax_at = None if parting.ours is None else ours.location(parting.ours)
    torch_at = None
    fix = ""
    if parting.theirs is not None and theirs.values[parting.theirs].site >= 0:
        call = theirs.calls[theirs.values[parting.theirs].site]
        torch_at = call.location and dataclasses.replace(call.location, arguments=fixes.arguments_of(call))
        fix = fixes.fix_for(call)
    if jax_at is None and torch_at is None:
        return unknown(finding, "neither side has an operation that makes it")
    if parting.is_reordered:
        finding = with_hint(finding, "At this line JAX has torch's numbers in another order.")
    if parting.is_only_torchs or parting.is_only_jaxs:
        side = "torch" if parting.is_only_torchs else "JAX"
        finding = with_hint(
            finding, f"Only {side} has this operation, and the other side's line is the nearest."
        )
        fix = "" if parting.is_only_jaxs else fix
    if parting.ours is not None and parting.theirs is not None:
        their_value = theirs.values[parting.theirs]
        our_value = ours.values[parting.ours]
        if our_value.order or their_value.order:
            finding = with_hint(finding, "The values agree, and the sides part in the backward pass.")
        if finding.question != "formula" and their_value.dtype != our_value.dtype:
            finding = with_hint(finding, f"torch has {their_value.dtype} there, and JAX {our_value.dtype}.")
            fix = fixes.cast(their_value.dtype)
        elif finding.question == "precision":
            fix = ""
    others = {(at.file, at.line): at for at in map(ours.location, parting.suspects) if at and at.code}
    if jax_at is not None:
        others.pop((jax_at.file, jax_at.line), None)
    if others:
        listed = "; ".join(map(str, list(others.values())[:_SUSPECTS]))
        finding = with_hint(finding, f"The fault may also be at {listed}.")
    return dataclasses.replace(finding, torch_at=torch_at, jax_at=jax_at, fix=fix)
