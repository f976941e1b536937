"""Runs a pass of the loop on all lanes together, or sequentially where that is faster."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._jax import cpu
from .._jax.explicit_axes import on_mesh_of
from .._jax.trees import merge, only
from .._loop.problem import Problem
from .._tracing.functions import Arrays

# Takes a problem, a pytree of arrays with lanes, and the constants. Returns another such pytree,
# and for each constant its cotangent or `None`.
Pass = Callable[[Problem, Any, Arrays], tuple[Any, Arrays]]


def over_lanes(
    run: Pass, problem: Problem, per_lane: Any, consts: Arrays, backward: bool = False
) -> tuple[Any, Arrays]:
    """Calls `run` with the lane axes of `per_lane` flattened into one, and then restores them.

    A `backward` pass returns cotangents for the perturbed constants. A forward pass returns none.
    """
    lanes = problem.lanes
    per_lane, consts = jax.tree.map(jnp.asarray, (per_lane, consts))  # Some are NumPy literals.
    if not _runs_sequentially(problem):
        with on_mesh_of((per_lane, consts)):
            results, consts_bar = run(problem, jax.tree.map(lanes.flatten, per_lane), consts)
        return jax.tree.map(lanes.unflatten, results), consts_bar

    inner, mapped = replace(problem, lanes=lanes.without_outer()), lanes.mapped[0]
    shared = tuple(not flag for flag in mapped)

    def one_lane(shared_bar: Arrays, lane: tuple[Any, Arrays]) -> tuple[Arrays, Any]:
        arrays, own_consts = lane
        results, bar = over_lanes(run, inner, arrays, merge(own_consts, consts), backward)
        return jax.tree.map(jnp.add, shared_bar, only(shared, bar)), (results, only(mapped, bar))

    wanted = problem.perturbed.consts if backward and problem.perturbed else (False,) * len(consts)
    zeros = jax.tree.map(jnp.zeros_like, only(shared, only(wanted, consts)))
    shared_bar, (results, own_bar) = lax.scan(one_lane, zeros, (per_lane, only(mapped, consts)))
    return results, merge(own_bar, shared_bar)


def _runs_sequentially(problem: Problem) -> bool:
    shape = problem.lanes.shape
    # The loop needs a static, non-zero number of lanes. A scan does not.
    if 0 in shape or any(map(jax.export.is_symbolic_dim, shape)):
        return True
    if not shape or not cpu.is_target():
        return False
    return problem.functions.largest_array * math.prod(shape[1:]) >= cpu.LARGE_LANE
