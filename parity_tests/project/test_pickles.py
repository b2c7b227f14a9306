"""Pickles of public classes, written by the releases, still open. Never rewrite a stored file.

`python parity_tests/project/test_pickles.py FILE` writes one, with whichever jaxgrad is installed.
"""

import pathlib
import pickle
import sys
import tempfile

import jax
import numpy as np
import optax
import pytest
import torch

from jaxgrad import optim, parity, port, schedules

STORED = pathlib.Path(__file__).parents[1] / "stored"


def injected_cycle():
    return optax.inject_hyperparams(optim.adam)(schedules.one_cycle_lr(1.0, 10))


def examples():
    weight = torch.ones(2, requires_grad=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"model": {"w": weight.detach()}, "epoch": 3}, f"{folder}/run.pt")
        checkpoint = port.read_checkpoint(f"{folder}/run.pt")
    found = {
        "report": parity.Report("a title", [parity.Finding("fc", "output", "fault", 0.5, 0.1)]),
        "recording": parity.record(torch.neg, weight.detach().numpy(), order=0),
        "errors": [parity.RecordingError("a"), port.CheckpointError("b"), port.MatchError(["c"])],
        "classes": [port.Mapping, port.ResumeOptions],
        "state": optim.sgd(0.5).init(1.0),
        "checkpoint": port.Checkpoint(checkpoint.state_dict, {}, {}, checkpoint.extra),
    }
    if hasattr(parity, "Run"):
        found["run"] = parity.Run(**vars(parity.load(STORED / "recording-v2-run.zip")))
        found["compact"] = port.from_torch(torch.optim.SGD([weight], 0.5), {"w": weight}, compact=True)[1]
        # The classes inside a checkpoint that was read from files.
        found["origin"] = [type(checkpoint.origin), type(checkpoint.origin.form)]
        found["origin"] += [type(file) for file in checkpoint.origin.form.files.values()]
    if hasattr(optim, "grad_scaler"):
        inner = optax.chain(optim.sgd(0.5), optim.kahan_sum(), optim.round_stochastically(jax.random.key(0)))
        found["scaled"] = optax.chain(optim.grad_scaler(inner, 8.0), optim.ema()).init(1.0)
        found["optimizer"] = parity.record_optimizer(torch.optim.Adagrad, params={"w": np.ones(2)}, steps=2)
    if hasattr(optim, "share_loss_scale"):
        x = np.array([0.0, 1.0], np.float32)
        found["failure"] = parity.check(lambda x: x.sin(), lambda x: jax.numpy.tanh(x), x)
        found["watched"] = parity.load(STORED / "recording-v3-run.zip")
        found["model"] = parity.load(STORED / "recording-v4-model.zip")
        found["cycle"] = injected_cycle().init(1.0)
    return found


@pytest.mark.parametrize("release", ["a3eec35", "b3d31c9", "3da08d1", "0debb18"])
def test_a_released_pickle_opens(release, tmp_path):
    found = pickle.loads((STORED / f"objects-{release}.pickle").read_bytes())
    assert type(found["report"]) is parity.Report
    assert "fc: output differs by 5.0e-01" in str(found["report"])
    parity.replay(found["recording"], lambda x: -x).assert_ok()
    assert list(map(type, found["errors"])) == [parity.RecordingError, port.CheckpointError, port.MatchError]
    assert found["classes"] == [port.Mapping, port.ResumeOptions]
    assert optim.current_lr(found["state"]) == 0.5
    assert found["checkpoint"].extra == {"epoch": 3}
    if release != "a3eec35":
        assert len(found["run"].inputs) == 2
        assert found["compact"].groups[0].lr == 0.5
    if release in ("3da08d1", "0debb18"):
        assert (optim.loss_scale(found["scaled"]), optim.averaged_params(found["scaled"])) == (8, 1)
        parity.replay(found["optimizer"], optim.adagrad()).assert_ok()
    if release == "0debb18":
        assert found["failure"].verdict == "fail" and "tanh" in str(found["failure"])
        assert "tanh" in found["failure"].failures[0].jax_at.code
        assert np.isclose(injected_cycle().update(1.0, found["cycle"], 1.0)[0], -0.04)
        for name in ("watched", "model"):
            found[name].save(tmp_path / "again.zip")
            assert parity.load(tmp_path / "again.zip").kind == found[name].kind


if __name__ == "__main__":
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(examples()))
