"""A controller with a state of its own needs no change to the loop or the adjoint."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from hk_ode import Bosh3, solve
from hk_ode._controllers.base import RUNNING, Controller, Decision, Proposal


class Growing(Controller):
    """Accepts every step, and makes step number n as long as n / 64."""

    def blank_state(self):
        return {"number": jnp.ones(len(self.times), jnp.int32)}

    def propose(self, state, start, horizon, limit):
        end = jnp.minimum(start.t + state["number"] / 64, jnp.minimum(horizon, limit))
        return Proposal.between(start.t, end, horizon)

    def decide(self, state, attempt):
        status = jnp.full_like(state["number"], RUNNING)
        return Decision(status == RUNNING, {"number": state["number"] + 1}, status)


class GrowingBosh3(Bosh3):
    def _problem(self, *parts):
        return replace(super()._problem(*parts), controller=Growing)


def test_a_new_controller_is_followed_and_differentiated_past_the_checkpoint_budget():
    sizes = np.arange(1, 11) / 64

    def end(a):
        solver = GrowingBosh3(checkpoints=2)
        solution = solve(lambda y, t: a * y, 1.0, [0, sizes.sum()], solver=solver)
        return solution.ys[-1], solution

    def exact(a):
        """A step of any 3-stage method of order 3 multiplies by this polynomial."""
        z = a * sizes
        return jnp.prod(1 + z + z**2 / 2 + z**3 / 6)

    (value, solution), grad = jax.jit(jax.value_and_grad(end, has_aux=True))(-5.0)
    assert (solution.num_steps, solution.num_evals) == (10, 31)
    assert_allclose([value, grad], jax.value_and_grad(exact)(-5.0), rtol=1e-5)
