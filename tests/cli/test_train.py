import json
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import pyzsl
from tests.models import TRAIN
from tests.synthetic import make_dataset

SMALL = ["--preset", "CUB", "--epochs", "3", "--set", "hidden_size=16", "--set", "Synthetic=40"]


@pytest.fixture
def data(tmp_path):
    make_dataset().save(tmp_path / "data.npz")
    return tmp_path / "data.npz"


def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: t for name, t in tensors.items() if not name.startswith("history.test")}


def assert_same(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tf-vaegan", "gcm-cf"])
def test_the_published_protocol_is_labelled_and_picks_nothing(run, data, tmp_path, method):
    command = "train", data, "--method", method, *SMALL, "--set", "classifier_epochs=4", "--out"
    assert "chosen on test data" not in run(*command, tmp_path / "plain")[1]
    status, out, _ = run(*command, tmp_path / "watched", "--protocol", "published")
    assert (status, "chosen on test data" in out) == (0, True)
    assert_same(tmp_path / "plain", tmp_path / "watched")

    zsl, _, _, harmonic = map(float, re.search(r"(?:GAN|CF)((?: +[\d.]+){4})", out)[1].split())
    history = pyzsl.load(tmp_path / "watched").history_
    assert harmonic == pytest.approx(history["test_harmonic"].max(), abs=0.051)
    gate = ["--gate", "discriminant"] if method == "gcm-cf" else []
    last = json.loads(
        run("evaluate", tmp_path / "plain", data, "--json", "--no-baselines", *gate)[1]
    )
    assert zsl + 0.05 >= history["test_zsl_top1"][-1] >= last["zsl_top1"]
    assert history["test_harmonic"][-1] >= last["harmonic"]


@pytest.mark.slow
def test_transductive_training_takes_the_unseen_test_features_by_default(run, data, tmp_path):
    dataset = pyzsl.load_dataset(data)
    np.save(tmp_path / "u.npy", dataset.test_features[~dataset.seen[dataset.test_labels]])
    command = "train", data, "--method", "f-vaegan-d2", *SMALL, "--transductive", "--out"
    run(*command, tmp_path / "default")
    run(*command, tmp_path / "file", "--unlabeled", tmp_path / "u.npy")
    assert_same(tmp_path / "default", tmp_path / "file")
    assert "unlabeled_critic" in pyzsl.load(tmp_path / "file").history_


def test_history_prints_each_epochs_losses_or_plots_them(run, tmp_path):
    model = pyzsl.OpenSetRecognizer(epochs=3, false_rejection=0.2).fit(TRAIN.x, TRAIN.labels)
    model.save(tmp_path)
    header, *rows = (line.split(",") for line in run("history", tmp_path)[1].splitlines())
    found = dict(zip(header, np.float64(rows).T, strict=True))
    np.testing.assert_equal(found, {"epoch": [1, 2, 3], **model.history_})
    assert run("history", tmp_path, "--out", tmp_path / "history.png")[0] == 0
    assert Image.open(tmp_path / "history.png").convert("L").getextrema() == (0, 255)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_resumes_to_the_same_model(run, data, tmp_path, stop):
    command = ["train", data, "--epochs", "8", "--out"]
    process = subprocess.Popen(
        [sys.executable, "-m", "pyzsl", *command, tmp_path / "broken"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    checkpoint = tmp_path / "broken" / "checkpoint.safetensors"
    while process.poll() is None and not (checkpoint.exists() and checkpoint.stat().st_size > 4096):
        time.sleep(0.005)
    process.send_signal(stop)
    errors = process.communicate()[1]
    assert process.returncode in (130, -9)
    assert ("--resume" in errors, "Traceback" in errors) == (stop == signal.SIGINT, False)

    status, _, errors = run(*command, tmp_path / "broken", "--resume")
    first_trial = re.search("Trying the gentle recipe(?!, fold)", errors)
    assert (status, first_trial, checkpoint.exists()) == (0, None, False)
    assert "holds a finished model" in run(*command, tmp_path / "broken", "--resume")[2]
    run(*command, tmp_path / "whole")
    assert_same(tmp_path / "broken", tmp_path / "whole")
