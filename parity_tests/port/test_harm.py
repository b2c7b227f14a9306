"""Porting guesses nothing, and writing harms nothing that is not the checkpoint's own."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.torch import save_file
from torch.optim import lr_scheduler

from jaxgrad import optim, port
from parity_tests.helpers import assert_close, assert_equal


def folder_with(path, model, *others):
    path.mkdir()
    save_file(model.state_dict(), path / "model.safetensors")
    for name in ("config.json", *others):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("{}")
    return path


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def moved(tmp_path):
    """A folder, and its model after some training."""
    model = torch.nn.Linear(2, 2)
    folder = folder_with(tmp_path / "run", model)
    model.weight.data += 1
    return folder, model


def assert_holds(path, model):
    assert_equal(dict(port.read_checkpoint(path).state_dict), dict(model.state_dict()))


def test_links_the_working_directory_and_open_files_survive(moved, tmp_path, monkeypatch):
    folder, model = moved
    (tmp_path / "newest").symlink_to(folder)
    (folder / "model.safetensors").chmod(0o640)
    monkeypatch.chdir(folder)
    with open("train.log", "w") as log:
        for path in (tmp_path / "newest", "."):
            port.write_checkpoint(path, model, like=port.read_checkpoint(path))
        log.write("later")
    assert (tmp_path / "newest").is_symlink() and pathlib.Path("train.log").read_text() == "later"
    assert sorted(os.listdir()) == ["config.json", "model.safetensors", "train.log"]
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o640
    assert_holds(folder, model)


def test_a_link_to_a_file_stays_a_link(moved, tmp_path):
    folder, model = moved
    (tmp_path / "link").symlink_to(folder / "model.safetensors")
    port.write_checkpoint(tmp_path / "link", model, like=port.read_checkpoint(tmp_path / "link"))
    assert (tmp_path / "link").is_symlink()
    assert_holds(folder, model)


def test_a_folder_inside_the_source(moved):
    folder, model = moved
    for _ in range(2):
        port.write_checkpoint(folder / "a" / "later", model, like=port.read_checkpoint(folder))
    assert names(folder / "a") == ["later/config.json", "later/model.safetensors"]


def test_the_targets_own_files_are_kept(moved, tmp_path):
    folder, model = moved
    (folder / "train.log").write_text("old")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "train.log").write_text("mine")
    with pytest.warns(UserWarning, match=r"keeps its own train\.log"):
        port.write_checkpoint(tmp_path / "out", model, like=port.read_checkpoint(folder))
    assert (tmp_path / "out" / "train.log").read_text() == "mine"


@pytest.mark.parametrize(
    "stale", ["pytorch_model_fsdp.bin", "global_step3/states.pt", "latest", "optimizer_0/__0_0.distcp"]
)
def test_sharded_state_is_neither_copied_nor_left_beside_new_weights(stale, tmp_path):
    model = torch.nn.Linear(2, 2)
    folder = folder_with(tmp_path / "old", model, stale, "rng_state_0.pth")
    saved = port.read_checkpoint(folder)
    with pytest.warns(UserWarning, match=f"not copied .* {stale.partition('/')[0]}$"):
        port.write_checkpoint(tmp_path / "new", model, like=saved)
    assert names(tmp_path / "new") == ["config.json", "model.safetensors", "rng_state_0.pth"]
    with pytest.raises(port.CheckpointError, match="FSDP or DeepSpeed"):
        port.write_checkpoint(folder, model, like=saved)


def test_weights_in_another_format_are_not_deleted(moved, tmp_path):
    folder, model = moved
    (tmp_path / "pickled").mkdir()
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    with pytest.raises(port.CheckpointError, match=r"model\.safetensors, which would be stale"):
        port.write_checkpoint(folder, model, like=port.read_checkpoint(tmp_path / "pickled"))
    with pytest.warns(UserWarning, match=r"older weights in pytorch_model\.bin"):
        port.write_checkpoint(tmp_path / "pickled", model, like=port.read_checkpoint(folder))
    assert names(tmp_path / "pickled") == ["config.json", "model.safetensors", "pytorch_model.bin"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_write_that_is_cut_short_between_two_files(is_killed, moved, monkeypatch):
    folder, model = moved
    optimizer = torch.optim.SGD(model.parameters())
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    saved, replace = port.read_checkpoint(folder), pathlib.Path.replace
    before = {name: (folder / name).read_bytes() for name in names(folder)}

    def interrupted(source, target):
        if source.name == "optimizer.pt":
            if is_killed:  # Nothing is cleaned up or taken back.
                patch.setattr("jaxgrad._atomic._remove", lambda path: None)
                patch.setattr(pathlib.Path, "replace", lambda source, target: None)
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pathlib.Path, "replace", interrupted)
        port.write_checkpoint(folder, model, optimizer, like=saved)
    if not is_killed:
        assert {name: (folder / name).read_bytes() for name in names(folder)} == before
        return
    with pytest.raises(port.CheckpointError, match="cut short"):
        port.read_checkpoint(folder)
    for file in (folder / ".jaxgrad-unfinished").iterdir():  # As the error says.
        file.replace(folder / file.name)
    (folder / ".jaxgrad-unfinished").rmdir()
    assert_holds(folder, model)


def test_lost_digits_and_stale_optimizers_are_warned_of(tmp_path):
    model = torch.nn.Linear(2, 2)
    first, second = (torch.optim.SGD([p]) for p in model.parameters())
    torch.save(
        {"model": model.state_dict(), "a": first.state_dict(), "b": second.state_dict()}, tmp_path / "file"
    )
    saved = port.read_checkpoint(tmp_path / "file")
    del saved.optimizers["b"]
    with pytest.warns(UserWarning) as caught:
        port.write_checkpoint(tmp_path / "file", model.bfloat16(), first, like=saved)
    digits, stale = (str(warning.message) for warning in caught)
    assert "torch.bfloat16, which has fewer digits" in digits and stale.endswith(
        "optimizers in the checkpoint stay as they were: b"
    )


def two_layers(order="ab"):
    model = torch.nn.ModuleDict({k: torch.nn.Linear(3, 3, bias=False) for k in order})
    return model, torch.optim.Adam(model.parameters(), 0.1)


def test_state_that_is_saved_under_names_goes_to_them_and_back(tmp_path):
    model, optimizer = two_layers()
    model.a.weight.grad, model.b.weight.grad = torch.ones(3, 3), torch.full((3, 3), 5.0)
    optimizer.step()
    state = optimizer.state_dict()
    state["state"] = {"a.weight": state["state"][0], "b.weight": state["state"][1]}
    state["param_groups"][0]["params"] = ["a.weight", "b.weight"]
    torch.save({"model": model.state_dict(), "optimizer": state}, tmp_path / "file")
    saved, (again, fresh) = port.read_checkpoint(tmp_path / "file"), two_layers("ba")
    saved.load_into(again, fresh)
    assert_close(fresh.state[again.a.weight]["exp_avg"], np.full((3, 3), 0.1), 1e-6)
    port.write_checkpoint(tmp_path / "file", again, fresh, like=saved)
    assert_equal(torch.load(tmp_path / "file")["optimizer"]["state"], state["state"])
    saved.optimizers["optimizer"]["param_groups"][0]["params"] = ["x", "y"]
    with pytest.raises(port.CheckpointError, match="does not have the saved parameters' names"):
        saved.load_into(again, fresh)


@pytest.mark.parametrize(
    ("key", "content", "is_asked"),
    [
        ("model", {"w": torch.ones(2), "version": 1}, False),
        ("generator", {"w": torch.ones(2), "version": 1}, True),
        ("model", torch.nn.Linear(1, 1), True),
    ],
)
def test_the_average_is_not_taken_for_weights_that_are_hard_to_read(key, content, is_asked, tmp_path):
    torch.save({key: content, "ema": {"w": torch.zeros(2)}}, tmp_path / "file")
    if is_asked:
        with pytest.raises(port.CheckpointError, match="Choose with key="):
            port.read_checkpoint(tmp_path / "file")
    else:
        assert port.read_checkpoint(tmp_path / "file", ignore=["version"]).state_dict["w"].all()
    assert not port.read_checkpoint(tmp_path / "file", key="ema").state_dict["w"].any()


def stepped(tx, state, params, steps):
    """With the rate of each update."""
    rates = []
    for _ in range(steps):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
        params = optax.apply_updates(params, updates)
        rates.append(float(optim.current_lr(state)))
    return state, params, rates


@pytest.mark.parametrize("is_new", [False, True])
def test_each_optimizer_keeps_what_resume_was_told(is_new):
    model, _ = two_layers()
    mapping = port.match(model, {k: {"kernel": jnp.ones((3, 3))} for k in "ab"})

    def build():
        optimizer = torch.optim.Adam(model.a.parameters(), 0.1)
        return optimizer, lr_scheduler.StepLR(optimizer, 3, 0.5)

    first = build()
    tx, state, params = port.resume(mapping, *first, steps_per_epoch=10)
    port.resume(mapping, torch.optim.Adam(model.b.parameters()))
    state, params, _ = stepped(tx, state, params, 3)
    optimizer, scheduler = build() if is_new else first
    port.hand_back(mapping, state, optimizer, scheduler, model=params)
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.1)


@pytest.mark.parametrize("failing", ["copy_", "get_lr"])
def test_hand_back_writes_all_or_nothing(failing, monkeypatch):
    model, optimizer = two_layers()
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    mapping = port.match(model, {k: {"kernel": jnp.ones((3, 3))} for k in "ab"})
    state, params, _ = stepped(*port.resume(mapping, optimizer, scheduler), 2)
    weights, untrained = {k: x.clone() for k, x in model.state_dict().items()}, mapping.flax_model
    owner, name = (torch.Tensor, "copy_") if "copy_" in failing else (lr_scheduler.StepLR, "get_lr")
    original, calls = getattr(owner, name), []

    def fails_once(self, *args):
        if self is scheduler or self is model.b.weight:
            calls.append(self)
            if self is model.b.weight or len(calls) == 2:
                raise KeyboardInterrupt
        return original(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, fails_once)
        port.hand_back(mapping, state, optimizer, scheduler, model=params)
    assert_equal(model.state_dict(), weights)
    assert not optimizer.state and mapping.flax_model is untrained
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.1)
    port.hand_back(mapping, state, optimizer, scheduler, model=params)
    assert scheduler.last_epoch == 2


def torch_run(batches, skipped=0, per_epoch=1, per_step=1):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], 0.1)
    scheduler, rates = lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for batch in range(batches):
        weight.grad = torch.ones(2)
        rates.append(optimizer.param_groups[0]["lr"])
        if batch >= skipped:
            optimizer.step()
        for _ in range(per_step * (batch % per_epoch == per_epoch - 1)):
            scheduler.step()
    return (optimizer, {"w": weight}, scheduler), rates


@pytest.mark.parametrize(
    ("loop", "told"),
    [
        ({"skipped": 3, "per_epoch": 10}, {"steps_per_epoch": 10, "steps_into_epoch": 2}),
        ({"per_step": 4}, {"scheduler_steps": 4}),
    ],
)
def test_a_schedule_follows_the_schedulers_own_count(loop, told):
    run, _ = torch_run(12, **loop)
    whole, expected = torch_run(22, **loop)
    state, params, rates = stepped(*port.from_torch(*run, **told), 10)
    assert_close(np.array(rates), np.array(expected[12:]), 1e-6)
    port.to_torch(state, params, *run)
    assert run[2].last_epoch == whole[2].last_epoch


def test_counts_that_do_not_fit_are_asked_about():
    with pytest.raises(ValueError, match="pass steps_into_epoch="):
        port.from_torch(*torch_run(12, skipped=3, per_epoch=10)[0], steps_per_epoch=10)
    with pytest.warns(UserWarning, match="go on with 4 for each update"):
        ported = port.from_torch(*torch_run(3, per_step=4)[0])
    assert_close(np.array(stepped(*ported, 2)[2]), np.array(torch_run(5, per_step=4)[1][3:]), 1e-6)
