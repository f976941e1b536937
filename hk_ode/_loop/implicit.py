"""The two ways in which an implicit step ends a solve: a steady state or violated constraints."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .resets import ResetFunctions
from .state import State

# A state within this many tolerances of its constraints is projected onto them.
_CONSISTENT = 100.0


def nothing_is_pending(functions: ResetFunctions, times: jax.Array, state: State) -> jax.Array:
    """Whether no output or reset would follow if the state stayed as it is."""
    position, y, invariants = lax.stop_gradient((state.position, state.y, functions.invariants))
    is_clear = position.outputs >= jnp.isfinite(times).sum(1, dtype=jnp.int32)
    if state.hybrid is None:
        return is_clear
    plain, named, t = (
        functions._replace(invariants=invariants),
        functions.problem.functions,
        position.t,
    )
    is_clear &= ~state.hybrid.was_reset & jnp.isinf(plain.horizon(times[:, -1], position, y))
    for name in named:
        # A condition or a margin that changes with time alone may still cross zero.
        if name.startswith(("condition", "margins")) and named.reads_time(name):
            _, rate = jax.jvp(partial(plain.call, name, y), [t], [jnp.ones_like(t)])
            is_clear &= (rate == 0).reshape(len(t), -1).all(1)
    return is_clear


def is_inconsistent(options: Options, state: State, shift: jax.Array) -> jax.Array:
    """Whether the `shift` from `state` onto the constraints is undefined, or is not allowed.

    The shift must be small if the user supplied the state. A switch or a jump of the field may move
    the constraints by any amount, and the state then follows them.
    """
    is_given = (state.position.steps == 0) | (state.hybrid.was_updated if state.hybrid else False)
    size = jnp.abs(lax.stop_gradient(state.y))
    largest = size[:, : options.moving_size].max(1, keepdims=True)
    atol = options.atols(size.shape) * (largest if options.atol_is_default else 1)
    is_far = (jnp.abs(shift) > _CONSISTENT * (atol + options.rtol * size)).any(1)
    return is_given & is_far | ~jnp.isfinite(shift).all(1)
