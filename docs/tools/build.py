"""Builds the manual into site/, and fails on any warning or broken link.

The pages are plain Markdown whose links work in the repository too. Zensical builds the site from
a copy of them, to which this script adds the changelog, the contributors' guide and the examples.
"""

import argparse
import html
import os
import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path

from latex2mathml.converter import convert

ROOT = Path(__file__).resolve().parents[2]
DOCS, COPY, SITE = ROOT / "docs", ROOT / "build/docs", ROOT / "site"
# These files from outside docs/ also become pages of the site.
EXTRA_PAGES = {ROOT / name: name.lower() for name in ("CHANGELOG.md", "CONTRIBUTING.md")} | {
    path: f"source/{path.stem}.md"
    for path in [*(ROOT / "examples").glob("*.py"), ROOT / "examples/pointflow/minimal.py"]
}


def update_excerpts() -> None:
    """Copies the examples' code and results into the pages. In CI, they must be there already."""
    mode = "--check" if os.getenv("CI") else "-r"
    cog = [sys.executable, "-m", "cogapp", mode, "-P", "--verbosity=1", "-I", f"{DOCS}/tools"]
    pages = [DOCS / "index.md", *DOCS.glob("tutorials/*.md")]
    subprocess.run([*cog, "-p", "from excerpts import code, result", *pages], check=True)


def copy_pages() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(DOCS, COPY, ignore=shutil.ignore_patterns("tools", "*.txt", "__pycache__"))
    (COPY / "source").mkdir()
    pages = {path: path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md")} | EXTRA_PAGES
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.M)
    wanted = {uri for uri in pages.values() if not uri.startswith("source/")}
    if unmatched := sorted(wanted ^ set(listed)):  # Zensical does not check this.
        sys.exit(f"The nav in mkdocs.yml and the pages differ in: {', '.join(unmatched)}")
    for path, uri in pages.items():
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".py":
            text = f"# {path.relative_to(ROOT).as_posix()}\n\n```python\n{text}```\n"
        (COPY / uri).write_text(with_site_links(text, path, uri), encoding="utf-8")


def with_site_links(markdown: str, source: Path, own_uri: str) -> str:
    """Turns links between files into links between pages."""

    def relinked(match: re.Match) -> str:
        target = (source.parent / match[0]).resolve()
        uri = EXTRA_PAGES.get(target) or target.relative_to(DOCS).as_posix()
        return posixpath.relpath(uri, posixpath.dirname(own_uri) or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(md|py|png)(?=[#)])", relinked, markdown)


def typeset_formulas() -> None:
    """Converts formulas to MathML, which a browser shows without a script or a network."""

    def mathml(match: re.Match) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    formula = re.compile(r'<(div|span) class="arithmatex">\\.(.*?)\\.</\1>', re.S)
    for page in SITE.rglob("*.html"):
        page.write_text(formula.sub(mathml, page.read_text(encoding="utf-8")), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quiet", action="store_true", help="print nothing unless the build fails")
    quiet = parser.parse_args().quiet
    update_excerpts()
    copy_pages()
    zensical = [sys.executable, "-m", "zensical", "build", "--strict", "--clean"]
    result = subprocess.run(zensical, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    # Zensical's strict mode does not count warnings about docstrings.
    failed = result.returncode or re.search(rb"^(griffe|mkdocs\w+):", result.stdout, re.M)
    if failed or not quiet:
        sys.stdout.buffer.write(result.stdout)
    if failed:
        sys.exit("The manual did not build cleanly.")
    typeset_formulas()


if __name__ == "__main__":
    main()
