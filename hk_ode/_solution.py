"""What a solve returns, and how it fails."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from ._dense import DenseSolution


class Status(enum.IntEnum):
    """Why a solve ended. It compares with the integer array `Solution.status`."""

    OK = 0
    STEP_LIMIT = 1
    STEP_UNDERFLOW = 2
    NON_FINITE = 3
    BAD_TIMES = 4
    ENDLESS_EVENTS = 5
    SLIDING = 6
    INCONSISTENT = 7
    NO_REST = 8
    DENSE_LIMIT = 9


_EXPLANATIONS = {
    Status.STEP_LIMIT: (
        "it hit the step limit before an output time. Raise mxstep or loosen rtol and atol. If the "
        "problem is stiff, take hk_ode.Rodas5P(), in float64 if need be; if the solution blows up, "
        "end earlier. If only a differentiated solve fails, its gradient needs the steps. "
        'Each crossing of a switch in func takes a step too, unless you pass switches="ignore".'
    ),
    Status.STEP_UNDERFLOW: (
        "the step size underflowed. The solution may blow up there; otherwise loosen rtol and "
        "atol, or use float64."
    ),
    Status.NON_FINITE: (
        "it met a non-finite value. Check y0, the parameters, func and any condition or update for "
        "NaN or infinity. With a fixed-step solver, take more steps."
    ),
    Status.BAD_TIMES: (
        "the times are not finite and monotonic, or the jump times are NaN or in another order. "
        "Sort them; to pad a series, repeat its last time, and pad its jump times with inf. "
        "Or a function reads a time, or jumps lie at times, that floats cannot resolve over so "
        "short a span. Then measure time from t[0], or use float64."
    ),
    Status.ENDLESS_EVENTS: (
        "events fired without end, as the bounces of a ball do before it comes to rest: sooner "
        "than the time can resolve, or more than mxstep times before an output time. Add an event "
        "that ends the solve or lets the state rest, or raise mxstep if they are meant."
    ),
    Status.SLIDING: (
        "the state is sliding along a switch of func, pushed onto it from both sides, and that "
        "motion is NaN or cannot be followed: on more than 16 switches at once, on several whose "
        "jumps do not add up, or in a func with no forward-mode derivative. Smooth the switch, as "
        "tanh(v / width) does for sign(v)."
    ),
    Status.INCONSISTENT: (
        "y0 or an update breaks the constraints, which are the equations where mass has no term. "
        "Make func 0 in those. If it is, they do not determine the remaining entries of the state, "
        "as in a system of index 2 or more; differentiate them until they do. A mass that is "
        "nearly singular needs float64."
    ),
    Status.NO_REST: (
        "the last time is infinite, but no event ended the solve and the state did not come to "
        "rest. It may oscillate or drift; give a finite time. Only Rodas5P, and Auto where it can "
        "take the Jacobian, can tell rest. A slow approach may need float64 or a larger mxstep."
    ),
    Status.DENSE_LIMIT: "it took more steps than dense keeps. Give more, as in dense=20_000.",
}


class SolveError(RuntimeError):
    """A solve failed. The message gives the cause and a remedy."""


class Result(NamedTuple):
    """What a solver returns: a `Solution` for the state as one vector."""

    ys: Any
    status: jax.Array
    num_steps: jax.Array | None
    num_evals: jax.Array | None
    end: jax.Array  # How far from the first time it is known to have come.
    event_counts: jax.Array | None = None
    event_times: Any = None  # The recorded ones of all events, one after another.
    pieces: Any = None  # The steps, if they are kept. `run` makes a `DenseSolution` of them.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of `solve`. Under `vmap`, every part has an entry for each lane.

    It is a frozen dataclass and a pytree, so `dataclasses.replace` makes a changed copy.

    Attributes:
        ys: the state at each output time; NaN at those that were not reached.
        status: a `Status`, as an integer array.
        num_steps: accepted steps, or `None` if the solver cannot count them.
        num_evals: evaluations of the function, rejected steps included, or `None`.
        end_time: `t[-1]`, the time at which an event or rest ended the solve, or the last time
            that a failed solve is known to have reached.
        event_counts: how often each event fired: one count for an `Event`, an array of them for a
            list, and `None` without events.
        event_times: the first `record` times at which an event fired, padded with infinity: an
            array for an `Event`, a list of them for a list, and `None` if no event has a `record`.
    """

    ys: Any
    status: jax.Array
    num_steps: jax.Array | None
    num_evals: jax.Array | None
    end_time: Any = dataclasses.field(default=None, kw_only=True)
    event_counts: Any = dataclasses.field(default=None, kw_only=True)
    event_times: Any = dataclasses.field(default=None, kw_only=True)
    _dense: DenseSolution | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def evaluate(self, times: Any) -> Any:
        """The state at `times`, of any shape and order, from a solve with `dense`.

        It is NaN outside the span and wherever the solve did not reach. Its axes are those of any
        lanes, of `times` and of the state.

        >>> import hk_ode
        >>> solution = hk_ode.solve(lambda y, t: -y, 1.0, [0.0, 2.0], dense=True)
        >>> print(*(f"{y:.4f}" for y in solution.evaluate([1.0, 0.5, 3.0])))
        0.3679 0.6065 nan
        """
        if self._dense is None:
            raise ValueError("This solve kept no steps to evaluate. Pass dense=True to solve.")
        return self._dense(times)

    @property
    def ok(self) -> jax.Array:
        """Whether the solve succeeded, so that every output has a value."""
        return self.status == Status.OK.value

    def check(self) -> None:
        """Raises `SolveError` if any lane failed. Does nothing while the status is traced."""
        if isinstance(self.status, jax.core.Tracer):
            return
        codes = np.ravel(self.status)
        if codes.any():
            lane = np.flatnonzero(codes)[0]
            status, when = Status(codes[lane]), ""
            if self.end_time is not None and status != Status.BAD_TIMES:
                time = np.ravel(jax.lax.stop_gradient(self.end_time))[lane]
                when = f" after reaching t = {time:.7g}"
            raise SolveError(
                f"The solve failed ({status.name}){when}: {_EXPLANATIONS[status]} "
                "hk_ode.solve returns the status and the outputs reached instead of raising."
            )
