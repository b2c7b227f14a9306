"""The code in the README and the manual of every release still runs."""

import pathlib
import re
import subprocess

import pytest
import torch

ROOT = pathlib.Path(__file__).parents[2]
RELEASES = re.search(r"^RELEASES := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", git("show", page), re.MULTILINE | re.DOTALL)


def pages():
    """Those whose examples are the same in several releases run once."""
    names = git("grep", "-l", "^```python", *RELEASES, "--", "README.md", "docs/*.md").split()
    return list({tuple(examples(page)): page for page in names}.values())


@pytest.mark.parametrize("page", pages())
def test_page(page, float32, tmp_path, monkeypatch):
    release, _, name = page.partition(":")
    imports = [] if name == "README.md" else examples(f"{release}:docs/index.md")[:1]
    codes = imports + examples(page)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "example"}
    for i, code in enumerate(codes):
        exec(compile(code, f"{page}, example {i}", "exec"), namespace)
