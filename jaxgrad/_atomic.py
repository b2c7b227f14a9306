"""Writing files so that a loader finds the old ones, the new ones or an error, wherever the writer dies."""

import contextlib
import json
import os
import pathlib
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import IO

if sys.platform != "win32":
    import fcntl

UNFINISHED = ".jaxgrad-unfinished"
"""This folder is there only while several files are being replaced. It has the old ones."""
_ADDED = ".jaxgrad-added"
"""This file in it lists the names that had no old file."""
_SCRATCH = re.compile(r"\.jaxgrad-[0-9a-f]{32}")
_LOCK = "lock"
PLACEHOLDER = f"Writing this checkpoint was cut short. The old files are in {UNFINISHED}.\n".encode()

IsEntry = Callable[[str], bool]
"""Says whether a file, by its path within the folder, is one that a loader starts from."""


def _remove(path: pathlib.Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _names(folder: pathlib.Path) -> list[str]:
    """Return the files under the folder. A link counts, also if it leads nowhere from there."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in files]


def _sync(path: pathlib.Path) -> None:
    for file in [path / name for name in _names(path)] if path.is_dir() else [path]:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def _lock(file: IO[str]) -> bool:
    """Return whether this process now holds the file's lock. The system releases it when a process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (OSError, NameError):  # Another writer holds it, or the system has no such locks.
        return False
    return True


def _clear_up(folder: pathlib.Path) -> None:
    """Remove the scratch folders of writers that were killed."""
    for path in folder.iterdir():
        if not _SCRATCH.fullmatch(path.name):
            continue
        with contextlib.suppress(OSError):  # It may be another user's, or have just been removed.
            if not path.is_dir():
                path.unlink()
                continue
            with (path / _LOCK).open("a") as file:
                if _lock(file):
                    _remove(path)


@contextlib.contextmanager
def _scratch(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield a hidden folder in `folder`, which other writers leave alone for as long as this one lives."""
    _clear_up(folder)
    path = folder / f".jaxgrad-{uuid.uuid4().hex}"
    path.mkdir()
    try:
        with (path / _LOCK).open("a") as file:
            _lock(file)
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _naming(path: pathlib.Path) -> Iterator[None]:
    """Let a system error name the user's path, and not a scratch file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and ".jaxgrad-" not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def _outside_a_cache(path: pathlib.Path) -> pathlib.Path:
    """Return the path with its links resolved. A blob of Hugging Face's is shared by several revisions."""
    resolved = path.resolve()
    for folder in (resolved, *resolved.parents, *path.absolute().parents):
        if folder.name in ("blobs", "snapshots") and folder.parent.name.startswith(
            ("models--", "datasets--")
        ):
            raise ValueError(
                f"{path} is in a Hugging Face cache, whose files stand for published revisions and are "
                "shared between them: write to another place"
            )
    return resolved


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
    """Yield a new name to write to, which takes the place of `path` if the block ends without an error.

    It is for a file, or for a folder that does not exist yet. A link stays, and what it points to is
    replaced.
    """
    path = _outside_a_cache(pathlib.Path(path))
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    with _naming(path), _scratch(path.parent) as scratch:
        new = scratch / "new"
        yield new
        _sync(new)
        if path.is_file():
            shutil.copymode(path, new)
        new.replace(path)


def _link(file: pathlib.Path, copy: pathlib.Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, copy, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(file, copy, follow_symlinks=False)


def _swap(
    folder: pathlib.Path, new: pathlib.Path, gone: list[str], is_entry: IsEntry, scratch: pathlib.Path
) -> None:
    """Move the files in `new` to their places in `folder`, and remove those named in `gone`.

    The files that loaders start from are first made unreadable, and get their content last. Removing them
    would not do, since a loader would then fall back on another format, or on an adapter's base model.
    """
    names = _names(new)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in filter(is_entry, names + gone):
        if (folder / name).parent.is_dir():
            (scratch / "placeholder").write_bytes(PLACEHOLDER)
            (scratch / "placeholder").replace(folder / name)
    for name in sorted(names + gone, key=is_entry):
        if name in gone:
            (folder / name).unlink(missing_ok=True)
        else:
            (new / name).replace(folder / name)


def added_by_unfinished_write(folder: pathlib.Path) -> list[str]:
    listing = folder / UNFINISHED / _ADDED
    names = json.loads(listing.read_bytes()) if listing.exists() else []
    return [name for name in names if ".." not in name and not pathlib.PureWindowsPath(name).anchor]


def take_back_unfinished_write(folder: pathlib.Path, is_entry: IsEntry) -> None:
    """Restore the old files, if a write was cut short. Their backups stay until all are in place."""
    backups = folder / UNFINISHED
    if not backups.is_dir():
        return
    with _naming(folder), _scratch(folder) as scratch:
        for name in _names(backups):
            if name != _ADDED:
                _link(backups / name, scratch / "old" / name)
        _swap(folder, scratch / "old", added_by_unfinished_write(folder), is_entry, scratch)
        backups.rename(scratch / "done")


@contextlib.contextmanager
def adding_to(folder: pathlib.Path, is_entry: IsEntry) -> Iterator[pathlib.Path]:
    """Yield an empty folder, whose files take their places in `folder` if the block ends without an error.

    The folder itself and its other files stay, with whatever links to them or has them open.
    """
    _outside_a_cache(folder)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as new:
            new.mkdir()
            yield new
        return
    with _naming(folder), _scratch(folder) as scratch:
        new, backups = scratch / "new", scratch / "old"
        new.mkdir()
        backups.mkdir()
        yield new
        _sync(new)
        added = []
        for name in _names(new):
            if (folder / name).is_file():
                shutil.copymode(folder / name, new / name)
            if os.path.lexists(folder / name):
                _link(folder / name, backups / name)
            else:
                added.append(name)
        (backups / _ADDED).write_text(json.dumps(added))
        _sync(backups / _ADDED)
        try:
            backups.rename(folder / UNFINISHED)
            _swap(folder, new, [], is_entry, scratch)
            (folder / UNFINISHED).rename(backups)
        except BaseException:
            take_back_unfinished_write(folder, is_entry)
            raise
