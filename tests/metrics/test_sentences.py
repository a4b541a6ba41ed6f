import shutil
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider as Reference
from pycocoevalcap.cider.cider_scorer import CiderScorer
from scipy.stats import rankdata

import pyzsl
from pyzsl._io.words import words
from pyzsl.metrics.cider import Cider, Sentences
from pyzsl.metrics.meteor import meteor

SENTENCE = st.lists(st.integers(0, 4), min_size=1, max_size=14)
SAMPLE = st.tuples(
    st.lists(st.integers(0, 6), max_size=14), st.lists(SENTENCE, min_size=1, max_size=4)
)


def text(sentence):
    return " ".join(map(str, sentence))


def ours(references):
    return Cider(
        Sentences.of([s for own in references for s in own]), np.array([*map(len, references)])
    )


def check(sentences, references):
    given = {row: [text(own)] for row, own in enumerate(sentences)}
    truth = {row: [*map(text, own)] for row, own in enumerate(references)}
    order = np.arange(len(sentences))[::-1]
    found = ours(references).scores(Sentences.of(sentences[::-1]), order)
    np.testing.assert_allclose(found, Reference().compute_score(truth, given)[1][order], atol=1e-9)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(SAMPLE, min_size=1, max_size=6))
def test_cider_is_that_of_pycocoevalcap(samples):
    check(*zip(*samples, strict=True))


def test_cider_is_that_of_pycocoevalcap_on_real_captions(real_data):
    captions = pyzsl.load_captions(
        real_data / "CUB/captions", pyzsl.load_dataset(real_data / "CUB")
    )
    numbers = {}
    coded = [
        [[numbers.setdefault(word, len(numbers)) for word in words(s)] for s in own]
        for own in captions[::30]
    ]
    check([own[0] for own in coded], [own[1:] for own in coded])


def test_cider_is_degenerate_only_if_all_samples_have_the_same_grams():
    assert ours([[[1, 2]], [[1, 2]]]).is_degenerate
    assert not ours([[[1, 2]], [[1, 3]]]).is_degenerate


def test_class_similarity_and_rank_follow_from_one_score_for_each_class():
    rng = np.random.default_rng(0)

    def drawn():
        return rng.integers(9, size=rng.integers(1, 9)).tolist()

    labels, sentences = np.arange(12) % 4, [drawn() for _ in range(11)] + [[50]]
    references = [[drawn() for _ in range(rng.integers(1, 4))] for _ in labels]
    by_sample = CiderScorer()
    for sentence, own in zip(sentences, references, strict=True):
        by_sample += text(sentence), [*map(text, own)]
    by_sample.compute_doc_freq()
    table = np.empty((12, 4))
    for label in range(4):
        by_class = CiderScorer()
        for sentence in sentences:
            by_class += text(sentence), [text(s) for own in references[label::4] for s in own]
        by_class.document_frequency = by_sample.document_frequency
        table[:, label] = by_class.compute_cider()
    similarity, rank = ours(references).by_class(Sentences.of(sentences), labels)
    np.testing.assert_allclose(similarity, table[range(12), labels], atol=1e-9)
    assert rank.tolist() == rankdata(-table, axis=1)[range(12), labels].tolist()
    assert rank[-1] == 2.5


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        (
            "This bird's crown is blue-grey,white; (1.5 cm)...",
            "this bird's crown is blue-grey white 1.5 cm",
        ),
        ("¿Qué pa\u0301jaro «ROJO»?", "qué pájaro rojo"),
        ("यह पक्षी लाल है।", "यह पक्षी लाल है"),
        ("l\u2019oiseau — a|b\n- c", "l'oiseau a b c"),
    ],
)
def test_words_of_any_script_stay_whole(sentence, expected):
    assert words(sentence) == expected.split()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_meteor_of_a_copy_is_one():
    assert meteor(["a red bird sits"], [["a blue fish", "a red bird sits"]]) == pytest.approx(1)


def test_meteor_says_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="no `java` is on the PATH"):
        meteor(["a"], [["a"]])
    (tmp_path / "java").write_text("#!/bin/sh\necho no runtime >&2\n")
    (tmp_path / "java").chmod(0o755)
    with pytest.raises(ValueError, match="Java program failed"):
        meteor(["a"], [["a"]])
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(ValueError, match="needs the extra `meteor`"):
        meteor(["a"], [["a"]])
