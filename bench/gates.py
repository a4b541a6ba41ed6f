"""Times the modes of `CounterfactualGate` against chunked PyTorch and FAISS on the CPU, at k 10.

    python bench/gates.py --model OUT/model --data OUT/hangul.npz --plot shortlist.png
    python bench/gates.py --vae wide OUT
    python bench/gates.py --vae layers OUT
    python bench/gates.py --random 32,11172,256,128

OUT is the folder of `bench/vaes.py`. It also keeps a VAE's exact labels. A model's generator is
timed, even if the model labels by prototypes.
Agreement is reported on test samples. Other test samples, without their labels, fit the shortlists
and tune the gate.
"""

import argparse
import json
from pathlib import Path

import torch
import vaes
from generators import dense_labels
from rich.console import Console
from torch import nn

import pyzsl
from pyzsl._bench.cases import parse_shape
from pyzsl._bench.environment import describe
from pyzsl._bench.modes import measure_modes
from pyzsl._bench.tasks import KNOWN, TESTED, Samples, Task
from pyzsl.nn import Generator
from pyzsl.report import speed


def split(x, z, count):
    """The samples to tune on, and the first `count`, to report on."""
    samples, count = Samples(x, z.contiguous()), min(count, len(x) // 2)
    return samples.part(slice(count, count + KNOWN)), samples.part(slice(count))


def trained(model, data, count):
    predictor, dataset = pyzsl.load(model, device="cpu").state_.fitted, pyzsl.load_dataset(data)
    networks, classes, calibration = predictor.model, predictor.classes, predictor.calibration
    rows = dataset.test[torch.randperm(len(dataset.test))[: count + KNOWN].numpy()]
    return Task(
        f"{model} on {data}.", networks.generator, networks.encode_classes(classes.attributes),
        classes.seen, *split(*networks.encode(torch.from_numpy(dataset.features[rows])), count),
        calibration.scale, calibration.margin,
    )  # fmt: skip


def as_generator(decoder):
    """Two layers around a leaky ReLU become a `Generator`, for which the rivals are faster."""
    if [type(layer) for layer in decoder.layers] != [nn.Linear, nn.LeakyReLU, nn.Linear]:
        return decoder
    fc1, between, fc2 = decoder.layers
    generator = Generator(
        vaes.LATENTS, vaes.PARTS, vaes.PIXELS, hidden_size=fc1.out_features,
        negative_slope=between.negative_slope,
    )  # fmt: skip
    generator.fc1, generator.fc2 = fc1, fc2
    return generator


def of_vae(name, folder, count):
    """The task, and the exact labels."""
    vae = vaes.trained(name, folder)
    known, tested = split(vae.x, vae.z, count)
    description = f'The "{name}" decoder of bench/vaes.py on Hangul.'
    task = Task(description, as_generator(vae.generator), vae.attributes, vae.seen, known, tested)
    return task, dense_labels(vae, folder / f"{name}-labels.pt", len(tested.x)).tolist()


def untrained(shape, count):
    _, classes, hidden, features = parse_shape(shape)
    x, z = torch.rand(count + KNOWN, features), torch.randn(count + KNOWN, 16)
    return Task(
        f"Untrained weights (hidden {hidden}, D {features}), and samples that are unrelated to "
        f"the {classes:,} classes, so that next to nothing can be pruned.",
        Generator(16, 64, features, hidden_size=hidden), torch.randn(classes, 64),
        torch.rand(classes) < 0.5, *split(x, z, count),
    )  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--vae", nargs=2, metavar=("NAME", "OUT"), help=", ".join(vaes.MODELS))
    source.add_argument("--random", metavar="SHAPE", help="cub, hangul, embed or B,C,hidden,D")
    parser.add_argument("--data")
    parser.add_argument("--samples", type=int, default=TESTED, help="to report on")
    parser.add_argument("--rounds", type=int, help="9, or 3 for a VAE")
    parser.add_argument("--plot", metavar="FILE.png")
    parser.add_argument("--json", type=Path, metavar="FILE.json")
    arguments = parser.parse_args()
    if bool(arguments.model) != bool(arguments.data):
        parser.error("--model and --data go together")
    if arguments.vae and arguments.vae[0] not in vaes.MODELS:
        parser.error(f"--vae takes one of {', '.join(vaes.MODELS)}, not {arguments.vae[0]!r}")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    exact, rounds = None, arguments.rounds or (3 if arguments.vae else 9)
    if arguments.vae:
        task, exact = of_vae(arguments.vae[0], Path(arguments.vae[1]), arguments.samples)
    elif arguments.random:
        task = untrained(arguments.random, arguments.samples)
    else:
        task = trained(arguments.model, arguments.data, arguments.samples)
    # A VAE's dense modes take seconds a call.
    modes = measure_modes(task, rounds=rounds, exact=exact, unpruned=not arguments.vae)
    environment = describe("cpu")
    Console().print(speed.table([], environment, modes))
    if arguments.plot:
        speed.plot([], environment, modes).savefig(arguments.plot, dpi=110)
    if arguments.json:
        arguments.json.write_text(json.dumps(modes.as_json(), indent=2) + "\n")
