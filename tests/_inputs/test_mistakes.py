"""The errors for common mistakes name the remedy."""

import math
import re
import traceback

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hk_ode import CNF, RK4, Diffrax, Dopri5, Event, JaxDopri5, ODEfunc, ODEnet, lift, odeint, solve

pytestmark = pytest.mark.unoptimized
KEY, X = jax.random.key(0), np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)


def init(fn):
    return hk.transform(fn).init(KEY)


def test_a_field_with_the_time_first():
    with pytest.warns(UserWarning, match="Swap"), pytest.raises(TypeError, match="state first"):
        init(lambda: odeint(lambda t, y: hk.Linear(2)(y), X, [0, 1]))
    with pytest.warns(UserWarning, match=r"takes \(t, y\)"):  # A scalar state raises no error.
        odeint(lambda t, y: -y, 1.0, [0])


@pytest.mark.parametrize(
    "module",
    [lambda: hk.nets.MLP([2]), lambda: hk.Linear(2), lambda: hk.Sequential([hk.Linear(2)])],
    ids=["mlp", "linear", "sequential"],
)
def test_a_module_that_takes_no_time(module):
    with pytest.raises(TypeError, match=r"lambda y, t: module\(y\)"):
        init(lambda: odeint(module(), X, [0, 1]))
    with pytest.raises((TypeError, ValueError), match=r"lambda y, t: module\(y\)"):
        init(lambda: CNF(ODEfunc(module())).log_prob(X))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: CNF(ODEfunc(ODEnet([2]))).log_prob({"a": X}), "one array.*concatenate"),
        (lambda: CNF(ODEfunc(ODEnet([2]))).sample(100), r"sample\(\(100, d\)\)"),
        (lambda: solve(jnp.add, X, [0], solver=diffrax.Tsit5()), r"Diffrax\(diffrax.Tsit5\(\)\)"),
        (RK4, r"RK4\(steps=20\)"),
        (lambda: Dopri5(control_gradient="no"), "bool"),
        (lambda: solve(lambda y, t: y, {"a": X}, [0], atol={"b": 1}), "pytree like the state"),
        (lambda: solve(jnp.add, X, [0], atol=np.ones(4)), r"\(4,\).*\(4, 2\)"),
    ],
)
def test_a_wrong_kind_of_argument(call, message):
    with pytest.raises(TypeError, match=message):
        init(call)


def test_an_unknown_norm():
    with pytest.raises(ValueError, match='"max" or "rms"'):
        Dopri5(norm="l2")


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "solver, derivative, message",
    [
        (JaxDopri5(), jax.jacfwd, r"solver=hk_ode.Dopri5\(\)"),
        (JaxDopri5(), jax.hessian, r"solver=hk_ode.Dopri5\(\)"),
        (Diffrax(diffrax.Bosh3()), jax.jacfwd, "ForwardMode"),
        (Diffrax(diffrax.Bosh3(), adjoint=diffrax.ForwardMode()), jax.grad, "Leave that option"),
    ],
)
def test_a_derivative_that_the_solver_lacks(solver, derivative, message, wrap):
    def end(k):
        return odeint(lambda y, t: -k * y, 1.0, [0, 1], solver=solver)[1]

    with pytest.raises((TypeError, ValueError), match=message):
        wrap(derivative(end))(1.0)


@pytest.mark.parametrize("field", [lambda: ODEnet([2]), lambda: lambda y, t: hk.Linear(2)(y)])
def test_a_missing_parameter_gets_no_advice_on_arguments(field):
    with pytest.raises(ValueError, match="Unable to retrieve parameter") as caught:
        hk.transform(lambda: CNF(ODEfunc(field())).log_prob(X)).apply({}, KEY)
    assert "state first" not in "".join(traceback.format_exception_only(caught.value))


def branches_on_time(y, t):
    if t > 1:
        return y
    return -y


@pytest.mark.parametrize(
    "call",
    [
        lambda func: odeint(func, X, [0, 1]),
        lambda func: jax.jit(lambda: init(lambda: odeint(func, X, [0, 1])))(),
        lambda func: hk.transform(lambda: CNF(ODEfunc(func)).log_prob(X)).apply({}, KEY),
        lambda func: odeint(jnp.add, X, [0, 1], events=Event(func)),
        lambda func: lift(func, X, 0.0),
    ],
    ids=["field", "init under jit", "flow", "condition", "lift"],
)
def test_a_python_branch_on_the_time_names_the_users_line(call):
    line = branches_on_time.__code__.co_firstlineno + 1
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        call(branches_on_time)
    assert re.search(rf"test_mistakes.py:{line} .*`if t > 1:`.*jnp.where", str(caught.value))
    assert "hk_ode/" not in str(caught.value).replace(__file__, "")


@pytest.mark.parametrize(
    "func, remedy",
    [
        (lambda y, t: max(y, 0), "jnp.maximum"),
        (lambda y, t: math.sin(t), "the math module"),
        (lambda y, t: np.sin(y), "NumPy's functions"),
        (lambda y, t: [1.0, 2.0][t.astype(int)], "To index a list"),
    ],
)
def test_other_uses_of_a_traced_value_as_a_number(func, remedy):
    with pytest.raises(TypeError, match=rf"test_mistakes.py:\d+ .*{remedy}"):
        odeint(func, 1.0, [0, 1])
