"""`jax.experimental.ode.odeint` as a solver, with the continuous adjoint for its gradient."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._adjoints import backsolve
from .._adjoints.backsolve import Accuracy, Outputs, Residuals, Setting
from .._inputs.options import Options
from .._inputs.times import Times
from .._jax import manual_axes
from .._jax.explicit_axes import call_with_gathered_lanes
from .._jax.hooks import Hooks, raising
from .._jax.precision import full_precision
from .._jax.trees import Static
from .._loop.problem import Arguments
from .._solution import Result
from .._tracing.functions import Functions
from .base import Solver
from .pieces import solve_in_pieces

_JAX_TOLERANCE = 1.4e-8  # The default of JAX's function, in any precision.
_MIN_STEPS = 8  # Per span, so that a state at rest does not skip a later input.

_NO_FORWARD_MODE = Hooks(
    on_forward_mode=raising(
        TypeError,
        "JaxDopri5, the default solver of odeint, has no forward-mode derivative, which jvp, "
        "jacfwd and hessian need. Pass solver=hk_ode.Dopri5(), or use jax.jacrev.",
    )
)


@dataclass(frozen=True)
class JaxDopri5(Solver):
    """JAX's own Dormand-Prince solver, with a continuous adjoint in constant memory.

    It applies the tolerance to every entry, and its default tolerances are no looser than those of
    `jax.experimental.ode.odeint`. It cannot count steps. Its gradient solves the problem again
    backwards, with its own error control.
    """

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        span = lax.stop_gradient(args.times[-1])
        fewest = min(_MIN_STEPS, -(-options.mxstep // 2))
        longest = jnp.minimum(jnp.where(span > 0, span / fewest, 1), options.hmax)
        setting = Setting(span, longest, jnp.zeros(args.y0.shape, options.dtype))
        outputs = _solve(functions, Accuracy.of(options), _NO_FORWARD_MODE.attach(args), setting)
        return Result(outputs.ys, outputs.status, None, None, lax.stop_gradient(outputs.end))

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        return super()._without_steps(ys, end)._replace(num_steps=None, num_evals=None)


def _for_sum_of_squares(accuracy: Accuracy) -> Accuracy:
    """Returns tolerances for the 2-norm of the errors, which bounds the error of each entry.

    Default tolerances are tightened to those of JAX's function, which bound the root mean square.
    For a smooth field they stop at the state's rounding error, since shorter steps would only add
    more rounding errors. No tolerance is tightened so far that the combined rounding error of all
    entries would exceed it.
    """
    options, root = accuracy.options, math.sqrt(accuracy.options.size)
    wanted = options.rtol
    if options.rtol_is_default and wanted <= 100 * _JAX_TOLERANCE:
        rounding = float(jnp.finfo(options.dtype).eps) / 4
        wanted = max(_JAX_TOLERANCE, 0 if options.has_kinks else rounding)
    # A default `atol` is far below `rtol` times the peak, so `rtol` must also cover the half of the
    # tolerance that `atol` would supply.
    floor = root * options.field_eps / (25 if options.atol_is_default else 100)
    factor = min(max(wanted, floor) / options.rtol, root) if wanted else 1.0
    return accuracy._replace(options=backsolve.tightened(options, factor))


@partial(jax.custom_vjp, nondiff_argnames=("functions", "accuracy"))
def _solve(functions: Functions, accuracy: Accuracy, args: Arguments, setting: Setting) -> Outputs:
    leaves, structure = jax.tree.flatten((args, setting))
    tight = _for_sum_of_squares(accuracy)

    def solve(*leaves: jax.Array) -> Outputs:
        return solve_in_pieces(functions, tight, *jax.tree.unflatten(structure, leaves))

    return call_with_gathered_lanes(partial(manual_axes.unchecked, solve), *leaves)


def _forward(functions: Functions, accuracy: Accuracy, args: Any, setting: Any) -> tuple[Any, Any]:
    perturbed = Static(jax.tree.map(lambda x: x.perturbed, args))
    args, setting = custom_vjp_primal_tree_values((args, setting))
    outputs = _solve(functions, accuracy, args, setting)
    return outputs, Residuals(args, setting, outputs, perturbed)


def _backward(functions: Functions, accuracy: Accuracy, residuals: Any, bars: Outputs) -> tuple:
    if isinstance(bars.ys, SymbolicZero):
        return None, None
    pull_back = partial(backsolve.pull_back, _solve, functions, accuracy)
    with full_precision():  # For custom derivative rules, which are traced only now.
        return call_with_gathered_lanes(pull_back, residuals, bars.ys), None


_solve.defvjp(_forward, _backward, symbolic_zeros=True)
