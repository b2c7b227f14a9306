"""Fail if griffe finds that the public API of a release no longer stands."""

import argparse
import sys

import griffe

# griffe reports every changed default. A call that was right with the old one is still right with these.
WIDENED_DEFAULTS = {
    ("check_model", "torch_fn", "call_model"): "calls the model, with keyword inputs too",
    ("load", "max_bytes", "archive.MAX_BYTES"): "the same 2 GiB, from a module that has moved",
    ("record_optimizer", "steps", "None"): "30 steps, or more to pass a scheduler's milestones",
    ("hand_back", "steps_per_epoch", "None"): "what resume was told, or else 1",
    ("to_torch", "steps_per_epoch", "None"): "what from_torch was told, or else 1",
}


def why_harmless(breakage: griffe.Breakage) -> str | None:
    if breakage.kind is not griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return None
    parameter = breakage.new_value
    return WIDENED_DEFAULTS.get((breakage.obj.name, parameter.name, str(parameter.default)))


def breaks_of(release: str) -> int:
    breaks = 0
    for package in ("jaxgrad", "torch_ref"):
        old = griffe.load_git(package, ref=release, resolve_aliases=True)
        new = griffe.load(package, search_paths=["."], resolve_aliases=True)
        for breakage in griffe.find_breaking_changes(old, new):
            print(breakage.explain())
            if reason := why_harmless(breakage):
                print(f"    accepted: {reason}")
            else:
                breaks += 1
    print(f"Breaks of the API of {release}: {breaks}")
    return breaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+", help="commits")
    breaks = sum(breaks_of(release) for release in parser.parse_args().releases)
    return 1 if breaks else 0


if __name__ == "__main__":
    sys.exit(main())
