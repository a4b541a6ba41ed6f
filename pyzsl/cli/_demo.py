"""`pyzsl demo`: reading characters that training never saw, from their pixels."""

from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import pyzsl
from pyzsl.cli._options import DeviceOption, EpochsOption, SeedOption, refuse

if TYPE_CHECKING:
    import torch

_PICTURED = 12


def _drawn(
    task: str, ids: Path | None, fonts: Path | None
) -> tuple["pyzsl.Dataset", "pyzsl.Dataset | None", Path | None]:
    """The task, the same with test samples in new fonts, and a font for its classes' names."""
    from pyzsl._io import glyphs, scripts

    if task == "letters":
        refuse("--task letters", ids=ids, fonts=fonts)
        return glyphs.accented_letters(), None, None
    if task == "hangul":
        refuse("--task hangul", ids=ids)
        return scripts.hangul(fonts or scripts.FONT_FOLDER)
    if ids is None:
        raise ValueError(
            "--task hanzi needs --ids, the path of BabelStone's IDS.TXT, which describes the "
            "characters: https://www.babelstone.co.uk/CJK/IDS.TXT"
        )
    return scripts.hanzi(ids, fonts or scripts.FONT_FOLDER)


def _show_speed(model: "pyzsl.GCMCF", device: "torch.device") -> None:
    from pyzsl._bench import speedup

    sizes = model.state_.fitted.model.architecture
    # Eager PyTorch holds every pair at once, so many classes get few samples.
    classes = len(model.classes_)
    shape = min(64, 1 + 2**16 // classes), classes, sizes.hidden_size, sizes.width
    ratios = speedup(shape, device)
    print(
        f"The fused gate ran {ratios['chunked']:.1f}x as fast as hand-chunked PyTorch and "
        f"{ratios['eager']:.1f}x as fast as eager PyTorch, at (B, C, hidden, D) = {shape}."
    )


def demo(
    task: Annotated[
        Literal["letters", "hangul", "hanzi"],
        typer.Option(
            case_sensitive=False,
            help="538 accented letters, 11,172 Korean syllables or 20,902 Chinese characters.",
        ),
    ] = "letters",
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder for the picture, the model and the dataset."),
    ] = Path("pyzsl-demo"),
    ids: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For hanzi: BabelStone's IDS.TXT.")
    ] = None,
    fonts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Of the fonts, if not /usr/share/fonts.")
    ] = None,
    seed: SeedOption = 0,
    epochs: EpochsOption = None,
    device: DeviceOption = None,
) -> None:
    """Learn to read characters that training never saw. The letters need no download."""
    import numpy as np

    from pyzsl._core import storage
    from pyzsl._io.load import noting_files
    from pyzsl._runtime.device import resolve
    from pyzsl.report.figures import draw_counterfactuals
    from pyzsl.report.tables import choice_sentence, evaluation_table, show

    place, (data, new, font) = resolve(device), _drawn(task, ids, fonts)
    storage.prepare_folder(out / "model")
    data.save(file := out / f"{task}.npz")
    print(f"{task.capitalize()}: {data}", flush=True)

    model = pyzsl.GCMCF(seed=seed, epochs=epochs, progress=True, device=place)
    start = perf_counter()
    model.fit(data.train_features, data.train_labels, noting_files(data, path=file))
    print(f"Trained in {(perf_counter() - start) / 60:.1f} minutes.")
    print(choice_sentence(model.choice_))
    model.save(out / "model")
    show(evaluation_table(pyzsl.evaluate(model, data, progress=True)))
    if new is not None:
        new.save(out / "new-fonts.npz")
        print(f"In a font family that training never saw ({out / 'new-fonts.npz'}):")
        show(evaluation_table(pyzsl.evaluate(model, new, progress=True)))
    _show_speed(model, place)

    rng, is_seen = np.random.default_rng(0), data.seen[data.test_labels]
    rows = [
        rng.choice(data.test[side], _PICTURED // 2, replace=False) for side in (is_seen, ~is_seen)
    ]
    draw_counterfactuals(model, data, np.concatenate(rows), out / "counterfactuals.png", font)
    print(f"Wrote {out / 'counterfactuals.png'}, {out / 'model'} and {file}")
