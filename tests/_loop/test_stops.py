"""A stop condition may end a lane as a success, and may call a further lifted function."""

from dataclasses import dataclass, replace

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Dopri5, Status, solve
from hk_ode._inputs.user_functions import UserFunctions
from hk_ode._loop.stops import StopCondition
from hk_ode._tracing.lifting import Call

TIMES = np.arange(5.0)


@dataclass(frozen=True)
class BelowFloor(StopCondition):
    status: Status

    def holds(self, state, t, call):
        return call("height", state.y, t) < 0


def stopping(solver, status):
    class Stopping(type(solver)):
        def _problem(self, functions, options):
            return replace(super()._problem(functions, options), stops=(BelowFloor(status),))

    return Stopping(**vars(solver))


@pytest.fixture(autouse=True)
def height_beside_the_field(monkeypatch):
    """The height of y above a floor that sinks in time, and whose size is a Haiku parameter."""
    original = UserFunctions.field

    def field(self, *args, **options):
        def height(y, t):
            floor = hk.get_parameter("floor", (), init=hk.initializers.Constant(FLOOR))
            return y[0] - self.args[0] * floor * jnp.exp(-SINKING * t)

        return original(self, *args, **options) | {"height": Call(height, (self.y0, self.zero))}

    monkeypatch.setattr(UserFunctions, "field", field)


# The lanes stop in the first step, in the middle, and never.
Y0, SCALES = np.array([1.0, 2.0, 3.0]), np.array([1.9, 1.0, 0.01])
RATE, FLOOR, SINKING = 0.7, 0.5, 0.1


def decay_to_the_floor(solver):
    """The model's parameters, and its solutions as a function of those and of the lanes' starts."""

    def decay(y, t, scale):
        return -hk.get_parameter("rate", (), init=hk.initializers.Constant(RATE)) * y

    model = hk.transform(
        lambda y0, scale: solve(decay, y0, TIMES, scale, hmax=1 / 8, solver=solver)
    )
    lanes = jax.vmap(model.apply, (None, None, 0, 0))
    return model.init(jax.random.key(0), 1.0, 1.0), lambda params, y0: lanes(
        params, None, y0, SCALES
    )


@pytest.mark.parametrize("solver", [Dopri5(checkpoints=3), RK4(8, checkpoints=3)], ids=repr)
def test_after_a_successful_stop_outputs_hold_the_state_and_its_gradient(solver):
    params, solve_lanes = decay_to_the_floor(stopping(solver, Status.OK))
    weights = np.arange(1.0, 6.0)

    def loss(params, y0):
        solution = solve_lanes(params, y0)
        return (solution.ys @ weights).sum(), solution

    with jax.checking_leaks():
        (params_bar, y0_bar), solution = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, Y0)
    ys = np.asarray(solution.ys)
    stopped = np.log(Y0 / ys[:, -1]) / RATE
    crossed = np.minimum(np.log(Y0 / (SCALES * FLOOR)) / (RATE - SINKING), TIMES[-1])
    assert solution.ok.all()
    assert ((stopped > crossed - 1e-4) & (stopped < crossed + 0.125)).all()
    t = np.minimum(TIMES, stopped[:, None])
    assert_allclose(ys, Y0[:, None] * np.exp(-RATE * t), rtol=1e-5)
    assert_allclose(y0_bar, (weights * ys).sum(1) / Y0, rtol=1e-4)
    assert_allclose(params_bar["~"]["rate"], -(weights * t * ys).sum(), rtol=1e-4)


def test_after_a_failing_stop_outputs_are_nan():
    params, solve_lanes = decay_to_the_floor(stopping(RK4(8), Status.NON_FINITE))
    solution = jax.jit(solve_lanes)(params, Y0)
    assert_array_equal(solution.status, [Status.NON_FINITE, Status.NON_FINITE, Status.OK])
    assert_array_equal(np.isfinite(solution.ys).sum(1), [1, 3, 5])
