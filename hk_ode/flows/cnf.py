"""The continuous normalizing flow."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from .._backends.base import Solver
from .._backends.jax_ode import JaxDopri5
from .._odeint import solve
from .._solution import Solution, Status
from .._solvers import Dopri5
from .._switches.policy import SwitchPolicy
from .._tracing.lifting import StateUpdates, lift
from . import matching, overrides, retry
from .base import SolvingFlow
from .checks import (
    align_left,
    check_choice,
    check_count,
    context_with_placeholders,
    in_row,
    nan_in,
    promoting,
    read_fractions,
    read_rows,
    wide_dtype,
    with_placeholders,
    without_derivative,
)
from .divergence import DIVERGENCES, is_estimated
from .manifolds import FLAT, Manifold, check_base
from .odefunc import ODEfunc
from .penalties import Penalty
from .ranking import rank_rows
from .training_solver import TrainingSolver

_JUMP_ERROR = (
    "The derivative of this density would be biased: the field or its divergence jumps, as the "
    "divergence does at every kink of ReLU, and fixed steps miss the terms for the jumps. Use a "
    "smooth activation such as tanh or softplus, train by matching_loss, or omit the solver. To "
    'accept the bias, give the CNF switches="ignore".'
)
_REF_ERROR = (
    "The field reads a jax.new_ref, and JAX cannot pass one to the search for rows that fail. Read "
    "it before the call, as in `value = ref[...]`, and use that value in the field. Or give the "
    "CNF isolate_rows=False."
)


def _default_tolerance(odeint_default: float) -> float:
    return max(1e-5, odeint_default)


class FlowSolution(NamedTuple):
    """The result of a flow's `solve`.

    Attributes:
        x: the rows at the end of the solve.
        logp: the log-densities of those rows, or `None` if no `logpx` was given.
        penalties: the integral of each penalty, with one value per row.
        solution: the solver's status and counts. `solution.ys[0]` is the path of `x`. If any row
            failed, the status gives the cause.
    """

    x: jax.Array
    logp: jax.Array | None
    penalties: tuple[jax.Array, ...]
    solution: Solution


class CNF(SolvingFlow):
    """A continuous normalizing flow (Chen et al. 2018; Grathwohl et al. 2019).

    An ODE maps data at time 0 to noise at time `T`, and the log-density is
    `log p(x) = log base(z) + integral of div f dt`. Each call makes one solve, whose steps all rows
    of `x` share. To give each point cloud or point its own steps, `vmap` the call. A row that is
    not finite, or that cannot be solved, becomes NaN without affecting the other rows.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform
    ... def log_prob(x):
    ...     return hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([16, 16]))).log_prob(x)
    >>> x, key = jnp.ones((5, 2)), jax.random.key(0)
    >>> log_prob.apply(log_prob.init(key, x), key, x).shape
    (5,)

    Args:
        func: an `ODEfunc`. If a call has a `context`, the field receives it as its third argument.
        T: the end time.
        train_T: whether to learn the end time, as the square of the parameter `sqrt_end_time`.
        solver: the ODE solver, by default `Dopri5()`. If neither a solver nor a tolerance is given,
            a differentiated solve of Hutchinson's estimate uses `Adams()` at a looser tolerance,
            which is enough for training. `rtol`, `atol`, `mxstep`, `hmax`, `switches`,
            `state_updates` and `solve_at_init` have the same meaning as in `odeint`.
        rtol: the relative tolerance. The default is 1e-5, or the default of `odeint` if that is
            looser, as it is for a low-precision field.
        atol: the absolute tolerance, with the same default. A pair gives one tolerance for `x`, and
            another for the log-density and the penalties.
        isolate_rows: whether to respond to a failed solve by finding the rows that caused it and
            solving again without them. If false, all rows fail together, which is faster.
        event_ndims: the number of trailing axes of `x` that form one row, such as 3 for images.
        base: the distribution of the noise, as for `Flow`.
        manifold: `Sphere()` or `Torus()`. The flow then uses that manifold's base distribution,
            divergence and geodesics.
        name: the module's name.
    """

    def __init__(
        self,
        func: ODEfunc,
        T: float = 1.0,
        train_T: bool = False,
        solver: Solver | None = None,
        rtol: Any = _default_tolerance,
        atol: Any = _default_tolerance,
        *,
        mxstep: float = 4096,
        hmax: float = math.inf,
        switches: SwitchPolicy = "locate",
        state_updates: StateUpdates = "error",
        solve_at_init: bool = False,
        isolate_rows: bool = True,
        event_ndims: int = 1,
        base: Any = None,
        manifold: Manifold | None = None,
        name: str | None = None,
    ):
        super().__init__(check_count("event_ndims", event_ndims, 0), base=base, name=name)
        if not isinstance(func, ODEfunc):
            raise TypeError(f"CNF takes an ODEfunc, not {func!r}: write CNF(ODEfunc(field)).")
        if not isinstance(T, jax.core.Tracer) and not 0 < T < math.inf:
            raise ValueError(
                f"T must be positive and finite, not {T}. A call can set reverse=True."
            )
        if not (manifold is None or isinstance(manifold, Manifold)):
            raise TypeError(
                f"manifold must be hk_ode.Sphere() or hk_ode.Torus(), not {manifold!r}."
            )
        self._manifold = manifold or FLAT
        check_base(self._manifold, base)
        if manifold and not event_ndims:
            raise ValueError(
                f"{manifold} acts on the last axis, so event_ndims must be at least 1."
            )
        self._func, self._T, self._train_T = partial(func, manifold=self._manifold), T, train_T
        check_choice("state_updates", state_updates, get_args(StateUpdates))
        check_choice("switches", switches, get_args(SwitchPolicy))
        self._state_updates, self._switches = state_updates, switches
        self._isolate_rows = isolate_rows
        self._accuracy = {"solver": solver, "rtol": rtol, "atol": atol}
        self._divergence = func._divergence
        self._solve = partial(
            solve,
            mxstep=mxstep,
            hmax=hmax,
            switches=switches,
            state_updates=state_updates,
            solve_at_init=solve_at_init,
        )

    def _map_with_density(self, x: Any, logpx: Any, **options: Any) -> tuple[jax.Array, Any]:
        result = self.solve(x, logpx, context=options["context"], reverse=options["reverse"])
        solution, all_failed = result.solution, jnp.isnan(result.x).all()
        dataclasses.replace(solution, status=jnp.where(all_failed, solution.status, 0)).check()
        return result.x, result.logp

    def solve(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        divergence: str | None = None,
        penalties: Sequence[Penalty] = (),
        times: Any = None,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> FlowSolution:
        """Like a call, but returns a `FlowSolution` and does not raise if the solve fails.

        Args:
            penalties: functions such as `kinetic_energy`, to integrate along the path.
            times: the times at which to record the path, as increasing fractions of `T`. They are
                measured from the data, or from the noise if `reverse` is set. `x` is the state at
                the first time and the result is the state at the last, so `[0.5, 1]` solves the
                second half of the interval.
        """
        x, logpx, rows = self._read(x, logpx, context)
        check_choice("divergence", divergence, (None, *DIVERGENCES))
        if not isinstance(penalties, Sequence) or not all(map(callable, penalties)):
            raise TypeError(
                "penalties must be a list of functions, such as [hk_ode.kinetic_energy], "
                f"not {penalties!r}."
            )
        dtype = wide_dtype(x)
        fractions = read_fractions(
            [0, 1] if times is None else times, dtype, "rise between 0 and 1"
        )
        t = self._end_time(dtype) * (1 - fractions if reverse else fractions)
        # The integrals start at 0, so that their tolerance does not depend on logpx.
        zeros = jnp.zeros(rows, dtype) if logpx is not None or penalties else None
        with overrides.added(solver=solver, rtol=rtol, atol=atol):
            accuracy = {k: overrides.current().get(k, own) for k, own in self._accuracy.items()}
        if accuracy["solver"] is None:
            uses_defaults = accuracy["rtol"] is accuracy["atol"] is _default_tolerance
            estimates = logpx is not None and is_estimated(divergence, self._divergence)
            accuracy["solver"] = TrainingSolver() if uses_defaults and estimates else Dopri5()
        integrals, atol = [zeros] * (1 + len(penalties)), accuracy["atol"]
        if isinstance(atol, tuple) and len(atol) == 2:
            accuracy["atol"] = (atol[0], *[None if zeros is None else atol[1]] * len(integrals))
        func = partial(
            self._func, divergence=divergence, penalties=tuple(penalties), event_ndims=self._ndims
        )

        def solve_rows(func: Callable[..., Any], x: jax.Array, context: Any) -> Solution:
            return self._solve(func, (x, *integrals), t, *_as_args(context), **accuracy)

        if self._isolate_rows and math.prod(rows) not in (0, 1) and not hk.running_init():
            solution = self._solve_isolated(solve_rows, func, x, t, context)
        else:
            solution = solve_rows(func, x, context)
        if zeros is not None and self._misses_jumps(
            accuracy["solver"], func, x, integrals, context
        ):
            solution = dataclasses.replace(
                solution, ys=without_derivative(solution.ys, _JUMP_ERROR)
            )
        path, *integrals = solution.ys
        solution = dataclasses.replace(solution, ys=(self._manifold.project(path), *integrals))
        z, change, *totals = jax.tree.map(lambda path: path[-1], solution.ys)
        totals = [-total if reverse else total for total in totals]
        with promoting():
            logp = None if logpx is None else logpx + change
        return FlowSolution(z, logp, tuple(totals), solution)

    def _solve_isolated(
        self,
        solve_rows: Callable[..., Solution],
        func: Callable[..., Any],
        x: jax.Array,
        t: jax.Array,
        context: Any,
    ) -> Solution:
        """Computes `solve_rows(func, x, context)`, with NaN only in the rows that fail."""

        def attempt(active: jax.Array) -> tuple[Solution, jax.Array]:
            def masked_func(*args: Any) -> Any:
                return jax.tree.map(
                    lambda dy: jnp.where(align_left(active, dy), dy, 0), func(*args)
                )

            sanitized = with_placeholders(x, ~active), context_with_placeholders(context, ~active)
            solution = solve_rows(masked_func, *sanitized)
            return solution, solution.status

        def field(y: jax.Array, t: jax.Array) -> jax.Array:
            return self._func((y, None), t, *_as_args(context))[0]

        finite = ~in_row(~jnp.isfinite(x), self._ndims)
        updates: StateUpdates = "start"
        active, failed = finite | ~finite.any(), True
        # Outside `jit`, try a plain solve first. It reuses the compiled code of the previous call,
        # which the retry loop cannot do.
        if not isinstance(jax.lax.neg(0), jax.core.Tracer):
            solution, status = attempt(active)
            failed, updates = retry.in_any_lane(~solution.ok), "discard"
        if isinstance(failed, jax.core.Tracer) or failed:
            lifted = lift(attempt, finite, state_updates=updates)
            if any(isinstance(jax.typeof(a), jax.ref.AbstractRef) for a in jax.tree.leaves(lifted)):
                raise ValueError(_REF_ERROR)
            with hk.with_rng(jax.random.key(0)):
                pure = lift(field, x, t[0], state_updates="discard")
            rows = retry.Rows(finite, lift(partial(rank_rows, pure, x, t, finite)))
            solution, active, status = retry.without_failing_rows(lifted, rows)
        return dataclasses.replace(
            solution,
            ys=jax.tree.map(partial(nan_in, ~active[None]), solution.ys),
            status=jnp.where(finite.all() | (status != 0), status, Status.NON_FINITE.value),
        )

    def _misses_jumps(
        self, solver: Solver, func: Callable[..., Any], x: jax.Array, integrals: Any, context: Any
    ) -> bool:
        """Returns whether `solver` takes fixed steps and would differentiate over jumps."""
        if hk.running_init() or self._switches == "ignore" or solver._controls_error:
            return False

        def start(x: jax.Array, t: jax.Array) -> Any:
            # Jumps at fixed times cause no bias, so the field is evaluated at a constant time.
            def at_fixed_time(state: Any, _: Any) -> Any:
                return func(state, t, *_as_args(context))

            options: Any = {"solver": JaxDopri5(), "state_updates": "discard"}
            return solve(at_fixed_time, (x, *integrals), [0.0], **options).ys

        with hk.with_rng(jax.random.key(0)):
            pure = lift(start, x, jnp.zeros((), wide_dtype(x)))
        # This solver refuses to differentiate a field that jumps, even over an empty interval.
        try:
            jax.eval_shape(lambda x: jax.linearize(lambda x: pure(x, 0.0), x)[0], x)
        except ValueError:
            return True
        return False

    def velocity(self, x: Any, t: Any, *, context: Any = None) -> jax.Array:
        """Returns the velocity of `x` towards the noise, `T * field(x, T * t, context)`.

        Integrating this velocity over `t` from 1 to 0 maps noise to data, for any `T`.

        Args:
            x: an array of shape `(*rows, *event)`.
            t: a fraction of `T`, from 0 at the data to 1 at the noise. It is a scalar or has one
                value per row, in which case the field's `t` broadcasts against `y`.
            context: any pytree. It is passed to the field.
        """
        x, _, rows = self._read(x, None, context)
        if not isinstance(t, jax.core.Tracer) and not np.all(np.abs(np.subtract(t, 0.5)) <= 0.5):
            raise ValueError(f"t is a fraction of T, and must lie between 0 and 1, not {t}.")
        t = jnp.asarray(t, wide_dtype(x))
        if t.shape not in ((), rows, rows + (1,) * self._ndims):
            raise ValueError(f"t must be a number or have the rows' shape, {rows}, not {t.shape}.")
        end = self._end_time(t.dtype)
        return self._velocity(x, align_left(t, x) if t.ndim else t, end, context).astype(x.dtype)

    def _velocity(self, y: jax.Array, t: jax.Array, end: jax.Array, context: Any) -> jax.Array:
        dy, _ = self._func((y, None), end * t, *_as_args(context), event_ndims=self._ndims)
        return end * dy.astype(end.dtype)

    def matching_loss(
        self,
        x: Any,
        *,
        context: Any = None,
        noise: Any = None,
        times: Any = 8,
        per_row: bool = False,
    ) -> jax.Array:
        """Returns the flow-matching loss of each row (Lipman et al. 2023), without solving the ODE.

        The loss is the mean squared difference between the field and the velocity along the
        shortest path from the row to its noise. It trains the same parameters that `log_prob` and
        `sample` use, except for the end time. With `state_updates="start"`, the Haiku state that
        the field writes at the first time is kept.

        Args:
            x: an array of shape `(*rows, *event)`.
            context: any pytree. It is passed to the field.
            noise: an array of the same shape as `x`, or with an extra leading axis for the times.
                By default it is drawn from the base distribution.
            times: the number of times to draw by stratified sampling, or an array of fractions of
                `T`, from 0 (data) to 1 (noise). Every row is evaluated at every time.
            per_row: whether each row has its own times. An array of `times` then has shape
                `(times, *rows)`, with size 1 on any axis whose rows share their times. The field's
                `t` broadcasts against `y`.
        """
        x, _, rows = self._read(x, None, context)
        fractions = matching.read_times(times, rows if per_row else (), wide_dtype(x))
        if noise is None:
            noise = self._base_at(context).draws(len(fractions), x.shape, x.dtype)
        velocity = partial(self._velocity, end=jax.lax.stop_gradient(self._end_time(wide_dtype(x))))
        invalid = matching.invalid_rows(partial(velocity, context=context), x, context, self._ndims)
        invalid &= ~invalid.all()
        noise = self._manifold.read(matching.read_noise(noise, len(fractions), x))
        x = with_placeholders(x, invalid)
        noise = jnp.where(align_left(invalid, x)[None], 0, noise)
        velocity = partial(velocity, context=context_with_placeholders(context, invalid))
        return nan_in(
            invalid,
            matching.loss(
                velocity, x, noise, fractions, self._ndims, self._state_updates, self._manifold
            ),
        )

    @hk.transparent
    def _read(self, x: Any, logpx: Any, context: Any) -> tuple[jax.Array, Any, tuple[int, ...]]:
        x, logpx, rows = read_rows(x, logpx, self._ndims)
        self._init_base(x, context)
        if self._manifold != FLAT and overrides.current().get("base_is_normal"):
            raise ValueError(
                f"A CNF on {self._manifold} is inside a flow whose base is normal. Give that flow "
                "a base= on the manifold, or call log_prob and sample on the CNF itself."
            )
        return self._manifold.read(x), logpx, rows

    def _end_time(self, dtype: Any) -> jax.Array:
        if not self._train_T:
            return jnp.asarray(self._T, dtype)
        init = hk.initializers.Constant(self._T**0.5)
        return hk.get_parameter("sqrt_end_time", (), dtype, init).astype(dtype) ** 2


def _as_args(context: Any) -> tuple[Any, ...]:
    return () if context is None else (context,)
