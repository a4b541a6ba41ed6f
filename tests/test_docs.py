import re
import runpy
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

import pyzsl
from pyzsl.cli import _app, _options
from pyzsl.explain._config import PRESETS
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._presets import configs_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# An example that trains a model, traces a module or reads real data takes over 0.3 s.
SLOW = re.compile(r'\.fit\(|\.from_module\(|"CUB')


def read(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def examples_of(page):
    """Each stands alone, but the tutorial's continue one another."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return ["\n".join(blocks)] if page.name == "tutorial.md" else blocks


EXAMPLES = [
    pytest.param(
        code, id=f"{page.name}-{number}", marks=pytest.mark.slow if SLOW.search(code) else ()
    )
    for page in PAGES
    if page.name != "service.md"  # which tests/test_service_page.py runs, commands and all
    for number, code in enumerate(examples_of(page))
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


@pytest.fixture(scope="module")
def commands():
    return typer.main.get_command(_app).commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_options_that_are_shown(page, commands):
    shown = re.findall(
        r"(?:^    |^(?=.* birds/)|`)pyzsl ([\w-]+)([^`\n]*(?:\n {8,}.*)*)",
        page.read_text("utf-8"),
        re.MULTILINE,
    )
    for name, rest in shown:
        known = {flag for own in commands[name].params for flag in own.opts + own.secondary_opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= known


def test_formulas_name_functions_that_exist():
    names = re.findall(r"`(pyzsl\.[\w.]+)`", read("formulas.md"))
    assert len(names) > 30
    assert all(callable(resolve_name(name)) for name in names)


def test_every_zero_shot_setting_is_listed_in_its_group_with_its_values():
    configs = [*configs_of("gcm-cf", "fast").values(), *configs_of("tf-vaegan", "fast").values()]
    sections = read("settings.md").split("\n## ")[1:]
    for group, section in zip(fields(Config), sections, strict=True):
        rows = re.findall(r"^\| `(\w+)` \| (\S+) \| (\S+) \| (\S+) \|", section, re.MULTILINE)
        names = group.default.flat() if hasattr(group.default, "flat") else [group.name]
        assert [row[0] for row in rows] == [*names]
        for column, config in enumerate(configs, 1):
            shown = _options.settings_of([f"{row[0]}={row[column]}" for row in rows])
            assert config.changed(shown) == config


def test_every_setting_of_the_explainer_is_listed_with_its_values():
    table = read("explanations.md").partition("| Setting | `fast` | `cub` |")[2].split("\n\n")[0]
    rows = [line.split(" | ") for line in table.replace("`", "").split("\n| ")[1:]]
    for column, config in enumerate(PRESETS.values(), 1):
        pairs = (zip(row[0].split(", "), row[column].split(", "), strict=True) for row in rows)
        shown = _options.settings_of([f"{name}={value}" for own in pairs for name, value in own])
        assert shown.keys() == config.flat().keys()
        assert config.changed(shown) == config


def test_api_reference_has_every_public_name():
    modules = pyzsl, pyzsl.nn, pyzsl.ops
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    listed = re.findall(r"^::: (.*)", read("api.md"), re.MULTILINE)
    assert {*listed, "pyzsl.nn", "pyzsl.ops"} == public


@pytest.mark.slow
def test_own_model_example_learns_unseen_classes(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_model.py"))
    accuracy, agreement = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > 70
    assert agreement > 90
