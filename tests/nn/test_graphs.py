"""A gate inside a user's model: compiled, exported, traced, and in other processes."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from pyzsl.nn._gate_operator import _state_of
from tests.nn.forms import FORMS, Form
from tests.ops.test_process import run
from tests.tiers import every


class Model(nn.Module):
    def __init__(self, gate, normalize=False):
        super().__init__()
        self.gate, self.normalize, self.gain = gate, normalize, nn.Parameter(torch.ones(()))

    def forward(self, x, z, allowed=None):
        out = self.gate(self.gain * x, z, normalize=self.normalize, allowed=allowed)
        return tuple(field for field in vars(out).values() if field is not None)


def modes(f):
    """One gate, taken through every way of searching."""
    gate = f.gate(prior=f.prior, metric="cosine")
    yield Model(gate, normalize=True)
    gate.metric, gate.prior = "sqeuclidean", None
    yield Model(gate)
    gate.precision = "bfloat16" if f.name in ("convolutional", "function") else "int8"
    yield Model(gate)
    gate.fit_shortlist(f.z, 20, centres=2)
    yield Model(gate)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_one_compiled_graph_follows_every_change(name):
    torch.compiler.reset()
    f, counter = Form(name), CompileCounterWithBackend("aot_eager")
    for model in modes(f):
        compiled = torch.compile(model, fullgraph=True, backend=counter)
        model.gate.add_classes(f.attributes[:2] + 0.5, False)
        model.gate.margin += 0.1
        torch.testing.assert_close(compiled(f.x, f.z), model(f.x, f.z), rtol=0, atol=0)
    assert counter.frame_count == 2  # with and without the normaliser
    other = copy.deepcopy(model)
    other.gate.remove_classes(f.labels)
    other.gate.k, allowed = 5, torch.arange(308) % 3 > 0
    with torch.inference_mode():
        found = torch.compile(other, fullgraph=True, backend=counter)(f.x, None, allowed)
    torch.testing.assert_close(found, other(f.x, None, allowed), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", every(5, ["layers", "deep", "residual", "convolutional", "prototypes"])
)
def test_an_exported_program_holds_the_gate_and_takes_any_batch(name):
    f, batch = Form(name), {0: torch.export.Dim.DYNAMIC}
    allowed = torch.rand(9, 300) < 0.9
    for number, model in enumerate(modes(f)):
        program = torch.export.export(
            model, (f.x, f.z, allowed), dynamic_shapes=(batch, batch, batch), strict=number == 1
        )
        loaded, given = reloaded(program), (f.x[:5], f.z[:5], allowed[:5])
        expected = model(*given)
        torch.testing.assert_close(loaded(*given), expected, rtol=0, atol=0)
    model.gate.remove_classes(f.labels)
    torch.testing.assert_close(program.module()(*given), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_a_function_is_exported_with_its_operations():
    f = Form("function", classes=40)
    *_, model = modes(f)
    loaded = reloaded(torch.export.export(model, (f.x, f.z)))
    torch.testing.assert_close(loaded(-f.x, f.z)[4], model(-f.x, f.z)[4], rtol=0.03, atol=0.03)
    torch.testing.assert_close(
        reloaded(torch.export.export(model, (f.x, None)))(f.x, None)[0], model(f.x, None)[0]
    )
    with pytest.raises(ValueError, match="from_module"):
        torch.export.export(model, (f.x, f.z, f.seen))


@pytest.mark.parametrize("normalize", [False, True])
def test_the_operators_pass_opcheck(normalize):
    f = Form("layers")
    gate = f.gate()
    call = f.x, f.z if normalize else None, f.seen if normalize else None, 4, normalize
    torch.library.opcheck(torch.ops.pyzsl.live_gate, (gate._handle, *call))
    torch.library.opcheck(torch.ops.pyzsl.saved_gate, (_state_of(gate._snapshot), *call))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_never_repeats_the_answer_that_it_recorded():
    f = Form("deep")
    model = Model(f.gate())
    traced = torch.jit.trace(model, (f.x, f.z))
    torch.testing.assert_close(traced(-f.x, f.z), model(-f.x, f.z), rtol=0, atol=0)
    handle = model.gate._handle
    del model, traced
    gc.collect()
    with pytest.raises(RuntimeError, match="is gone"):
        torch.ops.pyzsl.live_gate(handle, f.x, f.z, None, 3, False)


@pytest.mark.parametrize("name", every(7, FORMS))
def test_a_gate_made_in_inference_mode_lives_on_outside_it(name):
    f = Form(name)
    with torch.inference_mode():
        *_, model = modes(f)
        expected = model(f.x, f.z)
    model.gate.add_classes(f.attributes[:1] + 3, False)
    with torch.autocast("cpu"):
        found = model.gate(f.x.requires_grad_(), f.z)
    assert torch.equal(found.label, expected[0])


@pytest.mark.slow
def test_other_processes_load_a_program_and_take_gates_as_workers(tmp_path):
    f = Form("deep")
    *_, model = modes(f)
    torch.export.save(torch.export.export(model, (f.x, f.z)), tmp_path / "model.pt2")
    torch.save((f.x, f.z, model(f.x, f.z)[0]), tmp_path / "known.pt")
    script = f"""
        import torch, pyzsl.nn
        from tests.nn.forms import FORMS, Form

        x, z, labels = torch.load({str(tmp_path / "known.pt")!r})
        program = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        print(torch.equal(program(x, z)[0], labels))

        forms = [Form(name) for name in FORMS]
        work = [(f, f.gate(precision="bfloat16")) for f in forms]
        for context in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(
                work, batch_size=None, collate_fn=labelled, num_workers=1,
                multiprocessing_context=context, timeout=120,
            )
            print(list(loader) == list(map(labelled, work)))
    """
    assert run("from tests.nn.forms import labelled", script) == ["True"] * 3
