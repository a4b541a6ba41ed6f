import json
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

from pyzsl._bench import clock, modes, rivals, tasks
from pyzsl._bench.apart import WrongAnswer
from pyzsl.cli._tools import bench
from pyzsl.nn import CounterfactualGate
from tests.nn.forms import Form
from tests.ops.support import threads


@pytest.fixture(scope="module")
def task():
    """The command's own, with 336 classes. Every turn is one call."""
    with pytest.MonkeyPatch.context() as patch, threads(1):
        for name, value in {"_PARTS": (6, 7, 8), "_STEPS": 40, "KNOWN": 64, "TESTED": 96}.items():
            patch.setattr(tasks, name, value)
        patch.setattr(modes, "SIZES", (512,))
        patch.setattr(clock, "turn", lambda call, _: clock.seconds(call))
        yield tasks.composed()


@pytest.fixture
def without_faiss(monkeypatch):
    monkeypatch.setattr(modes, "find_spec", lambda name: None)


def invoke(monkeypatch, task, *arguments):
    monkeypatch.setattr(tasks, "composed", lambda: task)
    app = typer.Typer()
    app.command()(bench)
    options = ["--rounds", "1", "--device", "cpu", *arguments]
    return CliRunner().invoke(app, options, catch_exceptions=False).stdout


@pytest.mark.slow
def test_without_options_the_command_times_the_search_alone(monkeypatch, task, tmp_path):
    text = invoke(monkeypatch, task, "--out", tmp_path)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["cases"] == []
    rows = {(row["name"], row["batch"]): row for row in report["search"]["rows"]}
    assert all(name in text for name, _ in rows)
    assert "336 made-up classes" in text
    for batch in (32, 1):
        baseline, tuned = rows["chunked PyTorch", batch], rows["tuned to 99%", batch]
        assert tuned["speedup"] == pytest.approx(baseline["seconds"] / tuned["seconds"])
    assert (rows["shortlist of 512", 32]["agreement"], rows["int8", 32]["samples"]) == (1, 96)
    if find_spec("faiss"):
        assert rows["FAISS 512, float32", 32]["agreement"] > 0.98
    with Image.open(tmp_path / "bench.png") as image:
        assert image.format == "PNG"


@pytest.mark.slow
def test_full_adds_the_kernels_and_a_missing_faiss_leaves_a_note(
    monkeypatch, task, without_faiss, tmp_path
):
    kernels = ["--shape", "3,20,8,8", "--op", "topk", "--no-compile"]
    text = invoke(monkeypatch, task, "--full", *kernels, "--out", tmp_path)
    assert all(part in text for part in ("tuned to 99%", "masked-topk *", "pyzsl[faiss]"))


def test_agreement_is_counted_on_samples_that_tuning_never_saw(monkeypatch, task, without_faiss):
    given, tune = [], CounterfactualGate.tune

    def noting(gate, x, z, **options):
        given.append(x)
        return tune(gate, x, z, **options)

    monkeypatch.setattr(CounterfactualGate, "tune", noting)
    monkeypatch.setattr(rivals, "chunked", lambda *_: 1 / 0)
    labels = task.gate()(*task.tested).label
    labels[::4] = -5
    found = modes.measure_modes(task, rounds=1, exact=labels.tolist(), unpruned=True)
    assert [row.agreement for row in found.rows if row.name == modes.TUNED] == [0.75, 0.75]
    assert torch.cdist(torch.cat(given), task.tested.x).min() > 1
    assert list(found.pruning) == ["float32", "bfloat16"]
    assert found.latency["p50"] <= found.latency["p99"]
    # The baseline has crashed, and taken only the ratios with it.
    assert "ZeroDivisionError" in found.skipped[modes.BASELINE]
    assert {row.speedup for row in found.rows} == {None}


def test_the_baseline_of_any_module_is_checked_against_the_gate(monkeypatch, task):
    form = Form("residual")
    samples = tasks.Samples(form.x, form.z)
    deep = tasks.Task("", form.module, form.attributes, form.seen, samples, samples, scale=2)
    best = 2 * form.logits()[:, form.seen].amax(1)
    with torch.no_grad():
        found = rivals.chunked(deep)[1]()[0][:, 0]
        torch.testing.assert_close(found.double(), best, rtol=0.05, atol=0.05)
        monkeypatch.setattr(tasks.Task, "gate", lambda _: form.gate(k=10))
        with pytest.raises(WrongAnswer):
            rivals.chunked(replace(deep, scale=20))
