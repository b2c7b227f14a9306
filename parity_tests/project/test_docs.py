"""Every example in the README, the manual and the docstrings runs, in JAX's default configuration."""

import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re

import pytest
import torch

import jaxgrad
import torch_ref
from scripts import manual, op_gallery, traps

ROOT = pathlib.Path(__file__).parents[2]


def doctests():
    names = [
        m.name
        for package in (jaxgrad, torch_ref)
        for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    return [
        test
        for name in names
        for test in doctest.DocTestFinder().find(importlib.import_module(name))
        if test.examples
    ]


@pytest.fixture
def imports(float32, tmp_path, monkeypatch):
    """What the manual's first page says that all examples assume."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return manual.assumed_imports()


def wording(text):
    """Return the words. The numbers depend on the machine, and the examples assert those that matter."""
    return re.sub(r"[-+]?\d[\w.+-]*", "0", text).split()


@pytest.mark.slow
@pytest.mark.parametrize("page", manual.pages(), ids=lambda page: page.name)
def test_pages(page, imports):
    for output in manual.run(page):
        assert wording(output.printed) == wording(output.shown), "run `make figures`"


def test_the_changelog_has_this_version():
    assert f"\n## {jaxgrad.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("test", doctests(), ids=lambda test: test.name)
def test_docstrings(test, imports):
    test.globs = imports
    assert doctest.DocTestRunner().run(test).failed == 0


def public_functions():
    packages = "nn", "nn.functional", "nn.init", "nn.unit_scaled", "optim", "parity", "port", "schedules"
    for module in (jaxgrad, torch_ref, *(importlib.import_module(f"jaxgrad.{name}") for name in packages)):
        yield from filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))


def test_help_shows_short_types_and_explains_every_argument():
    for function in public_functions():
        for argument in inspect.signature(function).parameters.values():
            where = f"{function.__module__}.{function.__name__}({argument.name})"
            assert len(inspect.formatannotation(argument.annotation)) < 100, where
            assert re.search(rf"^ +\**{argument.name}: ", function.__doc__, re.MULTILINE), where


def test_help_says_what_every_function_returns():
    for function in public_functions():
        if inspect.signature(function).return_annotation not in (None, "None"):
            assert re.search(r"^ +(Returns|Yields):$", function.__doc__, re.MULTILINE), function.__name__


def test_the_generated_sections_follow_their_tables():
    for script in (op_gallery, traps):
        assert script.PAGE.read_text().endswith(script.section()), "run `make figures`"
