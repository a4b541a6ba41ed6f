import pytest
import torch
from torch import nn

from pyzsl.nn import CounterfactualGate
from tests.nn.many import World, assert_ranks


class Painter(nn.Module):
    """Convolutional, with an image as its latent."""

    def __init__(self):
        super().__init__()
        self.convolution, self.rows = nn.Conv2d(2 + 4, 3, 3, padding=1), []

    def forward(self, z, attributes):
        self.rows.append(len(z))
        planes = attributes[..., None, None].expand(-1, -1, 5, 5)
        return self.convolution(torch.cat([z, planes], 1)).tanh()


def test_any_shapes_in_bounded_calls(small_tiles):
    torch.manual_seed(0)
    painter, attributes, seen = Painter(), torch.randn(400, 4), torch.rand(400) < 0.5
    z, labels = torch.randn(11, 2, 5, 5), torch.arange(11)
    x = painter(z, attributes[labels]).detach()
    every = torch.stack([painter(own.expand(400, -1, -1, -1), attributes) for own in z]).detach()
    logits = -2 * (every - x[:, None]).square().sum((2, 3, 4)).double()
    painter.rows.clear()

    gate = CounterfactualGate.from_generator(painter, attributes, seen, k=3, scale=2, tile_size=97)
    out = gate(x, z, normalize=True)
    assert_ranks(out, logits, seen)
    torch.testing.assert_close(out.log_normalizer, logits.logsumexp(1).float())
    assert not out.seen_logits.requires_grad
    assert (max(painter.rows), sum(painter.rows)) == (97, 11 * 400)

    gate.fit_shortlist(z, size=20)
    painter.rows.clear()
    assert_ranks(gate(x, z), logits, seen)
    assert sum(painter.rows) == 11 * (20 + 4)  # with the anchors


def test_the_generator_is_neither_owned_nor_changed():
    painter = Painter()
    gate = CounterfactualGate.from_generator(painter, torch.randn(4, 4), torch.ones(4) > 0)
    gate.half().eval()
    assert not list(gate.parameters())
    assert (painter.training, painter.convolution.weight.dtype) == (True, torch.float32)


def test_precision_decides_and_not_the_callers_autocast():
    w = World()
    with torch.autocast("cpu"):
        exact = w.gate(tiled=True)(w.x, w.z)
    rough = w.gate(tiled=True, precision="bfloat16")(w.x, w.z)
    assert_ranks(exact, w.logits(w.z), w.seen)
    assert_ranks(rough, w.logits(w.z), w.seen, tolerance=0.1)
    assert not torch.allclose(exact.seen_logits, rough.seen_logits, rtol=1e-4)


def test_refresh_forgets_the_prototypes():
    w = World()
    gate = w.gate(tiled=True)
    gate(w.x)
    w.fc2.bias.data += 1
    gate.refresh()
    assert_ranks(gate(w.x), w.logits(0 * w.z), w.seen)


def made(w, generate=None, **options):
    return CounterfactualGate.from_generator(
        generate or w.generate, w.attributes, w.seen, **options
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: made(w, 3), TypeError, "generate must be callable"),
        (lambda w: made(w, precision="int8"), ValueError, "precision"),
        (lambda w: made(w, tile_size=0), ValueError, "tile_size"),
        (lambda w: made(w)(w.x), ValueError, "latent_size"),
        (lambda w: made(w)(w.x[:, :1], w.z), ValueError, "x has 1 numbers.*gives 75"),
        (lambda w: made(w, latent_size=3)(w.x[:, :1]), ValueError, "x has 1 numbers.*gives 75"),
        (lambda w: made(w, lambda z, a: (z, a))(w.x, w.z), TypeError, "a tensor, not tuple"),
        (lambda w: made(w, lambda z, a: w.x[:1])(w.x, w.z), ValueError, "a sample for each"),
        (lambda w: made(w).refresh(w.fc1, w.fc2), TypeError, "without layers"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(World())


def test_ties_in_a_shortlist_go_to_the_lower_class_and_not_the_likelier():
    def generate(z, attributes):  # at z = 1, all classes coincide
        return attributes * (1 - z)

    gate = CounterfactualGate.from_generator(generate, torch.arange(8.0)[:, None], True, k=2)
    gate.fit_shortlist(torch.zeros(1, 1), size=4, centres=1, components=1)
    assert gate(torch.tensor([[7.0]]), torch.ones(1, 1)).seen_classes.tolist() == [[4, 5]]
