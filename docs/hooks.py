"""For MkDocs: brings the README, the changelog and the examples, which lie outside docs/, in."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    sources = {"index.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md"}
    sources |= {f"examples/{path.name}": path for path in ROOT.glob("examples/*.py")}
    for name, path in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links are written for the repository. In the site, all pages lie in one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")
