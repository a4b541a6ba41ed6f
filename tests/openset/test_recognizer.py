import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch.distributions import Normal, kl_divergence

import pyzsl
from pyzsl import OpenSetRecognizer
from pyzsl._core import Trainer, checkpoint, threshold
from pyzsl.openset import _scoring
from pyzsl.openset._ladder import Gaussian, Ladder
from pyzsl.openset._vectors import Vectors
from tests.openset import shapes
from tests.openset.shapes import KNOWN
from tests.synthetic import make_dataset
from tests.tiers import every

TASKS = {
    "vectors": shapes.split(*shapes.vectors()),
    "images": shapes.split(*shapes.images(channels=3)),
}


@pytest.fixture(scope="module", params=every(2, TASKS))
def case(request):
    train, test = TASKS[request.param]
    return OpenSetRecognizer(epochs=40).fit(*train), *test


def test_known_samples_get_their_class_and_others_minus_one(case):
    model, x, labels = case
    found, known = model.predict(x), labels < KNOWN
    assert (found[known] == labels[known]).mean() > 0.8
    assert (found[~known] == -1).mean() > 0.95
    np.testing.assert_array_equal(found == -1, model.unknown_score(x) > model.threshold_)


@pytest.mark.parametrize("rule", _scoring.RULES)
def test_every_rule_scores_the_unknown_higher(case, rule):
    model, x, labels = case
    other = copy.copy(model)
    other.rule = rule
    found = other.evaluate(x, labels, baselines=False)
    assert found["auroc"] > (60 if rule in ("softmax", "max-logit") else 95)
    assert found.pop("protocol")["rule"] == rule
    if rule != "combined":
        assert found == model.evaluate(x, labels)["baselines"][rule]


def test_a_counterfactual_looks_like_the_class_asked_for(case):
    model, x, labels = case
    means = np.stack([x[labels == label].mean(0) for label in range(KNOWN)])
    redrawn = model.counterfactuals(x[labels == 0]).mean(0)
    errors = np.square(redrawn[:, None] - means).reshape(KNOWN, KNOWN, -1).sum(2)
    assert errors.argmin(1).tolist() == list(range(KNOWN))
    assert model.counterfactuals(x[:2], [3]).shape == (2, 1, *x.shape[1:])
    with pytest.raises(ValueError, match="5, which is not a known class"):
        model.counterfactuals(x, [1, 5])


def test_a_score_does_not_depend_on_the_other_samples(case):
    model, x, _ = case
    np.testing.assert_allclose(model.unknown_score(x[7:8]), model.unknown_score(x)[7:8], atol=1e-3)
    assert model.predict(x[:0]).shape == (0,)
    assert model.predict(1e30 * (x[:2].astype(float) + 1)).tolist() == [-1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_rounding_does_not_move_the_score_of_a_training_sample(task):
    x, labels = TASKS[task][0]
    x, labels = x.astype(np.float32), np.r_[KNOWN, labels[1:]]  # a class of one is its own mean
    model = OpenSetRecognizer(epochs=1).fit(x, labels)
    nudged = np.nextafter(x[:40], np.inf)
    for model.rule in _scoring.RULES:
        found = np.concatenate([model.unknown_score(row[None]) for row in nudged])
        np.testing.assert_allclose(found, model.unknown_score(x[:40]), atol=0.01)


def test_a_loaded_model_is_the_same(case, tmp_path):
    model, x, _ = copy.copy(case[0]), *case[1:]
    model.rule, model.false_rejection = "cgdl", 0.2
    model.save(tmp_path)
    loaded = pyzsl.load(tmp_path)
    assert (repr(loaded), loaded.threshold_) == (repr(model), model.threshold_)
    np.testing.assert_array_equal(loaded.unknown_score(x), model.unknown_score(x))
    np.testing.assert_array_equal(loaded.counterfactuals(x[:2]), model.counterfactuals(x[:2]))


@pytest.mark.parametrize("name", ["open-set-vectors-v1", "open-set-images-v1"])
def test_format_1_opens_whole(name):
    folder = Path(__file__).parents[1] / "fixtures" / name
    model, then = pyzsl.load(folder), np.load(folder / "answers.npz")
    np.testing.assert_allclose(model.unknown_score(then["samples"]), then["scores"], atol=1e-3)
    assert model.predict(then["samples"]).astype(str).tolist() == then["labels"].tolist()


def test_bad_samples_are_named(case):
    model, x, _ = case
    with pytest.raises(ValueError, match=r"has shape \[.*\] but the model was trained on"):
        model.predict(x[..., 1:])
    spoiled = x.astype(float)
    spoiled[3].flat[0] = np.nan
    with pytest.raises(ValueError, match="samples must be finite in float32, got nan at row 3"):
        model.predict(spoiled)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_new_known_samples_are_rejected_at_the_rate_asked_for(rate):
    x, labels = shapes.vectors(16000)
    model = OpenSetRecognizer(epochs=1, false_rejection=rate).fit(x[:12000], labels[:12000])
    assert (model.predict(x[12000:]) == -1).mean() == pytest.approx(rate, abs=0.1 * rate**0.5)


def test_the_threshold_is_the_conformal_one():
    assert threshold(torch.arange(1.0, 100), 0.05) == 95
    assert threshold(torch.arange(1.0, 5), 0.05) == 4


@pytest.mark.slow
@pytest.mark.parametrize("names", [[7, 10**12, 0, 3], ["=a", "é", "-1", "b c"]])
def test_labels_come_back_as_they_were_given(names, tmp_path):
    (x, labels), (new, truth) = TASKS["vectors"]
    OpenSetRecognizer().fit(torch.tensor(x), [names[label] for label in labels]).save(tmp_path)
    expected = [[*names, -1, -1][label] for label in truth]
    assert np.mean(pyzsl.load(tmp_path).predict(new) == np.array(expected, object)) > 0.9


@pytest.mark.slow
def test_a_class_with_one_sample_is_learned_from_it():
    (x, labels), (new, truth) = TASKS["vectors"]
    model = OpenSetRecognizer().fit(np.vstack([x, new[truth == 5][:1]]), [*labels, 9])
    assert model.predict(new[truth == 5][:1]).tolist() == [9]


@pytest.mark.slow
def test_thousands_of_classes_go_through_the_fused_kernels():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(2200, 24)), np.arange(2000).repeat(3)

    def draw(labels):
        return centres[labels] + 0.1 * rng.normal(size=(len(labels), 24))

    model = OpenSetRecognizer(epochs=1).fit(draw(labels), labels)
    found = model.evaluate(draw(np.arange(1800, 2200)), np.arange(1800, 2200), baselines=False)
    assert min(found["accuracy"], found["auroc"]) > 99


def test_many_classes_of_grey_images_without_a_channel_axis():
    x, labels = np.random.default_rng(0).random((200, 5, 4)), np.arange(200) % 20
    model = OpenSetRecognizer(epochs=1).fit(x, labels)
    np.testing.assert_array_equal(model.unknown_score(x), model.unknown_score(x[:, None]))


@pytest.mark.parametrize("factor", [10, 1e3, -1e6])
def test_a_vector_far_out_is_unknown_however_sure_the_classifier(factor):
    train, (x, _) = TASKS["vectors"]
    assert set(OpenSetRecognizer(epochs=2).fit(*train).predict(factor * x)) == {-1}


def test_copies_of_samples_do_not_spoil_the_threshold():
    (x, labels), (new, truth) = TASKS["vectors"]
    model = OpenSetRecognizer(epochs=2, rule="nearest-neighbour").fit(
        x.repeat(4, 0), labels.repeat(4)
    )
    found = model.evaluate(new, np.where(truth < KNOWN, truth, -1))
    assert (found["false_rejection"] < 15, found["auroc"] > 95) == (True, True)


def test_few_samples_give_a_warning():
    with pytest.warns(UserWarning, match="only 4 samples were held out"):
        OpenSetRecognizer(epochs=1).fit(*shapes.vectors(24))


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        (np.ones((4, 3)), [0, 1, 2, 3], "every class has one distinct sample"),
        (np.ones((4, 3)), [0, 0, 0, 0], "at least two classes"),
        (np.ones((4, 3)), [0, 1, -1, 1], "whole numbers from 0, got -1"),
        (np.ones((4, 3)), [0, 1, 0.5, 1], "whole numbers from 0, got 0.5"),
        (np.ones((4, 3)), [0, 1], "one entry for each of the 4 samples"),
        (np.ones((4, 3)), ["a", "b", np.nan, "a"], "labels has no value at row 2"),
        (np.ones(4), [0, 1, 0, 1], "must be vectors"),
        (np.ones((4, 8, 8, 8)), [0, 1, 0, 1], r"must be \[N, channels, height, width\]"),
        (np.full((4, 3), np.inf), [0, 1, 0, 1], "must be finite"),
    ],
)
def test_bad_training_data_is_named(samples, labels, message):
    with pytest.raises(ValueError, match=message):
        OpenSetRecognizer().fit(samples, labels)


@pytest.mark.slow
def test_a_datasets_unseen_classes_are_the_unknown_ones():
    data = make_dataset(names=True)
    training = data.train_features, np.array(data.class_names)[data.train_labels]
    found = [pyzsl.evaluate(OpenSetRecognizer(seed=s).fit(*training), data) for s in range(3)]
    assert np.mean([own["auroc"] for own in found]) > 90
    assert len(found[0]["openness"]) == 6


@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_model(tmp_path, monkeypatch):
    (train, (x, _)), step = TASKS["images"], Trainer.step
    whole = OpenSetRecognizer(epochs=2).fit(*train)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda self: True)

    def interrupted(trainer):
        step(trainer)
        if trainer.done == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            OpenSetRecognizer(epochs=2).fit(*train, checkpoint=tmp_path)
    resumed = OpenSetRecognizer(epochs=2).fit(*train, checkpoint=tmp_path, resume=True)
    np.testing.assert_array_equal(resumed.unknown_score(x), whole.unknown_score(x))


def test_a_rung_is_the_product_of_two_gaussians_with_their_divergence():
    one, other = (Gaussian(*t) for t in torch.randn(2, 2, 5, 3, generator=torch.Generator()))
    merged, precisions = one.product(other), [(-g.log_var).exp() for g in (one, other)]
    torch.testing.assert_close((-merged.log_var).exp(), sum(precisions))
    mean = (one.mean * precisions[0] + other.mean * precisions[1]) / sum(precisions)
    torch.testing.assert_close(merged.mean, mean)
    normals = (Normal(g.mean, (g.log_var / 2).exp()) for g in (one, other))
    torch.testing.assert_close(one.divergence(other), kl_divergence(*normals).sum(1).mean())


@torch.no_grad()
def test_the_top_latent_is_drawn_to_its_own_classs_embedding():
    torch.manual_seed(0)
    x, labels = torch.rand(2, 1, 8, 8), torch.tensor([1, 1])
    network = Ladder.fit(x, labels).eval()  # which leaves out the rungs' divergence
    network.top.weight.zero_()
    network.top.bias.zero_()
    expected = network.embeddings[1].square().sum() / 2
    torch.testing.assert_close(network.losses(x, labels)["kl"][1], expected)


@torch.no_grad()
def test_a_classifier_that_knows_nothing_has_the_loss_of_the_classes_shares():
    x, labels = torch.randn(40, 3), (torch.arange(40) < 4).long()
    network = Vectors.fit(x, labels)
    for parameter in network.classifier.parameters():
        parameter.zero_()
    found = network.losses(network.prepare(x), labels)["classification"][1]
    assert found.item() == pytest.approx(entropy([36, 4]))
