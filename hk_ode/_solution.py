"""What a solve returns, and how it fails."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np


class Status(enum.IntEnum):
    """Why a solve ended. It compares with the integer array `Solution.status`."""

    OK = 0
    STEP_LIMIT = 1
    STEP_UNDERFLOW = 2
    NON_FINITE = 3
    BAD_TIMES = 4


_EXPLANATIONS = {
    Status.STEP_LIMIT: (
        "it hit the step limit before an output time. Raise mxstep or loosen rtol and atol. If the "
        "problem is stiff, take an implicit solver through hk_ode.Diffrax; if the solution blows "
        "up, end earlier."
    ),
    Status.STEP_UNDERFLOW: (
        "the step size underflowed. The solution may blow up there; otherwise loosen rtol and "
        "atol, or use float64."
    ),
    Status.NON_FINITE: (
        "it met a non-finite value. Check y0, the parameters and func for NaN or infinity. If only "
        "trial steps leave the domain of func, take hk_ode.Dopri5(), which retries them; with a "
        "fixed-step solver, take more steps."
    ),
    Status.BAD_TIMES: (
        "the times are not finite and monotonic. Sort them; to pad a series, repeat its last time."
    ),
}


class SolveError(RuntimeError):
    """A solve failed. The message gives the cause and a remedy."""


class Solution(NamedTuple):
    """The result of `solve`. Under `vmap`, every part has an entry for each lane.

    Attributes:
        ys: the state at each output time; NaN at those that were not reached.
        status: a `Status`, as an integer array.
        num_steps: accepted steps, or `None` if the solver cannot count them.
        num_evals: evaluations of the function, rejected steps included, or `None`.
    """

    ys: Any
    status: jax.Array
    num_steps: jax.Array | None
    num_evals: jax.Array | None

    @property
    def ok(self) -> jax.Array:
        """Whether the solve succeeded, so that every output has a value."""
        return self.status == Status.OK

    def check(self) -> None:
        """Raises `SolveError` if any lane failed. Does nothing while the status is traced."""
        if isinstance(self.status, jax.core.Tracer):
            return
        codes = np.ravel(self.status)
        if codes.any():
            status = Status(codes[codes != Status.OK][0])
            raise SolveError(
                f"The solve failed ({status.name}): {_EXPLANATIONS[status]} "
                "hk_ode.solve returns the status and the outputs reached instead of raising."
            )
