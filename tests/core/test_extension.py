"""A new kind of model is one package and one file in `cli`. A loss is a function and a setting."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pyzsl
from pyzsl import _C
from tests.synthetic import make_dataset

PACKAGE = """
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pyzsl._core import BaseModel, ModelState, Provenance, as_matrix, class_means


class Means(NamedTuple):
    means: torch.Tensor
    input_shape = property(lambda self: self.means.shape[1:])
    labels = property(lambda self: torch.arange(len(self.means)).numpy())

    def to(self, device):
        return self

    def saved(self):
        return self._asdict(), {}


@dataclass(kw_only=True, eq=False, repr=False)
class NearestMean(BaseModel[Means]):
    methods = ("nearest-mean",)
    power: float = 2
    device: str | None = None

    def fit(self, features, labels):
        x, rows = as_matrix("features", features), torch.as_tensor(labels).unique(True, True)[1]
        provenance = Provenance.of_fit("nearest-mean", {"power": self.power}, None, x, rows)
        return self._swap(ModelState(Means(class_means(x, rows)), provenance, {}))

    def predict(self, features):
        state = self.state_
        distances = torch.cdist(state.features(features), state.fitted.means, self.power)
        return distances.argmin(1).numpy()

    _restore = staticmethod(lambda tensors, config: Means(**tensors))
"""
COMMANDS = """
from typing import Annotated

import typer

import pyzsl
from pyzsl.cli import _options as common


def train(method, data: common.DataArgument, power: Annotated[float, typer.Option()] = 2):
    from pyzsl.means import NearestMean

    dataset = pyzsl.load_dataset(data)
    return NearestMean(power=power).fit(dataset.train_features, dataset.train_labels)


def evaluate(model, data: common.TestArgument):
    print(type(model).__name__, model.power, len(model.classes_))


KIND = common.Kind("a nearest mean", ("nearest-mean",), train, evaluate, lambda model: None)
"""


@pytest.fixture
def edited(tmp_path):
    """Runs the command of a copy of the package, which lies in `tmp_path`."""
    leave = shutil.ignore_patterns("__pycache__", "kernels")
    shutil.copytree(Path(pyzsl.__file__).parent, tmp_path / "pyzsl", ignore=leave)
    shutil.copy(_C.__file__, tmp_path / "pyzsl")
    make_dataset().save(tmp_path / "data.npz")
    # -S skips the editable install, which would lead back to the checkout.
    libraries = {str(Path(torch.__file__).parents[1]), str(Path(pytest.__file__).parents[1])}
    program = f"import sys; sys.path += {[*libraries]}; from pyzsl.cli import main; main()"

    def run(*arguments):
        command = [sys.executable, "-S", "-c", program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_a_new_kind_of_model(edited, tmp_path):
    (tmp_path / "pyzsl/means").mkdir()
    (tmp_path / "pyzsl/means/__init__.py").write_text(PACKAGE)
    (tmp_path / "pyzsl/cli/_means.py").write_text(COMMANDS)
    train = "train", "data.npz", "--out", "model", "--power", "1"
    assert "--power does not apply to --method gcm-cf" in edited(*train)
    assert "Saved the model" in edited(*train, "--method", "nearest-mean")
    assert edited("evaluate", "model", "data.npz") == "NearestMean 1.0 18\n"


@pytest.mark.slow
def test_a_new_loss(edited, tmp_path):
    config, objective = (tmp_path / f"pyzsl/zeroshot/_{n}.py" for n in ("config", "objective"))
    field = "    vae_weight: float"
    config.write_text(config.read_text().replace(field, f"    norm_weight: float = 0.0\n{field}"))
    loss = '@loss("generator", "norm_weight")\ndef norm(step):\n'
    loss += '    return {"norm": (1, step.z.square().mean())}\n'
    objective.write_text(objective.read_text() + loss)
    last = []
    for weight in (1e-6, 1e6):
        edited(
            "train", "data.npz", "--out", "model", "--epochs", "5", f"--set=norm_weight={weight}"
        )
        last.append(pyzsl.load(tmp_path / "model").history_["norm"][-1])
    assert last[1] < 0.9 * last[0]
