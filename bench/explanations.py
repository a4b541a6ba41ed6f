"""The explainer's variants on CUB's captions, and explanations of unseen classes.

`variants` takes the explanation paper's split. `unseen` trains on the 150 seen classes of the
proposed split, and scores the other 50. Variants share the stages that they have in common, and
OUT keeps those, so a run goes on where it stopped. Each row's sentences are written there too.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import pyzsl
from pyzsl._core import Checkpoint, Classes, Context
from pyzsl._io.captions import with_caption_split
from pyzsl.explain._builder import ExplainerBuilder
from pyzsl.explain._config import PRESETS, VARIANTS, config_of
from pyzsl.explain._evaluate import Judge, human_scores
from pyzsl.explain._model import Decoding
from pyzsl.explain._text import as_captions
from pyzsl.report.tables import sentences_table, show

WITH_CIDER = {"cider_weight": 6.5}


class Trial:
    def __init__(self, data, captions, test, out, **changes):
        self.data, self.captions = data, as_captions(captions, len(captions))
        self.classes, self.rows = Classes.read(data, data.train_labels, None, len(data.train))
        self.out, self.changes, self.results = out, changes, {}
        checkpoint = Checkpoint(out, PRESETS["fast"].flat(), resume=out.exists())
        self.context = Context(0, torch.device("cpu"), checkpoint=checkpoint)
        self.x, self.truth = torch.tensor(data.features[test]), torch.tensor(data.labels[test])
        self.references = [self.captions[row] for row in test]
        self.judge = Judge(
            self.references, self.truth, self.context._replace(checkpoint=Checkpoint())
        )
        self.classifier = self.builder(PRESETS["fast"]).classifier()[0]

    def builder(self, config):
        x, own = torch.tensor(self.data.train_features), [self.captions[r] for r in self.data.train]
        return ExplainerBuilder(x, self.rows, own, self.classes, config, self.context)

    def fit(self, variant, **changes):
        config = config_of("fast", variant).changed(self.changes | changes)
        return self.builder(config).captioner(VARIANTS[variant], self.classifier)[0]

    def note(self, title, found):
        self.results[title] = found
        print(json.dumps({title: found}), flush=True)

    def score(self, title, captioner, rows=None):
        rows = captioner.top(self.x)[:, 0] if rows is None else rows
        said = captioner.caption(self.x, rows, Decoding())
        (self.out / f"{title}.txt").write_text("\n".join(said), "utf-8")
        right = 100 * float((rows == self.truth).double().mean())
        self.note(title, self.judge.scores(said, with_meteor=True) | {"label_accuracy": right})

    def score_people(self):
        context = self.context._replace(checkpoint=Checkpoint())
        self.note("human", human_scores(self.references, self.truth, context, with_meteor=True))

    def score_contrasts(self, captioner, pairs):
        """A reason is true if the sample's captions give it. It tells the classes apart if more
        of the label's samples have it than of the rival's."""
        claims, truth = captioner.guide.claims, self.truth.tolist()
        wording = dict(zip(claims.columns, claims.predicates, strict=True))
        given = [
            {wording.get(claim) for caption in own for claim in claims.grammar.claims(caption)}
            for own in self.references
        ]
        sizes = Counter(truth)
        uses = Counter((row, said) for row, own in zip(truth, given, strict=True) for said in own)
        reasons = captioner.reasons(self.x, *pairs.T)
        verdicts = [
            (said in own, uses[label, said] / sizes[label] > uses[rival, said] / sizes[rival])
            for (label, rival), found, own in zip(pairs.tolist(), reasons, given, strict=True)
            for said in found
        ]
        true, telling = np.mean(verdicts, axis=0)
        share = np.mean([*map(bool, reasons)])
        print(
            f"Contrasts for {share:.1%}; of their reasons, {true:.1%} true, {telling:.1%} telling"
        )


def variants(folder, data, captions, out):
    data = with_caption_split(folder / "captions", data)
    trial = Trial(data, captions, data.test, out, embed_classes=True)
    trial.score("grounded", full := trial.fit("grounded"))
    trial.score_contrasts(full, full.top(trial.x))
    trial.score_people()
    trial.score("explanation, CIDEr reward", trial.fit("explanation", **WITH_CIDER))
    for name in ("listener_weight", "grounding_weight", "phrase_weight"):
        trial.score(f"{name}=0", trial.fit("grounded", **{name: 0}))
    for variant in [*VARIANTS][1:]:
        trial.score(variant, trial.fit(variant))
    return trial.results


def unseen(folder, data, captions, out):
    trial = Trial(data, captions, data.test[~data.seen[data.test_labels]], out)
    trial.score("grounded", full := trial.fit("grounded"))
    model = trial.classifier.model
    pairs = torch.tensor(model.gate(trial.x).unseen_classes[:, :2])
    trial.score("grounded, best unseen label", full, pairs[:, 0])
    trial.score("grounded, true label", full, trial.truth)
    trial.score_contrasts(full, pairs)
    trial.score_people()
    trial.score("explanation, CIDEr reward", trial.fit("explanation", **WITH_CIDER))
    trial.score("description", trial.fit("description"))
    return trial.results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["variants", "unseen"])
    parser.add_argument("data", type=Path, help="CUB's folder, with `captions` in it")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    dataset = pyzsl.load_dataset(arguments.data)
    sentences = pyzsl.load_captions(arguments.data / "captions", dataset)
    task = {"variants": variants, "unseen": unseen}[arguments.task]
    with torch.no_grad():
        table = task(arguments.data, dataset, sentences, arguments.out / arguments.task)
    show(sentences_table(table, "Test scores"))
