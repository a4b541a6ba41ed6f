"""Training that is cut short."""

import pytest
import torch
from safetensors.torch import load_file

from pyzsl import GCMCF, TFVAEGAN
from pyzsl._core import Trainer, checkpoint
from pyzsl.zeroshot import _objective
from tests.tiers import every

MODELS = {
    "gcm-cf": lambda: GCMCF(epochs=2),
    "tf-vaegan": lambda: TFVAEGAN(epochs=1, settings={"synthetic": 20, "adaptive_penalty": True}),
    "f-clswgan": lambda: TFVAEGAN(
        method="f-clswgan", preset="cub", epochs=6, settings={"hidden_size": 8}
    ),
}


@pytest.fixture(autouse=True)
def _after_every_step(monkeypatch):
    monkeypatch.setattr(checkpoint, "_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_WORK_PER_WRITE", 0)


@pytest.fixture
def steps(monkeypatch):
    """Counts steps, and interrupts those whose numbers are in `stops` when they are half done."""
    step, counter = Trainer.step, type("Counter", (), {"taken": 0, "stops": ()})

    def counted(trainer):
        step(trainer)
        counter.taken += 1
        if counter.taken in counter.stops:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", counted)
    return counter


def fit(model, data, **options):
    training = data.train_features, data.train_labels, data.attributes
    return model.fit(*training, unlabeled=data.test_features, **options)


@pytest.mark.filterwarnings("ignore:.*holds no checkpoint")
@pytest.mark.parametrize("name", every(3, ["f-clswgan", "gcm-cf", "tf-vaegan"]))
def test_a_run_that_is_interrupted_again_and_again_gives_the_same_model(
    data, tmp_path, steps, name
):
    fit(MODELS[name](), data).save(tmp_path / "whole")
    total, steps.taken = steps.taken, 0
    steps.stops = (2, total // 3, total // 2, total + 1)
    for _ in steps.stops:
        with pytest.raises(KeyboardInterrupt):
            fit(MODELS[name](), data, checkpoint=tmp_path, resume=True)
    fit(MODELS[name](), data, checkpoint=tmp_path, resume=True).save(tmp_path / "broken")
    assert steps.taken == total + len(steps.stops)
    whole, broken = (load_file(tmp_path / run / "model.safetensors") for run in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert (tmp_path / "broken/config.json").read_text() == (
        tmp_path / "whole/config.json"
    ).read_text()


@pytest.mark.slow
def test_another_runs_checkpoint_is_refused_or_set_aside(data, tmp_path):
    fit(GCMCF(epochs=1), data, checkpoint=tmp_path)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(ValueError, match="cannot resume: its seed is 0, and now it is 1"):
        fit(GCMCF(epochs=1, seed=1), data, checkpoint=tmp_path, resume=True)
    with pytest.warns(UserWarning, match="starting afresh"):
        fit(GCMCF(epochs=1, seed=1), data, checkpoint=tmp_path)
    assert (tmp_path / "checkpoint-earlier.safetensors").read_bytes() == before

    (tmp_path / "checkpoint.safetensors").write_bytes(before[:-9])
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors: truncated"):
        fit(GCMCF(epochs=1), data, checkpoint=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda loss: loss * torch.nan, "the classification loss is nan at step 4 of 30"),
        (lambda loss: (loss - loss.detach()).sqrt(), "the generator's weights are not finite"),
    ],
)
def test_divergence_is_named_and_keeps_the_last_good_checkpoint(
    data, tmp_path, monkeypatch, steps, spoil, cause
):
    def spoiled(*arguments):
        loss = torch.nn.functional.cross_entropy(*arguments)
        return spoil(loss) if steps.taken == 3 else loss

    monkeypatch.setattr(_objective, "cross_entropy", spoiled)
    with pytest.raises(FloatingPointError, match=cause):
        fit(MODELS["f-clswgan"](), data, checkpoint=tmp_path)
    kept = load_file(tmp_path / "checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in kept.values())
    assert kept["final so far.optimizer.0.step"] == 3
