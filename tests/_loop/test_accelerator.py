"""The programs that an accelerator gets: few questions to the host, and the same numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hk_ode import RK4, Dopri5, odeint
from hk_ode._primitives import primitive
from hk_ode._primitives.primitive import Primitive

RATES = np.array([0.5, -1.0, 2.0], np.float32)


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    trace = Primitive._trace
    monkeypatch.setattr(Primitive, "_trace", lambda *args: trace(*args[:3], on_cpu=False))
    monkeypatch.setattr(primitive, "call_with_single_kernels", lambda graph, *args: graph(*args))


def growth(solver, times):
    """The gradient of the sum of `y' = rate y` over `times`, compiled; and its true value."""

    def total(rates):
        def lane(rate):
            return odeint(lambda y, t: rate * y, jnp.ones(()), times, rtol=1e-6, solver=solver)

        return jax.vmap(lane)(rates).sum()

    program = jax.jit(jax.grad(total)).lower(RATES).compile()
    return program, (times * np.exp(RATES[:, None] * times)).sum(1)


def loops_of_unknown_length(program):
    loops = re.findall(r" while\(.*", program.as_text())
    assert loops
    return sum("known_trip_count" not in loop for loop in loops)


@pytest.mark.parametrize("outputs", [2, 4])
def test_fixed_steps_never_ask_the_host(outputs):
    program, exact = growth(RK4(10), np.linspace(0, 1, outputs, dtype=np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-4)
    assert loops_of_unknown_length(program) == 0


def test_fixed_steps_beyond_the_checkpoints_ask_once_a_tape():
    """Three loops choose the tapes. The last of the 37 steps' tapes is not full."""
    program, exact = growth(RK4(37, checkpoints=5), np.array([0, 1], np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-5)
    assert loops_of_unknown_length(program) == 3


def test_dense_output_asks_no_more_than_a_plain_solve():
    """One loop steps, one goes back, and three recompute."""
    program, exact = growth(Dopri5(), np.linspace(0, 1, 50, dtype=np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-4)
    assert loops_of_unknown_length(program) == 5
