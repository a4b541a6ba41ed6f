"""Trains, predicts and times on the device that is named, and compares with the CPU."""

import sys
from tempfile import TemporaryDirectory

import numpy as np
import torch

import pyzsl
from pyzsl._bench import Case, Shape
from pyzsl._bench.check import Checker
from pyzsl._bench.contenders import Field
from pyzsl._bench.run import admit
from pyzsl._runtime.device import resolve
from tests import signs
from tests.explain import birds
from tests.openset import shapes
from tests.synthetic import make_dataset


def check_models(device):
    data = make_dataset()
    x, training = data.test_features, (data.train_features, data.train_labels, data.attributes)
    there = pyzsl.GCMCF(k=3, epochs=2, device=device).fit(*training)
    here = pyzsl.GCMCF(k=3, epochs=2, device="cpu").fit(*training)
    assert np.mean(there.predict(x) == here.predict(x)) > 0.97
    assert pyzsl.evaluate(there, data, baselines=False)["zsl_top1"] > 90

    with TemporaryDirectory() as folder:
        there.save(folder)
        here, there = pyzsl.load(folder, device="cpu"), pyzsl.load(folder, device=device)
    assert there.state_.fitted.model.device == resolve(device)
    for model in (here, there):
        model.add_classes(data.attributes[:2] + 1).calibrate(x, data.test_labels)
    for answer in [
        lambda model: model.predict_proba(x),
        lambda model: model.predict_top(x, 2, return_probability=True)[1],
        lambda model: model.predict_top(x, 5, return_probability=True)[1],
        lambda model: model.counterfactuals(x, [1, 25]),
        lambda model: model.gate(x).seen_logits,
        lambda model: model.gate(x, shortlist=30).seen_logits,
        lambda model: model.gate(x, precision="int8").unseen_logits,
    ]:
        np.testing.assert_allclose(answer(there), answer(here), rtol=1e-2, atol=1e-2)


def check_methods(device):
    data = make_dataset()
    x, training = data.test_features[:40], (data.train_features, data.train_labels, data.attributes)
    small = {"hidden_size": 16, "synthetic": 20, "classifier_epochs": 1, "gate_epochs": 1}
    for kind, options in [(pyzsl.GCMCF, {}), (pyzsl.TFVAEGAN, {"method": "f-clswgan-decoder"})]:
        here, there = (
            kind(preset="cub", epochs=1, settings=small, device=place, **options)
            .fit(*training, unlabeled=x)
            .add_classes(data.attributes[:1] + 1)
            for place in ("cpu", device)
        )
        for gate in ("distance", "joint", "classifier", "discriminant"):
            answers = (model.set_gate(gate).predict_proba(x[:3]) for model in (there, here))
            np.testing.assert_allclose(*answers, atol=1e-2)


def check_images(device):
    data = signs.signs()
    x = data.test_features[:8]
    for samples in (signs.images(data.train_features), data.train_features):
        with TemporaryDirectory() as folder:
            there = pyzsl.GCMCF(settings=signs.QUICK, device=device)
            there.fit(samples, data.train_labels, signs.PARTS).save(folder)
            models = there, pyzsl.load(folder, device="cpu")
        for answer in [
            lambda model: model.add_classes([["木"]]).predict_proba(x),
            lambda model: model.counterfactuals(x, [1]),
            lambda model: [own.gap for own in model.contrast(x, [0] * 8, [1] * 8)],
            lambda model: pyzsl.evaluate(model, data)["baselines"]["embeddings"]["gate_auroc"],
        ]:
            np.testing.assert_allclose(*map(answer, models), rtol=0.05, atol=0.05)


def check_open_set(device):
    for x, labels in (shapes.vectors(200), shapes.images(200)):
        with TemporaryDirectory() as folder:
            there = pyzsl.OpenSetRecognizer(epochs=1, device=device).fit(x, labels)
            there.save(folder)
            here, again = pyzsl.load(folder, device="cpu"), pyzsl.load(folder, device=device)
        for model in (there, again):
            np.testing.assert_allclose(model.unknown_score(x), here.unknown_score(x), atol=0.1)
            np.testing.assert_allclose(
                model.counterfactuals(x[:2]), here.counterfactuals(x[:2]), atol=1
            )


def check_explanations(device):
    x, labels, captions, _ = birds.birds(60)
    with TemporaryDirectory() as folder:
        settings = birds.SMALL | {"least_steps": 1, "batch_size": 64}
        there = pyzsl.Explainer(epochs=1, settings=settings, device=device)
        given = pyzsl.GCMCF(epochs=1, settings={"calibrated": False}, device=device)
        there.fit(x, labels, captions, classifier=given.fit(x, labels, birds.ATTRIBUTES))
        there.save(folder)
        here, there = pyzsl.load(folder, device="cpu"), pyzsl.load(folder, device=device)
    for decoding in ("search", "greedy", "beam", "sample"):
        said = (np.array(model.explain(x, decoding=decoding)) for model in (here, there))
        assert np.equal(*said).mean() > 0.8
    assert np.equal(here.contrast(x), there.contrast(x)).mean() > 0.8
    gaps = ([own.gap for own in model.classifier_.contrast(x[:3])] for model in (here, there))
    np.testing.assert_allclose(*gaps, rtol=1e-2)


def check_benchmarks(device):
    for op in ("distance", "loss", "gate", "topk"):
        check = Checker(Field(Case(op, Shape(3, 40, 16, 8), device=resolve(device))))
        for name in ["pyzsl", "masked-topk"] if op == "topk" else ["pyzsl", "eager", "chunked"]:
            assert admit(check, name).call()[0].device == resolve(device)


def check(device):
    check_models(device)
    check_methods(device)
    check_images(device)
    check_open_set(device)
    check_explanations(device)
    check_benchmarks(device)


if __name__ == "__main__":
    from tests.device.elsewhere import Elsewhere, with_plain_lstms

    with_plain_lstms()
    torch.set_num_threads(1)
    with Elsewhere(), torch.autograd.set_multithreading_enabled(False):
        check("elsewhere")
    print("agreed", file=sys.stderr)
