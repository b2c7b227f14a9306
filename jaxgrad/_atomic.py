"""Writing files so that a loader finds the old ones, the new ones or an error, wherever the writer dies.

One file is written under a scratch name and then renamed, which is atomic. Several files cannot be replaced
at once, so `adding_to` goes through these stages:

1. It writes the new files into a scratch folder.
2. It makes the folder `.jaxgrad-unfinished`, with the old files and a digest of each old and each new one.
3. It replaces the files that loaders start from with a placeholder, which no loader can read.
4. It moves the new files into place, those that loaders start from last.
5. It removes `.jaxgrad-unfinished`.

If it is killed in between, the next write finds that folder and puts the old files back. The digests show
whether something else has saved there in the meantime. In that case it changes nothing, and raises.
"""

import contextlib
import hashlib
import json
import os
import pathlib
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

if sys.platform != "win32":
    import fcntl

UNFINISHED = ".jaxgrad-unfinished"
"""This folder is there only while several files are being replaced. It has the old ones."""
_ADDED = ".jaxgrad-added"
"""This file in it lists the names that had no old file."""
_DIGESTS = ".jaxgrad-digests"
"""This one has, for each name, the digests of the old and of the new file."""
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


def _wait_for_lock(file: IO[str]) -> None:
    with contextlib.suppress(OSError, NameError):  # Not every system has such locks.
        fcntl.flock(file, fcntl.LOCK_EX)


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


def _digest(path: pathlib.Path) -> str:
    """Return what identifies the content at a path, also after the folder has been copied or moved."""
    if path.is_symlink():
        return f"link to {path.readlink()}"
    if not path.exists():
        return "nothing"
    if path.is_dir():
        return "folder"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class UnfinishedWrite:
    """What a write that was cut short has left in a folder.

    Attributes:
        replaced: The files that it was to replace. Their backups are in the folder `UNFINISHED`.
        added: The files that it was to add.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self._backups = folder / UNFINISHED
        self.replaced = [name for name in _names(self._backups) if name not in (_ADDED, _DIGESTS)]
        self.added = []
        for name in self._listing(_ADDED):
            leaves_the_folder = ".." in name or pathlib.PureWindowsPath(name).anchor
            if not leaves_the_folder:
                self.added.append(name)

    def _listing(self, name: str) -> Any:
        path = self._backups / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def involves(self, path: pathlib.Path) -> bool:
        """Return whether `path` is the folder itself, or one of the write's files in it."""
        return path.is_dir() or path.name in self.replaced or path.name in self.added

    def changed_since(self) -> list[str]:
        """Return the files that are neither as the write found them nor as it would have left them."""
        digests = self._listing(_DIGESTS)
        placeholder = hashlib.sha256(PLACEHOLDER).hexdigest()
        changed = []
        for name in self.replaced + self.added:
            # An earlier release kept no digests, so its backup is all that there is to compare with.
            own = digests.get(name) or [_digest(self._backups / name)]
            if _digest(self.folder / name) not in (*own, placeholder):
                changed.append(name)
        return changed

    def how_to_restore(self) -> str:
        to_remove = ", ".join(["that folder", *self.added])
        return f"move what is in its folder {UNFINISHED} up into it, and remove {to_remove}"

    def _overwritten_backups(self) -> list[str]:
        """A backup is a hard link, so a program that saves into the old file changes the backup too."""
        digests = self._listing(_DIGESTS)
        overwritten = []
        for name in self.replaced:
            if name in digests and _digest(self._backups / name) != digests[name][0]:
                overwritten.append(name)
        return overwritten

    def _way_back(self) -> str:
        if overwritten := self._overwritten_backups():
            return (
                "The one from before that write cannot be restored, since the backup of "
                f"{', '.join(overwritten)} has been overwritten too"
            )
        return f"To get back the one from before that write instead, {self.how_to_restore()}"

    def check_is_untouched(self) -> None:
        if changed := self.changed_since():
            raise ChangedSinceError(
                f"a write into {self.folder} was cut short, and {', '.join(changed)} may have been saved or "
                "removed by something else since, so nothing was changed. If the folder now has the "
                f"checkpoint that you want, remove its folder {UNFINISHED}. {self._way_back()}"
            )


class ChangedSinceError(Exception):
    """A write that was cut short cannot be taken back, since that would replace another program's files."""


def take_back_unfinished_write(folder: pathlib.Path, is_entry: IsEntry) -> None:
    """Restore the old files, if a write was cut short. Their backups stay until all are in place."""
    backups = folder / UNFINISHED
    # A writer that is still alive holds this lock, and removes the folder when it is done.
    with contextlib.suppress(FileNotFoundError), (backups / _ADDED).open("r+") as file:
        _wait_for_lock(file)
    if not backups.is_dir():
        return
    write = UnfinishedWrite(folder)
    write.check_is_untouched()
    with _naming(folder), _scratch(folder) as scratch:
        for name in write.replaced:
            _link(backups / name, scratch / "old" / name)
        _swap(folder, scratch / "old", write.added, is_entry, scratch)
        backups.rename(scratch / "done")


def _back_up(folder: pathlib.Path, new: pathlib.Path, backups: pathlib.Path) -> None:
    """Fill `backups` with all that is needed to take back the move of the files in `new` into `folder`."""
    added = []
    digests = {}
    for name in _names(new):
        if (folder / name).is_file():
            shutil.copymode(folder / name, new / name)
        if os.path.lexists(folder / name):
            _link(folder / name, backups / name)
        else:
            added.append(name)
        digests[name] = [_digest(folder / name), _digest(new / name)]
    for name, listing in ((_ADDED, added), (_DIGESTS, digests)):
        (backups / name).write_text(json.dumps(listing))
        _sync(backups / name)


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
        _back_up(folder, new, backups)
        try:
            with contextlib.ExitStack() as stack:
                if sys.platform != "win32":  # Windows cannot rename a folder in which a file is open.
                    _lock(stack.enter_context((backups / _ADDED).open("r+")))
                backups.rename(folder / UNFINISHED)
                _swap(folder, new, [], is_entry, scratch)
                (folder / UNFINISHED).rename(backups)
        except BaseException:
            take_back_unfinished_write(folder, is_entry)
            raise
