"""How a score was obtained: all that a reader needs to trust it, or to compare it with another."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import numpy as np

from pyzsl._core.provenance import Provenance
from pyzsl._io.leaks import Known, Overlap, fingerprints
from pyzsl.metrics.gzsl import Array

# Labelled samples that were scored: features, labels and, if there are any, pictures.
Scored = tuple[Array, Array, Array | None]


def split_digest(known: Known, provenance: Provenance, scored: Scored | None) -> str:
    """Of the training samples, the scored samples, and which of those share a class.

    The order of samples and classes, and the classes' names, do not count.
    """
    trained = known["features"].keys if "features" in known else None
    total = sha256(provenance.training_data_sha256.encode() if trained is None else trained.data)
    if scored is not None:
        keys, classes = fingerprints(scored[0]), np.unique(scored[1], return_inverse=True)[1]
        least = np.full(len(keys), np.iinfo(np.int64).max)
        np.minimum.at(least, classes, keys)
        pairs = np.stack([keys, least[classes]])
        total.update(pairs[:, np.lexsort(pairs)].tobytes())
    return total.hexdigest()[:12]


def _uses(known: Known, scored: Scored | None) -> list[str] | None:
    """What the scored samples have served for. None if the model cannot tell."""
    if scored is None:  # held-out training samples
        return ["settings", "calibration"]
    x, _, pictures = scored
    if not (overlap := Overlap.of(known, x, pictures)).complete:
        return None
    uses = {
        "training": overlap.trained.any(),
        "unlabeled training": "unlabeled" in known and known["unlabeled"].met(x).any(),
        "calibration": overlap.calibrated.any(),
    }
    return [name for name, applies in uses.items() if applies]


def protocol_of(
    provenance: Provenance, known: Known, config: Mapping[str, Any], scored: Scored | None
) -> dict[str, Any]:
    """`config` is the model's `config_`. docs/comparing.md defines the entries."""
    parameters, details = provenance.parameters, provenance.details
    own = {
        n: parameters[n] for n in ("epochs", "latent_size", "k") if parameters.get(n) is not None
    }
    return {
        "method": provenance.method,
        **{name: value for name, value in config.items() if value is not None},
        "given": own | dict(parameters.get("settings") or {}),
        "changed_by": [] if scored is None else list(details.get("changed_by", ())),
        "transductive": bool(details.get("transductive")),
        "split": split_digest(known, provenance, scored),
        "test_samples_used_for": _uses(known, scored),
        "versions": dict(provenance.versions),
    }
