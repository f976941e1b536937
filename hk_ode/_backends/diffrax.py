"""Any solver of diffrax, held to the same contract on failure as ours."""

import math
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._adjoints.failure import read_cotangent
from .._inputs.options import Options
from .._jax.arrays import nan_where, zero_unless
from .._jax.trees import merge, only
from .._loop.problem import Arguments
from .._solution import Solution, Status
from .._tracing.functions import Functions
from .base import Solver

_OPTIONS = ("adjoint", "dt0", "max_steps", "stepsize_controller")


class _Outcome(NamedTuple):
    reached: jax.Array  # How many outputs have a value.
    status: jax.Array
    num_steps: jax.Array


def _diffrax() -> ModuleType:
    try:
        import diffrax
    except ImportError as error:
        raise ImportError(
            "hk_ode.Diffrax needs diffrax. In the hk_ode source folder, run: "
            'pip install ".[diffrax]"'
        ) from error
    return diffrax


class Diffrax(Solver):
    """A diffrax solver, for stiff problems and other methods that hk_ode lacks.

    diffrax sees the state as one vector, and time as the distance from `t[0]`. It does not count
    evaluations, and its step limit is for the whole solve: `mxstep` for each output interval.

    Args:
        solver: for example `diffrax.Kvaerno5()`.
        **options: `adjoint`, `dt0`, `max_steps` or `stepsize_controller`, for `diffeqsolve`. The
            default controller follows `rtol`, `atol` and `hmax`.
    """

    def __init__(self, solver: Any, **options: Any):
        if not isinstance(solver, _diffrax().AbstractSolver):
            raise TypeError(
                f"Diffrax takes an instance such as diffrax.Kvaerno5(), not {solver!r}."
            )
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise TypeError(f"Diffrax takes the options {_OPTIONS}, not {unknown}.")
        self._settings = solver, tuple(sorted(options.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Diffrax) and bool(self._settings == other._settings)

    def __hash__(self) -> int:
        return hash(self._settings)

    def _without_steps(self, ys: Any) -> Solution:
        return super()._without_steps(ys)._replace(num_evals=None)

    def _call(
        self, functions: Functions, options: Options, args: Arguments
    ) -> tuple[jax.Array, _Outcome]:
        """Calls diffrax. Outputs that it did not reach are as it leaves them."""
        diffrax, (solver, given) = _diffrax(), self._settings
        y0, invariants = args.y0, functions.precompute(args.consts)
        slope = functions.field(invariants, y0, args.times[0])
        finite = jnp.isfinite(y0).all() & jnp.isfinite(slope).all()
        # diffrax would raise on bad times, and retry NaN up to its limit, so it gets an empty span.
        times = zero_unless(finite, args.times)
        hmax = options.hmax if options.hmax < math.inf else None
        controller = diffrax.PIDController(
            options.rtol, options.atol, dtmax=hmax, norm=self._norm(options)
        )
        settings = {
            "dt0": None,
            "max_steps": min(options.mxstep * (len(times) - 1), 2**30),
            "stepsize_controller": controller,
            **dict(given),
        }
        term = diffrax.ODETerm(
            lambda t, y, invariants: functions.field(invariants, y, jnp.asarray(t, times.dtype))
        )
        solution = diffrax.diffeqsolve(
            term,
            solver,
            times[0],
            times[-1],
            y0=y0,
            args=invariants,
            saveat=diffrax.SaveAt(ts=times),
            throw=False,
            **settings,
        )
        good = jnp.isfinite(solution.ys).all(1) & finite
        reached = jnp.where(good.all(), len(times), jnp.maximum(jnp.argmin(good), 1))
        results = diffrax.RESULTS
        causes = [
            (good.all(), Status.OK),
            (solution.result == results.max_steps_reached, Status.STEP_LIMIT),
            (solution.result == results.dt_min_reached, Status.STEP_UNDERFLOW),
        ]
        status = jnp.select([c for c, _ in causes], [s for _, s in causes], Status.NON_FINITE)
        steps = solution.stats["num_accepted_steps"].astype(jnp.int32)
        ys = jnp.concatenate([y0[None], solution.ys[1:]])
        return ys, _Outcome(reached, status, steps)

    @staticmethod
    def _norm(options: Options) -> Any:
        """The worst leaf, also for the arrays of other shapes that implicit solvers measure."""

        def norm(tree: Any) -> jax.Array:
            x = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)]))
            return options.norm(x.reshape(-1, sum(options.leaf_sizes))).max()

        return norm

    def _integrate(self, functions: Functions, options: Options, args: Arguments) -> Solution:
        call = partial(self._call, functions, options)

        def finish(ys: jax.Array, outcome: _Outcome) -> Solution:
            ys = nan_where(jnp.arange(len(ys)) >= outcome.reached, ys)
            return Solution(ys, outcome.status, outcome.num_steps, None)

        def solve(args: Arguments) -> Solution:
            return finish(*call(args))

        def forward(primals: Any) -> tuple[Solution, Any]:
            args = custom_vjp_primal_tree_values(primals)
            chosen = only(jax.tree.map(lambda x: x.perturbed, primals), args)
            ys, vjp, outcome = jax.vjp(lambda xs: call(merge(xs, args)), chosen, has_aux=True)
            return finish(ys, outcome), (vjp, outcome.reached)

        def backward(residuals: Any, solution_bar: Solution) -> tuple[Arguments | None]:
            """diffrax's own gradient, under our rules for a solve that failed."""
            vjp, reached = residuals
            if isinstance(solution_bar.ys, SymbolicZero):
                return (None,)
            outputs = read_cotangent(solution_bar.ys, reached)
            (bars,) = vjp(outputs.ys.at[0].set(0))
            bars = jax.tree.map(partial(zero_unless, outputs.last > 0), bars)
            if bars.y0 is not None:  # The first output is y0 itself, even if no step succeeded.
                bars = bars._replace(y0=bars.y0 + outputs.ys[0])
            return (jax.tree.map(partial(nan_where, outputs.undefined), bars),)

        _, given = self._settings
        if isinstance(dict(given).get("adjoint"), _diffrax().ForwardMode):
            return solve(args)
        guarded = jax.custom_vjp(solve)
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded(args)
