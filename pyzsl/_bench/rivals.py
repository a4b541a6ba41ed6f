"""What one would write in place of the gate: PyTorch over every class, or FAISS and PyTorch."""

from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import leaky_relu_

from pyzsl._bench import clock, eager
from pyzsl._bench.apart import WrongAnswer
from pyzsl._bench.contenders import Answer, best_chunked, useful_dtypes
from pyzsl._bench.inputs import K, Operands
from pyzsl._bench.tasks import BATCH, Samples, Task
from pyzsl.nn import Generator
from pyzsl.ops import activate

Key = TypeVar("Key", bound=Hashable)
Rival = tuple[str, Callable[[], Answer]]  # its setting, and its call

# The pairs in a chunk of a module's calls. Each size is tried on as many as the largest.
_CPU_PAIRS, _GPU_PAIRS = (256, 1024, 4096, 16384), (1 << 14, 1 << 16, 1 << 18, 1 << 20)
# The pairs that FAISS's rival generates together, which a core's cache holds.
_RESCORED = 2048


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def fastest(calls: Mapping[Key, Callable[[], object]], least_seconds: float = 0.05) -> Key:
    """The best three meet again, so that a busy moment cannot pick a weak one."""
    times = clock.interleave(calls, rounds=3, least_seconds=least_seconds)
    best = sorted(times, key=lambda key: min(times[key]))[:3]
    times = clock.interleave({key: calls[key] for key in best}, 2 * len(best), least_seconds)
    return min(times, key=lambda key: min(times[key]))


def _distances(generated: Tensor, x: Tensor) -> Tensor:
    """[B, M], for outputs [B * M, D]. In bfloat16 they would be too coarse to rank classes by."""
    errors = generated.view(len(x), -1, x.shape[1]).sub_(x[:, None])
    lengths: Tensor = vector_norm(errors, dim=2, dtype=torch.float32)
    return lengths.square_()


def _of_two_layers(task: Task, g: Generator, batch: Samples) -> Rival:
    """It is given its terms and its weight ready made."""
    terms = g.sample_hidden(batch.z), g.class_hidden(task.attributes)
    operands = Operands(batch.x, *terms, g.fc2.weight, g.fc2.bias)
    rival = best_chunked(operands, sigmoid=g.activation == "sigmoid")
    setting = f"{name_of(rival.operands.x.dtype)}, {rival.rows:,} rows"
    return setting, lambda: eager.masked_topk(rival()[0].mul_(-task.scale), task.seen)


def _of_module(task: Task, batch: Samples) -> Rival:
    has_images = any(weight.dim() == 4 for weight in task.generator.parameters())
    formats = (torch.contiguous_format, torch.channels_last)[: 1 + has_images]
    sizes, count = _CPU_PAIRS if batch.x.is_cpu else _GPU_PAIRS, len(batch.x)

    def call(generator: nn.Module, attributes: Tensor, pairs: int) -> Answer:
        (x, z), parts = (tensor.to(attributes.dtype) for tensor in batch), []
        for chunk in attributes.split(max(1, pairs // count)):
            generated = generator(z.repeat_interleave(len(chunk), 0), chunk.repeat(count, 1))
            parts.append(_distances(generated, x))
        logits = torch.cat(parts, 1).mul_(-task.scale)
        return eager.masked_topk(logits, task.seen[: len(attributes)])

    def way(dtype: torch.dtype, layout: Any, pairs: int, classes: int | None = None) -> Any:
        generator = deepcopy(task.generator).to(dtype, memory_format=layout)  # type: ignore[call-overload]
        return partial(call, generator, task.attributes[:classes].to(dtype), pairs)

    ways = product(useful_dtypes(batch.x.device), formats, sizes)
    best = fastest({each: way(*each, sizes[-1] // count) for each in ways})
    return f"{name_of(best[0])}, {best[2]:,} rows", way(*best)


def chunked(task: Task, size: int = BATCH) -> Rival:
    """PyTorch over every class, in its fastest dtype and chunks, for one batch of this size."""
    g, batch = task.generator, task.tested.part(slice(size))
    fits = isinstance(g, Generator) and g.activation in ("sigmoid", "identity")
    setting, call = _of_two_layers(task, g, batch) if fits else _of_module(task, batch)  # type: ignore[arg-type]
    found, exact = call()[0], task.gate()(*batch).seen_logits
    if not torch.allclose(found, exact[:, : found.shape[1]], rtol=0.05, atol=0.05):
        raise WrongAnswer(f"the logits of chunked PyTorch ({setting}) are not those of the gate")
    return setting, call


class Faiss:
    """FAISS finds each side's nearest prototypes, and PyTorch scores those classes.

    A class's prototype is generated at the mean latent. For catalogues of this size FAISS's exact
    index takes less time than the scoring, and loses nothing.
    """

    @torch.no_grad()
    def __init__(self, task: Task) -> None:
        import faiss

        self._task, self._set_threads = task, faiss.omp_set_num_threads
        self._sides, latent = [], task.known.z.mean(0, keepdim=True)
        for side in (task.seen, ~task.seen):
            index = faiss.IndexFlatL2(task.tested.x.shape[1])
            for chunk in task.attributes[side].split(_RESCORED):
                index.add(task.generator(latent.expand(len(chunk), -1), chunk).numpy())
            self._sides.append((index, side.nonzero()[:, 0]))
        dtypes = useful_dtypes(task.seen.device)
        self._generators = {dtype: self._generator_in(dtype) for dtype in dtypes}
        self._threads = 1

    def _generator_in(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
        """It takes latents [B, Z] and classes [B, M], and gives [B * M, D]."""
        g, attributes = deepcopy(self._task.generator).to(dtype), self._task.attributes.to(dtype)
        if not isinstance(g, Generator):
            return lambda z, classes: g(
                z.to(dtype).repeat_interleave(classes.shape[1], 0),
                attributes.index_select(0, classes.flatten()),
            )
        terms = g.class_hidden(attributes)

        def generate(z: Tensor, classes: Tensor) -> Tensor:
            hidden = terms.index_select(0, classes.flatten())
            hidden.view(*classes.shape, -1).add_(g.sample_hidden(z.to(dtype))[:, None])
            return activate(g.activation, g.fc2(leaky_relu_(hidden, g.negative_slope)))

        return generate

    @torch.no_grad()
    def _label(self, size: int, dtype: torch.dtype, threads: int, x: Tensor, z: Tensor) -> Tensor:
        count = min(size // 2, *(len(classes) for _, classes in self._sides))
        # FAISS and torch may share one setting, or bring a pool of threads each.
        torchs = torch.get_num_threads()
        self._set_threads(threads)
        places = [index.search(x.numpy(), count)[1] for index, _ in self._sides]
        self._set_threads(torchs)
        listed = torch.stack([own[at] for (_, own), at in zip(self._sides, places, strict=True)], 1)
        generate, step = self._generators[dtype], max(1, _RESCORED // size)
        parts = zip(x.split(step), z.split(step), listed.flatten(1).split(step), strict=True)
        distances = torch.cat([_distances(generate(z, own), x) for x, z, own in parts])
        logits, best = distances.view_as(listed).mul_(-self._task.scale).topk(min(K, count))
        seen, unseen = logits.logsumexp(2).unbind(1)
        firsts = listed.gather(2, best[..., :1])[..., 0]
        return torch.where(seen - unseen > self._task.margin, firsts[:, 0], firsts[:, 1])

    def choose_threads(self) -> list[torch.dtype]:
        """Two pools of threads can cost more than the second one gains. Gives the dtypes."""
        label, known = partial(self._label, 2 * K, torch.float32), self._task.known
        counts = {1, torch.get_num_threads()}
        self._threads = fastest({n: known.in_turns(partial(label, n), BATCH) for n in counts})
        return list(self._generators)

    def labels(self, size: int, dtype: torch.dtype, most_seconds: float) -> list[int]:
        label = partial(self._label, size, dtype, self._threads)
        return self._task.tested.labelled(label, BATCH, most_seconds)[0]

    def turn(self, size: int, dtype: torch.dtype, least_seconds: float) -> float:
        label = partial(self._label, size, dtype, self._threads)
        return clock.turn(self._task.tested.in_turns(label, BATCH), least_seconds)
