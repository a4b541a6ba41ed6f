import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import pyzsl
from pyzsl import Explainer
from pyzsl._core import Trainer, checkpoint
from tests.explain.birds import ATTRIBUTES, COLOURS, KINDS, NAMES, POSES, SMALL, birds, share_with

TRAIN, TEST = birds(240), birds(120, seed=1)
QUICK = SMALL | {"least_steps": 4}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "explainer-v1"


def colours(labels):
    return [KINDS[row][0] for row in labels]


def quick_fit(labels=TRAIN.labels, captions=TRAIN.captions, **options):
    return Explainer(settings=QUICK).fit(TRAIN.x, labels, captions, **options)


@pytest.fixture(scope="module")
def model():
    return Explainer(settings=SMALL).fit(*TRAIN[:3])


@pytest.mark.parametrize("decoding", ["search", "greedy", "beam", "sample"])
def test_sentences_are_true_of_the_class_and_of_the_sample(model, decoding):
    sentences = model.explain(TEST.x, decoding=decoding)
    assert share_with(sentences, colours(TEST.labels)) > 0.9
    assert share_with(sentences, np.array(POSES)[TEST.poses]) > 0.85
    assert "a grün bird flying with a long bill" in sentences


def test_classifier_is_trained_and_its_accuracy_reported(model):
    assert np.mean(model.predict(TEST.x) == TEST.labels) > 0.95
    assert model.classifier_accuracy_ > 95
    assert list(model.history_) == ["relevance"]


@pytest.mark.slow
def test_classifiers_accuracy_is_not_that_on_its_own_samples():
    shuffled = np.random.default_rng(0).permutation(TRAIN.labels)
    assert quick_fit(shuffled).classifier_accuracy_ < 35


def test_sampling_depends_on_its_seed_alone(model):
    def drawn(seed):
        return model.explain(TEST.x, decoding="sample", temperature=3, seed=seed)

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    ("variant", "sample", "label", "reward"),
    [
        ("definition", False, True, False),
        ("description", True, False, False),
        ("explanation-label", True, True, False),
        pytest.param("explanation-dis", True, False, True, marks=pytest.mark.slow),
        pytest.param("explanation", True, True, True, marks=pytest.mark.slow),
    ],
)
def test_each_variant_reads_what_the_paper_says(variant, sample, label, reward):
    model = Explainer(variant=variant, settings=SMALL | {"least_steps": 15}).fit(*TRAIN[:3])

    def said(x, labels):
        return model.explain(x, labels, decoding="sample")

    usual = said(TEST.x, TEST.labels)
    assert (said(TEST.x[::-1], TEST.labels) != usual) == sample
    assert (said(TEST.x, TEST.labels[::-1]) != usual) == label
    assert ("discriminative" in model.history_) == reward
    with pytest.raises(ValueError, match='variant="grounded"'):
        model.explain(TEST.x, decoding="search")


@pytest.mark.slow
def test_reward_makes_sentences_name_what_tells_the_classes_apart():
    captions = [["a bird sits here"] * 3 + [f"a {own} bird"] for own in colours(TRAIN.labels)]
    shares = {}
    for variant in ("explanation-label", "explanation"):
        model = Explainer(variant=variant, settings=SMALL | {"reward_rate": 5e-3})
        sentences = model.fit(TRAIN.x, colours(TRAIN.labels), captions).explain(TEST.x)
        shares[variant] = share_with(sentences, colours(TEST.labels))
    assert shares["explanation-label"] < 0.2
    assert shares["explanation"] > 0.9


@pytest.mark.slow
def test_attributes_let_it_explain_classes_without_samples(tmp_path):
    # This variant reads no sample, so only the attributes can tell it the words.
    train, unseen = birds(240, without=[0, 4]), np.isin(TEST.labels, [0, 4])
    model = Explainer(variant="definition", settings=SMALL)
    model.fit(*train[:3], attributes=ATTRIBUTES, class_names=NAMES)
    sentences = model.explain(TEST.x[unseen])
    for expected in np.array(KINDS)[TEST.labels[unseen]].T:
        assert share_with(sentences, expected) == 1
    model.add_classes([[1, 0, 0, 0, 0, 1, 1]], ["new"]).save(tmp_path)
    loaded = pyzsl.load(tmp_path)
    assert loaded.classifier_.classes_.tolist() == loaded.classes_.tolist() == list(range(13))
    assert loaded.explain(TEST.x[unseen]) == sentences
    assert "red" in loaded.explain(TEST.x[TEST.labels == 9], ["new"] * 10)[0]


@pytest.mark.slow
def test_evaluation_tells_good_sentences_from_bad(model):
    good, bad = model.evaluate(*TEST[:3]), quick_fit().evaluate(*TEST[:3], decoding="greedy")
    assert good["cider"] > 700 > 300 > bad["cider"]
    assert good["class_rank"] < 1.2 < 2 < bad["class_rank"]
    assert good["class_accuracy"] > 90 > 50 > bad["class_accuracy"]
    assert good["distinct"] == pytest.approx(100 * len(set(model.explain(TEST.x))) / 120)
    assert good["truth"] > 95
    assert good["meteor"] is None
    assert good["baselines"]["human"]["cider"] == pytest.approx(1000)


def test_saved_model_says_the_same(model, tmp_path):
    model.save(tmp_path)
    loaded = pyzsl.load(tmp_path)
    assert loaded.explain(TEST.x, decoding="sample") == model.explain(TEST.x, decoding="sample")
    assert loaded.get_params() == model.get_params()
    assert loaded.classifier_accuracy_ == model.classifier_accuracy_


def test_format_1_still_opens():
    then, model = np.load(FIXTURE / "answers.npz"), pyzsl.load(FIXTURE)
    assert model.explain(then["x"]) == then["sentences"].tolist()
    assert model.predict(then["x"]).tolist() == then["labels"].tolist()
    with pytest.raises(ValueError, match="a contrast in words needs"):
        model.contrast(then["x"])


@pytest.mark.slow
@pytest.mark.parametrize("labels", [np.array(NAMES)[TRAIN.labels], 7 * TRAIN.labels + 3])
def test_it_answers_in_the_labels_that_it_was_given(labels):
    model = quick_fit(labels)
    assert np.mean(model.predict(TRAIN.x) == labels) > 0.95
    assert model.explain(TRAIN.x, model.predict(TRAIN.x)) == model.explain(TRAIN.x)
    assert model.explain(TRAIN.x[:0]) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scikit-learn", "binary", "sparse", "torch", "zero-shot"])
def test_given_classifier_labels_the_samples_and_is_saved(kind, tmp_path):
    labels = TRAIN.labels % 2 if kind == "binary" else TRAIN.labels
    wrong = (labels + 1) % (labels.max() + 1)
    if kind == "torch":
        given = torch.nn.Linear(12, 12)
        expected = given(torch.tensor(TEST.x).float()).argmax(1).numpy()
    else:
        given = pyzsl.GCMCF(epochs=1) if kind == "zero-shot" else LogisticRegression()
        given.fit(TRAIN.x, wrong, *[ATTRIBUTES] * (kind == "zero-shot"))
        expected = (given.sparsify() if kind == "sparse" else given).predict(TEST.x)
    model = quick_fit(labels, classifier=given)
    model.save(tmp_path)
    assert pyzsl.load(tmp_path).predict(TEST.x).tolist() == expected.tolist()
    assert model.classifier_accuracy_ < 40


@pytest.mark.slow
def test_interrupted_fit_resumes_to_the_same_model(tmp_path, monkeypatch):
    def fit(captions=TRAIN.captions, **options):
        model = Explainer(settings=QUICK | {"class_weight": 70, "cider_weight": 1})
        return model.fit(TRAIN.x, TRAIN.labels, captions, **options)

    whole, step, calls = fit(), Trainer.step, []
    assert list(whole.history_) == ["relevance", "discriminative", "cider"]

    def failing(self):
        calls.append(None)
        if len(calls) in (20, 50, 80, 95):
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda _: True)
    monkeypatch.setattr(Trainer, "step", failing)
    for resume in (False, True, True, True):
        with pytest.raises(KeyboardInterrupt):
            fit(checkpoint=tmp_path, resume=resume)
    resumed = fit(checkpoint=tmp_path, resume=True)
    torch.testing.assert_close(resumed.state_.saved()[0], whole.state_.saved()[0], atol=0, rtol=0)
    assert len(calls) == 3 * 15 + 8 + 15 + 30 + 4
    with pytest.raises(ValueError, match="hash of the training data"):
        fit(captions=TRAIN.captions[::-1], checkpoint=tmp_path, resume=True)


def test_published_preset_has_the_published_size_and_weights():
    config = Explainer(preset="cub").configs()[0]
    assert (
        config.networks.hidden_size,
        config.losses.class_weight,
        config.losses.cider_weight,
    ) == (1000, 110, 0)
    assert Explainer(preset="cub", variant="explanation-dis").configs()[0].losses.class_weight == 80


@pytest.mark.slow
def test_published_preset_trains_without_cider():
    few = birds(12)
    model = Explainer(
        preset="cub",
        epochs=1,
        settings={"mixed_precision": False, "batch_size": 24, "draws": 2, "longest": 3},
    ).fit(*few[:3])
    assert list(model.history_) == ["relevance", "discriminative"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"captions": TRAIN.captions[1:]}, ValueError, "each of the 240 samples, got 239"),
        ({"captions": "a bird"}, TypeError, "a list of sentences for each sample"),
        ({"captions": [[None]] * 240}, TypeError, "got None for sample 0"),
        ({"captions": [["..."]] * 240}, ValueError, "holds no word"),
        ({"captions": [[], *[["a"]] * 11] * 20}, ValueError, "no sentence for the class 0"),
        ({"labels": [1] * 240}, ValueError, "at least two classes"),
        ({"classifier": KNeighborsClassifier()}, TypeError, "given to `explain` as labels"),
        ({"classifier": torch.nn.Linear(12, 5)}, ValueError, "each of 12 classes"),
    ],
)
def test_mistakes_in_fit_are_named(options, error, message):
    with pytest.raises(error, match=message):
        quick_fit(**options)


def test_mistakes_in_explain_are_named(model):
    for call, message in [
        (lambda: model.explain(TEST.x[:1], [99]), "99, which is not the name of a class"),
        (lambda: model.explain(TEST.x[:, :3]), "3 columns but the model was trained on 12"),
        (lambda: model.explain(TEST.x * np.nan), "must be finite"),
        (lambda: model.explain(TEST.x, decoding="best"), "decoding must be one of"),
        (lambda: copy.deepcopy(model).add_classes(ATTRIBUTES), "that reads attributes"),
        (lambda: Explainer().explain(TEST.x), "not trained yet"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_reward_does_not_make_sentences_run_on():
    filler = np.random.default_rng(0).choice(COLOURS, (240, 4, 3))
    captions = [
        [" ".join([colour] * count + [*words[: 3 - count]]) for count, words in enumerate(own)]
        for colour, own in zip(colours(TRAIN.labels), filler, strict=True)
    ]
    lengths = []
    for penalty in (0, 0.5):
        changes = {
            "length_penalty": penalty,
            "class_weight": 1000,
            "reward_rate": 0.02,
        }
        model = Explainer(settings=SMALL | changes).fit(TRAIN.x, colours(TRAIN.labels), captions)
        lengths.append(np.mean([len(s.split()) for s in model.explain(TEST.x, decoding="sample")]))
    assert lengths[0] > 4 > lengths[1]
