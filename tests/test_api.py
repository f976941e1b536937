"""What users may rely on. An entry of `public_api.txt` may be added or extended, never broken."""

import inspect
import re
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import hk_ode
import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli

pytestmark = pytest.mark.core

PINNED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def signature(fn):
    def plain(p):
        default = p.default if p.default is p.empty else getattr(p.default, "__name__", p.default)
        return p.replace(annotation=p.empty, default=default)

    parameters = [plain(p) for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


def library():
    for name in hk_ode.__all__:
        value = getattr(hk_ode, name)
        if name in ("Solver", "SolveError"):
            yield name
        elif name == "Status":
            yield from (f"Status.{status.name} = {status.value}" for status in value)
        else:
            yield name + signature(value)
        if isinstance(value, type) and issubclass(value, hk.Module):
            for method, fn in inspect.getmembers(value, inspect.isfunction):
                if method == "__call__" or not (
                    method.startswith("_") or hasattr(hk.Module, method)
                ):
                    yield f"{name}.{method}{signature(fn)}"


def pointflow_library():
    for name in pointflow.__all__:
        value = getattr(pointflow, name)
        yield f"hk_ode_pointflow.{name}{'' if isinstance(value, type) else signature(value)}"
    for method, fn in vars(pointflow.Model).items():
        if not method.startswith("_"):
            yield f"hk_ode_pointflow.Model.{method}{signature(fn) if callable(fn) else ''}"


def test_names_and_signatures():
    found = [*library(), *pointflow_library()]
    assert sorted(found) == sorted(line for line in PINNED if not line.startswith("$"))


def test_every_name_is_documented():
    page = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")
    documented = re.findall(r"^::: \w+\.(\w+)$", page, re.M)
    assert sorted(documented) == sorted([*hk_ode.__all__, *pointflow.__all__])


def test_the_version_is_the_commands_and_the_changelogs(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"hk_ode {hk_ode.__version__}\n"
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (?!Unreleased$)(.+)", changelog, re.M)[0] == hk_ode.__version__


def test_parameter_names():
    def model(x):
        cnf = hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([5])), train_T=True)
        hk_ode.CNF(hk_ode.ODEfunc(lambda y, t: hk_ode.ODELayer(2, "ignore")(y, t)))(x)
        return hk_ode.SequentialFlow([hk_ode.MovingBatchNorm(), cnf])(x, context=jnp.ones(3))

    shapes = jax.eval_shape(
        hk.transform_with_state(model).init, jax.random.key(0), jnp.ones((4, 2))
    )
    params, state = jax.tree.map(lambda x: x.shape, shapes)

    def layer(n, m):
        return {"w": (n, m), "b": (m,), "gate_w": (4, m), "gate_b": (m,), "shift_w": (4, m)}

    assert params == {
        "cnf": {"sqrt_end_time": ()},
        "moving_batch_norm": {"weight": (2,), "bias": (2,)},
        "ode_func_1/ode_layer": {"w": (2, 2), "b": (2,)},
        "ode_net/layer_0": layer(2, 5),
        "ode_net/layer_1": layer(5, 2),
    }
    assert state == {"moving_batch_norm": {"mean": (2,), "var": (2,)}}


@pytest.mark.parametrize(
    "line", [p for p in PINNED if p.startswith("$")], ids=lambda p: p.split()[1]
)
def test_commands_keep_their_flags(line, capsys):
    _, command, *flags = line.split()
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert set(flags) <= set(re.findall(r"--[\w.-]+", capsys.readouterr().out))
