"""Checkpoint files as people save them, and as they get damaged."""

import argparse
import collections
import io
import json
import os
import pathlib
import pickle
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

from jaxgrad import optim, port
from parity_tests.helpers import assert_equal

WEIGHTS = {"fc.weight": torch.arange(6.0).reshape(2, 3).bfloat16(), "fc.bias": torch.tensor([0.25, 0.75])}
OPTIMIZER = {"state": {0: {"step": torch.tensor(1.0)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
SCHEDULER = {"last_epoch": 3, "base_lrs": [0.1], "_last_lr": [0.1]}


def prefixed(prefix):
    return {prefix + name: value for name, value in WEIGHTS.items()}


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def from_a_gpu():
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        data = saved(WEIGHTS)
    assert b"cuda:3" in data
    return data


def follow_any_advice_on_the_old_format(path):
    if torch.__version__ >= (2, 16) and path.read_bytes().startswith(b"\x80\x02"):
        with pytest.raises(port.CheckpointError, match=r"before torch 1\.6.*save it again"):
            port.read_checkpoint(path)
        torch.save(torch.load(path, weights_only=False), path)


LIGHTNING = {
    "state_dict": prefixed("model."),
    "optimizer_states": [OPTIMIZER],
    "lr_schedulers": [SCHEDULER],
    "callbacks": {"best": {"score": torch.ones(())}},
}
GOOD = {
    "bare": (lambda: saved(WEIGHTS), {}),
    "old-format": (lambda: saved(WEIGHTS, _use_new_zipfile_serialization=False), {}),
    "nested": (
        lambda: saved({"model_state_dict": WEIGHTS, "ema": prefixed("x"), "loss": torch.ones(())}),
        {},
    ),
    "arguments": (
        lambda: saved(
            {"net": WEIGHTS, "args": argparse.Namespace(lr=1), "best": np.float64(2), "losses": np.ones(2)}
        ),
        {},
    ),
    "only-candidate": (lambda: saved({"student": WEIGHTS, "epoch": 3}), {}),
    "chosen": (lambda: saved({"nets": {"a": WEIGHTS, "b": prefixed("x")}}), {"key": "nets.a"}),
    "tuple": (lambda: saved((WEIGHTS, OPTIMIZER)), {}),
    "lightning": (lambda: saved(LIGHTNING), {"prefix": "model"}),
    "parallel": (lambda: saved(prefixed("module.")), {}),
    "compiled-parallel": (lambda: saved(prefixed("_orig_mod.module.")), {}),
    "compiled-inside": (lambda: saved({k.replace(".", "._orig_mod."): v for k, v in WEIGHTS.items()}), {}),
    "safetensors": (lambda: safetensors.torch.save(prefixed("module.")), {}),
    "ignored": (lambda: saved(WEIGHTS | prefixed("h.0.") | prefixed("h.1.")), {"ignore": ["h.*.fc"]}),
    "strings": (
        lambda: saved({"model": WEIGHTS, "classes": np.array(["a", "bc"]), "v": torch.__version__}),
        {},
    ),
    "gpu": (from_a_gpu, {}),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", GOOD)
def test_reads(name, tmp_path):
    make, options = GOOD[name]
    (tmp_path / "file").write_bytes(make())
    follow_any_advice_on_the_old_format(tmp_path / "file")
    found = port.read_checkpoint(tmp_path / "file", **options).state_dict
    assert {name: x.dtype for name, x in found.items()} == {name: x.dtype for name, x in WEIGHTS.items()}
    assert_equal(found, WEIGHTS)


def test_an_ignored_name_has_to_exist(tmp_path):
    torch.save(WEIGHTS, tmp_path / "file")
    with pytest.raises(port.CheckpointError, match="ignore has 'mask', which matches nothing"):
        port.read_checkpoint(tmp_path / "file", ignore=["mask"])


def test_lightnings_optimizer_and_scheduler_are_found(tmp_path):
    torch.save(LIGHTNING, tmp_path / "file")
    found = port.read_checkpoint(tmp_path / "file")
    assert (found.schedulers, list(found.optimizers), list(found.extra)) == (
        {"lr_schedulers.0": SCHEDULER},
        ["optimizer_states.0"],
        ["callbacks"],
    )


def npz():
    np.savez(file := io.BytesIO(), a=np.ones(2))
    return file.getvalue()


def flipped(where, bits):
    raw = bytearray(saved(WEIGHTS))
    raw[where(raw)] ^= bits
    return raw


BAD = {
    "is empty": lambda: b"",
    "truncated or damaged": lambda: saved(WEIGHTS)[:-40],
    "truncated or damaged, or": lambda: saved(WEIGHTS, _use_new_zipfile_serialization=False)[:200],
    "damaged, or|before torch": lambda: saved(WEIGHTS, _use_new_zipfile_serialization=False)[:-4],
    "Bad CRC": lambda: saved(WEIGHTS).replace(
        np.float32([0.25, 0.75]).tobytes(), np.float32([0.25, 0.5]).tobytes()
    ),
    "damaged safetensors": lambda: safetensors.torch.save(WEIGHTS)[:-3],
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "HTML": lambda: b"<!DOCTYPE html>",
    "npz": npz,
    "neither from torch.save": lambda: b"weights, honestly",
    "did not write": lambda: pickle.dumps({"a": 1}),
    "pickled torch.nn.modules.linear.Linear": lambda: saved(torch.nn.Linear(1, 1)),
    r"ambiguous.*\['generator', 'critic'\]": lambda: saved({"generator": WEIGHTS, "critic": WEIGHTS}),
    "no state_dict": lambda: saved({"epoch": 3}),
    "pickle_protocol=4": lambda: saved(WEIGHTS, pickle_protocol=4),
    "marked as a folder": lambda: flipped(
        lambda raw: raw.rfind(b"PK\1\2", 0, raw.rfind(b"/data/0")) + 38, 0x10
    ),
    "damaged": lambda: flipped(lambda raw: raw.rfind(b"PK\6\6") + 51, 1),
    "posix.getcwd, and loading that would run code": lambda: saved({"model": WEIGHTS, "x": os.getcwd}),
}


@pytest.mark.parametrize("message", BAD)
def test_names_the_cause(message, tmp_path):
    (tmp_path / "file").write_bytes(BAD[message]())
    with pytest.raises(port.CheckpointError, match=message):
        port.read_checkpoint(tmp_path / "file")


@pytest.mark.versions
def test_runs_no_code(tmp_path, monkeypatch):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": WEIGHTS, "x": Touches()}, tmp_path / "file")
    with pytest.raises(port.CheckpointError, match="would run code"):
        port.read_checkpoint(tmp_path / "file")
    Touches.__reduce__ = lambda self: (open, (str(tmp_path / "ran"), "w"))
    torch.save({"model": WEIGHTS, "x": Touches()}, tmp_path / "file")
    assert list(port.read_checkpoint(tmp_path / "file").foreign) == ["x"]
    assert not (tmp_path / "ran").exists()


def test_load_into_writes_nothing_unless_all_fits(tmp_path):
    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "file")
    checkpoint = port.read_checkpoint(tmp_path / "file")
    for arguments, message in [
        ((other, torch.optim.Adam([other.bias, other.weight])), "saved exp_avg"),
        ((other, torch.optim.SGD(other.parameters())), "a SGD"),
        ((other, None, torch.optim.lr_scheduler.StepLR(optimizer, 1)), "0 schedulers"),
        ((torch.nn.Linear(4, 2),), "weight has shape"),
    ]:
        with pytest.raises(port.CheckpointError, match=message):
            checkpoint.load_into(*arguments)
    assert not other.weight.equal(model.weight)


def test_load_into_respects_ties():
    model = torch.nn.ParameterDict(dict.fromkeys("ab", torch.nn.Parameter(torch.zeros(2))))
    with pytest.raises(port.CheckpointError, match="a is tied in the model"):
        port.Checkpoint({"a": torch.ones(2), "b": torch.zeros(2)}, {}, {}, {}).load_into(model)
    port.Checkpoint({"b": torch.ones(2)}, {}, {}, {}).load_into(model)
    assert model["a"].tolist() == [1, 1]


def stepped(model, optimizer):
    for i, p in enumerate(model.parameters()):
        p.grad = torch.full_like(p, i + 1)
    optimizer.step()
    return optimizer


def sequence(length):
    return lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o) for _ in range(length)], list(range(1, length))
    )


@pytest.mark.parametrize(
    ("was", "is_now"),
    [
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), torch.optim.AdamW),
        (torch.optim.RAdam, torch.optim.Adam),
        (torch.optim.RAdam, torch.optim.Adamax),
        (torch.optim.NAdam, torch.optim.RAdam),
        (torch.optim.Muon, lambda p: torch.optim.SGD(p, momentum=0.9)),
        (lambda o: lr_scheduler.StepLR(o, 3), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (sequence(3), sequence(2)),
    ],
)
def test_another_kind_of_optimizer_or_scheduler_is_refused(was, is_now):
    def build(make):
        model = torch.nn.Linear(2, 2, bias=False)
        try:
            return model, stepped(model, make(model.parameters()))
        except (TypeError, AttributeError):
            return model, (optimizer := torch.optim.SGD(model.parameters())), make(optimizer)

    old, new = build(was), build(is_now)
    states = [{"x": part.state_dict()} for part in old[1:]] + [{}]
    with pytest.raises(port.CheckpointError, match="does not fit"):
        port.Checkpoint(old[0].state_dict(), *states[:2], {}).load_into(*new)
    assert not new[0].weight.equal(old[0].weight)


@pytest.mark.parametrize("is_named", [False, True])
def test_saved_param_names_decide_the_order(is_named):
    old, new = (
        torch.nn.ModuleDict({k: torch.nn.Linear(2, 2, bias=False) for k in order}) for order in ("ab", "ba")
    )
    state = stepped(old, torch.optim.Adam(old.named_parameters("model"))).state_dict()
    optimizer = torch.optim.Adam(new.named_parameters() if is_named else new.parameters())
    port.Checkpoint(old.state_dict(), {"x": state}, {}, {}).load_into(new, optimizer)
    assert_equal(optimizer.state[new.b.weight]["exp_avg"], state["state"][1]["exp_avg"])
    state["param_groups"][0]["param_names"] = ["a.weight", "c.weight"]
    with pytest.raises(port.CheckpointError, match=r"c\.weight"):
        port.Checkpoint(old.state_dict(), {"x": state}, {}, {}).load_into(new, optimizer)


@pytest.mark.parametrize(
    ("source", "make"),
    [
        (torch.nn.BatchNorm1d(3), lambda: torch.nn.BatchNorm1d(3)),
        (torch.nn.Linear(2, 3), lambda: torch.nn.LazyLinear(3)),
        (torch.nn.DataParallel(torch.nn.Linear(2, 3)), lambda: torch.nn.DataParallel(torch.nn.Linear(2, 3))),
    ],
)
def test_load_into_loads_what_torch_loads(source, make, tmp_path):
    torch.save(
        {k: v for k, v in source.state_dict().items() if k != "num_batches_tracked"}, tmp_path / "file"
    )
    port.read_checkpoint(tmp_path / "file").load_into(model := make())
    assert_equal(model.state_dict(), source.state_dict())


def sharded(folder, suffix="safetensors"):
    files = {name: f"model-0000{i}-of-00002.{suffix}" for i, name in enumerate(WEIGHTS, 1)}
    for name, file in files.items():
        (folder / file).write_bytes(
            (saved if suffix == "bin" else safetensors.torch.save)({name: WEIGHTS[name]})
        )
    (index := folder / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": files}, indent=2))
    return index


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(suffix, encoding, tmp_path):
    index = sharded(tmp_path, suffix)
    index.write_text(index.read_text(), encoding, newline="\r\n")
    for path in (tmp_path, index):
        assert_equal(dict(port.read_checkpoint(path).state_dict), WEIGHTS)


def edited(old, new):
    return lambda index: index.write_text(index.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edited("model-00001", "gone"), "is missing: download"),
        (edited("model-00001", "../model-00001"), "outside its folder"),
        (edited("model-00001", "/model-00001"), "outside its folder"),
        (edited("fc.bias", "fc.other"), "disagree"),
        (edited("weight_map", "x"), "weight_map"),
        (edited("}", ""), "not valid JSON"),
        (lambda index: index.unlink(), "not their index"),
        (
            lambda index: [p.rename(p.with_suffix(".distcp")) for p in list(index.parent.iterdir())],
            "dcp_to_torch",
        ),
    ],
)
def test_folders_that_say_what_to_do(change, message, tmp_path):
    change(sharded(tmp_path))
    with pytest.raises(port.CheckpointError, match=message):
        port.read_checkpoint(tmp_path)


def test_a_file_that_is_overwritten_never_changes_what_was_read(tmp_path):
    sharded(tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    single, folder = port.read_checkpoint(shard), port.read_checkpoint(tmp_path)
    shard.write_bytes(safetensors.torch.save({"fc.bias": torch.zeros(9)}))
    assert_equal(single.state_dict["fc.bias"], WEIGHTS["fc.bias"])
    with pytest.raises(port.CheckpointError, match="has changed"):
        folder.state_dict["fc.bias"]


class Settings(dict):
    pass


@pytest.mark.versions
@pytest.mark.parametrize("is_zip", [True, False])
def test_foreign_objects_are_listed_and_written_back_as_they_were(is_zip, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = stepped(model, torch.optim.Adam(model.parameters()))
    args = Settings(
        path=pathlib.Path("data"),
        recent=collections.deque([1, 2], 5),
        counts=collections.defaultdict(int, a=1),
    )
    weights = {f"module.{name}": x for name, x in model.state_dict().items()}
    content = {"net": weights, "opt": optimizer.state_dict(), "args": args, "step": 101}
    (path := tmp_path / "file").write_bytes(saved(content, _use_new_zipfile_serialization=is_zip))
    follow_any_advice_on_the_old_format(path)
    found = port.read_checkpoint(path)
    assert found.foreign["args.path"].startswith("pathlib") and found.foreign["args"].endswith("Settings")
    port.write_checkpoint(path, model, stepped(model, optimizer), like=found)
    back = torch.load(path, weights_only=False)
    assert (back["args"], type(back["args"]), back["args"]["recent"].maxlen, back["step"]) == (
        args,
        Settings,
        5,
        102,
    )
    assert_equal(back["net"]["module.weight"], model.weight)
    with pytest.raises(ValueError, match="stale beside new weights"):
        port.write_checkpoint(path, model, like=found)


def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    sharded(folder)
    (folder / "notes.txt").write_text("mine")
    before, model = (
        {p: p.read_bytes() for p in folder.iterdir()},
        torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 2)}),
    )
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr("os.fsync", mock.Mock(side_effect=OSError("no space left")))
        port.write_checkpoint(folder, model, like=port.read_checkpoint(folder))
    assert {p: p.read_bytes() for p in folder.iterdir()} == before and list(tmp_path.iterdir()) == [folder]
    port.write_checkpoint(folder, model, like=port.read_checkpoint(folder))
    assert set(folder.iterdir()) == set(before)
    (folder / "optimizer.pt").write_bytes(saved(OPTIMIZER))
    with pytest.raises(ValueError, match=r"optimizer\.pt, which would be stale"):
        port.write_checkpoint(
            folder, model, like=port.read_checkpoint(folder / "model.safetensors.index.json")
        )
    assert_equal(dict(port.read_checkpoint(folder).state_dict), dict(model.state_dict()))


def test_a_registered_rule_whose_slots_depend_on_the_shape_loads_its_own_state():
    class Factored(torch.optim.Adafactor):
        pass

    port.register_optimizer(Factored, optim.adafactor)
    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    state = stepped(model, Factored(model.parameters())).state_dict()
    port.Checkpoint(model.state_dict(), {"x": state}, {}, {}).load_into(
        other, fresh := Factored(other.parameters())
    )
    assert_equal(fresh.state_dict()["state"], state["state"])


def test_the_advice_on_a_newer_protocol_gives_the_weights(tmp_path):
    torch.save(WEIGHTS, path := tmp_path / "file", pickle_protocol=4)
    with pytest.raises(port.CheckpointError, match="save it again with the default protocol"):
        port.read_checkpoint(path)
    torch.save(torch.load(path, weights_only=False), path)
    assert_equal(port.read_checkpoint(path).state_dict, WEIGHTS)


def test_the_advice_on_compiled_and_plain_names_gives_one_set(tmp_path):
    others = {name: x + 1 for name, x in WEIGHTS.items()}
    torch.save(prefixed("_orig_mod.") | others, tmp_path / "file")
    with pytest.raises(port.CheckpointError, match=r"with and without '_orig_mod\.': choose with prefix="):
        port.read_checkpoint(tmp_path / "file")
    assert_equal(port.read_checkpoint(tmp_path / "file", prefix="_orig_mod").state_dict, WEIGHTS)


def test_the_advice_on_renamed_parameters_gives_each_its_state():
    old, new = (torch.nn.ParameterDict({key: torch.ones(2) for key in keys}) for keys in ("ab", "xy"))
    state = stepped(old, torch.optim.Adam(old.named_parameters())).state_dict()
    checkpoint = port.Checkpoint(new.state_dict(), {"x": state}, {}, {})
    with pytest.raises(
        port.CheckpointError, match=r"build the optimizer from \(saved name, parameter\) pairs"
    ):
        checkpoint.load_into(new, torch.optim.Adam(new.parameters()))
    checkpoint.load_into(new, optimizer := torch.optim.Adam([("b", new["x"]), ("a", new["y"])]))
    assert_equal(optimizer.state[new["x"]]["exp_avg"], state["state"][1]["exp_avg"])


def test_the_advice_on_an_average_without_its_count_loads_it(tmp_path):
    model, saved_average = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save({"model": model.state_dict(), "ema": saved_average.state_dict()}, tmp_path / "file")
    checkpoint, average = port.read_checkpoint(tmp_path / "file"), torch.optim.swa_utils.AveragedModel(model)
    with pytest.raises(port.CheckpointError, match=r"load it into average\.module"):
        checkpoint.load_into(model, average=average)
    checkpoint.load_into(model, average=average.module)
    assert_equal(average.module.state_dict(), saved_average.state_dict())


def test_a_key_that_the_loop_has_added_to_a_group_does_not_stop_loading():
    model = torch.nn.Linear(2, 2)
    state = stepped(model, torch.optim.Adam(model.parameters())).state_dict()
    optimizer = torch.optim.Adam([{"params": model.parameters(), "alpha": 0.5}])
    port.Checkpoint(model.state_dict(), {"x": state}, {}, {}).load_into(model, optimizer)
    assert_equal(optimizer.state_dict()["state"], state["state"])
