"""The report: one HTML page with no script and no outside file."""

from base64 import b64encode
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

import pyzsl
from pyzsl._core import plain_torch
from pyzsl._runtime.files import replacing
from pyzsl.explain import Explainer, Reasoner
from pyzsl.metrics.gzsl import Array, Outcome
from pyzsl.nn import outcome_of
from pyzsl.report import _findings, figures
from pyzsl.report.predictions import gate_text
from pyzsl.report.tables import caption_of, evaluation_rows, method_title, score_cells
from pyzsl.zeroshot import Split, ZeroShotModel, evaluate

_ATTRIBUTES = 5


def _embedded(image: Figure | Array) -> str:
    content = BytesIO()
    if isinstance(image, Figure):
        image.savefig(content, format="png", dpi=160)
    else:
        Image.fromarray(image).save(content, "png")
    return f"data:image/png;base64,{b64encode(content.getvalue()).decode()}"


def _charts(outcome: Outcome | None, margin: float, tables: dict[str, Any]) -> dict[str, Figure]:
    charts = {
        "curve": figures.curve_chart(outcome, margin) if outcome and outcome.two_sided else None,
        "gate": outcome and figures.gate_chart(outcome, margin),
    }
    for name, draw in [
        ("classes", figures.classes_chart),
        ("confusions", figures.confusions_chart),
        ("calibration", figures.calibration_chart),
        ("risk_coverage", figures.risk_chart),
    ]:
        charts[name] = draw(tables[name]) if name in tables and len(tables[name]) else None
    return {name: chart for name, chart in charts.items() if chart is not None}


def write_report(
    path: Path,
    model: ZeroShotModel,
    explainer: Explainer | None,
    train: Split | None,
    test: Split | None,
    *,
    title: str,
    baselines: bool,
) -> dict[str, Figure]:
    """Returns its charts. Without `test`, scores are the held-out ones, and samples of `train`."""
    state = model.state_
    predictor, provenance, part = state.fitted, state.provenance, test or train
    assert part is not None
    classes, reasoner = predictor.classes, Reasoner(model, explainer, _ATTRIBUTES)
    cells, caption, out, outcome, margin = None, None, None, None, model.margin_
    tables: dict[str, Any] = {}
    if test is not None or provenance.details.get("held_out"):
        result, out = evaluate(model, train, test, baselines=baselines, progress=True, tables=True)
        tables = result.get("tables", {})
        rows, caption = evaluation_rows(result, provenance.method)
        cells, caption = score_cells(rows), ". ".join(filter(None, [caption, caption_of(result)]))
    if out is not None:
        outcome = outcome_of(out, part.labels, classes.seen)
    elif held := {name: tensor.numpy() for name, tensor in predictor.held_out.items()}:
        margin, outcome = float(held.pop("margin")), Outcome(**held)

    with plain_torch(predictor.model.device):
        painter = _findings.Painter(predictor, train, provenance.image_shape)
        cards = _findings.cards(
            predictor, part, None if out is None else out.label, reasoner, painter
        )
        valid = ~part.x.isnan().any(1)
        mapped, *points = _findings.mapped_classes(predictor, part.x[valid], part.labels[valid])
    charts = _charts(outcome, margin, tables) | {"map": figures.map_chart(*points)}
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"embedded": _embedded, "gate_text": gate_text}
    page = environment.from_string((files(__package__) / "page.html").read_text("utf-8")).render(
        title=title,
        method=method_title(provenance.method),
        version=pyzsl.__version__,
        backbone=provenance.backbone,
        names=classes.titles,
        seen=classes.seen.tolist(),
        samples=len(part.x),
        tested=test is not None,
        cells=cells,
        caption=caption,
        charts=charts,
        worst=tables and _findings.worst_classes(tables),
        confusions=tables and tables["confusions"][: figures.CONFUSIONS].to_dict("records"),
        mapped=list(zip(mapped, figures.COLOURS, strict=False)),
        cards=cards,
        by_distance=predictor.inference.by_distance,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write_text(page, encoding="utf-8", errors="backslashreplace")
    return charts
