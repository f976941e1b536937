"""A stop condition may end a lane as a success, and may call a further lifted function."""

from dataclasses import dataclass
from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import Status
from hk_ode._adjoints.checkpointed import Checkpointed
from hk_ode._controllers.adaptive import Adaptive
from hk_ode._controllers.fixed import FixedSteps
from hk_ode._inputs.options import Options
from hk_ode._loop.problem import Arguments, Problem
from hk_ode._loop.stops import StopCondition
from hk_ode._methods.runge_kutta import ExplicitRungeKutta
from hk_ode._methods.tableaux import DOPRI5
from hk_ode._primitives import rules
from hk_ode._primitives.primitive import Operands
from hk_ode._tracing.lifting import Call, lift_for_solve

TIMES = np.arange(5.0)
OPTIONS = Options(rtol=1e-7, atol=1e-7, mxstep=1000, hmax=0.125, leaf_sizes=(1,))
CONTROLLERS = {
    "fixed": partial(FixedSteps, steps=8),
    "adaptive": partial(Adaptive, options=OPTIONS, order=5),
}


@dataclass(frozen=True)
class Below(StopCondition):
    status: Status

    def holds(self, step, state, call):
        return call("height", state.y) < 0


def decay_to_a_floor(y0, scale, controller, status):
    """Solves y' = -rate y until y is below `scale * floor`. Both are Haiku parameters."""
    y, t = y0[None], jnp.zeros(())
    calls = {
        "field": Call(lambda y, t: -hk.get_parameter("rate", ()) * y, (y, t)),
        "height": Call(lambda y: y[0] - scale * hk.get_parameter("floor", ()), (y,)),
    }
    functions, consts, _ = lift_for_solve(calls, "error", frozenset())
    problem = Problem(functions, ExplicitRungeKutta(DOPRI5), controller, (Below(status),))
    return rules.solve(problem, Checkpointed(3), Operands(Arguments(y, jnp.asarray(TIMES), consts)))


# The lanes stop in the first step, in the middle, and never.
Y0, SCALES, RATE, FLOOR = np.array([1.0, 2.0, 3.0]), np.array([1.9, 1.0, 0.01]), 0.7, 0.5
PARAMS = {"~": {"rate": np.float32(RATE), "floor": np.float32(FLOOR)}}


def solve_lanes(params, y0, controller, status):
    apply = hk.transform(partial(decay_to_a_floor, controller=controller, status=status)).apply
    return jax.vmap(apply, (None, None, 0, 0))(params, None, y0, SCALES)


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_after_a_successful_stop_outputs_hold_the_state_and_its_gradient(controller):
    weights = np.arange(1.0, 6.0)

    def loss(params, y0):
        solution = solve_lanes(params, y0, CONTROLLERS[controller], Status.OK)
        return (solution.ys[..., 0] * weights).sum(), solution

    with jax.checking_leaks():
        (params_bar, y0_bar), solution = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(PARAMS, Y0)
    ys = np.asarray(solution.ys[..., 0])
    stopped = np.log(Y0 / ys[:, -1]) / RATE
    crossed = np.minimum(np.log(Y0 / (SCALES * FLOOR)) / RATE, TIMES[-1])
    assert solution.ok.all()
    assert ((stopped > crossed - 1e-4) & (stopped < crossed + 0.125)).all()
    t = np.minimum(TIMES, stopped[:, None])
    assert_allclose(ys, Y0[:, None] * np.exp(-RATE * t), rtol=1e-5)
    assert_allclose(y0_bar, (weights * ys).sum(1) / Y0, rtol=1e-4)
    assert_allclose(params_bar["~"]["rate"], -(weights * t * ys).sum(), rtol=1e-4)


def test_after_a_failing_stop_outputs_are_nan():
    solution = jax.jit(
        partial(solve_lanes, controller=CONTROLLERS["fixed"], status=Status.NON_FINITE)
    )(PARAMS, Y0)
    assert_array_equal(solution.status, [Status.NON_FINITE, Status.NON_FINITE, Status.OK])
    assert_array_equal(np.isfinite(solution.ys[..., 0]).sum(1), [1, 3, 5])
