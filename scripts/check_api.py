"""Fail if a name that a release's manual shows no longer stands, unless CHANGELOG.md has its upgrade step."""

import argparse
import ast
import pathlib
import re
import subprocess
import sys

import griffe


def names_in_the_pages(release: str) -> set[str]:
    """Return every attribute and every word in backticks that the release's README and manual have."""
    search = ["git", "grep", "-hoE", r"[.`]\w+", release, "--", "README.md", "docs/*.md"]
    return {word[1:] for word in subprocess.check_output(search, text=True).split()}


def is_shown(member: griffe.Object | griffe.Alias, in_the_pages: set[str]) -> bool:
    """The API reference shows all that a package exports, and of a class what its docstrings describe."""
    owner = member.parent
    if owner is None or not owner.is_class or member.name in in_the_pages or member.name == "__init__":
        return True
    described = owner.docstring.value if owner.docstring else ""
    return member.has_docstring or bool(re.search(rf"^ +{member.name}: ", described, re.MULTILINE))


def changes_no_call(breakage: griffe.Breakage) -> bool:
    """A default that is None is worked out at run time, and one that is a name may only have moved."""
    if breakage.kind is not griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return False
    old, new = (ast.parse(str(x.default), mode="eval").body for x in (breakage.old_value, breakage.new_value))
    return ast.unparse(new) == "None" or isinstance(old, ast.Name | ast.Attribute)


def has_upgrade_step(breakage: griffe.Breakage, changelog: list[str]) -> bool:
    """One entry of the changelog has to name both the object and the parameter, if it is one that broke."""
    names = [breakage.obj.name]
    if isinstance(breakage.old_value, griffe.Parameter):
        names.append(breakage.old_value.name)
    return any(all(re.search(rf"[.`]{name}\b", entry) for name in names) for entry in changelog)


def breaks_of(release: str) -> int:
    in_the_pages = names_in_the_pages(release)
    changelog = pathlib.Path("CHANGELOG.md").read_text().split("\n- ")
    breaks = 0
    for package in ("jaxgrad", "torch_ref"):
        old = griffe.load_git(package, ref=release, resolve_aliases=True)
        new = griffe.load(package, search_paths=["."], resolve_aliases=True)
        for breakage in griffe.find_breaking_changes(old, new):
            is_excused = changes_no_call(breakage) or has_upgrade_step(breakage, changelog)
            if is_shown(breakage.obj, in_the_pages) and not is_excused:
                print(breakage.explain())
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
