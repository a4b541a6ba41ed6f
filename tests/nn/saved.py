"""The generator that the gates in tests/fixtures/gates-v1 were pickled with. It may not move."""

import torch


def generate(z, attributes):
    mixing = torch.arange(7.0 * 9).view(7, 9).sin()
    return (torch.cat([z, attributes], 1) @ mixing).tanh()
