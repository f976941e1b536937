"""The continuous normalizing flow."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import haiku as hk
import jax
import jax.numpy as jnp

from .._backends.base import Solver
from .._odeint import solve
from .._solution import Solution
from .._solvers import Dopri5
from .._switches.policy import SwitchPolicy
from .._tracing.lifting import StateUpdates
from . import matching
from .base import SolvingFlow
from .checks import check_choice, check_count, promoting, read_rows, read_shares, wide_dtype
from .odefunc import DIVERGENCES, ODEfunc
from .penalties import Penalty


def _default_tolerance(of_odeint: float) -> float:
    return max(1e-5, of_odeint)


class FlowSolution(NamedTuple):
    """The result of a flow's `solve`.

    Attributes:
        x: the rows at the far end of the flow.
        logp: their log-densities there, or `None` if none were given.
        penalties: each penalty's integral, for each row.
        solution: the status and counts. `solution.ys[0]` is the path of `x`.
    """

    x: jax.Array
    logp: jax.Array | None
    penalties: tuple[jax.Array, ...]
    solution: Solution


class CNF(SolvingFlow):
    """Carries data at time 0 to noise at time `T` (Chen et al. 2018; Grathwohl et al. 2019).

    `log p(x) = log base(z) + integral of div f dt`. One call is one solve over all rows of `x`;
    `vmap` the call to give each shape or point its own steps.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform
    ... def log_prob(x):
    ...     return hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([16, 16]))).log_prob(x)
    >>> x, key = jnp.ones((5, 2)), jax.random.key(0)
    >>> log_prob.apply(log_prob.init(key, x), key, x).shape
    (5,)

    Args:
        func: an `ODEfunc`. Its field gets a call's `context`, if there is one, as third argument.
        T: the end time.
        train_T: learn the end time, as the square of the parameter `sqrt_end_time`.
        solver: `Dopri5()` unless given. The next seven options are those of `odeint` too.
        rtol: 1e-5 unless given, or `odeint`'s default if the field's precision makes that looser.
        atol: likewise. A tuple has one for `x`, and one for the log-density and the penalties.
        event_ndims: how many trailing axes of `x` make one row; 3 for images.
        base: the distribution of the noise, as for `Flow`.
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
        event_ndims: int = 1,
        base: Any = None,
        name: str | None = None,
    ):
        super().__init__(check_count("event_ndims", event_ndims, 0), base=base, name=name)
        if not isinstance(func, ODEfunc):
            raise TypeError(f"CNF takes an ODEfunc, not {func!r}: write CNF(ODEfunc(field)).")
        if not isinstance(T, jax.core.Tracer) and not 0 < T < math.inf:
            raise ValueError(
                f"T must be positive and finite, not {T}. A call can set reverse=True."
            )
        self._func, self._T, self._train_T = func, T, train_T
        check_choice("state_updates", state_updates, get_args(StateUpdates))
        check_choice("switches", switches, get_args(SwitchPolicy))
        self._state_updates = state_updates
        self._accuracy = {
            "solver": Dopri5() if solver is None else solver,
            "rtol": rtol,
            "atol": atol,
        }
        self._solve = partial(
            solve,
            mxstep=mxstep,
            hmax=hmax,
            switches=switches,
            state_updates=state_updates,
            solve_at_init=solve_at_init,
        )

    def _map_with_density(
        self, x: Any, logpx: Any, *, is_training: bool, **options: Any
    ) -> tuple[jax.Array, Any]:
        result = self.solve(x, logpx, **options)
        result.solution.check()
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
        """Like a call, but returns a `FlowSolution`, and a failure does not raise.

        Args:
            penalties: functions such as `kinetic_energy`, to integrate along the way.
            times: where to record the path, as shares of the way that rise from 0 to 1.
        """
        x, logpx, rows = read_rows(x, logpx, self._ndims)
        self._init_base(x, context)
        check_choice("divergence", divergence, (None, *DIVERGENCES))
        if not isinstance(penalties, Sequence) or not all(map(callable, penalties)):
            raise TypeError(
                "penalties must be a list of functions, such as [hk_ode.kinetic_energy], "
                f"not {penalties!r}."
            )
        dtype = wide_dtype(x)
        shares = read_shares([0, 1] if times is None else times, dtype, whole_way=True)
        t = self._end_time(dtype) * (1 - shares if reverse else shares)
        # The integrals start at 0, so that their tolerance does not depend on logpx.
        zeros = jnp.zeros(rows, dtype) if logpx is not None or penalties else None
        given = {"solver": solver, "rtol": rtol, "atol": atol}
        accuracy = self._accuracy | {name: x for name, x in given.items() if x is not None}
        integrals, atol = [zeros] * (1 + len(penalties)), accuracy.pop("atol")
        if isinstance(atol, tuple) and len(atol) == 2:
            atol = (atol[0], *[None if zeros is None else atol[1]] * len(integrals))
        solution = self._solve(
            partial(self._func, divergence=divergence, penalties=tuple(penalties)),
            (x, *integrals),
            t,
            *(() if context is None else (context,)),
            atol=atol,
            **accuracy,
        )
        z, change, *totals = jax.tree.map(lambda path: path[-1], solution.ys)
        totals = [-total if reverse else total for total in totals]
        with promoting():
            logp = None if logpx is None else logpx + change
        return FlowSolution(z, logp, tuple(totals), solution)

    def matching_loss(
        self,
        x: Any,
        *,
        context: Any = None,
        noise: Any = None,
        times: Any = 8,
        per_row: bool = False,
    ) -> jax.Array:
        """The flow-matching loss of each row (Lipman et al. 2023). It needs no solve.

        It is the mean square difference between the field and the velocity of a straight line from
        the row to its noise. It trains the parameters that `log_prob` and `sample` use, apart from
        the end time. With `state_updates="start"`, the field's writes at the first time are kept.

        Args:
            x: `(*rows, *event)`.
            context: any pytree, for the field.
            noise: of the shape of `x`, or with one more leading axis for the times. Drawn from
                the base unless given.
            times: how many to draw, evenly spread, or an array of shares of the way from data (0)
                to noise (1). Every row is evaluated at each.
            per_row: each row draws its own times, or `times` is `(times, *rows)`, with 1 for an
                axis whose rows share them. The field's `t` then broadcasts against `y`.
        """
        x, _, rows = read_rows(x, None, self._ndims)
        self._init_base(x, context)
        shares = matching.read_times(times, rows if per_row else (), wide_dtype(x))
        if noise is None:
            noise = self._base_at(context).draws(len(shares), x.shape, x.dtype)
        args = () if context is None else (context,)
        end = jax.lax.stop_gradient(self._end_time(wide_dtype(x)))

        def velocity(y: jax.Array, share: jax.Array) -> jax.Array:
            return end * self._func((y, None), end * share, *args)[0].astype(end.dtype)

        return matching.loss(velocity, x, noise, shares, self._ndims, self._state_updates)

    def _end_time(self, dtype: Any) -> jax.Array:
        if not self._train_T:
            return jnp.asarray(self._T, dtype)
        init = hk.initializers.Constant(self._T**0.5)
        return hk.get_parameter("sqrt_end_time", (), dtype, init).astype(dtype) ** 2
