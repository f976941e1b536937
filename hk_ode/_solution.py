"""The result of a solve, its status codes, and the messages that explain a failure."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from ._dense import DenseSolution


class Status(enum.IntEnum):
    """The reason why a solve ended. Compare the integer array `Solution.status` with these."""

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
    TOO_STEEP = 10


_EXPLANATIONS = {
    Status.STEP_LIMIT: (
        "it hit the step limit before the next output time. Raise mxstep, or loosen rtol and atol. "
        "If the problem is stiff, use hk_ode.Rodas5P(), in float64 if necessary. If the solution "
        "blows up, end the solve earlier. If the solve fails only when it is differentiated, the "
        "extra steps are needed for an accurate gradient. Each crossing of a switch in func also "
        'takes a step, unless you pass switches="ignore".'
    ),
    Status.STEP_UNDERFLOW: (
        "the step size underflowed. The solution may blow up at that time. If it does not, loosen "
        "rtol and atol, or use float64."
    ),
    Status.NON_FINITE: (
        "it encountered a non-finite value. Check y0, the parameters, func and any condition or "
        "update for NaN or infinity. Write 1 - exp(x) in a denominator as -expm1(x), and guard it "
        "against 0. With a fixed-step solver, increase the number of steps."
    ),
    Status.BAD_TIMES: (
        "the output times are not finite and monotonic, or the jump times are NaN or not ordered "
        "like the output times. Sort the times; to pad a series, repeat its last output time and "
        "pad its jump times with inf. The other possible cause is that floating point cannot "
        "resolve the jump times, or the time on which a function depends, because the span is too "
        "short for times of this magnitude. In that case, measure time from t[0] or use float64."
    ),
    Status.ENDLESS_EVENTS: (
        "events fired without end, like the bounces of a ball as it comes to rest. Either they "
        "were closer together than floating point can resolve, or more than mxstep fired between "
        "two output times. Add an event that ends the solve or brings the state to rest, or raise "
        "mxstep if that many events are intended."
    ),
    Status.SLIDING: (
        "the state is sliding along a switch of func, because the field points towards the switch "
        "from both sides, and the sliding motion is NaN or cannot be computed. It cannot be "
        "computed on more than 16 switches at once, on several switches whose discontinuities are "
        "not additive, or if func has no forward-mode derivative. Smooth the switch, for example "
        "by replacing sign(v) with tanh(v / width)."
    ),
    Status.INCONSISTENT: (
        "y0 or the result of an update violates the algebraic constraints, which are the equations "
        "that contain no derivative because the mass matrix is singular. Choose a state for which "
        "func is 0 in those equations. If the state already satisfies the constraints, they do not "
        "determine its remaining entries, as in a system of index 2 or more; differentiate the "
        "constraints until they do. If the mass matrix is nearly singular, use float64."
    ),
    Status.NO_REST: (
        "the last time is infinite, but no event ended the solve and it did not reach a steady "
        "state. If the solution oscillates or drifts, pass a finite last time. If it converges "
        "slowly, use float64 or a larger mxstep. Only Rodas5P, and Auto when it can compute the "
        "Jacobian, can detect a steady state."
    ),
    Status.DENSE_LIMIT: (
        "it took more steps than the dense output can store. Pass a larger limit, such as "
        "dense=20_000."
    ),
    Status.TOO_STEEP: (
        "func changes so abruptly that no step resolves the change, so the derivative may be "
        "wrong. Write a function such as tanh(v / 1e-9) or v / (abs(v) + 1e-12) as sign(v) or with "
        "a comparison, which the solver locates exactly. Otherwise widen the transition, or use "
        'float64. To differentiate as if func were smooth, pass switches="ignore".'
    ),
}


class SolveError(RuntimeError):
    """A solve failed. The message gives the cause and a remedy."""


class Result(NamedTuple):
    """A solver's counterpart of `Solution`, in which the state is one flat vector."""

    ys: Any
    status: jax.Array
    num_steps: jax.Array | None
    num_evals: jax.Array | None
    end: jax.Array  # The last time known to be reached, as an offset from the initial time.
    event_counts: jax.Array | None = None
    event_times: Any = None  # The recorded times of all events, concatenated.
    pieces: Any = None  # The stored steps, if any. `run` turns them into a `DenseSolution`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of `solve`. Under `vmap`, every attribute has one entry per solve in the batch.

    A `Solution` is a pytree and a frozen dataclass. Use `dataclasses.replace` to make a modified
    copy.

    Attributes:
        ys: the state at each output time. Outputs that the solver did not reach are NaN.
        status: a `Status` code, as an integer array.
        num_steps: the number of accepted steps, or `None` if the solver cannot count them.
        num_evals: the number of evaluations of the field, including those in rejected steps, or
            `None` if the solver cannot count them.
        end_time: the time at which the solve ended. This is `t[-1]`, the time of a terminal event
            or a steady state, or the last time that a failed solve is known to have reached.
        event_counts: the number of times that each event fired. It is a scalar if `events` was one
            `Event`, a vector if it was a list, and `None` if no events were passed.
        event_times: the first `record` times at which each event fired, padded with infinity. It is
            an array if `events` was one `Event`, a list of arrays if it was a list, and `None` if
            no event sets `record`.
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
        """Interpolates the state at `times`. The solve must have been run with `dense`.

        `times` may have any shape and order. The result is NaN outside the span and at times that
        the solve did not reach. Its axes are the batch axes of any `vmap`, then those of `times`,
        then those of the state.

        >>> import hk_ode
        >>> solution = hk_ode.solve(lambda y, t: -y, 1.0, [0.0, 2.0], dense=True)
        >>> print(*(f"{y:.4f}" for y in solution.evaluate([1.0, 0.5, 3.0])))
        0.3679 0.6065 nan
        """
        if self._dense is None:
            raise ValueError(
                "This solution has no dense output to evaluate. Pass dense=True to solve."
            )
        return self._dense(times)

    @property
    def ok(self) -> jax.Array:
        """Whether the solve succeeded, so that every output has a value."""
        return self.status == Status.OK.value

    def check(self) -> None:
        """Raises `SolveError` if the solve, or any solve in a batch, failed.

        It does nothing while the status is traced.
        """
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
                "To get the status and the outputs reached instead of an error, use hk_ode.solve."
            )
