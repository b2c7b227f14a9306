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
from scripts import op_gallery, traps

ROOT = pathlib.Path(__file__).parents[2]


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)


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
    exec(examples(ROOT / "docs" / "index.md")[0], namespace := {"__name__": "example"})
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(p)],
    ids=lambda p: p.name,
)
def test_pages(path, imports):
    namespace = {} if path.name == "README.md" else imports
    for i, code in enumerate(examples(path), 1):
        exec(compile(code, f"{path.name}, example {i}", "exec"), namespace)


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


def test_the_generated_sections_follow_their_tables():
    for script in (op_gallery, traps):
        assert script.PAGE.read_text().endswith(script.section()), "run `make figures`"
