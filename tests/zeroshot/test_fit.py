import numpy as np
import pytest
import torch

from pyzsl import GCMCF, Dataset, evaluate
from pyzsl.zeroshot._task import Task, make_folds
from tests.synthetic import make_dataset


def quick_fit(data, **options):
    model = GCMCF(**{"epochs": 2, **options})
    return model.fit(data.train_features, data.train_labels, data.attributes)


def changed(data, **fields):
    return Dataset(**vars(data) | fields)


def test_learns_unseen_classes_whose_look_depends_on_a_style():
    # Half of the samples are negatives, so a class's mean says nothing, and the generator starts at
    # chance. Only one that has learnt to redraw a class in the sample's style can do better.
    rng, labels = np.random.default_rng(1), np.arange(400) % 40
    attributes, style = rng.uniform(-1, 1, (40, 3)), rng.choice([-1, 1], (400, 1))
    x = np.hstack([style * attributes[labels], style]) + 0.03 * rng.normal(size=(400, 4))
    test = (labels % 4 == 0) | (np.arange(400) >= 320)
    data = Dataset(features=x, labels=labels, attributes=attributes, test=test)
    found = evaluate(quick_fit(data, epochs=30), data)
    assert found["zsl_top1"] > 80 > 40 > found["baselines"]["kernel_ridge"]["zsl_top1"]
    assert found["harmonic"] > 50


def test_the_defaults_solve_a_linear_task_in_signed_features(model, data):
    found = evaluate(model, data, baselines=False)
    assert found["zsl_top1"] > 95
    assert found["harmonic"] > 85


@pytest.mark.slow
def test_shuffled_attributes_teach_nothing(data):
    shuffled = changed(data, attributes=np.random.default_rng(0).permutation(data.attributes))
    assert evaluate(quick_fit(shuffled), shuffled, baselines=False)["zsl_top1"] < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        lambda d: {"features": d.features * 1e-25},
        lambda d: {"features": d.features * 1e25},
        lambda d: {"features": d.features + 1000},
        lambda d: {"features": d.features * np.logspace(-4, 4, 20)},
        lambda d: {"features": np.pad(d.features, ((0, 0), (0, 3)))},
        lambda d: {"features": np.tile(d.features, 120)},
        lambda d: {"features": d.attributes[d.labels]},
        lambda d: {"attributes": d.attributes * np.logspace(-3, 3, 5)},
    ],
    ids=["tiny", "huge", "offset", "units", "constant", "wide", "noiseless", "attribute units"],
)
def test_preprocessing_adapts_to_the_data(data, fields):
    odd = changed(data, **fields(data))
    assert evaluate(quick_fit(odd), odd, baselines=False)["zsl_top1"] > 85


@pytest.mark.slow
def test_a_seed_fixes_the_model_whatever_the_callers_state(data):
    first = quick_fit(data).gate(data.features).log_odds
    torch.manual_seed(5)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        again = quick_fit(data).gate(data.features).log_odds
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(again, first)
    assert not np.array_equal(quick_fit(data, seed=1).gate(data.features).log_odds, first)


@pytest.mark.slow
def test_takes_tensors_and_leaves_them_unchanged(data):
    x = torch.tensor(data.train_features, dtype=torch.float64, requires_grad=True)
    attributes = torch.tensor(data.attributes)
    model = GCMCF(epochs=2).fit(x, torch.tensor(data.train_labels), attributes)
    np.testing.assert_array_equal(attributes, data.attributes)
    attributes.zero_()
    np.testing.assert_array_equal(model.predict(x), quick_fit(data).predict(data.train_features))


@pytest.mark.slow
def test_without_unseen_classes_it_is_a_classifier_until_some_are_added(data):
    rows = np.flatnonzero(data.seen)
    labels = np.searchsorted(rows, data.train_labels)
    model = GCMCF(epochs=2).fit(data.train_features, labels, data.attributes[rows])
    assert model.gate(data.features).is_seen.all()
    np.testing.assert_allclose(model.predict_proba(data.features).sum(1), 1, rtol=1e-5)
    assert (
        model.calibrate(data.train_features + 0.01, labels).predict(data.train_features) == labels
    ).mean() > 0.95

    model.add_classes(data.attributes[~data.seen])
    order = np.concatenate([rows, np.flatnonzero(~data.seen)])
    unseen = ~data.seen[data.labels]
    assert (order[model.predict(data.features[unseen])] == data.labels[unseen]).mean() > 0.7


@pytest.mark.parametrize("train", [[0, 2, 3, 24, 26, 27], list(range(2, 20))])
def test_too_little_to_hold_out_gives_a_warning_and_spares_the_training_samples(data, train):
    with pytest.warns(UserWarning, match="too few classes or samples"):
        model = GCMCF(epochs=2).fit(data.features[train], data.labels[train], data.attributes)
    assert model.margin_ <= 0
    assert model.gate(data.features[train]).is_seen.all()
    assert np.isfinite(model.predict_proba(data.features)).all()


def test_folds_keep_their_samples_and_unseen_classes_out_of_training():
    data = make_dataset()
    x = torch.tensor(data.train, dtype=torch.float32)[:, None]
    task = Task(x, torch.tensor(data.train_labels), torch.arange(len(data.attributes))[:, None])
    held = []
    for fold in make_folds(task, 0):
        assert not set(fold.x.flatten().tolist()) & set(fold.task.x.flatten().tolist())
        for part in (fold, fold.task):
            classes = fold.task.attributes[part.labels].flatten()
            np.testing.assert_array_equal(classes, data.labels[part.x.long().flatten()])
        is_seen = fold.task.seen[fold.labels]
        assert is_seen.any()
        held += fold.task.attributes[fold.labels[~is_seen]].unique().tolist()
    assert sorted(held) == np.flatnonzero(data.seen).tolist()


def test_folds_copy_the_real_share_of_unseen_classes():
    labels = torch.arange(200) % 40
    fold = make_folds(Task(torch.zeros(200, 1), labels, torch.zeros(200, 1)), 0)[0]
    assert (fold.task.seen.sum(), (~fold.task.seen).sum()) == (30, 120)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, a: (x[1:], y, a), "labels must have one entry for each"),
        (lambda x, y, a: (x, y + 1, a), "labels must hold whole numbers from 0 to 23"),
        (lambda x, y, a: (x, 0 * y, a), "at least two classes"),
        (lambda x, y, a: (x, y.astype(str), a), "labels are names, but the classes have none"),
        (lambda x, y, a: (x * np.nan, y, a), "features must be finite"),
        (lambda x, y, a: (x, y, a[0]), "attributes must be a non-empty matrix"),
    ],
)
def test_bad_training_data_is_named_and_keeps_the_earlier_model(model, data, change, message):
    before = model.predict(data.features)
    with pytest.raises(ValueError, match=message):
        model.fit(*change(data.train_features, data.train_labels, data.attributes))
    np.testing.assert_array_equal(model.predict(data.features), before)


@pytest.mark.parametrize("name", ["seed", "epochs", "latent_size", "k"])
def test_bad_parameters_are_named(data, name):
    with pytest.raises(ValueError, match=f"{name} must be from"):
        quick_fit(data, **{name: -1})
