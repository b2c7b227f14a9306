"""Writing files so that each is either whole or as it was, and so that nothing beside them is touched."""

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator

UNFINISHED = ".jaxgrad-unfinished"
"""A folder that is there only while several files are being replaced. It has those that are still to come."""


def _remove(path: pathlib.Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def _sync(path: pathlib.Path) -> None:
    for file in _files(path):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def _hidden_name(folder: pathlib.Path) -> pathlib.Path:
    return folder / f".jaxgrad-{uuid.uuid4().hex}"


def _replace(new: pathlib.Path, path: pathlib.Path) -> None:
    if path.is_file():
        shutil.copymode(path, new)
    new.replace(path)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
    """Yield a new name to write to, which takes the place of `path` if the block ends without an error.

    It is for a file, or for a folder that does not exist yet. A link stays, and what it points to is
    replaced.
    """
    path = pathlib.Path(path).resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    new = _hidden_name(path.parent)
    try:
        yield new
        _sync(new)
        _replace(new, path)
    finally:
        _remove(new)


def _move_all(source: pathlib.Path, folder: pathlib.Path, backups: pathlib.Path) -> None:
    """An error takes back the moves that were made."""
    moved: list[tuple[pathlib.Path, pathlib.Path]] = []
    try:
        for file in _files(source):
            target = folder / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            backup = _hidden_name(backups)
            moved.append((target, backup))
            if target.exists():
                _keep_copy(target, backup)
            else:
                backup.mkdir()  # It stands for no file.
            _replace(file, target)
    except BaseException:
        for target, backup in moved:
            if backup.is_dir():
                target.unlink(missing_ok=True)
            elif backup.exists():
                backup.replace(target)
        raise


def _keep_copy(file: pathlib.Path, backup: pathlib.Path) -> None:
    try:
        os.link(file, backup, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        with replacing(backup) as copy:
            shutil.copy2(file, copy)


@contextlib.contextmanager
def adding_to(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield an empty folder, whose files take their places in `folder` if the block ends without an error.

    The folder itself and its other files stay, with whatever links to them or has them open.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as new:
            new.mkdir()
            yield new
        return
    new = _hidden_name(folder)
    backups = _hidden_name(folder)
    try:
        new.mkdir()
        backups.mkdir()
        yield new
        _sync(new)
        # Several files cannot be replaced at once. If the process is killed from here on, that has to show.
        _remove(folder / UNFINISHED)
        new = new.rename(folder / UNFINISHED)
        _move_all(new, folder, backups)
    finally:
        _remove(new)
        _remove(backups)
