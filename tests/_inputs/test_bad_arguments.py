"""Bad input is refused while tracing, with a message that names the cause."""

import haiku as hk
import jax
import numpy as np
import pytest

from hk_ode import RK4, Dopri5, odeint, solve

pytestmark = pytest.mark.unoptimized


def decay(y, t):
    return -y


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(t=[0, 10, 1]), ValueError, "not monotonic"),
        (dict(t=[0, 1, 0]), ValueError, "not monotonic"),
        (dict(t=[-np.inf, 0]), ValueError, "finite"),
        (dict(t=[0, np.nan, 1]), ValueError, "finite"),
        (dict(t=[]), ValueError, "one or more times"),
        (dict(t=1.0), ValueError, "sequence"),
        (dict(t=np.zeros((2, 2))), ValueError, "vmap"),
        (dict(t=[0, 1j]), TypeError, "real"),
        (dict(t=["0", "1"]), TypeError, "real"),
        (dict(y0={}), ValueError, "y0"),
        (dict(y0={"a": "text"}), TypeError, r"y0\['a'\]"),
        (dict(y0=jax.random.key(0)), TypeError, "key"),
        (dict(func=None), TypeError, "callable"),
        (dict(func=lambda y, t: jax.lax.complex(y, y)), TypeError, "complex"),
        (dict(func=lambda y, t: None), TypeError, "structure"),
        (dict(rtol=-1), ValueError, "rtol"),
        (dict(rtol=0, atol=0), ValueError, "rtol"),
        (dict(atol=np.nan), ValueError, "atol"),
        (dict(atol=np.ones(2)), TypeError, "atol"),
        (dict(mxstep=0), ValueError, "mxstep"),
        (dict(hmax=-0.1), ValueError, "hmax"),
        (dict(solver="dopri5"), TypeError, "instance"),
        (dict(solver=Dopri5), TypeError, "instance"),
        (dict(state_updates="keep"), ValueError, "state_updates"),
    ],
)
def test_bad_arguments_are_refused_eagerly_under_jit_and_at_init(change, error, message):
    def call():
        return solve(**{"func": decay, "y0": 1.0, "t": [0, 1], **change})

    for caller in call, jax.jit(call), lambda: hk.transform(call).init(None):
        with pytest.raises(error, match=message):
            caller()


def test_bad_solver_options_are_refused():
    with pytest.raises(ValueError, match="steps"):
        RK4(0)
    with pytest.raises(TypeError, match="steps"):
        RK4(0.1)
    with pytest.raises(ValueError, match="checkpoints"):
        Dopri5(checkpoints=0)
    with pytest.raises(ValueError, match="checkpoints must be at most 1,048,576"):
        Dopri5(checkpoints=10**9)
    with pytest.raises(ValueError, match="steps must be at most"):
        RK4(10**10)
    with pytest.raises(ValueError, match="For 4 output times, steps must be at most"):
        solve(lambda y, t: y, 1.0, [0, 1, 2, 3], solver=RK4(10**9))
    with pytest.raises(TypeError, match="rtol cannot be traced"):
        jax.jit(lambda rtol: odeint(decay, 1.0, [0, 1], rtol=rtol))(1e-3)


@pytest.mark.parametrize(
    "y0, func, message",
    [
        ((np.ones(2), np.ones(3)), lambda y, t: y[::-1], r"dy\[0\].*\(3,\).*\(2,\)"),
        ({"a": np.ones(2)}, lambda y, t: {"b": y["a"]}, r"\['a'\] \(2,\).*\['b'\] \(2,\)"),
        ({"a": np.ones((2, 3))}, lambda y, t: {"a": y["a"].T}, r"\['a'\].*\(3, 2\).*\(2, 3\)"),
        (np.ones(2), lambda y, t: 1.0, r"\(\).*\(2,\)"),
    ],
)
def test_a_derivative_that_does_not_fit_the_state_is_refused(y0, func, message):
    model = hk.transform(lambda: odeint(func, y0, [0, 1]))
    for call in lambda: model.init(None), lambda: model.apply({}, None):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
