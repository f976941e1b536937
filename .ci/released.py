"""Runs the tests of release 0.1.0 against today's code: old programs must keep working."""

import argparse
import ast
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE = "eb96580"
ROOT = Path(__file__).resolve().parent.parent

# Of PointFlow, only the commands were public. Its other files of tests call its private modules.
FILES = ("tests/test_*.py", "tests/pointflow/test_cli.py")
NOT_PUBLIC = {
    "tests/test_cache.py": "imports the private hk_ode.solvers",
    "tests/test_cpu.py": "likewise",
    "tests/test_tableaux.py": "likewise",
    "tests/test_benchmarks.py": "tests the benchmark's scripts",
}

# Each pinned a result or a refusal that has since been corrected.
CORRECTED: dict[str, str] = {}


def unpack(folder: Path) -> None:
    """The release, less its library and its command line, for which today's stand in.

    The rest of the old PointFlow stays. It writes the runs that today's commands must then read.
    """
    archive = folder / "release.tar"
    subprocess.run(["git", "archive", "--output", archive, RELEASE], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    shutil.rmtree(folder / "hk_ode")
    shutil.copytree(ROOT / "examples/pointflow", folder / "todays_pointflow")
    old = shutil.copytree(folder / "examples/pointflow", folder / "hk_ode_pointflow")
    (old / "cli.py").write_text("from todays_pointflow.cli import main\n")


def tests_in(file: Path) -> Iterator[tuple[str, frozenset[str]]]:
    """Each test's name, and its code with all that it uses of its file, at any remove."""
    definitions: dict[str, list[ast.stmt]] = {}
    for node in ast.parse(file.read_text(encoding="utf-8")).body:
        own = [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
        for name in own or names_in(*getattr(node, "targets", [])):
            definitions.setdefault(name, []).append(node)
    for test in (name for name in definitions if name.startswith("test_")):
        used, new = set(), {test}
        while new:
            used |= new
            new = (
                names_in(*(n for name in new for n in definitions[name])) & set(definitions) - used
            )
        yield test, frozenset(ast.dump(node) for name in used for node in definitions[name])


def names_in(*nodes: ast.AST) -> set[str]:
    """Arguments count too, since they name fixtures."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, "id", None) or getattr(part, "arg", "") for part in parts}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pytest.")
    parser.add_argument("--all", action="store_true", help="also those that are in today's suite")
    args, flags = parser.parse_known_args()
    todays = {code for file in ROOT.glob("tests/*/test_*.py") for _, code in tests_in(file)}
    with TemporaryDirectory() as name:
        unpack(folder := Path(name))
        chosen = [
            f"{path}::{test}"
            for file in sorted(file for pattern in FILES for file in folder.glob(pattern))
            if (path := file.relative_to(folder).as_posix()) not in NOT_PUBLIC
            for test, code in tests_in(file)
            if args.all or code not in todays
        ]
        left_out = [f"--deselect={test}" for test in NOT_PUBLIC | CORRECTED]
        pytest = [sys.executable, "-m", "pytest", "-n", "auto", "--dist=loadfile"]
        return subprocess.run([*pytest, *chosen, *left_out, *flags], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
