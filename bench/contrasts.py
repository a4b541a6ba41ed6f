"""How often the nearer of two classes changes when they swap the attributes that a contrast names.

The rivals swap as many attributes: random ones among those on which the two classes differ, or
those on which they differ most. The samples are the test set's, with their two likeliest classes.
"""

import argparse
from pathlib import Path

import torch

import pyzsl
from pyzsl.zeroshot._contrast import attribute_weights, distances


def flip_rates(model, x, n):
    """In percent, of the samples whose label is also the nearer class."""
    predictor, x = model.state_.fitted, torch.as_tensor(x)
    networks, attributes = predictor.labeller, predictor.classes.attributes
    own, rival = attributes[predictor.top(x, 2)[0].T]
    weights, gap = attribute_weights(networks, x, own, rival)
    points, z = networks.encode(x)
    random = torch.rand(own.shape, generator=torch.Generator().manual_seed(0))
    choices = {"named": weights, "random": random * (own != rival), "largest": own - rival}
    rates = {}
    for title, merit in choices.items():
        swapped = torch.zeros_like(own, dtype=torch.bool).scatter_(
            1, merit.abs().topk(n).indices, 1
        )
        first, second = (
            distances(networks, points, z, networks.embedding.scaled(theirs.where(swapped, ours)))
            for ours, theirs in [(own, rival), (rival, own)]
        )
        rates[title] = 100 * float((second < first)[gap > 0].double().mean())
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    loaded, data = pyzsl.load(arguments.model, device="cpu"), pyzsl.load_dataset(arguments.data)
    for count in (1, 5, 10, 20):
        found = flip_rates(loaded, data.test_features, count)
        print(count, *(f"{title} {rate:.1f}%" for title, rate in found.items()), sep="\t")
