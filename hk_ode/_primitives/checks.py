"""The `checkify` rule of a solve, which checks the user's functions but not the solver.

The solver produces NaN and indexes out of bounds on purpose, and JAX cannot differentiate its loop
in reverse mode. So the errors come from a separate solve, in which only the user's functions are
checked. The results come from the primitive itself, with the functions' own checks removed.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from jax import lax
from jax.experimental import checkify

from .._jax.private import Errors, def_checkify_rule
from .._tracing.effects import effects_of
from .passes import backward, backward_jvp, forward, solve, tangent, tangent_jvp
from .primitive import Params, Primitive


def _with_checks(params: Params, checks: frozenset) -> Params:
    lanes = params.problem.lanes._replace(checks=checks)
    return replace(params, problem=replace(params.problem, lanes=lanes))


def _checkify(
    primitive: Primitive, errors: Errors, *leaves: Any, params: Params
) -> tuple[Errors, list[Any]]:
    if not effects_of(params.problem.functions) and errors.enabled <= checkify.user_checks:
        return errors, primitive.flat.bind(*leaves, params=params)
    results = primitive.flat.bind(*leaves, params=_with_checks(params, frozenset()))
    if primitive not in (solve, forward):  # The others retrace steps that were checked already.
        return errors.with_nan_check(primitive.flat, results), results

    checked = partial(primitive.inline, params=_with_checks(params, errors.enabled))
    errors = errors.with_user_checks(checked, *map(lax.stop_gradient, leaves))
    # The outputs come first. A record may hold NaN that is never read.
    return errors.with_nan_check(primitive.flat, results[:1]), results


def register() -> None:
    for primitive in solve, forward, tangent, backward, tangent_jvp, backward_jvp:
        def_checkify_rule(primitive.flat, partial(_checkify, primitive))
