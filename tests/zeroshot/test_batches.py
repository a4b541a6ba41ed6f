from dataclasses import replace

import pytest
import torch

from pyzsl._core import ProcessGroup
from pyzsl.zeroshot import _batches
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Preparer, Preprocessing
from pyzsl.zeroshot._presets import FREE
from pyzsl.zeroshot._task import Task
from pyzsl.zeroshot._training import generator_steps


def batches_of(prepared, **settings):
    """Each class is described by its number."""
    recipe = FREE.changed(settings)
    model = GenerativeModel.initial(prepared, recipe)
    batches = _batches.Batches(prepared, model, recipe, ProcessGroup(), 0)
    batches.classes = torch.arange(len(batches.classes))[:, None]
    return batches


def test_neighbours_in_groups_are_nearly_the_true_ones(monkeypatch):
    points = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    exact, widths, cdist = _batches.neighbours(points, 5), [], torch.cdist
    monkeypatch.setattr(_batches, "_GROUP", 300)
    monkeypatch.setattr(torch, "cdist", lambda a, b: (widths.append(len(b)), cdist(a, b))[1])
    found = _batches.neighbours(points, 5)
    assert max(widths) <= 300
    assert (found[:, :, None] == exact[:, None]).any(2).float().mean() > 0.9


def test_a_rare_attribute_of_many_unseen_classes_weighs_much():
    attributes, seen = torch.zeros(200, 1, dtype=torch.float64), torch.arange(200) < 100
    attributes[95:145] = 1  # a twentieth of the seen classes, and a quarter of all
    weights = _batches.balancing_weights(attributes, seen)
    assert (weights @ attributes[seen] / weights.sum()).item() == pytest.approx(0.25, abs=0.005)
    assert (_batches.balancing_weights(attributes, seen | True) == 1).all()


@pytest.mark.parametrize(("balanced", "share"), [(False, 0.05), (True, 0.25)])
def test_a_batch_holds_only_its_own_classes_and_follows_the_weights(balanced, share):
    torch.manual_seed(0)
    attributes, labels = torch.zeros(2000, 1), torch.arange(1000).repeat(2)
    attributes[950:1450] = 1
    prepared = Preparer(Task(torch.randn(2000, 3), labels, attributes))(Preprocessing())
    batches = batches_of(prepared, negatives=2, compositional=balanced)
    drawn = []
    for batch in (batches[number] for number in range(16)):
        classes, own, negatives = batches.negatives(batch)
        used = torch.cat([own, negatives.flatten()]).unique()
        assert used.tolist() == list(range(len(classes)))
        rows = torch.cdist(
            batch.x, prepared.points, compute_mode="donot_use_mm_for_euclid_dist"
        ).argmin(1)
        assert torch.equal(classes[own, 0], labels[rows])
        drawn.append(classes[own, 0])
    assert (torch.cat(drawn) >= 950).float().mean() == pytest.approx(share, abs=0.01)


def test_published_negatives_are_distinct_other_classes():
    task = Task(torch.randn(200, 3), torch.arange(40).repeat(5), torch.randn(40, 2))
    batches = batches_of(Preparer(task)(Preprocessing()), negatives=30, hard_negatives=False)
    _, own, negatives = batches.negatives(batches[0])
    assert {len(set(row)) for row in torch.cat([own[:, None], negatives], 1).tolist()} == {31}


def test_steps_are_bounded_but_cover_three_epochs():
    assert [generator_steps(FREE.schedule, n) for n in (1, 100, 1000, 10_000)] == [
        400,
        3000,
        5000,
        30_000,
    ]
    assert generator_steps(replace(FREE.schedule, most_steps=None), 1000) == 30_000
