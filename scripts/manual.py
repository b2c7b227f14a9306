"""Run the examples of the manual, and write what they print into the pages.

The `python` blocks of a page are one program. A `text` block directly after one holds what that prints.
"""

import contextlib
import io
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

ROOT = pathlib.Path(__file__).parents[1]
INDEX = ROOT / "docs" / "index.md"
_EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


class Output(NamedTuple):
    shown: str
    printed: str
    span: tuple[int, int]
    """Where the shown text is in the page."""


def pages() -> list[pathlib.Path]:
    """Return the pages that have examples."""
    candidates = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    return [page for page in candidates if _EXAMPLE.search(page.read_text())]


def assumed_imports() -> dict[str, Any]:
    """Return the names that the manual's first page says the guides assume."""
    namespace: dict[str, Any] = {"__name__": "example"}
    exec(_EXAMPLE.findall(INDEX.read_text())[0][0], namespace)
    return namespace


def run(page: pathlib.Path) -> Iterator[Output]:
    """Run the examples as `example.py` in the current folder, so that a report can quote their lines."""
    is_whole_program = page.name == "README.md" or page.parent.name == "tutorials"
    namespace = {"__name__": "example"} if is_whole_program else assumed_imports()
    examples = list(_EXAMPLE.finditer(page.read_text()))
    program = pathlib.Path("example.py").resolve()
    program.write_text("".join(example[1] for example in examples))
    torch.manual_seed(0)
    lines_before = 0
    for example in examples:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * lines_before + example[1], program, "exec"), namespace)
        lines_before += example[1].count("\n")
        if example[2] is not None:
            text = printed.getvalue().replace(f"{program.parent}{os.sep}", "")
            yield Output(example[2], text, example.span(2))


def write(page: pathlib.Path) -> None:
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outputs = list(run(page))
    for output in reversed(outputs):
        start, end = output.span
        text = text[:start] + output.printed + text[end:]
    page.write_text(text)


if __name__ == "__main__":
    for page in [pathlib.Path(name).resolve() for name in sys.argv[1:]] or pages():
        write(page)
