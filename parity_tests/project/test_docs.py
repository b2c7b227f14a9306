"""Every example in the README, the manual and the docstrings runs, in JAX's default configuration."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import pytest
import torch

import jaxgrad
import torch_ref
from scripts import op_gallery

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


@pytest.mark.parametrize(
    "path",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(p)],
    ids=lambda p: p.name,
)
def test_pages(path, imports):
    namespace = {} if path.name == "README.md" else imports
    for i, code in enumerate(examples(path), 1):
        exec(compile(code, f"{path.name}, example {i}", "exec"), namespace)


@pytest.mark.parametrize("test", doctests(), ids=lambda test: test.name)
def test_docstrings(test, imports):
    test.globs = imports
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_gallery_page_follows_the_case_table():
    assert (ROOT / "docs" / "gallery.md").read_text() == op_gallery.page(), "run `make figures`"
