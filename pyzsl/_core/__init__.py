"""What every kind of model shares. docs/architecture.md shows how a new kind uses it."""

from pyzsl._core import class_encoders, init, losses, sample_encoders, storage
from pyzsl._core.backbone_encoder import BackboneEncoder
from pyzsl._core.base import BaseModel, ModelState, Update
from pyzsl._core.checkpoint import Checkpoint, StageResult
from pyzsl._core.class_encoders import ClassEmbedding, UnitAttributes
from pyzsl._core.classes import UNKNOWN, Classes, Name, as_several
from pyzsl._core.distributed import ProcessGroup
from pyzsl._core.encoders import Encoders, Sizes
from pyzsl._core.inputs import (
    as_matrix,
    as_samples,
    as_tensor,
    digest,
    full_precision,
    on_host,
    plain_torch,
)
from pyzsl._core.model_selection import ClassKFold, class_folds, harmonic_score, hold_out
from pyzsl._core.networks import is_exported
from pyzsl._core.photo_input import NO_BACKBONE, Photos
from pyzsl._core.protocol import Scored
from pyzsl._core.provenance import Provenance, training_columns
from pyzsl._core.random import BatchSampler, as_seed, seeded
from pyzsl._core.sample_encoders import FeatureSpace, MinMaxSpace, Scatter, class_means
from pyzsl._core.settings import Settings, as_settings, bounded
from pyzsl._core.thresholds import as_rate, threshold, warn_if_few
from pyzsl._core.trainer import Context, Losses, Stage, Terms, Trainer, means, one_cycle, step_count
