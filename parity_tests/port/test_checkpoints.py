"""Checkpoint files as people save them, and as they get damaged."""

import argparse
import io
import pathlib
import pickle
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxgrad import port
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
    "gpu": (from_a_gpu, {}),
}


@pytest.mark.parametrize("name", GOOD)
def test_reads(name, tmp_path):
    make, options = GOOD[name]
    (tmp_path / "file").write_bytes(make())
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


BAD = {
    "is empty": lambda: b"",
    "truncated or damaged": lambda: saved(WEIGHTS)[:-40],
    "truncated or damaged, or": lambda: saved(WEIGHTS, _use_new_zipfile_serialization=False)[:-4],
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
}


@pytest.mark.parametrize("message", BAD)
def test_names_the_cause(message, tmp_path):
    (tmp_path / "file").write_bytes(BAD[message]())
    with pytest.raises(port.CheckpointError, match=message):
        port.read_checkpoint(tmp_path / "file")


def test_runs_no_code(tmp_path, monkeypatch):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": WEIGHTS, "x": Touches()}, tmp_path / "file")
    with pytest.raises(port.CheckpointError, match="would run code"):
        port.read_checkpoint(tmp_path / "file")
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
