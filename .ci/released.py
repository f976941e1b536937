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
    "tests/test_api.py::test_every_name_is_documented": "reads the release's own manual",
    "tests/test_lift.py::test_a_missing_private_name": "imports the private hk_ode._lift",
}

# Each pinned what has since been corrected or added to. Today's suite has a successor of each.
CORRECTED = {
    "tests/test_failure.py::test_s5_steps_that_are_recomputed_at_the_step_limit": (
        "gives a gradient only the steps that the value needs. It now has its own error control"
    ),
    "tests/test_gradients.py::test_a_checkpoint_budget_changes_no_gradient": (
        "likewise: with that control, one lane needs more than its mxstep of 500"
    ),
    "tests/test_solves.py::test_s18_a_large_leaf_does_not_loosen_a_small_one[Tsit5": (
        "pins the rounding of unoptimised code. Both of the errors that it compares are within "
        "the tolerance"
    ),
    "tests/pointflow/test_cli.py::test_evaluate_scores_a_gaussian_at_its_entropy": (
        "pins the set of keys. `split` and `shapes` now say what was scored"
    ),
    "tests/pointflow/test_cli.py::test_compare_and_inspect": (
        "likewise: `samples` and `references` now give the sizes of the sets"
    ),
    "tests/test_api.py::test_names_and_signatures": (
        "allows no new name or argument. `broken_signatures` below checks that the old ones hold"
    ),
}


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


def broken_signatures(folder: Path) -> list[str]:
    """The release's pinned signatures with which a call might not work as it did."""

    def read(root: Path) -> Iterator[tuple[str, list[str], set[str]]]:
        for line in (root / "tests/public_api.txt").read_text(encoding="utf-8").splitlines():
            if not line.startswith("$"):  # The released tests check the commands' flags.
                name, _, arguments = line.removesuffix(")").partition("(")
                positional, _, keywords = arguments.partition("*")
                yield name, positional.replace(",", " ").split(), set(keywords.split(", ")) - {""}

    today = {name: (positional, keywords) for name, positional, keywords in read(ROOT)}
    return [
        name
        for name, positional, keywords in read(folder)
        if name not in today
        or today[name][0][: len(positional)] != positional
        or not keywords <= today[name][1]
    ]


def tests_in(file: Path) -> Iterator[tuple[str, str]]:
    """Each test's name, and its code with its parameters."""
    for node in ast.parse(file.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            body = node.body[bool(ast.get_docstring(node)) :]
            cases = [mark for mark in node.decorator_list if "parametrize" in ast.dump(mark)]
            yield node.name, "".join(map(ast.dump, [*cases, *body]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pytest.")
    parser.add_argument("--all", action="store_true", help="also those that are in today's suite")
    args, flags = parser.parse_known_args()
    todays = {code for file in ROOT.glob("tests/**/test_*.py") for _, code in tests_in(file)}
    with TemporaryDirectory() as name:
        unpack(folder := Path(name))
        if broken := broken_signatures(folder):
            sys.exit(f"Released calls of {', '.join(broken)} may break. Only add to a signature.")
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
