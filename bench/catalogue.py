"""A photo catalogue in service: one photo's time, "none of these", and learning from three photos.

    python bench/catalogue.py BIRDS --others FOLDER --cache CACHE

BIRDS has the folders train and test, and attributes.csv. FOLDER holds photos of anything else.
"""

import argparse
from copy import copy
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from transformers import AutoImageProcessor, AutoModel

import pyzsl
from pyzsl.metrics.gzsl import class_weights, harmonic_mean

RATE, SHOTS = 0.05, 3


def one_photo(model, photos):
    """Medians over turns, of milliseconds and of each turn's ratios."""
    name = model.backbone_["name"]
    prepare, network = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name)
    turns = []
    for photo in photos:
        times = [perf_counter()]
        with torch.inference_mode(), Image.open(photo) as image:
            inputs = prepare(image.convert("RGB"), return_tensors="pt")
            times.append(perf_counter())
            network(**inputs)
        times.append(perf_counter())
        model.predict(photo)
        times.append(perf_counter())
        model.predict_top(photo, 3, false_rejection=RATE, return_probability=True)
        turns.append(1000 * np.diff([*times, perf_counter()]))
    reading, forward, *ours = np.array(turns[5:]).T
    print(f"The backbone: {median(forward):.1f} ms, and {median(reading):.1f} ms to read the photo")
    for title, own in zip(("predict", "predict_top with rejection"), ours, strict=True):
        print(
            f"{title}: {median(own):.1f} ms; {median(own / (reading + forward)):.2f} times both, "
            f"{median(own / forward):.2f} times the network alone"
        )


def made_up():
    rng = np.random.default_rng(1)
    colours = [(0, 0, 0), (255, 255, 255), *map(tuple, rng.integers(256, size=(18, 3)).tolist())]
    sides = rng.choice([8, 32, 128, 300], 20)
    noise = (rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in sides)
    return {
        "blank": [Image.new("RGB", (320, 240), colour) for colour in colours],
        "noise": [Image.fromarray(pixels).resize((300, 300)) for pixels in noise],
    }


def rejected(model, data, others):
    found = pyzsl.evaluate(model, data, baselines=False, false_rejection=RATE)["rejected"]
    return {f"rejected: {side}": found[side] for side in ("seen", "unseen")} | {
        f"rejected: {name} ({len(x)})": 100 * np.mean(model.predict(x, false_rejection=RATE) == -1)
        for name, x in others.items()
    }


def unlisted(make, data, seed):
    """Half of the unseen classes are missing from the table that the model is trained with."""
    unseen = np.random.default_rng(seed).permutation(np.flatnonzero(~data.seen))
    listed = ~np.isin(np.arange(len(data.seen)), unseen[::2])
    labels = (listed.cumsum() - 1)[data.train_labels]
    model, x = make().fit(data.train_features, labels, data.attributes[listed]), data.test_features

    def nearest(space):
        test, train = (space(torch.from_numpy(own)) for own in (x, data.train_features))
        return torch.cdist(test, train).amin(1).numpy()

    scores = {
        "unknown_score": model.unknown_score(x),
        "top probability": -model.predict_proba(x).max(1),
        "nearest training sample, by cosine": nearest(torch.nn.functional.normalize),
        "nearest training sample, whitened": nearest(model.state_.fitted.points),
    }
    truth = ~listed[data.test_labels]
    return {f"AUROC: {name}": 100 * roc_auc_score(truth, own) for name, own in scores.items()}


def few_shots(make, model, data, seed):
    """H is over the sides that there were at first, on the test samples that are left."""
    rng, labels = np.random.default_rng(seed), data.labels
    unseen = np.flatnonzero(~data.seen)
    shots = np.concatenate(
        [rng.choice(data.test[labels[data.test] == c], SHOTS, False) for c in unseen]
    )
    test, both = np.setdiff1d(data.test, shots), np.concatenate([data.train, shots])

    def harmonic(own):
        hit, is_seen = own.predict(data.features[test]) == labels[test], data.seen[labels[test]]
        sides = (class_weights(labels[test], side) @ hit for side in (is_seen, ~is_seen))
        return 100 * harmonic_mean(*sides)

    start = perf_counter()
    taught = copy(model).add_samples([data.sample_names[row] for row in shots], labels[shots])
    middle = perf_counter()
    again = make().fit(data.features[both], labels[both], data.attributes)
    return {
        "seconds: add_samples, from the photos": middle - start,
        "seconds: training again, from the features": perf_counter() - middle,
        "H: before": harmonic(model),
        "H: add_samples": harmonic(taught),
        "H: training again": harmonic(again),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("birds", type=Path)
    parser.add_argument("--others", type=Path, required=True)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--method", choices=["GCMCF", "TFVAEGAN"], default="GCMCF")
    a = parser.parse_args()
    data, runs = pyzsl.extract(a.birds, a.birds / "attributes.csv", cache=a.cache), []
    for seed in range(a.seeds):

        def make(seed=seed):
            return getattr(pyzsl, a.method)(seed=seed)

        model = make().fit(data.train_features, data.train_labels, data)
        if not runs:
            one_photo(model, pyzsl.list_photos(a.birds / "test")[::2])
            photos = made_up() | {"other things": a.others}
            others = {name: model.state_.features(own) for name, own in photos.items()}
        found = rejected(model, data, others) | unlisted(make, data, seed)
        runs.append(found | few_shots(make, model, data, seed))
    print(pd.DataFrame(runs).agg(["mean", "std", "min", "max"]).T.round(1).to_markdown())
