"""A write is killed at each of its file operations in turn, and so is the retry."""

import contextlib
import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file

from jaxgrad import parity, port

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.chmod", "open")
LISTENERS = []
sys.addaudithook(lambda event, args: [listen(event, args) for listen in LISTENERS[-1:]])


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` whenever a file is about to be changed, except by `action` itself."""

    def listen(event, args):
        if event in CHANGES and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
            LISTENERS.append(lambda *_: None)
            try:
                action()
            finally:
                LISTENERS.pop()

    LISTENERS.append(listen)
    try:
        yield
    finally:
        LISTENERS.pop()


def after_each_kill(folder, write):
    """Return copies of the folder as a kill would leave it at each point. A kill runs no more code."""
    copies = []

    def copy():
        target = folder.with_name(f"{folder.name}-{len(copies)}")
        copies.append(shutil.copytree(folder, target, symlinks=True))

    with before_each_change(copy):
        write(folder)
    return copies


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_at(value):
    model = torch.nn.Linear(1, 1)
    torch.nn.utils.vector_to_parameters(torch.full((2,), value), model.parameters())
    return model, torch.optim.SGD(model.parameters(), value)


def saved_run(folder, is_sharded):
    folder.mkdir()
    model, optimizer = run_at(1.0)
    files = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate(model.state_dict(), 1)}
    if is_sharded:
        for name, file in files.items():
            save_file({name: model.state_dict()[name].clone()}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        save_file({name: x.clone() for name, x in model.state_dict().items()}, folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return folder


def saves_in(folder):
    """Return which saves a loader gets its numbers from."""
    try:
        saved = port.read_checkpoint(folder)
    except port.CheckpointError as error:
        assert "cut short" in str(error)
        return set()
    return {
        *(x.item() for x in saved.state_dict.values()),
        saved.optimizers["optimizer"]["param_groups"][0]["lr"],
    }


def recovered(folder):
    """Do as the error says."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-by-hand"))
    shutil.copytree(copy / ".jaxgrad-unfinished", copy, dirs_exist_ok=True)
    shutil.rmtree(copy / ".jaxgrad-unfinished")
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_killed_write_and_a_killed_retry_leave_no_mix_and_keep_the_old(is_sharded, tmp_path):
    like = port.read_checkpoint(saved_run(tmp_path / "source", is_sharded))

    def writing(value):
        return lambda folder: port.write_checkpoint(folder, *run_at(value), like=like)

    killed = after_each_kill(saved_run(tmp_path / "run", is_sharded), writing(2.0))
    assert {frozenset(saves_in(folder)) for folder in killed} == {frozenset(x) for x in ([], [1], [2])}
    for folder in killed:
        old = saves_in(folder) or saves_in(recovered(folder))
        assert old == {1} or saves_in(folder) == {2}
        for again in after_each_kill(folder, writing(3.0)):
            assert saves_in(again) == {3} or (saves_in(again) or saves_in(recovered(again))) == old
            shutil.rmtree(again)
        assert saves_in(folder) == {3} and files_of(folder).keys() == files_of(tmp_path / "source").keys()


def killed_while_replacing(tmp_path):
    """Return the folders that a write of 2 over 1 may leave with a mix, and the checkpoint of 1."""
    source = saved_run(tmp_path / "source", False)
    (source / "config.json").write_text("{}")
    like = port.read_checkpoint(source)
    killed = after_each_kill(
        saved_run(tmp_path / "run", False),
        lambda folder: port.write_checkpoint(folder, *run_at(2.0), like=like),
    )
    return [folder for folder in killed if (folder / ".jaxgrad-unfinished").exists()], like


def save_weights(folder):
    save_file({name: x.clone() for name, x in run_at(3.0)[0].state_dict().items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def save_optimizer_in_place(folder):
    """If the file is still the old one, its backup is a hard link to it, and changes too."""
    path, backup = folder / "optimizer.pt", folder / ".jaxgrad-unfinished" / "optimizer.pt"
    if path.read_bytes() == backup.read_bytes():
        backup.unlink()
        os.link(path, backup)
    torch.save(run_at(3.0)[1].state_dict(), path)


LATER_SAVES = {
    "weights": save_weights,
    "in place": save_optimizer_in_place,
    "an added name": lambda folder: (folder / "config.json").write_text('{"mine": 1}'),
    "removed": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LATER_SAVES)
def test_what_was_saved_after_a_killed_write_is_never_replaced(name, tmp_path):
    folders, like = killed_while_replacing(tmp_path)
    assert len(folders) > 3
    for folder in folders:
        LATER_SAVES[name](folder)
        before = files_of(folder)
        with pytest.raises(port.CheckpointError, match="by something else since"):
            port.write_checkpoint(folder, *run_at(4.0), like=like)
        with pytest.raises(port.CheckpointError, match="by something else since"):
            port.read_checkpoint(folder)
        assert files_of(folder) == before

        port.write_checkpoint(folder / "extra.pt", run_at(5.0)[0])  # The killed write has no part in this.
        assert port.read_checkpoint(folder / "extra.pt").state_dict["bias"] == 5
        after = files_of(folder)
        assert all(after[file] == content for file, content in before.items() if file[0] != ".")

    save_weights(folder)
    save_optimizer_in_place(folder)
    shutil.rmtree(folder / ".jaxgrad-unfinished")  # As the error says.
    assert saves_in(folder) == {3}


def test_a_killed_write_without_digests_is_taken_back_as_far_as_its_backups_show(tmp_path):
    folders, like = killed_while_replacing(tmp_path)
    for folder in folders:
        (folder / ".jaxgrad-unfinished" / ".jaxgrad-digests").unlink()
    port.write_checkpoint(folders[0], *run_at(4.0), like=like)
    assert saves_in(folders[0]) == {4}
    with pytest.raises(port.CheckpointError, match="may have been saved"):
        port.write_checkpoint(folders[-1], *run_at(4.0), like=like)
    assert saves_in(recovered(folders[-1])) == {1}


def test_an_interrupted_write_is_taken_back_or_whole(tmp_path):
    like = port.read_checkpoint(saved_run(tmp_path / "source", True))
    (tmp_path / "source" / "config.json").write_text("{}")
    for point in range(1000):
        folder = saved_run(tmp_path / str(point), True)
        before, countdown = files_of(folder), iter(range(point, -1000, -1))

        def interrupt(countdown=countdown):
            if next(countdown) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), before_each_change(interrupt):
            port.write_checkpoint(folder, *run_at(2.0), like=like)
            break
        visible = {name: x for name, x in files_of(folder).items() if not name.startswith(".jaxgrad-")}
        assert visible == before or saves_in(folder) == {2}
    assert point > 20


def test_the_next_write_clears_up_after_a_killed_one_but_not_after_a_living_one(tmp_path):
    (folder := tmp_path / "files").mkdir()
    model, _ = run_at(1.0)
    for killed in after_each_kill(folder, lambda folder: port.write_checkpoint(folder / "a.pt", model)):
        port.write_checkpoint(killed / "b.pt", model)
        assert set(os.listdir(killed)) <= {"a.pt", "b.pt"}

    class Saving(torch.nn.Module):
        def __reduce_ex__(self, protocol):
            port.write_checkpoint(folder / "inner.pt", model)
            return dict, ()

    outer = type("Outer", (torch.nn.Module,), {"get_extra_state": lambda self: Saving()})()
    port.write_checkpoint(folder / "outer.pt", outer)
    assert sorted(os.listdir(folder)) == ["a.pt", "inner.pt", "outer.pt"]


@pytest.mark.parametrize("target", ["snapshots/one", "snapshots/one/model.safetensors", "../link"])
def test_a_hugging_face_cache_is_never_written(target, tmp_path):
    cache, (model, _) = tmp_path / "models--me--tiny", run_at(1.0)
    for folder in ("blobs", "snapshots/one"):
        (cache / folder).mkdir(parents=True)
    save_file({name: x.clone() for name, x in model.state_dict().items()}, cache / "blobs/ab")
    for link in (cache / "snapshots/one/model.safetensors", tmp_path / "link"):
        link.symlink_to(cache / "blobs/ab")
    before = files_of(cache)
    with pytest.raises(ValueError, match="Hugging Face cache"):
        port.write_checkpoint(cache / target, run_at(2.0)[0], like=port.read_checkpoint(cache / target))
    assert files_of(cache) == before


@pytest.mark.versions
@pytest.mark.parametrize("name", ["run.pt", "run.safetensors", "recording.zip"])
def test_a_full_disk_says_so(name, tmp_path):
    model, path = torch.nn.Linear(600, 600), tmp_path / name
    if name == "recording.zip":
        recording = parity.record(torch.neg, model.weight.detach().numpy(), order=0)
        recording.save(path)
    else:
        (torch.save if name == "run.pt" else save_file)(model.state_dict(), path)
    before, limits = files_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large: .*{name}"):
            if name == "recording.zip":
                recording.save(path)
            else:
                port.write_checkpoint(path, model, like=port.read_checkpoint(path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files_of(tmp_path) == before


def test_a_backup_that_has_been_overwritten_is_not_offered(tmp_path):
    folders, _ = killed_while_replacing(tmp_path)
    old = (tmp_path / "source" / "optimizer.pt").read_bytes()
    folder = next(folder for folder in folders if (folder / "optimizer.pt").read_bytes() == old)
    save_optimizer_in_place(folder)
    with pytest.raises(port.CheckpointError, match=r"cannot be restored, since the backup of optimizer\.pt"):
        port.read_checkpoint(folder)
