"""The two public estimators."""

from dataclasses import dataclass
from typing import Any

from pyzsl._checks import choice
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._presets import RELATIVES

_GCM_CF = "gcm-cf"
METHODS = (_GCM_CF, *RELATIVES)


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
