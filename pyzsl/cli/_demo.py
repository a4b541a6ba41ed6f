"""`pyzsl demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pyzsl.cli._options import DeviceOption

_PICTURED = 12


def demo(
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder for the picture, the model and the dataset."),
    ] = Path("pyzsl-demo"),
    device: DeviceOption = None,
) -> None:
    """Learn to read accented letters that training never saw. Needs no download."""
    import numpy as np

    import pyzsl
    from pyzsl._bench import speedup
    from pyzsl._core.storage import prepare_folder
    from pyzsl._io.glyphs import GLYPH_SHAPE, accented_letters
    from pyzsl._runtime.device import resolve
    from pyzsl.cli._trained_on import remember
    from pyzsl.report._counterfactuals import draw_counterfactuals
    from pyzsl.report._tables import evaluation_table, show

    place = resolve(device)
    prepare_folder(out / "model")
    data = accented_letters()
    data.save(out / "letters.npz")
    print(f"Accented letters: {data}", flush=True)

    model = pyzsl.GCMCF(progress=True, device=place)
    model.fit(data.train_features, data.train_labels, data)
    remember(model, out / "model", data, {"path": out / "letters.npz"})
    model.save(out / "model")
    show(evaluation_table(pyzsl.evaluate(model, data, progress=True)))

    sizes = model._predictor.model.architecture
    shape = 64, len(data.attributes), sizes.hidden_size, sizes.width
    ratios = speedup(shape, place)
    print(
        f"The fused gate ran {ratios['chunked']:.1f}x as fast as hand-chunked PyTorch and "
        f"{ratios['eager']:.1f}x as fast as eager PyTorch, at (B, C, H, D) = {shape}."
    )

    rng, is_seen = np.random.default_rng(0), data.seen[data.test_labels]
    rows = [
        rng.choice(data.test[side], _PICTURED // 2, replace=False) for side in (is_seen, ~is_seen)
    ]
    draw_counterfactuals(
        model, data, np.concatenate(rows), GLYPH_SHAPE, out / "counterfactuals.png"
    )
    print(f"Wrote {out / 'counterfactuals.png'}, {out / 'model'} and {out / 'letters.npz'}")
