import json

import pytest
import typer
from PIL import Image
from rich.console import Console
from typer.testing import CliRunner

from pyzsl._bench import Case, Result, Shape, Timing
from pyzsl._bench.environment import describe
from pyzsl.cli._tools import bench
from pyzsl.report import speed


def invoke(*arguments):
    app = typer.Typer()
    app.command()(bench)
    quick = ["--shape", "3,20,8,8", "--rounds", "1", "--no-compile"]
    return CliRunner().invoke(app, [*quick, *arguments], catch_exceptions=False)


@pytest.mark.slow
def test_json_is_printed_alone_and_saved_with_a_plot(tmp_path):
    folder = tmp_path / "new" / "folder"
    report = json.loads(invoke("--op", "gate", "--op", "topk", "--json", "--out", folder).stdout)
    assert report == json.loads((folder / "bench.json").read_text())
    assert report["environment"] == describe()
    assert report["search"] is None
    gate, topk = report["cases"]
    assert (gate["sizes"], topk["sizes"]) == ({"B": 3, "C": 20, "H": 8, "D": 8}, {"B": 3, "C": 20})
    assert gate["contenders"][gate["rival"]]["speedup"] == 1
    assert list(topk["contenders"]) == ["pyzsl", "pyzsl-torch", "masked-topk"]
    with Image.open(folder / "bench.png") as image:
        assert image.format == "PNG"


@pytest.mark.slow
def test_table_marks_the_rival():
    assert "masked-topk *" in invoke("--op", "topk").stdout


def test_unusable_folder_is_refused_before_measuring(tmp_path, monkeypatch):
    monkeypatch.setattr("pyzsl._bench.measure", lambda *_, **__: pytest.fail("it measured"))
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file: it is not a folder"):
        invoke("--out", tmp_path / "file")


def test_table_and_plot_survive_a_skipped_rival():
    case = Case("loss", Shape(1, 2, 3, 4))
    results = [Result(case, {"pyzsl": Timing([0.25])}, {"eager": "no [/room]"})]
    console = Console(width=80, record=True)
    console.print(speed.table(results, describe()))
    text = console.export_text()
    assert "eager skipped: no [/room]" in text
    assert " 250 " in text
    (bar,) = speed.plot(results, describe()).axes[0].patches
    assert bar.get_width() == 250
