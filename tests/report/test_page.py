import numpy as np
import pandas as pd
import pytest
import torch

import pyzsl
from pyzsl.explain import Reasoner
from pyzsl.report._findings import Painter, PixelDecoder, cards, worst_classes
from pyzsl.report.page import write_report
from pyzsl.zeroshot import _tables
from pyzsl.zeroshot._evaluate import Split
from tests.synthetic import make_dataset

DATA = make_dataset()


def page_of(model, path, test=DATA.test):
    parts = (Split.of(model.state_, DATA, rows) for rows in (DATA.train, test))
    write_report(path / "r.html", model, None, *parts, title="t", baselines=False)
    return (path / "r.html").read_text("utf-8")


@pytest.fixture(scope="module")
def model():
    return pyzsl.GCMCF(epochs=1).fit(DATA.train_features, DATA.train_labels, DATA)


def test_worst_classes_come_first_with_their_confusions():
    truth, labels = [0, 0, 1, 1, 1, 1, 3, 4], [0, 3, 2, 2, 0, None, 3, 0]
    samples = pd.DataFrame({"truth": truth, "label": labels, "truth_is_seen": True})
    samples["right"] = samples["truth"] == samples["label"]
    tables = {"classes": _tables._classes(samples), "confusions": _tables._confusions(samples)}
    assert [
        (w["class"], w["samples"], w["accuracy"], w["confusions"]) for w in worst_classes(tables)
    ] == [
        (1, 4, 0, [(2, 2), (0, 1)]),
        (4, 1, 0, [(0, 1)]),
        (0, 2, 50, [(3, 1)]),
    ]


def test_without_a_test_set_a_saved_model_still_has_its_charts(model, tmp_path):
    model.save(tmp_path)
    page = page_of(pyzsl.load(tmp_path), tmp_path, DATA.test[:0])
    assert "There is no test set" in page
    assert page.count("<img") == 3


@pytest.mark.slow
def test_page_does_not_grow_with_the_classes(model, tmp_path):
    model.save(tmp_path)
    many = pyzsl.load(tmp_path).add_classes(np.random.default_rng(0).normal(size=(11_148, 5)))
    few, page = page_of(model, tmp_path), page_of(many, tmp_path)
    assert "18 seen and 11154 unseen classes" in page
    assert len(page) < 1.3 * len(few)


@pytest.mark.slow
def test_model_with_classifiers_says_that_distances_may_disagree(tmp_path):
    model = pyzsl.TFVAEGAN(epochs=1, settings={"calibrated": False})
    page = page_of(model.fit(DATA.train_features, DATA.train_labels, DATA), tmp_path)
    assert "may disagree with the distances" in page


@pytest.mark.slow
def test_pixel_decoder_draws_what_the_features_say():
    colours = torch.rand(300, 3, generator=torch.Generator().manual_seed(0))
    pictures = (255 * colours).byte()[:, None, None].expand(-1, 8, 8, -1).numpy()
    decoder = PixelDecoder(colours.repeat(1, 8), pictures, progress=False)
    drawn = decoder.draw(torch.tensor([[0.8, 0.2, 0.2], [0.2, 0.3, 0.8]]).repeat(1, 8))
    np.testing.assert_allclose(drawn.mean((1, 2)), [[204, 51, 51], [51, 77, 204]], atol=20)


def test_a_card_has_the_verdict_the_gates_lead_and_the_nearest_redrawings(model):
    state, part = model.state_, Split.of(model.state_, DATA, DATA.test)
    part = part._replace(labels=part.labels.where(part.labels > 5, 23))
    painter, out = Painter(state.fitted, None, None), model.gate(DATA.features)
    labels = torch.tensor(out.label[DATA.test])
    found = cards(state.fitted, part, labels, Reasoner(model, None, 2), painter)
    assert ({card.right for card in found}, abs(model.margin_) > 0.1) == ({False, True}, True)
    for card in found:
        row = card.name
        assert card.right == (out.label[row] == card.truth)
        assert card.reason.log_odds == pytest.approx(out.log_odds[row] - model.margin_, abs=0.01)
        assert card.redrawings[0].row in (out.seen_classes[row, 0], out.unseen_classes[row, 0])


def test_markup_in_a_name_is_shown_as_text(tmp_path):
    names = [f"<script>{row}" for row in range(24)]
    model = pyzsl.GCMCF(epochs=1, settings={"calibrated": False})
    model.fit(DATA.train_features, DATA.train_labels, DATA.attributes, class_names=names)
    page = page_of(model, tmp_path, DATA.test[:0])
    assert ("&lt;script&gt;" in page, "<script>" in page) == (True, False)
