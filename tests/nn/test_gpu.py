"""The module on a GPU, against the same module on the CPU."""

import pytest
import torch

from tests.nn.many import World

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"memory_budget": 0}], ids=str)
@pytest.mark.parametrize("shortlist", [False, True])
def test_answers_as_on_the_cpu_also_in_a_graph(options, shortlist):
    w = World()
    gate = w.gate(**options)
    gate.remove_classes(w.labels[:2])
    expected = gate(w.x, w.z)
    gate, x, z = gate.cuda(), w.x.cuda(), w.z.cuda()
    if shortlist:
        gate.fit_shortlist(z, size=400)
    warm, graph = gate(x, z), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gate(x, z)
    graph.replay()
    for out in (warm, replayed):
        assert torch.equal(out.label.cpu(), expected.label)
        torch.testing.assert_close(
            out.seen_logits.cpu(), expected.seen_logits, rtol=1e-4, atol=1e-4
        )
