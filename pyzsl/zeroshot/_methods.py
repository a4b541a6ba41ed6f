"""The two public estimators, and how a saved one is opened."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyzsl._device import Device, resolve
from pyzsl.data._reading import blaming
from pyzsl.ops._checks import choice
from pyzsl.zeroshot import _storage
from pyzsl.zeroshot._calibration import Calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._presets import RELATIVES
from pyzsl.zeroshot._recipe import Inference
from pyzsl.zeroshot._staged import StagedPredictor

_GCM_CF = "gcm-cf"


class GCMCF(Estimator):
    """Generative causal model with counterfactual faithfulness (Yue et al., CVPR 2021).

    It learns to redraw a sample as any class, and labels the sample by its nearest redrawings.
    Inputs are NumPy arrays, tensors or DataFrames, and results are NumPy arrays.

    Args:
        seed: fixes the result, for one machine and number of threads.
        epochs: of each training run. By default, as for the next two, the preset's own.
        latent_size: of the class-free latent.
        k: the number of classes on each side that the gate averages.
        preset: "fast", or the published settings for "cub", "awa2", "sun", "flo" or "apy".
        settings: changes to the preset, by name. docs/methods.md lists them.
        progress: whether `fit` draws progress bars on standard error.
        device: where the networks train and predict. By default, a GPU if there is one.
        distributed: whether the processes of `torch.distributed`'s default group share each
            training batch. All call `fit` with the same arguments, and all get the model.
    """

    @property
    def _method(self) -> str:
        return _GCM_CF


@dataclass(kw_only=True, eq=False, repr=False)
class TFVAEGAN(Estimator):
    """A VAE-GAN with latent embedding feedback (Narayan et al., ECCV 2020).

    It synthesises features of the unseen classes, and trains softmax classifiers on them.

    Args:
        method: "tf-vaegan", or a relative: "f-vaegan-d2", "f-clswgan", "f-clswgan-decoder",
            "feedback-only", "transform-only", "critic-feedback" or "two-stage-feedback".

    The other arguments are those of `GCMCF`.
    """

    method: str = "tf-vaegan"

    @property
    def _method(self) -> str:
        choice("method", self.method, RELATIVES)
        return self.method


def estimator(method: str, **arguments: Any) -> GCMCF | TFVAEGAN:
    return GCMCF(**arguments) if method == _GCM_CF else TFVAEGAN(method=method, **arguments)


def _predictor(tensors: dict[str, Tensor], config: dict[str, Any]) -> Predictor:
    """The reverse of `Predictor.state`."""
    names, columns = (config["classes"][key] for key in ("names", "columns"))
    classes = Classes(
        tensors.pop("attributes"),
        tensors.pop("seen"),
        names and tuple(names),
        columns and tuple(columns),
        config["classes"]["by_name"],
    )
    how = Inference().changed(config.get("inference") or {"k": config["parameters"]["k"]})
    # Built without memory: the file's tensors decide what is allocated, not its metadata.
    with torch.device("meta"):
        model = GenerativeModel(Architecture(**config["architecture"]))
    latents = tensors.pop("latents", torch.zeros(1, model.architecture.latent_size))
    real, layers = _storage.take("real", tensors), _storage.take("classifiers", tensors)
    model.load_state_dict(tensors, assign=True)
    parts = model.requires_grad_(False), classes, Calibration(**config["calibration"]), latents, how
    return (
        StagedPredictor(*parts, Real(**real), layers) if real or how.staged else Predictor(*parts)
    )


def load(folder: str | os.PathLike[str], *, device: Device = None) -> GCMCF | TFVAEGAN:
    """Opens a model that `save` wrote. Nothing is unpickled. `device` is as in `GCMCF`."""
    file, place = _storage.locate(Path(folder)), resolve(device)
    with blaming(file):
        tensors, config = _storage.read(file)
        try:
            if config["method"] not in (_GCM_CF, *RELATIVES):
                raise ValueError(f"holds a {config['method']!r} model; upgrade pyzsl to open it")
            model = estimator(config["method"], **config["parameters"], device=device)
            model._history = {n: t.tolist() for n, t in _storage.take("history", tensors).items()}
            model._fitted = _predictor(tensors, config)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"damaged: its configuration and tensors do not fit ({error})"
            ) from error
    model._predictor.model.to(place)
    model._record = config
    return model
