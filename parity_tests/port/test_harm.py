"""Porting guesses nothing, and writing harms nothing that is not the checkpoint's own."""

import contextlib
import os
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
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


def test_lost_digits_and_stale_parts_are_refused(tmp_path):
    model, path = torch.nn.Linear(2, 2), tmp_path / "file"
    scaler = torch.amp.GradScaler("cpu")
    torch.save({"model": model.state_dict(), "teacher": model.state_dict(), "amp": scaler.state_dict()}, path)
    saved, before = port.read_checkpoint(path), path.read_bytes()
    for options, message in [
        ({"scaler": scaler}, r"keep=\['teacher'\]"),
        ({"keep": ["teacher"]}, "pass it as scaler="),
        ({"keep": ["teacher"], "scaler": torch.amp.GradScaler(enabled=False)}, "the scaler is disabled"),
        ({"keep": ["teacher", "amp", "techer"]}, "has 'techer'"),
    ]:
        with pytest.raises(ValueError, match=message):
            port.write_checkpoint(path, model, like=saved, **options)
    with pytest.raises(port.CheckpointError, match="bfloat16, which has fewer digits"):
        port.write_checkpoint(path, model.bfloat16(), like=saved, keep=["teacher", "amp"])
    assert path.read_bytes() == before
    port.write_checkpoint(path, model.float(), like=saved, keep=["teacher"], scaler=scaler)
    assert_equal(torch.load(path)["model"], model.state_dict())


@pytest.mark.parametrize("name", ["custom_checkpoint_0.pkl", "dl_state_dict.bin", "sampler_1.bin", "ema.pt"])
def test_state_that_cannot_be_moved_on_never_lies_beside_new_weights(name, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    folder = folder_with(tmp_path / "old", model, name)
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")

    def write(target, **options):
        port.write_checkpoint(
            tmp_path / target, model, optimizer, like=port.read_checkpoint(folder), **options
        )
        return names(tmp_path / target)

    for target, options in [("new", {}), ("old", {}), ("old", {"leave_out": [name]})]:
        with pytest.raises(port.CheckpointError, match=name):
            write(target, **options)
    assert name not in write("new", leave_out=[name])
    with contextlib.nullcontext() if name == "ema.pt" else pytest.raises(ValueError, match="leave_out="):
        assert name in write("kept", keep=[name])


@pytest.mark.parametrize(
    ("name", "shape", "is_refused"),
    [("ema.pt", (2, 2), True), ("class_weights.pt", (7,), False), ("model.onnx", (2, 2), False)],
)
def test_only_a_file_that_could_follow_the_weights_stops_a_write(name, shape, is_refused, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    folder = folder_with(tmp_path / "run", model)
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    torch.save({"shadow": [torch.ones(shape)]}, folder / name)
    model.weight.data += 1
    saved = port.read_checkpoint(folder)
    if is_refused:
        with pytest.raises(port.CheckpointError, match="write to another folder"):
            port.write_checkpoint(folder, model, optimizer, like=saved)
    port.write_checkpoint(folder, model, optimizer, like=saved, keep=[name] * is_refused)
    assert_holds(folder, model)


@pytest.mark.parametrize(
    ("counters", "options", "expected"),
    [
        ({"epoch": 1}, {}, "pass steps_per_epoch="),
        ({"epoch": 1}, {"steps_per_epoch": 4}, "no whole number"),
        ({"epoch": 1}, {"steps_per_epoch": 3}, {"epoch": 3}),
        ({"epoch": 1, "step": 7}, {"steps_per_epoch": 4}, {"epoch": 3, "step": 13}),
        ({"epoch": 1, "step": 7}, {"keep": ["epoch"]}, {"epoch": 1, "step": 13}),
        ({"step": 7}, {"steps": None}, "pass steps="),
    ],
)
def test_an_epoch_is_worked_out_or_asked_for(counters, options, expected, tmp_path):
    model, path = torch.nn.Linear(2, 2), tmp_path / "file"
    torch.save({"model": model.state_dict(), **counters}, path)
    with pytest.raises(ValueError, match=expected) if isinstance(expected, str) else contextlib.nullcontext():
        port.write_checkpoint(path, model, like=port.read_checkpoint(path), **{"steps": 6} | options)
    assert port.read_checkpoint(path).extra == (counters if isinstance(expected, str) else expected)


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.sampled_from([2, 5, 2000]))
def test_property_skipped_steps_are_counted_or_asked_for(overflows, interval):
    model = torch.nn.Linear(1, 1)
    optimizer, scaler = (
        torch.optim.Adam(model.parameters()),
        torch.amp.GradScaler("cpu", growth_interval=interval),
    )
    with tempfile.TemporaryDirectory() as folder:
        states = {"model": model, "optimizer": optimizer, "scaler": scaler}
        torch.save(
            {"step": 0} | {key: x.state_dict() for key, x in states.items()}, path := f"{folder}/run.pt"
        )
        for overflows_now in [*overflows, False]:
            optimizer.zero_grad()
            scaler.scale(model.bias.sum() * (np.inf if overflows_now else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        try:
            port.write_checkpoint(path, model, optimizer, like=port.read_checkpoint(path), scaler=scaler)
        except ValueError as error:
            assert "pass steps=" in str(error) and any(overflows) and interval < 2000
        else:
            assert torch.load(path)["step"] == len(overflows) + 1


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
    for loop in ({"per_step": 4}, {"per_epoch": 2}):
        with pytest.raises(ValueError, match=r"pass steps_per_epoch=.*scheduler_steps="):
            port.from_torch(*torch_run(4, **loop)[0])
    # The skipped step is in this epoch, so the optimizer's count fits and is still wrong.
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match=r"may have skipped.*steps_into_epoch="):
        port.from_torch(*torch_run(4, skipped=1, per_epoch=10)[0], steps_per_epoch=10, scaler=scaler)


@pytest.mark.parametrize(
    ("told", "asked"),
    [
        ({}, "steps_per_epoch="),
        ({"steps_per_epoch": 4}, "steps_into_epoch="),
        ({"steps_per_epoch": 4, "steps_taken": 3}, None),
    ],
)
def test_sgd_counts_no_steps_so_its_loop_is_asked_for(told, asked):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 1.0, momentum=0.5)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight.grad = torch.ones(2)
    for _ in range(3):
        optimizer.step()
    with pytest.raises(ValueError, match=asked) if asked else contextlib.nullcontext():
        assert stepped(*port.from_torch(optimizer, {"w": weight}, scheduler, **told), 2)[2] == [1, 0.5]


def test_the_way_back_leaves_no_scheduler_and_no_update_behind():
    run, _ = torch_run(2)
    tx, state, start = port.from_torch(*run)
    state, params, _ = stepped(tx, state, start, 2)
    with pytest.raises(ValueError, match="left behind"):
        port.to_torch(state, params, *run[:2])
    with pytest.raises(ValueError, match="allow_unchanged=True"):
        port.to_torch(state, start, *run)
    assert run[2].last_epoch == 2
    port.to_torch(state, start, *run, allow_unchanged=True)
    assert run[2].last_epoch == 4
