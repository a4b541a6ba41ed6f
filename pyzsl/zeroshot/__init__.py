"""Zero-shot models: training, prediction and evaluation."""

# What `__all__` lacks is for pyzsl's other packages, and may change in any release.
from pyzsl.zeroshot._answers import drawn_rows
from pyzsl.zeroshot._baselines import Baselines
from pyzsl.zeroshot._classifiers import synthesise
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._contrast import Contrast, contrasts
from pyzsl.zeroshot._estimator import GCMCF, TFVAEGAN, ZeroShotModel, model_of
from pyzsl.zeroshot._evaluate import (
    Split,
    best_epoch,
    check_unseen,
    drop_meaningless,
    evaluate,
    recognise,
    without_leaks,
)
from pyzsl.zeroshot._fit import Problem, choose_recipe, train, unseen_test_features
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._predictor import EXACT, Predictor, as_mode
from pyzsl.zeroshot._presets import implied
from pyzsl.zeroshot._rejection import unknown_scores
from pyzsl.zeroshot._shared import SharedWork

__all__ = ["GCMCF", "TFVAEGAN", "Contrast"]
