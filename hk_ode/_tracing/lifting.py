"""Lifts functions that may use Haiku modules: all those of a solve, or one for any other use."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax import manual_axes
from .._jax.manual_axes import Axes
from .._jax.precision import full_precision
from . import haiku_frame
from .cache import make_shareable
from .functions import Arrays, Functions
from .haiku_frame import StateUpdates


def lift(
    func: Callable[..., Any], *example_args: Any, state_updates: StateUpdates = "error"
) -> Callable[..., Any]:
    """`func` as a pure function of arguments like the examples, which JAX may loop over or map.

    Haiku's frame moves on as after one plain call on the examples: at init that creates the
    parameters, and keys are drawn once. The result is a pytree of the arrays that `func` captured.

    Args:
        func: may build and call Haiku modules.
        *example_args: pytrees of arrays.
        state_updates: as for `odeint`.
    """
    haiku_frame.check_state_updates(state_updates)
    at_init = haiku_frame.running_init()
    if at_init:
        with haiku_frame.names_forgotten():
            func(*example_args)
    graph, consts, structure = haiku_frame.trace(
        func, example_args, None if at_init else state_updates
    )

    def pure(consts: list[Any], *args: Any) -> Any:
        return structure.unflatten(graph(*consts, *jax.tree.leaves(args)))

    return jax.tree_util.Partial(pure, consts)


class Call(NamedTuple):
    """A function from arrays to one array, and the arguments to trace it with."""

    fn: Callable[..., jax.Array]
    args: tuple[jax.Array, ...]


def lift_for_solve(
    calls: Mapping[str, Call], state_updates: StateUpdates | None, axes: Axes
) -> tuple[Functions, Arrays, Axes]:
    """The pure functions of a solve, their constants, and the mesh axes that it varies over.

    Inside `shard_map`, a loop's carry must vary over the same axes throughout. Those are `axes`,
    which its arguments vary over, and any more that the functions' captured values bring in.
    """
    if manual_axes.may_vary_further(axes):
        with haiku_frame.names_forgotten():
            for fn, args in calls.values():
                _, captured, _ = haiku_frame.trace(fn, manual_axes.vary(args, axes), None)
                axes |= manual_axes.varying_axes(captured)
    vary = partial(manual_axes.vary, axes=axes)
    traced = {}
    for name, (fn, args) in calls.items():
        with full_precision():
            graph, captured, _ = haiku_frame.trace(fn, vary(args), state_updates, vary)
        traced[name] = make_shareable(*manual_axes.hoist_casts(graph, captured, axes))
    functions, consts = Functions.of(**traced)
    # A tracer of vmap may wrap a NumPy array, which cannot take traced indices or enter a cond.
    consts = tuple(jnp.copy(x) if isinstance(x, jax.core.Tracer) else x for x in consts)
    return functions, consts, axes
