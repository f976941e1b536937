"""Any solver of diffrax, held to the same contract on failure as ours."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._adjoints.failure import read_cotangent
from .._inputs.options import Options
from .._inputs.times import Times
from .._jax.arrays import before, nan_where, zero_unless
from .._jax.hooks import Hooks, raising
from .._jax.trees import merge, only
from .._loop.problem import Arguments
from .._solution import Result, Status
from .._tracing.functions import Arrays, Functions
from .base import Solver, last_reached

_OPTIONS = ("adjoint", "dt0", "max_steps", "stepsize_controller")

_NO_FORWARD_MODE = Hooks(
    on_forward_mode=raising(
        TypeError,
        "For a forward-mode derivative, as jvp, jacfwd and hessian need, give hk_ode.Diffrax "
        "adjoint=diffrax.ForwardMode(), or pass solver=hk_ode.Dopri5().",
    )
)
_NO_REVERSE_MODE = Hooks(
    on_reverse_mode=raising(
        ValueError,
        "With adjoint=diffrax.ForwardMode() there is no reverse-mode derivative, as grad and "
        "jacrev need. Leave that option out, or take jax.jacfwd.",
    )
)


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

    diffrax sees the state as one vector. It does not count evaluations, it does not control the
    error of a gradient, and its step limit is for the whole solve: `mxstep` for each interval.

    Args:
        solver: for example `diffrax.Kvaerno5()`.
        **options: `adjoint`, `dt0`, `max_steps` or `stepsize_controller`, for `diffeqsolve`. The
            default controller follows `rtol`, `atol` and `hmax`, and holds every entry to them.
            A default `atol` follows the size of each entry.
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

    @property
    def _controller(self) -> Any:
        """The user's own, or `None`."""
        return dict(self._settings[1]).get("stepsize_controller")

    @property
    def _controls_error(self) -> bool:
        adaptive = _diffrax().AbstractAdaptiveStepSizeController
        return self._controller is None or isinstance(self._controller, adaptive)

    @property
    def _is_told_of_jumps(self) -> bool:
        return any(
            getattr(self._controller, name, None) is not None for name in ("jump_ts", "step_ts")
        )

    @property
    def _differentiates_field(self) -> bool:
        return isinstance(self._settings[0], _diffrax().AbstractImplicitSolver)

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        return super()._without_steps(ys, end)._replace(num_evals=None)

    def _call(
        self, functions: Functions, options: Options, args: Arguments, user_times: Times
    ) -> tuple[jax.Array, _Outcome]:
        """Calls diffrax. Outputs that it did not reach are as it leaves them."""
        diffrax, (solver, given) = _diffrax(), self._settings
        y0, invariants = args.y0, functions.precompute(args.consts)
        slope = functions.field(invariants, y0, args.times[0])
        finite = jnp.isfinite(y0).all() & jnp.isfinite(slope).all()
        # diffrax would raise on bad times, and retry NaN up to its limit, so it gets an empty span.
        times = zero_unless(finite, args.times)
        # It needs diffrax, which may be missing.
        from .diffrax_controller import default_controller

        controller = default_controller(solver, functions, options, y0, slope, times[-1])
        settings = {
            "dt0": None,
            "max_steps": min(options.mxstep * (len(times) - 1), 2**30),
            "stepsize_controller": controller,
            **dict(given),
        }
        controller = _in_offsets(settings["stepsize_controller"], user_times)
        dt0 = None if settings["dt0"] is None else abs(settings["dt0"])

        def field(t: jax.Array, y: jax.Array, invariants: Arrays) -> jax.Array:
            return functions.field(invariants, y, jnp.asarray(t, times.dtype))

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            times[0],
            times[-1],
            y0=y0,
            args=invariants,
            saveat=diffrax.SaveAt(ts=times),
            throw=False,
            **settings | {"stepsize_controller": controller, "dt0": dt0},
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

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        call = partial(self._call, functions, options)

        def finish(ys: jax.Array, outcome: _Outcome, offsets: jax.Array) -> Result:
            ys = nan_where(~before(outcome.reached, len(ys)), ys)
            end = last_reached(offsets, outcome.reached)
            return Result(ys, outcome.status, outcome.num_steps, None, end)

        def solve(args: Arguments, times: Times) -> Result:
            return finish(*call(args, times), args.times)

        def forward(primals: Any, times: Any) -> tuple[Result, Any]:
            args, times = custom_vjp_primal_tree_values((primals, times))
            chosen = only(jax.tree.map(lambda x: x.perturbed, primals), args)
            ys, vjp, outcome = jax.vjp(lambda x: call(merge(x, args), times), chosen, has_aux=True)
            return finish(ys, outcome, args.times), (vjp, outcome.reached)

        def backward(residuals: Any, result_bar: Result) -> tuple[Arguments | None, None]:
            """diffrax's own gradient, under our rules for a solve that failed."""
            vjp, reached = residuals
            if isinstance(result_bar.ys, SymbolicZero):
                return None, None
            outputs = read_cotangent(result_bar.ys, reached)
            (bars,) = vjp(outputs.ys.at[0].set(0))
            bars = jax.tree.map(partial(zero_unless, outputs.last > 0), bars)
            if bars.y0 is not None:  # The first output is y0 itself, even if no step succeeded.
                bars = bars._replace(y0=bars.y0 + outputs.ys[0])
            return jax.tree.map(partial(nan_where, outputs.undefined), bars), None

        (_, given), times = self._settings, jax.lax.stop_gradient(times)
        if isinstance(dict(given).get("adjoint"), _diffrax().ForwardMode):
            result = solve(args, times)
            return result._replace(ys=_NO_REVERSE_MODE.attach(result.ys))
        guarded = jax.custom_vjp(solve)
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded(_NO_FORWARD_MODE.attach(args), times)


def _in_offsets(controller: Any, times: Times) -> Any:
    """`controller`, with the times that it steps to as distances from `t[0]`, as diffrax's are."""

    def convert(path: Any, leaf: Any) -> Any:
        if getattr(path[-1], "name", None) not in ("jump_ts", "step_ts", "ts"):
            return leaf
        return jnp.sort(times.direction * (leaf.astype(times.start.dtype) - times.start))

    return jax.tree.map_with_path(convert, controller)
