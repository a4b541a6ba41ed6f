"""Made-up photos of coloured marks, and a small backbone that needs no download."""

import itertools

import numpy as np
import torch
from PIL import Image

HOSTILE = '<img src=x onerror=document.title="owned">'
LEVELS = [rgb for rgb in itertools.product((0, 1, 2), repeat=3) if sum(rgb) in (2, 3)]
NAMES = [HOSTILE, "=1+1", *(f"kind {''.join(map(str, rgb))}" for rgb in LEVELS[2:])]
UNSEEN = [NAMES[3], NAMES[8]]


def save_backbone(folder, seed=0):
    import transformers

    torch.manual_seed(seed)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic"
    )
    transformers.ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}'
    )


def save_photos(folder):
    """`train`, `test` and `attributes.csv`, whose rows are in another order than the folders."""
    rng = np.random.default_rng(0)
    for name, rgb in zip(NAMES, LEVELS, strict=True):
        for side, count in [("train", 8 * (name not in UNSEEN)), ("test", 3)]:
            for number in range(count):
                pixels = (
                    40 + 80 * np.array(rgb) + rng.normal(0, 4, 3) + rng.normal(0, 9, (40, 48, 3))
                )
                (folder / side / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                    folder / side / name / f"{number}.png"
                )
    rows = [
        f"{name.upper() if name[0] == 'k' and name not in UNSEEN else name};{r * 50} %;{g},5;{b}"
        for name, (r, g, b) in zip(NAMES, LEVELS, strict=True)
    ]
    (folder / "attributes.csv").write_text("\n".join(["Kind;red;green;blue", *rows[::-1]]))
