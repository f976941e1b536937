"""Any solver of diffrax, held to the same contract on failure as ours."""

import math
from itertools import compress
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from .base import Control, Solver, keep, read_cotangent, spoil
from .field import Field, merge
from .solution import Solution, Status

_OPTIONS = ("adjoint", "dt0", "max_steps", "stepsize_controller")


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

    def _unmoved(self, ys: Any) -> Solution:
        return super()._unmoved(ys)._replace(num_evals=None)

    def _call(
        self, field: Field, control: Control, y0: jax.Array, times: jax.Array, *consts: Any
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array, jax.Array]]:
        """Returns the outputs, then how many were reached, the status and the step count."""
        diffrax, (solver, given) = _diffrax(), self._settings
        prepared = field.prepare(consts)
        finite = jnp.isfinite(y0).all() & jnp.isfinite(field.rate(prepared, y0, times[0])).all()
        times = keep(times, finite)  # diffrax would raise on bad times, and retry NaN to its limit.
        hmax = control.hmax if control.hmax < math.inf else None
        controller = diffrax.PIDController(
            control.rtol, control.atol, dtmax=hmax, norm=self._norm(control)
        )
        options = {
            "dt0": None,
            "max_steps": min(control.mxstep * (len(times) - 1), 2**30),
            "stepsize_controller": controller,
            **dict(given),
        }
        term = diffrax.ODETerm(lambda t, y, args: field.rate(args, y, jnp.asarray(t, times.dtype)))
        solution = diffrax.diffeqsolve(
            term,
            solver,
            times[0],
            times[-1],
            y0=y0,
            args=prepared,
            saveat=diffrax.SaveAt(ts=times),
            throw=False,
            **options,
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
        return ys, (reached, status, steps)

    @staticmethod
    def _norm(control: Control) -> Any:
        """The worst leaf, also for the arrays of other shapes that implicit solvers measure."""

        def norm(tree: Any) -> jax.Array:
            x = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)]))
            return control.norm(x.reshape(-1, sum(control.sizes))).max()

        return norm

    def _integrate(
        self, field: Field, control: Control, consts: list[Any], y0: jax.Array, times: jax.Array
    ) -> Solution:
        def finish(ys: jax.Array, counts: tuple) -> Solution:
            reached, status, steps = counts
            return Solution(spoil(ys, jnp.arange(len(ys)) >= reached), status, steps, None)

        def solve(*args: Any) -> Solution:
            return finish(*self._call(field, control, *args))

        def forward(*primals: Any) -> tuple[Solution, Any]:
            args, moving = [x.value for x in primals], tuple(x.perturbed for x in primals)
            ys, pull, counts = jax.vjp(
                lambda chosen: self._call(field, control, *merge(moving, chosen, args)),
                list(compress(args, moving)),
                has_aux=True,
            )
            return finish(ys, counts), (pull, counts[0], [() if flag else None for flag in moving])

        def backward(residuals: Any, cotangent: Solution) -> tuple:
            pull, reached, flags = residuals
            moving = tuple(flag is not None for flag in flags)
            if isinstance(cotangent.ys, jax.custom_derivatives.SymbolicZero):
                return (None,) * len(moving)
            ys_bar, last, spoiled = read_cotangent(cotangent.ys, reached)
            bars = [keep(bar, last > 0) for bar in pull(ys_bar.at[0].set(0))[0]]
            if moving[0]:
                bars[0] += ys_bar[0]
            return tuple(merge(moving, [spoil(bar, spoiled) for bar in bars], [None] * len(moving)))

        if isinstance(dict(self._settings[1]).get("adjoint"), _diffrax().ForwardMode):
            return solve(y0, times, *consts)
        guarded = jax.custom_vjp(solve)
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded(y0, times, *consts)
