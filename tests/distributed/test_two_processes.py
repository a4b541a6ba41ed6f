import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import pyzsl
from tests.synthetic import make_dataset

ROOT = Path(__file__).parents[2]
OPTIONS = {
    "cwd": ROOT,
    "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
    "text": True,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.STDOUT,
}


def first_process(name, folder):
    """Its status and output. The second is killed afterwards, if it is still there."""
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [
                sys.executable,
                "-m",
                "tests.distributed.workers",
                name,
                rank,
                folder / "store",
            ]
            processes.append(stack.enter_context(subprocess.Popen(command, **OPTIONS)))
            stack.callback(processes[-1].kill)
        output = processes[0].communicate(timeout=90)[0]
        if processes[0].returncode == 0:
            output += processes[1].communicate(timeout=60)[0]
            return processes[1].returncode, output
        return processes[0].returncode, output


def torchrun(*arguments):
    local = "--nnodes=1 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *local.split(),
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run([*command, *arguments], timeout=300, check=False, **OPTIONS)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gate", "forms", "training"])
def test_matches_one_process(name, tmp_path):
    status, output = first_process(name, tmp_path)
    assert status == 0, output


@pytest.mark.slow
def test_both_processes_get_the_same_encoders(tmp_path):
    status, output = first_process("images", tmp_path)
    assert status == 0, output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["death", "stall", "death_in_training"])
def test_a_lost_process_is_an_error_and_not_a_hang(name, tmp_path):
    status, output = first_process(name, tmp_path)
    assert status != 0
    assert re.search(r"Error: .*(by peer|timed out|Broken pipe)", output, re.IGNORECASE), output


@pytest.mark.slow
def test_train_command_saves_one_model_under_torchrun(tmp_path):
    data = make_dataset()
    data.save(tmp_path / "data.npz")
    output = torchrun(
        "-m", "pyzsl", "train", tmp_path / "data.npz", "--out", tmp_path / "model", "--epochs=3"
    )
    assert output.count("Saved the model") == 1
    assert pyzsl.evaluate(pyzsl.load(tmp_path / "model"), data, baselines=False)["zsl_top1"] > 90


@pytest.mark.slow
def test_sharded_example():
    assert "16 of 16 labels are right" in torchrun("examples/sharded_gate.py")


def test_training_together_needs_a_group():
    data = make_dataset()
    with pytest.raises(RuntimeError, match="init_process_group"):
        pyzsl.GCMCF(distributed=True).fit(data.train_features, data.train_labels, data.attributes)
