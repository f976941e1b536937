"""CONTRIBUTING.md's recipe for a new method: three functions, and no change to the loop."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import Event, Jumps, Status, solve
from hk_ode._methods.base import Estimate, Interpolant, Method, Start, StepResult, Traits
from hk_ode._solvers import _AdaptiveStep, _FixedStep


class HeunMethod(Method):
    """Heun's method, whose memory is the slope. It fails a step that is longer than `longest`."""

    traits = Traits(order=2, evals=2, restart_evals=1)

    def __init__(self, longest):
        self.longest = longest

    def start(self, field, y, t):
        slope = field(y, t)
        return Start(memory=slope, slope=slope)

    def step(self, field, y, memory, t, h):
        length = h[:, None]
        bend = (field(y + length * memory, t + h) - memory) / 2
        end = y + length * (memory + bend)
        slope = field(end, t + h)
        error = jnp.where(length > self.longest, jnp.nan, length * bend)
        estimate = Estimate(error, order=2, slopes=(memory, slope))
        return StepResult(end, memory=slope, dense=(memory, bend), estimate=estimate)

    def interpolant(self, segment):
        t, h, y, (slope, bend) = segment
        return Interpolant(t, h, y, [-bend, slope + bend])


@dataclass(frozen=True, kw_only=True)
class Heun(_AdaptiveStep):
    longest: float = np.inf

    def _method(self, functions, options):
        return HeunMethod(self.longest)


class FixedHeun(_FixedStep):
    def _method(self, functions, options):
        return HeunMethod(np.inf)


def test_it_has_lanes_outputs_events_jumps_and_every_gradient():
    """y decays, is doubled where it falls to a floor, and gets a dose. One lane's is late."""
    t = np.array([0.0, 0.5, 1.5], np.float32)

    def lane(rate, floor, when):
        event = Event(lambda y, t: y - floor, -1, lambda y, t: 2 * y)
        dose = Jumps(when[None], lambda y, t, i: y + 1)
        options = {"rtol": 1e-5, "atol": 1e-5, "solver": Heun(checkpoints=50)}
        return solve(lambda y, t: -rate * y, 1.0, t, events=event, jumps=dose, **options).ys

    def exact(rate, floor, when):
        free = jnp.exp(-rate * t)
        return (
            jnp.where(free < floor, 2, 1.0) * free
            + jnp.where(t > when, jnp.exp(rate * when), 0) * free
        )

    def results(lane):
        def loss(*args):
            ys = jax.vmap(lane, (None, None, 0))(*args)
            return ys.sum(), ys

        return jax.jit(jax.grad(loss, range(3), has_aux=True))(1.0, 0.4, jnp.array([1.2, 9.0]))

    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), results(lane), results(exact))


@pytest.mark.parametrize("checkpoints", [2, 32])
def test_its_gradient_is_exact_for_fixed_steps(checkpoints):
    def end(rate, y0):
        return solve(
            lambda y, t: rate * y, y0, [0, 1], solver=FixedHeun(5, checkpoints=checkpoints)
        ).ys[1]

    def exact(rate, y0):
        return y0 * (1 + rate / 5 + (rate / 5) ** 2 / 2) ** 5

    got, expected = (jax.jit(jax.grad(fn, (0, 1)))(-2.0, 3.0) for fn in (end, exact))
    assert_allclose(got, expected, rtol=1e-5)


def test_a_step_that_it_fails_is_tried_again_shorter():
    options = {"rtol": 0.1, "atol": 0.1}
    solution = solve(lambda y, t: -y, 1.0, [0, 1], solver=Heun(longest=0.01), **options)
    assert solution.num_steps >= 100
    assert_allclose(solution.ys[1], np.exp(-1), rtol=1e-4)
    hopeless = solve(lambda y, t: -y, 1.0, [0, 1], solver=Heun(longest=0.0), **options)
    assert hopeless.status == Status.NON_FINITE
