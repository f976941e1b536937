"""The programs that an accelerator gets: few host synchronisations, and the same numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hk_ode import RK4, Auto, Dopri5, Event, odeint, solve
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
def test_fixed_steps_need_no_host_synchronisation(outputs):
    program, exact = growth(RK4(10), np.linspace(0, 1, outputs, dtype=np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-4)
    assert loops_of_unknown_length(program) == 0


def test_fixed_steps_beyond_the_checkpoints_synchronise_once_per_tape():
    """Two loops choose the tapes. The last of the 37 steps' tapes is not full."""
    program, exact = growth(RK4(37, checkpoints=5), np.array([0, 1], np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-5)
    assert loops_of_unknown_length(program) == 2


def test_dense_output_synchronises_no_more_than_a_plain_solve():
    """One loop steps forwards, one backpropagates, and two recompute."""
    program, exact = growth(Dopri5(), np.linspace(0, 1, 50, dtype=np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-4)
    assert loops_of_unknown_length(program) == 4


def test_auto_adds_one_loop_to_each_pass():
    program, exact = growth(Auto(), np.array([0, 1], np.float32))
    np.testing.assert_allclose(program(RATES), exact, rtol=1e-4)
    assert loops_of_unknown_length(program) == 4 + 3


def test_an_event_adds_two_loops_for_its_search_and_one_for_its_update():
    def end(speed):
        wall = Event(lambda y, t: y - 1, update=lambda y, t: y - 1)
        return odeint(lambda y, t: speed * (1 + y), 0.0, [0, 1], events=wall, solver=Dopri5())[1]

    speeds = np.array([0.5, 1.0, 2.5], np.float32)
    exact = np.exp(speeds % np.log(2))
    program = jax.jit(jax.vmap(end)).lower(speeds).compile()
    np.testing.assert_allclose(program(speeds), exact - 1, atol=2e-5)
    assert loops_of_unknown_length(program) == 1 + 3
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(end)))(speeds), exact, rtol=1e-4)


@pytest.mark.unoptimized
def test_a_switch_is_located_as_on_a_cpu():
    def end(level):
        return odeint(lambda y, t: jnp.where(y < level, 2, 0.5), 0.0, [0, 2], solver=Dopri5())[1]

    levels = np.array([1.0, 3.0, 5.0], np.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(end)))(levels)
    np.testing.assert_allclose([values, gradients], [[1.75, 3.25, 4], [0.75, 0.75, 0]], atol=1e-5)


def test_complex128_outputs_are_not_scattered_whole(x64):
    times, rates = np.linspace(0, 1, 50), 1j * RATES.astype(float)

    def paths(rate):
        solution = solve(lambda y, t: rate * y, 1 + 0j, times, solver=Dopri5(), dense=64)
        return solution.ys, solution.evaluate(times)

    lowered = jax.jit(jax.vmap(paths)).lower(rates)
    scatters = re.findall(r"= (\w+)\S* scatter\(", lowered.as_text("hlo"))
    assert "f64" in scatters and "c128" not in scatters
    for found in lowered.compile()(rates):
        np.testing.assert_allclose(found, np.exp(rates[:, None] * times), atol=1e-6)
