"""The rules that keep PointFlow a library with a thin command line over it."""

import ast
import re
from pathlib import Path

import pytest

from hk_ode_pointflow.cli.console import as_flags

from . import tiny

ROOT = tiny.SCRIPT.with_name("hk_ode_pointflow")
LIBRARY = [file for file in sorted(ROOT.rglob("*.py")) if ROOT / "cli" not in file.parents]
# Each part may import only those before it.
ORDER = ["errors", "atomic", "cores", "progress", "config", "plots", "metrics", "data", "model"]
ORDER += ["storage", "inference", "training", "selection", "evaluation", "loaded", "api"]
ORDER += ["__init__", "cli"]
ONLY_FOR_THE_COMMAND_LINE = {
    "printing": r"\bprint\(|\bsys\.std|\b(import|from) (tqdm|tyro)|\blogging\.(?!getLogger)\w+\(",
    "exiting": r"\b_?exit\(|SystemExit",
    "naming a flag": r"(?<![\w-])--[a-z]",
    "changing the process": r"environ\b|putenv|chdir|config\.update|distributed\.init",
}


@pytest.mark.parametrize("deed", ONLY_FOR_THE_COMMAND_LINE)
def test_the_library_leaves_the_terminal_and_the_process_to_the_command_line(deed):
    pattern = ONLY_FOR_THE_COMMAND_LINE[deed]
    assert [file for file in LIBRARY if re.search(pattern, file.read_text())] == []


def test_imports_point_one_way():
    for file in LIBRARY:
        part, *below = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > len(below):
                for name in [node.module] if node.module else [a.name for a in node.names]:
                    assert name.partition(".")[0] in ORDER[: ORDER.index(part)], (file, name)


def test_every_option_that_a_message_names_exists():
    pinned = (Path(__file__).parent.parent / "public_api.txt").read_text()
    named = {name for f in LIBRARY for name in re.findall(r"`([a-z][\w.]*)=", f.read_text())}
    assert len(named) > 15
    python_only = {"codes", "progress", "training"}
    flags = set(re.findall(r"--[\w.-]+", pinned))
    assert {name for name in named if as_flags(f"`{name}=`") not in flags} == python_only
