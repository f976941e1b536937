"""The code in the documentation runs, its commands exist, and its links resolve."""

import re
from pathlib import Path

import jax
import pytest

from hk_ode_pointflow import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    """Returns a page's code blocks, except those copied from an example, which has its own test."""
    text = re.sub(r"\[\[\[cog .*?\[\[\[end", "", page.read_text(encoding="utf-8"), flags=re.S)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.unoptimized
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # NNX may fail to import on the newest JAX, which must not skip a page's other blocks.
    for block in sorted(blocks(page, "python"), key=lambda block: "import nnx" in block):
        if "import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, str(page), "exec", dont_inherit=True), {"__name__": "__main__"})


def test_the_readme_program_fails_with_jax_odeint():
    program = blocks(PAGES[0], "python")[0]
    stock = program.replace("from hk_ode import odeint", "from jax.experimental.ode import odeint")
    assert stock != program
    with pytest.raises(jax.errors.UnexpectedTracerError):
        exec(stock, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_commands_exist_with_their_flags(page, capsys):
    """The commands train for minutes on the reader's files, so they are checked but not run."""
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for command, rest in re.findall(r"hk-ode-pointflow (\w+)([^#\n]*)", text):
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        flags = re.compile(r"--[a-z][\w.-]*")
        assert set(flags.findall(rest)) <= set(flags.findall(capsys.readouterr().out))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
