import re
import runpy
from pathlib import Path

import pytest
import typer

from pyzsl.cli import _app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if '"CUB' in code:
        (tmp_path / "CUB").symlink_to(request.getfixturevalue("real_data") / "CUB")
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_options_that_are_shown(page):
    commands = typer.main.get_command(_app).commands
    shown = re.findall(
        r"(?:^    |^(?=.* birds/)|`)pyzsl ([\w-]+)([^`\n]*(?:\n {8,}.*)*)",
        page.read_text("utf-8"),
        re.MULTILINE,
    )
    for name, rest in shown:
        known = {flag for own in commands[name].params for flag in own.opts + own.secondary_opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= known


def test_own_model_example_learns_unseen_classes(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_model.py"))
    accuracy, agreement = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > 70
    assert agreement > 90
