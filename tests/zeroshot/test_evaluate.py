import numpy as np
import pytest
from sklearn.metrics import recall_score

from pyzsl import GCMCF, Dataset, evaluate, load_dataset
from tests.synthetic import make_dataset


def test_scores_are_those_of_the_models_predictions(model, data):
    noisy = Dataset(**vars(data) | {"features": data.features + 3 * np.sin(data.features * 99)})
    found, predicted = evaluate(model, noisy, baselines=False), model.predict(noisy.test_features)
    for name, side in [("seen", data.seen), ("unseen", ~data.seen)]:
        recall = recall_score(
            data.test_labels, predicted, labels=np.flatnonzero(side), average="macro"
        )
        assert recall < 1
        assert found[name] == pytest.approx(100 * recall)


def test_baselines_solve_a_linear_task(model, data):
    baselines = evaluate(model, data)["baselines"]
    assert baselines["kernel_ridge"]["zsl_top1"] > 95
    assert baselines["kernel_ridge"]["harmonic"] > 85
    assert baselines["eszsl"]["zsl_top1"] > 75


@pytest.mark.slow
def test_classes_match_by_name_in_any_order():
    data = make_dataset(names=True)
    model = GCMCF(epochs=1)
    model.fit(data.train_features, data.train_labels, data.attributes, class_names=data.class_names)
    reverse = {
        "labels": 23 - data.labels,
        "attributes": data.attributes[::-1],
        "class_names": data.class_names[::-1],
    }
    assert evaluate(model, Dataset(**vars(data) | reverse)) == evaluate(model, data)
    renamed = Dataset(**vars(data) | {"class_names": ["other", *data.class_names[1:]]})
    with pytest.raises(ValueError, match="the model has no class 'other'"):
        evaluate(model, renamed)


def test_a_split_whose_unseen_classes_were_trained_on_is_refused(model, data):
    other = Dataset(**vars(data) | {"train": None, "test": data.labels < 3})
    with pytest.raises(ValueError, match="trained on 2 of this split's unseen classes"):
        evaluate(model, other)


def test_a_dataset_without_test_samples_is_refused(model, data):
    with pytest.raises(ValueError, match="no test samples"):
        evaluate(model, Dataset(**vars(data) | {"test": None}))


def test_defaults_reach_the_targets_on_cub(real_data):
    data = load_dataset(real_data / "CUB")
    model = GCMCF().fit(data.train_features, data.train_labels, data.attributes)
    found = evaluate(model, data, baselines=False)
    assert found["zsl_top1"] >= 71
    assert found["harmonic"] >= 64  # a generator that does not train gives 62.6

    labels, probability = model.predict_top(data.test_features, 1, return_probability=True)
    assert probability.mean() == pytest.approx((labels[:, 0] == data.test_labels).mean(), abs=0.1)
