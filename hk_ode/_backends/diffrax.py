"""The ODE solvers of diffrax, with the same behaviour on failure as the native solvers."""

import copy
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, get_origin

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._adjoints.failure import read_cotangent
from .._inputs.options import Options
from .._inputs.times import Times
from .._jax.arrays import before, nan_where, with_value, zero_unless
from .._jax.hooks import Hooks, raising
from .._jax.trees import is_traced, merge, only
from .._loop.problem import Arguments
from .._solution import Result, Status
from .._switches.detection import Findings
from .._switches.policy import jump_motion
from .._tracing.functions import Functions
from .base import Solver, last_reached
from .diffrax_errors import without_throw

_OPTIONS = ("adjoint", "dt0", "max_steps", "stepsize_controller")

_NO_FORWARD_MODE = Hooks(
    on_forward_mode=raising(
        TypeError,
        "jvp, jacfwd and hessian need a forward-mode derivative, which hk_ode.Diffrax provides "
        "only with the ForwardMode adjoint. Pass adjoint=diffrax.ForwardMode() to hk_ode.Diffrax, "
        "or use solver=hk_ode.Dopri5().",
    )
)
_NO_REVERSE_MODE = Hooks(
    on_reverse_mode=raising(
        ValueError,
        "With adjoint=diffrax.ForwardMode() there is no reverse-mode derivative, which grad and "
        "jacrev need. Leave that option out, or use jax.jacfwd.",
    )
)


class _Outcome(NamedTuple):
    reached: jax.Array  # How many outputs have a value.
    status: jax.Array
    num_steps: jax.Array


class _Jumps(NamedTuple):
    offsets: jax.Array
    margins: jax.Array  # Rounding may put the field's own jump this far from each offset.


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
    """A diffrax solver, for a method that hk_ode lacks.

    diffrax sees the state as one vector and the field as one term, so symplectic, IMEX and SDE
    solvers are refused. diffrax does not count evaluations or control the error of a gradient. Its
    step limit applies to the whole solve, and is `mxstep` times the number of output intervals. An
    adaptive implicit solver ends a step at every output time, since its interpolant has no error
    control.

    Args:
        solver: for example `diffrax.Kvaerno5()`.
        **options: `adjoint`, `dt0`, `max_steps` or `stepsize_controller`, for `diffeqsolve`. The
            default controller follows `rtol`, `atol` and `hmax`, and applies the tolerances to
            every entry. The default `atol` scales with the size of each entry. A controller that
            you pass may have traced `jump_ts` and `step_ts`. The derivative with respect to the
            time of a switch such as `t > on` is NaN unless that time is listed in one of them and
            no other switch shares it.
    """

    _findings: Findings | None = None

    def __init__(self, solver: Any, **options: Any):
        if not isinstance(solver, _diffrax().AbstractSolver):
            raise TypeError(
                f"Diffrax takes an instance such as diffrax.Kvaerno5(), not {solver!r}."
            )
        term = get_origin(solver.term_structure) or solver.term_structure
        if not (isinstance(term, type) and issubclass(_diffrax().ODETerm, term)):
            raise TypeError(
                f"{type(solver).__name__} needs the equation split into several terms, but hk_ode "
                "has a single func. Use a solver for one ODETerm, such as diffrax.Tsit5() or "
                "diffrax.Kvaerno5(), or call diffrax.diffeqsolve yourself, with hk_ode.lift "
                "around each function that uses Haiku."
            )
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise TypeError(f"Diffrax takes the options {_OPTIONS}, not {unknown}.")
        self._settings = solver, tuple(sorted(options.items()))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Diffrax)
            and self._findings is other._findings
            and bool(self._settings == other._settings)
        )

    def __hash__(self) -> int:
        return hash(self._settings)

    @property
    def _controller(self) -> Any:
        """The step-size controller that the user passed, or `None`."""
        return dict(self._settings[1]).get("stepsize_controller")

    @property
    def _controls_error(self) -> bool:
        adaptive = _diffrax().AbstractAdaptiveStepSizeController
        return self._controller is None or isinstance(self._controller, adaptive)

    @property
    def _is_told_of_jumps(self) -> bool:
        return bool(_times_named(self._controller, "jump_ts", "step_ts"))

    def _with_switches(self, findings: Findings) -> "Diffrax":
        solver = copy.copy(self)
        solver._findings = findings
        return solver

    @property
    def _differentiates_field(self) -> bool:
        return isinstance(self._settings[0], _diffrax().AbstractImplicitSolver)

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        return super()._without_steps(ys, end)._replace(num_evals=None)

    def _call(
        self,
        functions: Functions,
        options: Options,
        args: Arguments,
        solver: Any,
        given: dict[str, Any],
        jumps: _Jumps | None,
    ) -> tuple[jax.Array, _Outcome]:
        """Calls diffrax. Outputs that it did not reach keep the values that diffrax gave them."""
        diffrax = _diffrax()
        y0, invariants = args.y0, functions.precompute(args.consts)
        slope = functions.field(invariants, y0, args.times[0])
        finite = jnp.isfinite(y0).all() & jnp.isfinite(slope).all()
        # diffrax would raise on bad times, and retry NaN up to its limit, so it gets an empty span.
        times = zero_unless(finite, args.times)
        # Imported here because the module needs diffrax, which is optional.
        from .diffrax_controller import BetweenJumps, default_controller, landing

        controller = default_controller(solver, functions, options, y0, slope, times[-1])
        settings = {
            "dt0": None,
            "max_steps": min(options.mxstep * (len(times) - 1), 2**30),
            "stepsize_controller": controller,
            **given,
        }
        controller = settings["stepsize_controller"]
        if self._controls_error:
            outputs = times if self._differentiates_field else None
            controller = landing(controller, jumps.offsets if jumps else None, outputs)
        bounds = None
        if jumps:
            solver = BetweenJumps(solver, *jax.lax.stop_gradient(jumps))
            bounds = tuple(jnp.array([-jnp.inf, jnp.inf], times.dtype))
        dt0 = None if settings["dt0"] is None else abs(settings["dt0"])

        def field(t: jax.Array, y: jax.Array, constants: Any) -> jax.Array:
            (invariants, bounds), t = constants, jnp.asarray(t, times.dtype)
            t = with_value(jnp.clip(t, *bounds), t) if bounds else t
            return functions.field(invariants, y, t)

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            times[0],
            times[-1],
            y0=y0,
            args=(invariants, bounds),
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

    def _jumps(self, controller: Any, times: Times) -> tuple[_Jumps | None, jax.Array | None]:
        """Returns a `controller`'s jumps as offsets, and a zero whose derivative may be NaN."""
        # A field with switches may jump at a time that is listed only in `step_ts`.
        names = ("jump_ts", "step_ts") if self._findings else ("jump_ts",)
        if not (listed := _times_named(controller, *names)):
            return None, None
        offsets = jnp.concatenate(listed)
        fixed, start = jax.lax.stop_gradient((offsets, times.start))
        margins = 4 * jnp.finfo(fixed.dtype).eps * (jnp.abs(start) + jnp.abs(fixed))
        margins = zero_unless(jnp.isfinite(fixed), margins)
        if not self._findings:
            return _Jumps(offsets, margins), None
        motion, missed = jump_motion(self._findings, times, fixed, margins)
        return _Jumps(fixed + motion, margins), missed

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        given = _in_offsets(dict(self._settings[1]), times)
        jumps, missed = self._jumps(given.get("stepsize_controller"), times)
        # A custom derivative cannot close over tracers, so traced settings are passed as arguments.
        leaves, structure = jax.tree.flatten((self._settings[0], given, jumps))
        traced = [x if is_traced(x) else None for x in leaves]
        static = [None if is_traced(x) else x for x in leaves]

        def call(args: Arguments, traced: list[Any]) -> tuple[jax.Array, _Outcome]:
            settings = jax.tree.unflatten(structure, merge(traced, static))
            return self._call(functions, options, args, *settings)

        def finish(ys: jax.Array, outcome: _Outcome, offsets: jax.Array) -> Result:
            ys = nan_where(~before(outcome.reached, len(ys)), ys)
            end = last_reached(offsets, outcome.reached)
            return Result(ys, outcome.status, outcome.num_steps, None, end)

        def solve(inputs: Any) -> Result:
            return finish(*call(*inputs), inputs[0].times)

        def tangent(primals: Any, tangents: Any) -> tuple[Result, Result]:
            moves = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents)
            chosen = only(moves, primals), only(moves, tangents)
            return without_throw(lambda: jax.jvp(lambda x: solve(merge(x, *primals)), *chosen))

        def forward(primals: Any) -> tuple[Result, Any]:
            args, _ = inputs = custom_vjp_primal_tree_values(primals)
            chosen = only(jax.tree.map(lambda x: x.perturbed, primals), inputs)
            ys, vjp, outcome = jax.vjp(lambda x: call(*merge(x, inputs)), chosen, has_aux=True)
            return finish(ys, outcome, args.times), (vjp, outcome.reached)

        def backward(residuals: Any, result_bar: Result) -> tuple[Any]:
            """Returns diffrax's own gradient, with hk_ode's rules for a failed solve applied."""
            vjp, reached = residuals
            if isinstance(result_bar.ys, SymbolicZero):
                return (None,)
            outputs = read_cotangent(result_bar.ys, reached)
            (bars,) = without_throw(lambda: vjp(outputs.ys.at[0].set(0)))
            bars, others = jax.tree.map(partial(zero_unless, outputs.last > 0), bars)
            if bars.y0 is not None:  # The first output is y0 itself, even if no step succeeded.
                bars = bars._replace(y0=bars.y0 + outputs.ys[0])
            return (jax.tree.map(partial(nan_where, outputs.undefined), (bars, others)),)

        if missed is not None:
            args = args._replace(y0=args.y0 + missed.astype(args.y0.dtype))
        if isinstance(given.get("adjoint"), _diffrax().ForwardMode):
            forward_mode = jax.custom_jvp(solve)
            forward_mode.defjvp(tangent, symbolic_zeros=True)
            result = forward_mode((args, traced))
            return result._replace(ys=_NO_REVERSE_MODE.attach(result.ys))
        guarded = jax.custom_vjp(solve)
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded(_NO_FORWARD_MODE.attach((args, traced)))


def _name(path: Any) -> str | None:
    return getattr(path[-1], "name", None)


def _times_named(controller: Any, *names: str) -> list[jax.Array]:
    """Returns the non-empty arrays with these names in `controller` and in any that it wraps."""
    leaves = jax.tree.leaves_with_path(controller)
    return [leaf for path, leaf in leaves if _name(path) in names and leaf.size]


def _in_offsets(options: dict[str, Any], times: Times) -> dict[str, Any]:
    """Converts the times in `options` to offsets from `t[0]`, which is how diffrax sees time."""

    def convert(path: Any, leaf: Any) -> Any:
        if _name(path) not in ("jump_ts", "step_ts", "ts"):
            return leaf
        offsets = jnp.sort(times.direction * (leaf.astype(times.start.dtype) - times.start))
        # The solution does not depend on where adaptive steps end.
        return jax.lax.stop_gradient(offsets) if _name(path) == "step_ts" else offsets

    return jax.tree.map_with_path(convert, options)
