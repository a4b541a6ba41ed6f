"""Made-up birds. The class sets the colour and the bill, and the sample alone the pose."""

import itertools
from typing import NamedTuple

import numpy as np

COLOURS, BILLS, POSES = (
    ["red", "blue", "grün", "black"],
    ["long", "short", "hooked"],
    ["flying", "sitting"],
)
KINDS = list(itertools.product(COLOURS, BILLS))
NAMES = [f"{colour} {bill}bill" for colour, bill in KINDS]
ATTRIBUTES = np.array([[word in kind for word in COLOURS + BILLS] for kind in KINDS], np.float32)
SMALL = {
    **dict.fromkeys(("word_size", "hidden_size", "classifier_size"), 32),
    "batch_size": 32,
    "least_steps": 120,
    "description_epochs": 1,
    "relevance_epochs": 1,
    "classifier_epochs": 1,
    "reward_epochs": 1,
    "listener_epochs": 1,
    "grounding_epochs": 1,
    "longest": 10,
    "mixed_precision": False,
}


class Birds(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    captions: list
    poses: np.ndarray


def birds(count, seed=0, without=()):
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(8, 12))
    labels = np.resize([row for row in range(len(KINDS)) if row not in without], count)
    poses = rng.integers(2, size=count)
    x = np.column_stack([ATTRIBUTES[labels], 2 * poses]) @ mixing + 0.15 * rng.normal(
        size=(count, 12)
    )
    captions = [
        [f"A {KINDS[row][0]} bird, {POSES[pose]}, with a {KINDS[row][1]} bill."] * 2
        for row, pose in zip(labels, poses, strict=True)
    ]
    return Birds(x, labels, captions, poses)


def share_with(sentences, expected):
    return np.mean([word in own.split() for own, word in zip(sentences, expected, strict=True)])
