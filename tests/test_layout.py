"""The rules of CONTRIBUTING.md on what each part of the library may import."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hk_ode

pytestmark = pytest.mark.core

ROOT = Path(hk_ode.__file__).parent
LOWEST_FIRST = [
    "_jax",
    "_tracing",
    "_inputs",
    "_dense",
    "_solution",
    "_switches",
    "_methods",
    "_controllers",
    "_loop",
    "_adjoints",
    "_primitives",
    "_backends",
    "_solvers",
    "_run",
    "_odeint",
    "flows",
    "density",
    "__init__",
]


def imports():
    """Each file, as a path from the package, with the dotted name of each thing that it imports."""
    for path in sorted(ROOT.rglob("*.py")):
        file = path.relative_to(ROOT)
        package = ".".join(["hk_ode", *file.parent.parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((file, f"{module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    for file, name in imports():
        if name.startswith("hk_ode."):
            part, imported = Path(file.parts[0]).stem, name.split(".")[1]
            assert LOWEST_FIRST.index(imported) <= LOWEST_FIRST.index(part), (file, name)


def test_private_names_of_jax_and_haiku_have_one_file_each():
    users = {(name.split(".")[0], file.as_posix()) for file, name in imports() if "._src" in name}
    assert users == {("jax", "_jax/private.py"), ("haiku", "_tracing/haiku_frame.py")}


def test_flows_take_only_public_names():
    """`StateUpdates` is no more than the annotation of their argument `state_updates`."""
    taken = {
        name.rpartition(".")[2]
        for file, name in imports()
        if file.parts[0] in ("flows", "density") and name.startswith("hk_ode._")
    }
    assert "solve" in taken and taken <= {*hk_ode.__all__, "StateUpdates", "SwitchPolicy"}
