"""The search and its terms, on houses whose captions mostly say what tells nothing."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import pyzsl
from pyzsl._core import Context
from pyzsl.explain._claims import Claims, contrastive_sentence
from pyzsl.explain._evaluate import Judge, human_scores
from pyzsl.explain._networks import Listener
from pyzsl.explain._phrases import Phrases
from pyzsl.explain._search import Lexicon, Listening, Overlap
from pyzsl.explain._text import END, Corpus, Vocabulary, as_captions
from pyzsl.metrics.cider import Cider, Sentences
from tests.explain.birds import SMALL, share_with

DOORS, WALLS = np.array(["red", "orange", "blue", "green"]), np.array(["white", "grey"])
CPU = Context(0, torch.device("cpu"))


def houses(count, seed):
    """The class sets the door, which one caption in four names. The sample sets the walls."""
    rng = np.random.default_rng(seed)
    labels, walls = np.arange(count) % 4, np.arange(count) // 4 % 2
    x = np.column_stack([np.eye(4)[labels], np.eye(2)[walls]]) + 0.1 * rng.normal(size=(count, 6))
    articles = np.where(DOORS == "orange", "an", "a")
    captions = [
        [f"a house with {WALLS[wall]} walls"] * 3
        + [f"a house with {WALLS[wall]} walls and {articles[own]} {DOORS[own]} door"]
        for own, wall in zip(labels, walls, strict=True)
    ]
    return x, labels, captions, walls


TRAIN, (X, LABELS, CAPTIONS, TRUE_WALLS) = houses(80, 0), houses(24, 1)


@pytest.fixture(scope="module")
def model():
    return pyzsl.Explainer(settings=SMALL | {"least_steps": 160}).fit(*TRAIN[:3])


def said_with(model, **settings):
    model = copy.deepcopy(model)
    guide = model.state_.fitted.guide
    guide.settings = replace(guide.settings, **settings)
    return model.explain(X)


def test_search_names_the_class_where_the_likeliest_words_do_not(model):
    assert share_with(model.explain(X, decoding="greedy"), DOORS[LABELS]) == 0
    assert model.explain(X) == [own[-1] for own in CAPTIONS]


def test_the_listener_alone_does_that(model):
    alone = {"phrase_weight": 0, "grounding_weight": 0, "word_bonus": 0}
    assert share_with(said_with(model, **alone), DOORS[LABELS]) == 1
    assert share_with(said_with(model, **alone, listener_weight=0), DOORS[LABELS]) == 0


def test_grounding_overrules_a_generator_that_is_blind_to_the_sample(model):
    blind, others = copy.deepcopy(model), {"phrase_weight": 0, "listener_weight": 0}
    blind.state_.fitted.generator.of_sample.zero_()
    assert share_with(said_with(blind, **others, grounding_weight=0), WALLS[TRUE_WALLS]) < 0.8
    assert share_with(said_with(blind, **others), WALLS[TRUE_WALLS]) == 1


def test_a_sentence_does_not_depend_on_the_other_samples(model):
    assert [model.explain(row[None])[0] for row in X[:4]] == model.explain(X)[:4]
    assert model.explain(X[:0]) == model.contrast(X[:0]) == []


def test_contrast_names_what_the_sample_has_and_the_rival_lacks(model, tmp_path):
    model.save(tmp_path)
    for own in model, pyzsl.load(tmp_path):
        assert own.contrast(X[:2], rivals=[2, 0]) == [
            "class 0, not class 2, because it has a red door",
            "class 1, not class 0, because it has an orange door",
        ]
        assert own.explain(X) == model.explain(X)
    assert model.contrast(X[:1], labels=[2])[0] is None  # its door is not blue
    assert model.contrast(X[:1], rivals=[0])[0] is None
    assert model.contrast(X[:1])[0].endswith("because it has a red door")


def test_contrast_is_one_english_sentence():
    said = contrastive_sentence("Inn", "barn", ["has a red door", "is old", "has white walls"])
    assert said == "an Inn, not a barn, because it is old and has a red door and white walls"


def test_captions_show_how_a_claim_is_worded_and_what_is_not_said_together():
    captions = [["an old house with a red roof and white walls"], ["a house with a red rooftop"]]
    captions = as_captions(captions * 50, 100)
    vocabulary = Vocabulary.of([own for (own,) in captions], 1, 100)
    claims = Claims.of(captions, vocabulary)[0]
    assert claims.predicates == ["is old", "has a red roof", "has white walls", "has a red rooftop"]
    assert ("roof", "rooftop") in claims.exclusive
    assert ("roof", "wall") not in claims.exclusive

    def misfits(said):
        tokens = vocabulary.encode([said.split()], 20)[:, : len(said.split())]
        found = Lexicon.of(vocabulary, claims).misfits(tokens, torch.arange(len(vocabulary))[None])
        return {word for word, own in zip(vocabulary.words, found[0, 2:], strict=True) if own}

    assert misfits("an old and") == {"old", "roof", "walls", "rooftop"}
    assert misfits("an old house with a red") == {"house", "red"}
    assert misfits("a house with a red roof and") == {"house", "roof", "rooftop"}


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (["a cow on the green grass", "a dog runs in the park"], []),
        (["the door is red", "the door is blue"], ["is red", "is blue"]),
        (["the house is old and the doors are red"], ["is old", "has red doors"]),
        (["this leaf shows red spots"], ["has red spots"]),
        (["it has a big front wheel"], []),
        (["a red boat sailing with the wind"], ["is red"]),
    ],
)
def test_a_reason_is_only_what_can_be_said_of_the_subject(captions, expected):
    captions = as_captions(captions, len(captions))
    claims = Claims.of(captions, Vocabulary.of([own for (own,) in captions], 1, 100))[0]
    assert [*filter(None, claims.predicates)] == expected


@pytest.mark.slow
def test_a_thing_is_named_twice_if_people_do_that():
    states = itertools.product(["clear", "opaque"], repeat=2)
    said = ["the left lung is {} and the right lung is {}".format(*own) for own in states]
    model = pyzsl.Explainer(settings=SMALL | {"least_steps": 240, "longest": 20})
    assert model.fit(*TRAIN[:2], [said[own] for own in TRAIN[1]]).explain(X[:4]) == said


@pytest.mark.slow
def test_a_briefly_trained_explainer_starts_and_ends_as_people_do():
    said = ["it has plain fur and hooves", "it has stripes and hooves", "it has stripes", "plain"]
    model = pyzsl.Explainer(settings={"hidden_size": 16, "least_steps": 40})
    assert model.fit(*TRAIN[:2], [said[own] for own in TRAIN[1]]).explain(X[1:2]) == said[1:2]


def walked(term, sentence):
    """The term's value for a whole sentence, which is fed to it word by word."""
    said, first = torch.tensor([sentence]), torch.tensor([0])
    for place, word in enumerate(sentence):
        term(said[:, :place], torch.tensor([[END, word]]))
        term.keep(first, first + 1)
    return term(said, torch.tensor([[END, 2]]))[0, 0].item()


@pytest.mark.parametrize(
    "sentence", [[2, 3, 4, 5, 6], [2, 3, 4, 7, 8], [4, 5, 4, 5, 6], [2, 3], [7, 8, 2, 3, 4, 5, 6]]
)
def test_expected_cider_is_cider_if_the_captions_are_known(sentence):
    captions = [[2, 3, 4, 5, 6]] * 2 + [[7, 8, 4, 5, 9]] * 2 + [[9, 8, 7, 3, 2]] * 2
    corpus = Corpus(torch.tensor([[*own, END] for own in captions]), torch.arange(6) // 2)
    phrases, means = Phrases.of(corpus, 10)
    expected = Cider(Sentences.of(captions), np.full(3, 2)).scores(
        Sentences.of([sentence]), np.array([0])
    )
    found = walked(Overlap(phrases, torch.from_numpy(means.toarray()[:1]), 1), sentence)
    assert 0 < found == pytest.approx(expected[0], rel=1e-4)


@torch.no_grad()
def test_listening_word_by_word_is_the_listeners_own_answer():
    torch.manual_seed(0)
    listener = Listener(9, 5, 4, 6, 0)
    listener.output.weight.mul_(10)
    term = Listening(listener, listener.weights(torch.empty(5, 0)), torch.tensor([3]), 1)
    expected = listener(torch.tensor([[4, 2, 7, END]])).log_softmax(1)[0, 3].item()
    assert walked(term, [4, 2, 7]) == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def test_listener_knows_a_class_without_captions_by_its_attributes():
    torch.manual_seed(0)
    listener, attributes, slopes = Listener(9, 20, 4, 6, 3), torch.randn(21, 3), torch.randn(3, 6)
    listener.output.weight.copy_(attributes[1:] @ slopes + 1)
    listener.fit_attributes(torch.arange(1, 21), attributes[1:], 0)
    found = listener.weights(attributes)[:, :-1]
    torch.testing.assert_close(found, attributes @ slopes + 1, atol=0.02, rtol=0)


@pytest.mark.usefixtures("quick_judge")
def test_scores_of_sentences():
    judge = Judge(as_captions(CAPTIONS, 24), torch.tensor(LABELS), CPU)
    # One sentence in four is right about the door, and each about the walls.
    said = [f"a house with {wall} walls and a red door" for wall in WALLS[TRUE_WALLS]]
    found = judge.scores(said, with_meteor=False)
    assert (found["truth"], found["claims"], found["words"]) == (62.5, 2, 9)
    assert found["linear_accuracy"] == 25
    assert found["commonest_opening"] == 50
    assert judge.scores([own[-1] for own in CAPTIONS], with_meteor=False)["linear_accuracy"] == 100


@pytest.mark.usefixtures("quick_judge")
def test_a_human_caption_is_not_judged_by_itself():
    captions = as_captions(
        [[f"it has a red door{row}", f"it has a red roof{row}"] for row in range(8)], 8
    )
    found = human_scores(captions, torch.arange(8) // 2, CPU, with_meteor=False)
    assert (found["truth"], found["cider"], found["distinct"]) == (0, 0, 100)
    assert found["linear_accuracy"] == 25
    assert (
        human_scores([own[:1] for own in captions], torch.arange(8), CPU, with_meteor=False) is None
    )


@pytest.mark.slow
def test_captions_of_another_language_get_the_search_without_claims():
    captions = [
        ["ein haus ist ein haus"] * 3 + [f"ein haus mit {DOORS[own]} tür"] for own in TRAIN[1]
    ]
    model = pyzsl.Explainer(settings=SMALL | {"least_steps": 160}).fit(*TRAIN[:2], captions)
    assert model.explain(X[:4]) == [own[-1] for own in captions[:4]]
    assert model.contrast(X[:1]) == [None]
    assert model.evaluate(X, LABELS, captions[:24], baselines=False)["truth"] is None


@pytest.mark.slow
@pytest.mark.parametrize("caption", ["door", "door {}", "a a a a a a a a a a a a a a"])
def test_any_captions_give_a_sentence(caption):
    captions = [[caption.format(row)] for row in range(80)]
    model = pyzsl.Explainer(settings=SMALL | {"least_steps": 3}).fit(*TRAIN[:2], captions)
    assert all(model.explain(X))


@pytest.mark.slow
def test_a_class_without_samples_is_explained_and_contrasted():
    x, labels, captions, walls = houses(160, 0)
    both = 2 * labels + walls
    attributes = np.column_stack([np.eye(4)[np.arange(8) // 2], np.eye(2)[np.arange(8) % 2]])
    seen, unseen = both != 7, X[2 * LABELS + TRUE_WALLS == 7][:1]
    model = pyzsl.Explainer(settings=SMALL | {"attribute_noise": 0.3, "least_steps": 240})
    given = x[seen], both[seen], [own for own, kept in zip(captions, seen, strict=True) if kept]
    model.fit(*given, attributes=attributes[:7]).add_classes(attributes[7:])
    assert model.explain(unseen, [7])[0].startswith("a house with grey walls")
    assert model.contrast(unseen, [7], [6]) == ["class 7, not class 6, because it has grey walls"]


def test_on_real_captions_the_search_tells_more_and_is_truer_than_the_generator(real_data):
    data = pyzsl.load_dataset(real_data / "CUB")
    captions = pyzsl.load_captions(real_data / "CUB" / "captions", data)
    rows = np.flatnonzero(data.labels % 16 == 0)
    train, held = (
        (data.features[own], data.labels[own], [captions[row] for row in own])
        for own in (rows[::2], rows[1::2])
    )
    model = pyzsl.Explainer(settings={"hidden_size": 96, "classifier_size": 96}).fit(*train)
    found, plain = model.evaluate(*held), model.evaluate(*held, decoding="greedy", baselines=False)
    assert found["class_accuracy"] > plain["class_accuracy"] + 5
    assert found["linear_accuracy"] > plain["linear_accuracy"] + 5
    assert found["truth"] > plain["truth"] + 5
    assert found["words"] < found["baselines"]["human"]["words"]
