"""Recordings, reports and the command line. No torch is needed: the stored recordings came from it."""

import json
import pathlib
import subprocess
import sys
import tracemalloc
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxgrad import optim, parity
from jaxgrad.__main__ import main

STORED = pathlib.Path(__file__).parents[1] / "stored"
FUNCTION_2, OPTIMIZER_2 = STORED / "recording-v2-function.zip", STORED / "recording-v2-optimizer.zip"
FUNCTION, OPTIMIZER = STORED / "recording-v1-function.zip", STORED / "recording-v1-optimizer.zip"


def ported(tree, rows, power):
    return {"y": jnp.tanh(tree["x"])[rows] ** power, "z": (tree["z"] * tree["z"], tree["half"] * 2)}


def test_version_1_opens_and_replays_without_torch():
    code = (
        f"import sys; sys.modules['torch'] = None; from {__name__} import *; parity.replay(FUNCTION, "
        "ported).assert_ok()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=STORED.parents[1])
    parity.replay(OPTIMIZER, optim.adamw(amsgrad=True)).assert_ok()
    assert parity.replay(OPTIMIZER, optax.adamw(1e-3)).verdict == "fail"


@pytest.mark.parametrize("path", sorted(STORED.glob("recording-*.zip")), ids=lambda path: path.stem)
def test_saving_again_keeps_the_content_in_the_newest_version(path, tmp_path):
    old = parity.load(path)
    old.save(tmp_path / "copy")
    new = parity.load(tmp_path / "copy")
    assert (old.version, new.version) == (int(path.stem[len("recording-v")]), 5)
    for field in ("kind", "source", "given", "entries", "evidence", "unchecked"):
        np.testing.assert_equal(getattr(new, field), getattr(old, field))
    assert new.traces.keys() == old.traces.keys()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="no space"):
        parity.load(FUNCTION).save(tmp_path / "file")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_the_exit_status_of_diff(tmp_path, capsys):
    right, wrong = str(tmp_path / "right"), str(tmp_path / "wrong")
    parity.replay(OPTIMIZER, optim.adamw(amsgrad=True), save=right)
    parity.replay(OPTIMIZER, optim.adamw(1.001e-3, amsgrad=True), save=wrong)
    assert main(["diff", str(OPTIMIZER), right]) == 0
    assert main(["diff", str(OPTIMIZER), wrong, "--tolerance", "0.01"]) == 0
    capsys.readouterr()
    assert main(["diff", str(OPTIMIZER), wrong, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["status"] == "fault"
    for arguments, message in [
        ([str(FUNCTION)], "same inputs"),
        ([right + "?"], "No such file"),
        ([right, "--max-bytes", "99"], "over the limit"),
    ]:
        assert main(["diff", str(OPTIMIZER), *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "upgrade"),
        ('"jaxgrad recording"', '"other"', "not a jaxgrad recording"),
        ('"shape": [5, 4]', '"shape": [500000, 400000]', "over the limit"),
        ('"shape": [5, 4]', '"shape": [5, 3]', "damaged"),
        ('"float64"', '"object"', "damaged"),
        ('"float64"', '"(2,"', "damaged"),
        ('"entries"', '"results"', "damaged"),
        ("{", "", "damaged"),
    ],
)
def test_edited_files_are_refused(old, new, message, tmp_path):
    with zipfile.ZipFile(OPTIMIZER) as source, zipfile.ZipFile(tmp_path / "file", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(
                name, data.replace(old.encode(), new.encode(), 1) if name.endswith("json") else data
            )
    with pytest.raises(parity.RecordingError, match=message):
        parity.load(tmp_path / "file")


def test_truncated_and_flipped_files_are_refused(tmp_path):
    data, values = OPTIMIZER.read_bytes(), parity.load(OPTIMIZER).entries[0].value.tobytes()
    for damaged in (b"", data[: len(data) // 2], data.replace(values, values[::-1])):
        (tmp_path / "file").write_bytes(damaged)
        with pytest.raises(parity.RecordingError, match="damaged"):
            parity.load(tmp_path / "file")


def test_a_report_in_all_its_forms():
    findings = [
        parity.Finding("<b>fc</b>", "output", "fault", np.inf, 1e-6, detail="a & b"),
        parity.Finding("$x", "output", "ok", 0.0, 1e-6),
    ]
    report = parity.Report("<script>", findings, ["a note"], ["a gap"])
    with pytest.raises(AssertionError, match=r"(?s)FAILED.*<b>fc</b>: output differs.*a note.*a gap"):
        report.assert_ok()
    html = report._repr_html_()
    assert "&lt;b&gt;fc" in html and "<script>" not in html and "a &amp; b" in html
    assert json.loads(report.to_json())["findings"][0]["error"] is None
    assert not parity.Report("nothing") and parity.Report("one", findings[1:])


def test_plots_over_steps_and_over_names():
    from matplotlib.figure import Figure

    by_step = parity.replay(OPTIMIZER, optax.adamw(1e-3)).plot(Figure().subplots())
    assert by_step.lines[0].get_xdata().tolist() == [1, 2, 3, 4] and by_step.lines[2].get_label() == "fault"
    by_name = parity.replay(FUNCTION, jax.jit(ported, static_argnums=2)).plot(Figure().subplots())
    assert by_name.get_xticklabels()[0].get_text() == "output['y']"


def test_version_2_replays_and_asks_both_questions():
    parity.replay(FUNCTION_2, ported).assert_ok()
    parity.replay(OPTIMIZER_2, optim.adamw(amsgrad=True)).assert_ok()
    assert parity.replay(OPTIMIZER_2, optim.adamw(1.001e-3, amsgrad=True)).failures[0].question == "formula"
    coarse = optim.adamw(amsgrad=True, state_dtype=jnp.bfloat16)
    assert parity.replay(OPTIMIZER_2, coarse).failures[0].question == "precision"


def test_version_1_says_that_it_has_no_float64():
    assert "version 1" in parity.replay(FUNCTION, ported).notes[0]


def test_diff_exits_with_2_where_a_version_1_tolerance_could_hide_a_fault(tmp_path, capsys):
    entry = parity.load(FUNCTION).entries[0]
    for name, values in {"a": [-1e9, 1, 2], "b": [-1e9, 5, 7]}.items():
        entries = [entry._replace(value=np.float32(values), allowed=950.0)]
        parity.Recording("function", name, {}, entries).save(tmp_path / name)
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 2
    assert "INCONCLUSIVE" in capsys.readouterr().out
    report = parity.diff(tmp_path / "a", tmp_path / "b")
    assert (report.ok, report.failures) == (False, []) and "record it again" in report.unresolved[0].detail
    assert json.loads(report.to_json())["verdict"] == "inconclusive"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("item", "count", "members"), [("[]", 500_000, 0), ('{"list":[]}', 100_000, 0), ("0", 1, 50_000)]
)
def test_max_bytes_bounds_the_memory_of_the_header_and_the_directory(item, count, members, tmp_path):
    content = ",".join([item] * count)
    with zipfile.ZipFile(tmp_path / "file", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "recording.json", f'{{"format":"jaxgrad recording","version":1,"content":[{content}]}}'
        )
        for i in range(members):
            archive.writestr(str(i), "")
    tracemalloc.start()
    with pytest.raises(parity.RecordingError, match="over the limit"):
        parity.load(tmp_path / "file", max_bytes=16 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize(("rate", "verdict"), [(0.25, "pass"), (0.3, "fail")])
def test_version_4_replays_a_function_with_its_draws(rate, verdict):
    def dropped(x, key):
        return jnp.tanh(x) * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate)

    assert parity.replay(STORED / "recording-v4-function.zip", dropped).verdict == verdict


@pytest.mark.parametrize(("lr", "verdict"), [(0.01, "pass"), (0.0101, "fail")])
def test_version_4_replays_a_run(lr, verdict):
    def step(net, optimizer, calls):
        (((x,), _),) = calls
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))

    net = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optim.adam(lr), wrt=nnx.Param)
    assert parity.check_run(STORED / "recording-v4-run.zip", net, optimizer, step).verdict == verdict


def test_version_4_knows_which_weights_torch_has_frozen():
    def call(net, x):
        return x @ net.kernel + jax.lax.stop_gradient(net.bias[...])

    net = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    parity.replay(STORED / "recording-v4-model.zip", net, flax_fn=call).assert_ok()
