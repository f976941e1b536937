"""MkDocs hooks, so that the pages can be plain Markdown whose links work in the repository too."""

import html
import os
import posixpath
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
# Files from outside docs/ that become pages of the site.
GUESTS = {ROOT / name: name.lower() for name in ("CHANGELOG.md", "CONTRIBUTING.md")} | {
    path: f"source/{path.stem}.md"
    for path in [*(ROOT / "examples").glob("*.py"), ROOT / "examples/pointflow/minimal.py"]
}


def on_pre_build(config: Any) -> None:
    """Copies the examples' code and results into the pages. In CI, they must be there already."""
    mode = "--check" if os.getenv("CI") else "-r"
    cog = [sys.executable, "-m", "cogapp", mode, "-P", "--verbosity=1", "-I", f"{DOCS}/tools"]
    pages = [DOCS / "index.md", *DOCS.glob("tutorials/*.md")]
    subprocess.run([*cog, "-p", "from excerpts import code, result", *pages], check=True)


def on_files(files: Any, config: Any) -> None:
    for path, uri in GUESTS.items():
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".py":
            text = f"# {path.relative_to(ROOT).as_posix()}\n\n```python\n{text}```\n"
        files.append(File.generated(config, uri, content=text))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Turns links between files into links between pages."""
    own = page.file.src_uri
    source = next((path for path, uri in GUESTS.items() if uri == own), DOCS / own)

    def relinked(match: re.Match) -> str:
        target = (source.parent / match[0]).resolve()
        uri = GUESTS.get(target) or target.relative_to(DOCS).as_posix()
        return posixpath.relpath(uri, posixpath.dirname(own) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(md|py|png)(?=[#)])", relinked, markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Sets formulas as MathML, which a browser shows with no script and no network."""

    def mathml(match: re.Match) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(r'<(div|span) class="arithmatex">\\.(.*?)\\.</\1>', mathml, content, flags=re.S)
