"""The fused loss in your own training loop, and the gate behind your own layers.

python examples/own_model.py
"""

import torch
from torch import nn
from torch.nn.functional import linear

from pyzsl.nn import CounterfactualGate
from pyzsl.ops import counterfactual_loss

CLASSES, SEEN, ATTRIBUTES, LATENT, FEATURES = 2000, 500, 12, 4, 64

torch.manual_seed(0)
attributes = torch.randn(CLASSES, ATTRIBUTES)
world = nn.Linear(LATENT + ATTRIBUTES, FEATURES).requires_grad_(False)


def draw(labels: torch.Tensor) -> torch.Tensor:
    """Made-up data: a sample mixes its class's attributes with a style of its own."""
    style = 2 * torch.randn(len(labels), LATENT)
    return world(torch.cat([style, attributes[labels]], dim=1))


encoder = nn.Linear(FEATURES, LATENT)
fc1, fc2 = nn.Linear(LATENT + ATTRIBUTES, 128), nn.Linear(128, FEATURES)
optimizer = torch.optim.Adam(nn.ModuleList([encoder, fc1, fc2]).parameters(), lr=3e-3)

for _ in range(300):
    labels = torch.randint(SEEN, (64,))
    x = draw(labels)
    sample_hidden = linear(encoder(x), fc1.weight[:, :LATENT], fc1.bias)
    class_hidden = linear(attributes[:SEEN], fc1.weight[:, LATENT:])
    loss = counterfactual_loss(
        x, sample_hidden, class_hidden, fc2.weight, fc2.bias, labels,
        scale=0.1, candidates=torch.randint(SEEN, (64, 32)), activation="identity",
    )  # fmt: skip
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# The gate copies the layers. After more training, call gate.refresh(fc1, fc2).
gate = CounterfactualGate(fc1, fc2, attributes[:SEEN], seen=True, activation="identity")
gate.add_classes(attributes[SEEN:], seen=False)

with torch.no_grad():
    validation, test = torch.randint(CLASSES, (2, 500))
    x = draw(validation)
    gate.fit_margin(x, encoder(x), validation)
    gate.fit_shortlist(encoder(x), size=128)

    x = draw(test)
    right = gate(x, encoder(x)).label == test
    print(f"Accuracy on unseen classes: {right[test >= SEEN].float().mean():.1%}")
    print(
        f"The shortlist agrees with the full search: {gate.shortlist_agreement(x, encoder(x)):.1%}"
    )
