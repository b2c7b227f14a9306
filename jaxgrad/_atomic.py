"""Writing a file or a folder so that it is either whole or as it was."""

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator


def _remove(path: pathlib.Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
    """Yield a new name to write to, which takes the place of `path` if the block ends without an error."""
    path = pathlib.Path(os.path.abspath(path))
    new, old = (path.with_name(f".{path.name}.{uuid.uuid4().hex}") for _ in range(2))
    try:
        yield new
        for file in filter(pathlib.Path.is_file, [new, *new.rglob("*")]):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if new.is_dir() and path.is_dir():  # A rename does not replace a folder that has files.
            path.rename(old)
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(new)
        _remove(old)
